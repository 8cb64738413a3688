"""One decision per attempt on the Advisor: its declaration, tool changes, forced choice, history and beta."""

from collections.abc import Callable

from msgspec import Struct

from proxy.messages import signatures
from proxy.messages.errors import ApiError
from proxy.messages.outline import advisor_shape
from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_tool
from proxy.messages.outline.draft import Draft, edit_block
from proxy.messages.outline.model import Block, Tool
from proxy.messages.reasons import (
    ADVISOR_FORWARDED,
    ADVISOR_OFFERED,
    ADVISOR_OUTSIDE_SCOPE,
    ADVISOR_SHADOWED,
    ADVISOR_UNSUPPORTED,
)
from proxy.messages.repairs.removal import (
    edit_blocks,
    edit_definitions,
    keep_one_tool_loaded,
    remove_blocks,
    remove_tools,
)
from proxy.messages.repairs.server_pairs import remove_pairs
from proxy.messages.wire.splice import edit_object, encode, field, fields
from proxy.routing.policy.own_advisor import FUNCTION, Allowance, allowance, unfold_consultations
from proxy.routing.providers.base import Provider
from proxy.routing.table import Lane, RoutingTable, Scope

_CLIENT_TOOL_TYPES = ("custom", "bash_", "text_editor_", "memory_", "computer_", "browser_")
_UNDECLARED = Tool("custom", advisor_shape.NAME, 0, "")  # a declaration that sets no limits of its own


class Ruling(Struct):
    decision: str | None  # `None` when the request has nothing of the Advisor but, perhaps, its beta
    forwards: bool
    is_declared: bool
    allowance: Allowance | None = None  # set when the proxy's Advisor answers calls
    trimmed: bool = False


def apply_advisor_policy(
    draft: Draft, table: RoutingTable, scope: Scope, provider: Provider, lane: Lane, *, refused: bool
) -> Ruling:
    """Decide on the Advisor, and edit the draft to match. `refused` says that this upstream has turned it down."""
    takes_advisor = provider.capabilities.advisor and not refused
    settings = table.config.advisor
    is_offered = settings.undeclared and _invites_offer(draft) and _is_shadowed(draft, table, scope, provider)
    if is_offered and (allowed := allowance(draft, _UNDECLARED, settings)):
        _shadow(draft, [], offer=True)
        return Ruling(ADVISOR_OFFERED, False, False, allowed)
    if not (draft.traits | draft.preamble_traits) & m.ADVISOR:
        if not takes_advisor:
            _drop_beta(draft)
        return Ruling(None, takes_advisor, is_declared=False)
    declarations = [tool for tool in draft.declared_tools() if tool.traits & m.ADVISOR]
    if declarations and _is_shadowed(draft, table, scope, provider):
        allowed = allowance(draft, declarations[-1], settings)
        _shadow(draft, declarations, offer=allowed is not None)
        return Ruling(ADVISOR_SHADOWED, False, True, allowed)
    if not takes_advisor:
        _withhold(draft, declarations)
        return Ruling(ADVISOR_UNSUPPORTED, False, bool(declarations))
    for tool in declarations:
        if not scope.allows_model(tool.model and table.without_prefix(tool.model)):
            if lane == "native":
                named = f'the Advisor model "{tool.model[:100]}"' if tool.model else "an Advisor that names no model"
                raise ApiError(403, f'The key "{scope.name}" may not use {named}.', code=ADVISOR_OUTSIDE_SCOPE)
            _withhold(draft, declarations)
            return Ruling(ADVISOR_OUTSIDE_SCOPE, False, True)
    if any(tool.model and table.without_prefix(tool.model) != tool.model for tool in declarations):
        _strip_prefixes(draft, table)
    trimmed = lane == "translated" and _keep_documented(draft)
    return Ruling(ADVISOR_FORWARDED if declarations else None, True, bool(declarations), trimmed=trimmed)


def _has_own_function(draft: Draft) -> bool:
    return any(tool.name == advisor_shape.NAME and not tool.traits & m.ADVISOR for tool in draft.declared_tools())


