"""Which recent turn a new one continues."""

from collections.abc import Sequence
from itertools import takewhile

from proxy.money.cache import compare, pieces
from proxy.money.cache.compare import Layout
from proxy.money.cache.fingerprint import Fingerprint
from proxy.money.cache.pieces import Piece


def choose(recent: Sequence[Fingerprint], turn: Fingerprint, *, is_whole_thread: bool) -> int | None:
    """Find the predecessor among a thread's recent turns, which are newest first, and return its index.

    A turn that follows none of them rewrote the latest. But if older turns are forgotten, it may as well follow one of
    those, as parallel runs of one task do, and then it has no predecessor.
    """
    new = Layout(turn, turn.client)
    olds = dict(enumerate(Layout(old, old.client) for old in recent))
    same_head = {at: old for at, old in olds.items() if _has_same_head(old, new)}
    for candidates in same_head, olds:
        if (found := _continued(candidates, new)) is not None:
            return found
    return 0 if is_whole_thread else None


def has_history(turn: Fingerprint) -> bool:
    """Whether the turn holds a reply, as any that continues another does."""
    return any(piece.flags & pieces.ASSISTANT for piece in pieces.unpack(turn.client.messages))


def choose_trimmed(recent: Sequence[Fingerprint], turn: Fingerprint) -> int | None:
    """Find which of a session's recent turns this one continues without its oldest messages."""
    new = Layout(turn, turn.client)
    return next((at for at, old in enumerate(recent) if _starts_later_in(Layout(old, old.client), new)), None)


def _starts_later_in(old: Layout, new: Layout) -> bool:
    replies = [at for at, piece in enumerate(new.messages) if piece.flags & pieces.ASSISTANT]
    # Claude Code's attribution line changes at a compaction, which may keep the last messages as they were.
    if not replies or compare.changed_attribution(old, new) is not None:
        return False
    was, now = _digests(old.messages), _digests(new.messages)
    if was[:1] == now[:1]:
        return False
    for start in (at for at, digest in enumerate(was) if digest == now[0]):
        if replies[0] == 0:
            # A compaction can also start with a reply, but it does not go on with just the old turn and its answer.
            if len(was) - start in replies and was[start:] == now[: len(was) - start]:
                return True
        # The same prompt may be put many times, so the reply to it has to match too, if the old turn has one.
        elif start > _last_reply(old) or was[start : start + replies[0] + 1] == now[: replies[0] + 1]:
            return True
    return False


def _has_same_head(old: Layout, new: Layout) -> bool:
    return compare.changed_tool(old, new) is None and compare.changed_system_block(old, new) is None


def _continued(candidates: dict[int, Layout], new: Layout) -> int | None:
    """Find the latest turn whose messages the new one shares, or a later one that it carries on in spite of an edit.

    An edit leaves every turn from before the edited message shared, but the client did not go back to those.
    """
    shared = next((at for at, old in candidates.items() if compare.changed_message(old, new) is None), None)
    start = 0 if shared is None else len(candidates[shared].cached_messages)
    answered = {piece.digest for piece in new.messages[start : _last_reply(new)]}
    for at, old in candidates.items():
        if at == shared:
            break
        ending = [piece for piece in old.cached_messages if piece.flags & pieces.ROLE][-2:]
        # A result has an id of its own. The same prompt may be put in many runs, so it needs the reply before it.
        if ending and (shared is not None or ending[-1].flags & pieces.RESULT):
            ending = ending[-1:]
        if ending and all(piece.digest in answered for piece in ending):
            return at
        if start <= _last_reply(old) < _last_reply(new) and _lost_its_ending(at, candidates, new):
            return at
    return shared


def _lost_its_ending(at: int, candidates: dict[int, Layout], new: Layout) -> bool:
    """Whether the new turn carries on this one without its closing words, such as a reminder for one turn only."""
    old = candidates[at]
    end = _last_reply(old) + 1
    if end == 1:
        return False
    ending, history = old.messages[end:], _digests(old.messages[:end])
    if {piece.digest for piece in ending if piece.flags & pieces.RESULT}.intersection(_digests(new.messages)):
        return True
    if history != _digests(new.messages[:end]):
        return False
    kept = takewhile(lambda piece: not piece.flags & pieces.ASSISTANT, new.messages[end:])
    if {piece.digest for piece in kept} < set(_digests(ending)):
        return True
    # An ending that was reworded looks like one of several branches from that reply, so there must be no others.
    branches = {tuple(_digests(one.messages)) for one in candidates.values() if _digests(one.messages[:end]) == history}
    return len(branches) == 1


def _digests(run: Sequence[Piece]) -> list[bytes]:
    return [piece.digest for piece in run]


def _last_reply(layout: Layout) -> int:
    return max((at for at, piece in enumerate(layout.messages) if piece.flags & pieces.ASSISTANT), default=0)
