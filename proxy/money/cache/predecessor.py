"""Which of a thread's recent turns a new one continues."""

from collections.abc import Sequence

from proxy.money.cache import compare, pieces
from proxy.money.cache.compare import Layout
from proxy.money.cache.fingerprint import Fingerprint


def choose(recent: Sequence[Fingerprint], turn: Fingerprint, *, is_whole_thread: bool) -> int | None:
    """An index into `recent`, which is newest first.

    A turn that follows none of them rewrote the latest. But if older turns are forgotten, it may as well follow one of
    those, as parallel runs of one task do, and then it has no predecessor.
    """
    new = Layout(turn.client, is_automatic=turn.is_automatic)
    olds = dict(enumerate(Layout(old.client, is_automatic=old.is_automatic) for old in recent))
    same_head = {at: old for at, old in olds.items() if _has_same_head(old, new)}
    for candidates in same_head, olds:
        if (found := _continued(candidates, new)) is not None:
            return found
    return 0 if is_whole_thread else None


def _has_same_head(old: Layout, new: Layout) -> bool:
    return compare.changed_tool(old, new) is None and compare.changed_system_block(old, new) is None


def _continued(candidates: dict[int, Layout], new: Layout) -> int | None:
    """The latest whose messages it shares, unless it carries on a later one in spite of an edit.

    Every turn from before an edited message is shared, and is not what the client meant to continue.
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
    return shared


def _last_reply(layout: Layout) -> int:
    return max((at for at, piece in enumerate(layout.messages) if piece.flags & pieces.ASSISTANT), default=0)