def _invites_offer(draft: Draft) -> bool:
    """Whether this is an agent's own turn with no Advisor declared. Titles, hooks and extractions need no advice."""
    if draft.envelope.is_extraction or any(tool.traits & m.ADVISOR for tool in draft.declared_tools()):
        return False
    return any(tool.type.startswith(_CLIENT_TOOL_TYPES) for tool in draft.tools)


def _is_shadowed(draft: Draft, table: RoutingTable, scope: Scope, provider: Provider) -> bool:
    if table.advisor is None or (table.config.advisor.mode == "fallback" and provider.capabilities.advisor):
        return False
    # A thread's history is upstream, where the proxy can neither read it nor rewrite its own pairs.
    return (
        not draft.envelope.has_thread and not _has_own_function(draft) and any(map(scope.allows, table.advisor.targets))
    )


def _drop_beta(draft: Draft) -> None:
    draft.betas = tuple(beta for beta in draft.betas if not advisor_shape.is_beta(beta))


def _withhold(draft: Draft, declarations: list[Tool]) -> None:
    names = _remove_history(draft, declarations, spare=lambda _: False)
    if draft.envelope.forced_tool in names:
        release_tool_choice(draft)
    if remove_tools(draft, m.ADVISOR):
        keep_one_tool_loaded(draft)


def _shadow(draft: Draft, declarations: list[Tool], *, offer: bool) -> None:
    def is_own_result(block: Block) -> bool:
        return bool(
            block.traits & m.SERVER_RESULT and not block.traits & m.MALFORMED
        ) and signatures.is_consultation_id(block.id)

    names = _remove_history(draft, declarations, spare=is_own_result)
    unfold_consultations(draft)
    if offer:
        draft.set_tools([*(raw for _, raw in draft.open_tools()), FUNCTION])
    elif draft.envelope.forced_tool in names:
        release_tool_choice(draft)
    remove_tools(draft, m.ADVISOR)


def _remove_history(draft: Draft, declarations: list[Tool], spare: Callable[[Block], bool]) -> set[str]:
    """Remove the beta, and the Advisor from the messages; return the names that it went by."""
    names = {tool.name for tool in declarations} | (set() if _has_own_function(draft) else {advisor_shape.NAME})
    places = (
        place
        for place, block in draft.find(m.ADVISOR | m.REFERENCES)
        if (block.traits & m.ADVISOR and not spare(block)) or (block.traits & m.REFERENCES and block.name in names)
    )
    remove_blocks(draft, places)
    _drop_beta(draft)
    return names


def release_tool_choice(draft: Draft) -> None:
    """Let the model choose. Any other setting in `tool_choice` stays."""
    if choice := draft.member("tool_choice"):
        has_settings = fields(choice).keys() - {"type", "name"}
        draft.set_member("tool_choice", edit_object(choice, type=b'"auto"', name=None) if has_settings else None)


def _strip_prefixes(draft: Draft, table: RoutingTable) -> None:
    def stripped(raw: bytes) -> bytes:
        model = read_tool(raw).model
        return edit_object(raw, model=encode(table.without_prefix(model))) if model else raw

    if draft.preamble_traits & m.ADVISOR:
        draft.set_tools([stripped(raw) if tool.model else raw for tool, raw in draft.open_tools()])
    edit_definitions(draft, m.ADVISOR, stripped)


def _keep_documented(draft: Draft) -> bool:
    """Trim pairs to their documented form, since this provider could refuse what another one added."""
    removed = draft.traits & m.UNKNOWN_VARIANT and remove_pairs(draft, lambda pair: pair.traits & m.UNKNOWN_VARIANT)
    places = [place for place, block in draft.find(m.PADDED) if not block.traits & m.MALFORMED]
    edits = {place: [_trimmed(block)] for place, block in draft.open_places(places).items()}
    edit_blocks(draft, edits)
    return bool(removed or edits)


def _trimmed(block: Block) -> Block:
    if block.traits & m.SERVER_CALL:
        return edit_block(block, **dict.fromkeys(fields(block.raw).keys() - advisor_shape.CALL_FIELDS))
    content = field(block.raw, "content")
    content = edit_object(content, **dict.fromkeys(fields(content).keys() - advisor_shape.content_fields(block.name)))
    return edit_block(block, content=content, **dict.fromkeys(fields(block.raw).keys() - advisor_shape.RESULT_FIELDS))
