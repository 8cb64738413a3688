"""Bridges the betas and fields that Anthropic takes and a cloud or gateway does not. A beta goes with its fields.

Only what a cloud always refuses is left out up front. The rest differs by model and by month, so it is sent, and healed
if refused. A request has two resends, after which Claude Code would start to turn its own features off.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs import healing
from proxy.messages.repairs.content import remove_system_text
from proxy.messages.repairs.healing import ALWAYS, Heal, Lessons, Refusal
from proxy.messages.wire.text import read_object
from proxy.routing.providers.fields import field_at, remove_field

BRIDGED = "cloud-bridged"
BETA = "beta-refused"
FIELD = "field-refused"
TOOL_SEARCH = "tool-search-refused"
ATTRIBUTION = "attribution-refused"

_SEARCH_BETA = "tool-search-tool-2025-10-19"
_SEARCH_FAMILIES = ("advanced-tool-use", "tool-search-tool")
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_TOOL_CHANGE_FAMILIES = ("mid-conversation-tool-changes", "inline-tools")
# The field that each beta brings, by the beta's name without its date.
_FIELDS = {
    "context-management": "context_management",
    "compact": "context_management",
    "thinking-display-updates": "thinking.display",
    "thinking-binding-controls": "thinking.block_binding",
    "per-turn-control": "messages.output_config",
    "mid-conversation-output-config": "messages.output_config",
    "mid-conversation-system-clear-at": "messages.clear_at",
    "task-budgets": "output_config.task_budget",
    "dangerous-tool-use": "safeguards",
    "server-side-fallback": "fallbacks",
    "fast-mode": "speed",
}
# Clouds have long taken these betas. Each is given with the field whose presence shows that a request needs it.
_SETTLED = {
    "context-1m": "model",
    "tool-search-tool": "tools",
    "computer-use": "tools",
    "interleaved-thinking": "thinking",
    "context-management": "context_management",
    "compact": "context_management",
    "effort": "output_config",
}
# Each of these fields is refused or ignored without its beta, whose name starts as given.
_NEEDED_BETAS = {"compaction": "compact-", "billing_policy": "user-profiles-"}
# Leaving one of these out would change what is asked, where it runs or who pays, so the client gets the refusal.
_ESSENTIAL = frozenset(
    (
        *("model", "messages", "system", "tools", "tool_choice", "max_tokens", "stream", "stop_sequences", "thinking"),
        *("mcp_servers", "container", "thread", "inference_geo", "output_format", "output_config.format"),
        *_NEEDED_BETAS,
        *("messages.role", "messages.content", "tools.name", "tools.input_schema", "tools.defer_loading"),
    )
)
# These fields go only if an error names them.
_USUAL = frozenset(
    (
        *("metadata", "temperature", "top_p", "top_k", "output_config", "context_management", "cache_control"),
        "user_profile_id",
    )
)
_REFUSED_PATH = re.compile(r"(?<![\w.-])([\w.-]{1,200}): Extra inputs are not permitted")
_REFUSED_BETA = r"(?i:invalid beta flag)|Unexpected value.*anthropic-beta"
_ATTRIBUTION_LINE = re.compile(rb'((?:^|"text"\s*:\s*)")x-anthropic-billing-header(?:[^"\\]|\\[^n])*+(?:\\n)*')


def _family(beta: str) -> str:
    return beta[:-11] if beta[-11:-8] == "-20" else beta


def _uses_search(draft: Draft) -> bool:
    return bool((draft.traits | draft.preamble_traits) & (m.DEFERRED | m.SEARCH))


def name_tool_search(draft: Draft, *, is_offered: bool) -> bool:
    """Bedrock and Vertex know tool search by a beta of their own, which Anthropic's API does not ask for."""
    before = draft.betas
    others = tuple(beta for beta in before if _family(beta) not in _SEARCH_FAMILIES)
    if not is_offered:
        draft.betas = others
    elif (others != before or _uses_search(draft)) and before != (*others, _SEARCH_BETA):
        draft.betas = (*others, _SEARCH_BETA)
    return set(draft.betas) != set(before)


def _optional_betas(draft: Draft) -> list[str]:
    needed = tuple(start for name, start in _NEEDED_BETAS.items() if draft.member(name) not in (b"", b"null"))
    return [beta for beta in draft.betas if not beta.startswith(needed)]


def leave_out(draft: Draft, betas: Collection[str], fields: Iterable[str] = ()) -> bool:
    """Remove these betas and fields, and say whether any was there. A beta may be named without its date."""
    optional = _optional_betas(draft)
    refused = {beta for beta in optional if beta in betas or _family(beta) in betas}
    gone = {_FIELDS.get(_family(beta)) for beta in refused}
    removed = [name for name in sorted({*filter(None, gone), *fields}) if _remove(draft, name, fields)]
    refused.update(beta for beta in optional if removed and _FIELDS.get(_family(beta)) in removed)
    draft.betas = tuple(beta for beta in draft.betas if beta not in refused)
    return bool(removed or refused)


