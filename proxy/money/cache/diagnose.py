"""Names the first cause of a miss, where it lies, and whose edit it was."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from proxy.messages.reasons import SEARCH_EXPANDED, SEARCH_INJECTED
from proxy.messages.repairs import healing
from proxy.money.cache import compare, pieces
from proxy.money.cache.compare import Layout
from proxy.money.cache.fingerprint import Fingerprint
from proxy.money.cache.model_defaults import guessed_lifetime

_LIFETIMES = {pieces.FIVE_MINUTES: 300.0, pieces.ONE_HOUR: 3600.0}
# The first are the reason codes that edit only `tools`. The second are prefixes of all that may edit it.
_ONLY_TOOLS = (SEARCH_INJECTED, f"healed-{healing.INJECTION}", "duplicate-tool", "schema-union")
_TOOL_REASONS = (*_ONLY_TOOLS, SEARCH_EXPANDED, f"healed-{healing.ADVISOR}", "advisor-tool-")
_MOST_REASONS = 3


class Diagnosis(NamedTuple):
    cause: str
    by: str
    where: str


class _Check(NamedTuple):
    cause: str
    find: Callable[[Layout, Layout], Any]
    where: str


UNEXPLAINED = Diagnosis("unexplained", "upstream", "")
_EDITS = (
    _Check("tools-changed", compare.changed_tool, "tools.{}"),
    _Check("system-changed", compare.changed_system_block, "system.{}"),
    _Check("settings-changed", compare.changed_setting, "{}"),
    _Check("history-changed", compare.changed_message, "messages.{}"),
    _Check("settings-changed", compare.changed_images, "{}"),  # an image that left the history is named above
)
_MARKER = _Check("marker-missing", compare.missing_marker, "{}")
# A gateway may strip the line or pass it on, so it is blamed only when nothing else is.
_ATTRIBUTION = _Check("system-changed", compare.changed_attribution, "system.{}")


def diagnose(before: Fingerprint, after: Fingerprint, idle: float = 0.0, since: str = "turn") -> Diagnosis:
    """Name the first cause that applies. `idle` is the seconds since the earlier turn, or its last renewal, began."""
    sent = [Layout(turn, turn.sent) for turn in (before, after)]
    lifetime = _lifetime(before, sent[0])
    if idle <= lifetime:
        return _changed(before, after, sent) or UNEXPLAINED
    expired = Diagnosis("expired", "idle", f"{_duration(idle)} since the last {since}, TTL {_duration(lifetime)}")
    # A change is certain to have caused a miss, so it comes before an expiry that is only a guess.
    return (before.is_lifetime_guessed and _changed(before, after, sent)) or expired


def _changed(before: Fingerprint, after: Fingerprint, sent: Sequence[Layout]) -> Diagnosis | None:
    if before.provider != after.provider:
        asked = "" if before.client.model == after.client.model else " (the client named another model)"
        return Diagnosis("target-changed", "seamline", f"{before.provider} to {after.provider}{asked}")
    if before.sent.model != after.sent.model:
        by = "seamline" if before.client.model == after.client.model else "client"
        return Diagnosis("model-changed", by, f"{before.sent.model} to {after.sent.model}")
    client = [Layout(turn, turn.client) for turn in (before, after)]
    for check in _checks(after):
        if (place := check.find(*sent)) is None:
            continue
        own = check.find(*client)
        if own is not None and not _is_elsewhere(check, own, place):
            return Diagnosis(check.cause, "client", check.where.format(own))
        reasons = ", ".join(_likely_reasons(check.cause, before.reasons, after.reasons)[:_MOST_REASONS])
        return Diagnosis(check.cause, "seamline", check.where.format(place) + (f" ({reasons})" if reasons else ""))
    return None


def _checks(turn: Fingerprint) -> list[_Check]:
    return [*_EDITS, *([] if turn.is_automatic else [_MARKER]), *([_ATTRIBUTION] if turn.keeps_attribution else [])]


def _is_elsewhere(check: _Check, own: Any, place: Any) -> bool:
    """Whether the client's own change comes after the place where the cache broke."""
    return check.cause == "history-changed" and own > place


def _likely_reasons(cause: str, before: Sequence[str], after: Sequence[str]) -> list[str]:
    """Pick the reason codes to blame: those that can edit this part of a request, and that only one turn has."""
    both = list(dict.fromkeys((*after, *before)))
    if cause == "tools-changed":
        fitting = [reason for reason in both if reason.startswith(_TOOL_REASONS)]
    else:
        fitting = [reason for reason in both if reason not in _ONLY_TOOLS]
    new = [reason for reason in both if (reason in before) != (reason in after)]
    return [reason for reason in new if reason in fitting] or new or fitting or both


def _lifetime(turn: Fingerprint, sent: Layout) -> float:
    follows_markers = not turn.is_automatic or "claude" in sent.model  # a gateway to Claude passes the marker on
    if not follows_markers:
        return guessed_lifetime(sent.model) if turn.is_lifetime_guessed else turn.lifetime
    marker = next((piece.flags & pieces.MARKER for piece in reversed(sent.pieces) if piece.flags & pieces.MARKER), 0)
    return _LIFETIMES.get(marker, turn.lifetime)


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    hours, minutes, rest = int(seconds // 3600), int(seconds // 60 % 60), int(seconds % 60)
    parts = ((hours, "h"), (minutes, "m"), (0 if hours else rest, "s"))
    return " ".join(f"{count}{unit}" for count, unit in parts if count)
