"""Where one prompt stops following what an earlier one left in the cache."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest

from proxy.money.cache import pieces
from proxy.money.cache.fingerprint import Fingerprint, Prompt, setting_digest
from proxy.money.cache.model_defaults import default_settings
from proxy.money.cache.pieces import Piece

LOOK_BACK = 20
_BETAS_OUTSIDE_THE_KEY = ("extended-cache-ttl",)
_USUAL_DEFAULTS = {name: setting_digest(value) for name, value in default_settings("").items()}


class Layout:
    """A prompt, unpacked, without the pieces that are no part of it."""

    def __init__(self, turn: Fingerprint, prompt: Prompt) -> None:
        """`prompt` is the turn's, as the client or as Seamline sent it."""
        self.prompt, self.model, is_automatic = prompt, turn.sent.model, turn.is_automatic
        packed = prompt.head.tools.packed, prompt.head.system, prompt.messages
        self.tools, self.system, self.messages = (
            [piece for piece in pieces.unpack(section) if not piece.flags & pieces.IGNORED] for section in packed
        )
        self.pieces = [*self.tools, *self.system, *self.messages]
        if self.pieces and not self.pieces[-1].flags & pieces.MARKER:
            self.pieces[-1].flags |= prompt.head.marker
        self.markers = [] if is_automatic else [at for at, one in enumerate(self.pieces) if one.flags & pieces.MARKER]
        # This counts the pieces that the cache holds. A provider that caches with no marker holds them all.
        self.cached = self.markers[-1] + 1 if self.markers else len(self.pieces)

    @property
    def cached_messages(self) -> list[Piece]:
        cached = self.messages[: max(self.cached - len(self.tools) - len(self.system), 0)]
        # A prefill or a paused turn comes back longer, and its digest cannot tell that from an edit.
        is_unfinished = cached and cached[-1] is self.messages[-1] and cached[-1].flags & pieces.ASSISTANT
        return cached[:-1] if is_unfinished else cached

    def settings(self, *, is_complete: bool) -> dict[str, bytes]:
        """Its settings with the model's defaults. Beside an incomplete head, only what that would hold is given."""
        stated = self.prompt.head.settings
        if not is_complete:
            return {name: value for name, value in stated.items() if value != _USUAL_DEFAULTS.get(name)}
        found = stated | {n: setting_digest(v) for n, v in default_settings(self.model).items() if n not in stated}
        if any(piece.flags & pieces.CITABLE for piece in self.messages):
            found["citations"] = b"on"
        return found

    def tool_name(self, at: int) -> str:
        names = self.prompt.head.tools.names
        return names[at] if at < len(names) else str(at)

    def origin(self, piece: Piece) -> int:
        """The index of its message as the client sent it. One that Seamline added counts as the next."""
        origins = self.prompt.origins
        if not origins:
            return piece.index
        return origins[piece.index] if origins[piece.index] >= 0 else max(origins[: piece.index + 1]) + 1


def changed_tool(old: Layout, new: Layout) -> str | None:
    at = _first_difference(old.tools[: old.cached], new.tools, may_grow=old.cached <= len(old.tools))
    if at is None:
        return None
    before, after = ([side.tool_name(n) for n in range(at, len(side.tools))] for side in (old, new))
    if not after or not before:
        return (after or before)[0]
    was_added, was_removed = after[0] not in before, before[0] not in after
    moved_back = before[1:2] == after[:1] and after[1:2] != before[:1]
    return before[0] if not was_added and (was_removed or moved_back) else after[0]


def changed_system_block(old: Layout, new: Layout) -> int | None:
    held = old.cached - len(old.tools)
    at = _first_difference(old.system[: max(held, 0)], new.system, may_grow=held <= len(old.system))
    return None if at is None else (new.system if at < len(new.system) else old.system)[at].index


def changed_attribution(old: Layout, new: Layout) -> int | None:
    lines = [
        [piece.digest for piece in pieces.unpack(side.prompt.head.system) if piece.flags & pieces.IGNORED]
        for side in (old, new)
    ]
    return None if lines[0] == lines[1] else 0


def changed_setting(old: Layout, new: Layout) -> str | None:
    is_complete = old.prompt.head.is_complete and new.prompt.head.is_complete
    before, after = old.settings(is_complete=is_complete), new.settings(is_complete=is_complete)
    if name := next((name for name in after | before if before.get(name) != after.get(name)), None):
        return name
    betas = [beta for beta in {*old.prompt.betas} ^ {*new.prompt.betas} if not beta.startswith(_BETAS_OUTSIDE_THE_KEY)]
    return f"anthropic-beta: {min(betas)}" if betas else None


def changed_images(old: Layout, new: Layout) -> str | None:
    """A conversation's first image changes how all of its messages are read, unless it is in a tool's result."""
    had, has = ([piece for piece in side.messages if piece.flags & pieces.IMAGE] for side in (old, new))
    if (had and has) or not old.cached_messages:
        return None
    return "images" if any(not piece.flags & pieces.RESULT for piece in had or has) else None


def changed_message(old: Layout, new: Layout) -> int | None:
    at = _first_difference(old.cached_messages, new.messages, may_grow=True)
    if at is None:
        return None
    was = old.origin(old.messages[at])
    if at == len(new.messages):
        return was
    now = new.origin(new.messages[at])
    # If the message now ends where it used to go on, then it changed, not the next one.
    lost_its_end = at and not old.messages[at].flags & pieces.OPENS and new.messages[at].flags & pieces.OPENS
    if lost_its_end and old.messages[at].flags & pieces.ROLE != new.messages[at].flags & pieces.ROLE:
        return new.origin(new.messages[at - 1])
    return min(was, now) if old.prompt.origins or new.prompt.origins else now


def missing_marker(old: Layout, new: Layout) -> str | None:
    """Say why no marker finds the old entry. The prompts must agree as far as the old one was cached."""
    if not new.markers:
        return "no marker"
    if not old.markers:
        return None
    following = next((at for at in new.markers if at >= old.cached - 1), None)
    if following is None:
        return "no marker after what was cached"
    distance = _positions(new.pieces[old.cached - 1 : following + 1])
    return None if distance < LOOK_BACK else f"the next marker is {distance} blocks after what was cached"


def _positions(run: Sequence[Piece]) -> int:
    """How far the last piece is from the first. Neighbouring results share a position."""
    return sum(piece.positions for before, piece in pairwise(run) if not before.flags & piece.flags & pieces.RESULT)


def _first_difference(old: Sequence[Piece], new: Sequence[Piece], *, may_grow: bool) -> int | None:
    for at, (before, after) in enumerate(zip_longest(old, new[: len(old)] if may_grow else new)):
        if before is None or after is None or before.digest != after.digest:
            return at
    return None