def _remove(draft: Draft, name: str, refused: Iterable[str]) -> bool:
    if name == "thinking.display" and name not in refused and b'"updates"' not in draft.member("thinking"):
        return False  # its other values need no beta
    return remove_field(draft, name)


def apply_lessons(draft: Draft, lessons: Lessons) -> Iterator[str]:
    if BETA in lessons and leave_out(draft, lessons[BETA]):
        yield f"healed-{BETA}"
    fields = lessons.get(FIELD, frozenset())
    if "output_config" in fields and _has_output_format(draft):  # The earlier request had no format to lose.
        fields -= {"output_config"}
    if fields and leave_out(draft, (), fields):
        yield f"healed-{FIELD}"


def _refused_betas(refusal: Refusal) -> list[str]:
    """The betas to drop. Bedrock names none, so first all go but the settled ones in use, and then those too."""
    sent = refusal.sent
    optional = _optional_betas(sent)
    words = set(re.findall(r"[^\s`'\",]+", refusal.message))
    if named := [beta for beta in sent.betas if beta in words]:
        return named if set(named) <= set(optional) else []
    doubtful = [beta for beta in optional if not sent.member(_SETTLED.get(_family(beta), ""))]
    return doubtful or optional


def _search_goes_with_betas(refusal: Refusal) -> Iterable[str]:
    families, sent = set(map(_family, _refused_betas(refusal))), refusal.sent
    if families.intersection(_SEARCH_FAMILIES) and (_uses_search(sent) or sent.traits & m.REFERENCES):
        return ALWAYS
    changes_tools = any(block.type in _TOOL_CHANGES for _, block in sent.find(m.REFERENCES | m.DEFINITION))
    return ALWAYS if changes_tools and families.intersection(_TOOL_CHANGE_FAMILIES) else ()


def _refused_fields(refusal: Refusal) -> list[str]:
    """The fields to drop. An error may name only the first, so on the last resend unknown fields go too."""
    sent = refusal.sent
    names = [name for path in _REFUSED_PATH.findall(refusal.message[:4000]) if (name := field_at(path))]
    is_essential = any(name in _ESSENTIAL or name.partition(".")[0] in _NEEDED_BETAS for name in names)
    if is_essential or ("output_config" in names and _has_output_format(sent)):
        return []
    names = [name for name in names if remove_field(sent.copy(), name)]
    if names and refusal.known:
        names += [key for key in sent.outline.members if key not in _ESSENTIAL | _USUAL and "." not in key][:32]
    return names


def _has_output_format(draft: Draft) -> bool:
    wanted = (read_object(draft.member("output_config")) or {}).get("format")
    return wanted is not None or read_object(draft.member("output_format")) is not None


def _strict_tools(refusal: Refusal) -> list[str]:
    """Tools work without `strict`. An output format is what the client asked for, so then it gets the refusal."""
    return [] if _has_output_format(refusal.sent) else _sent("tools.strict")(refusal)


def _sent(name: str) -> Callable[[Refusal], list[str]]:
    return lambda refusal: [name] if remove_field(refusal.sent.copy(), name) else []


def _without_attribution(draft: Draft, _: frozenset[str]) -> bool:
    """Claude Code gives the line a block of its own, but a gateway may have joined it to the prompt."""
    if (edited := _ATTRIBUTION_LINE.sub(rb"\1", raw := draft.member("system"), count=1)) == raw:
        return False
    draft.set_member("system", None if edited == b'""' else edited)
    remove_system_text(draft, m.BLANK)
    return True


# These words are Foundry's, but a host that is marked as first-party may lead to Foundry too.
FIRST_PARTY_HEALS = (*healing.HEALS, Heal(FIELD, "structured_outputs not supported", learn=_strict_tools))
GATEWAY_HEALS = (*FIRST_PARTY_HEALS, Heal(FIELD, "Extra inputs are not permitted", learn=_refused_fields))
HEALS = (
    *GATEWAY_HEALS,
    Heal(healing.ADVISOR, "tool type 'advisor_"),
    Heal(BETA, _REFUSED_BETA, learn=_refused_betas),
    Heal(TOOL_SEARCH, _REFUSED_BETA, learn=_search_goes_with_betas),
    Heal(
        TOOL_SEARCH, r"defer_loading: Extra inputs|(?:tool type|Input tag) 'tool_(?:search|reference|addition|removal)"
    ),
    Heal(FIELD, r"(?<![.\w])(?:requestM|m)etadata\b", learn=_sent("metadata")),
    Heal(FIELD, r"thinking(?:\.\w+)?\.display: Input should", learn=_sent("thinking.display")),
    Heal(ATTRIBUTION, "x-anthropic-billing-header is a reserved keyword", _without_attribution),
)
