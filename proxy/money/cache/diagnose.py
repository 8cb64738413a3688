"""Names the first cause of a miss, where it lies, and whose edit it was."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from proxy.messages.reasons import SEARCH_EXPANDED, SEARCH_INJECTED
from proxy.messages.repairs import healing
from proxy.money.cache import compare, pieces
from proxy.money.cache.compare import Layout
from proxy.money.cache.fingerprint import Fingerprint

_LIFETIMES = {pieces.FIVE_MINUTES: 300.0, pieces.ONE_HOUR: 3600.0}
# The reason codes that edit `tools` alone, and how all those that may edit it begin.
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


def diagnose(before: Fingerprint, after: Fingerprint, idle: float = 0.0) -> Diagnosis:
    """`idle` is the seconds from the start of one to the start of the other."""
    sent = [Layout(turn.sent, is_automatic=turn.is_automatic) for turn in (before, after)]
    lifetime = _lifetime(before, sent[0])
    if idle > lifetime:
        return Diagnosis("expired", "idle", f"{_duration(idle)} since the last turn, TTL {_duration(lifetime)}")
    if before.provider != after.provider:
        asked = "" if before.client.model == after.client.model else " (the client named another model)"
        return Diagnosis("target-changed", "seamline", f"{before.provider} to {after.provider}{asked}")
    if before.sent.model != after.sent.model:
        by = "seamline" if before.client.model == after.client.model else "client"
        return Diagnosis("model-changed", by, f"{before.sent.model} to {after.sent.model}")
    client = [Layout(turn.client, is_automatic=turn.is_automatic) for turn in (before, after)]
    for check in _checks(after):
        if (place := check.find(*sent)) is None:
            continue
        own = check.find(*client)
        if own is not None and not _is_elsewhere(check, own, place):
            return Diagnosis(check.cause, "client", check.where.format(own))
        reasons = ", ".join(_likely_reasons(check.cause, before.reasons, after.reasons)[:_MOST_REASONS])
        return Diagnosis(check.cause, "seamline", check.where.format(place) + (f" ({reasons})" if reasons else ""))
    return UNEXPLAINED


def _checks(turn: Fingerprint) -> list[_Check]:
    return [*_EDITS, *([] if turn.is_automatic else [_MARKER]), *([_ATTRIBUTION] if turn.keeps_attribution else [])]


def _is_elsewhere(check: _Check, own: Any, place: Any) -> bool:
    """Whether the client's own change comes after the place where the cache broke."""
    return check.cause == "history-changed" and own > place


def _likely_reasons(cause: str, before: Sequence[str], after: Sequence[str]) -> list[str]:
    """Those that can edit this part of a request, and of them, those that only one of the turns has."""
    both = list(dict.fromkeys((*after, *before)))
    if cause == "tools-changed":
        fitting = [reason for reason in both if reason.startswith(_TOOL_REASONS)]
    else:
        fitting = [reason for reason in both if reason not in _ONLY_TOOLS]
    new = [reason for reason in both if (reason in before) != (reason in after)]
    return [reason for reason in new if reason in fitting] or new or fitting or both


def _lifetime(turn: Fingerprint, sent: Layout) -> float:
    marker = sent.pieces[sent.markers[-1]].flags & pieces.MARKER if sent.markers else 0
    return _LIFETIMES.get(marker, turn.lifetime)


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    hours, minutes, rest = int(seconds // 3600), int(seconds // 60 % 60), int(seconds % 60)
    parts = ((hours, "h"), (minutes, "m"), (0 if hours else rest, "s"))
    return " ".join(f"{count}{unit}" for count, unit in parts if count)
