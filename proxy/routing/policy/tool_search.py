"""Tool search for upstreams that have it (`inject`), and its undoing for those that do not (`expand`)."""

from functools import cache

from proxy.config.schema import Server
from proxy.messages.estimate import estimate_tokens
from proxy.messages.outline import advisor_shape
from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_tool
from proxy.messages.outline.draft import Draft, edit_block, marker_of, text_block, with_marker_of
from proxy.messages.outline.model import Block, Tool
from proxy.messages.repairs.references import found_by_orphans, referenced_name
from proxy.messages.repairs.removal import edit_blocks, without_items
from proxy.messages.wire.splice import edit_array, edit_object, encode, field, items
from proxy.messages.wire.text import read_object

_SEARCH_TOOL = encode({"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"})


@cache
def _folded(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(name.casefold() for name in (*names, advisor_shape.NAME))


def mishandles_search(user_agent: bytes) -> bool:
    """The Vercel AI SDK reports a search that it did not declare as a call to an unavailable tool."""
    return b"ai-sdk/" in user_agent


def inject(draft: Draft, settings: Server) -> bool:
    """Add tool search. The edit does not depend on the messages, so every turn of a conversation gets the same."""
    if draft.preamble_traits & m.SEARCH:
        return False
    if draft.preamble_traits & m.SEARCHABLE and not _defers_only_our_finds(draft):
        return False
    envelope = draft.envelope
    is_as_sent = draft.tools is envelope.tools
    # Turns share their envelope, and editing 25 tools afresh is half of the time it takes to plan one.
    if is_as_sent and envelope.injection is not None and envelope.injection[0] == settings.tool_search_core:
        draft.reuse_tools(*envelope.injection[1:])
        return True
    core, forced = _folded(settings.tool_search_core), envelope.forced_tool
    defers = [
        tool.type == "custom" and tool.name.casefold() not in core and tool.name != forced for tool in draft.tools
    ]
    if envelope.has_thread or not any(defers) or (envelope.is_extraction and _must_call_any(draft)):
        return False
    raws = []
    search_tool = _SEARCH_TOOL
    for (tool, raw), defer in zip(draft.open_tools(), defers, strict=True):
        if defer and tool.ttl:
            search_tool = edit_object(_SEARCH_TOOL, cache_control=marker_of(raw))
            raw = edit_object(raw, cache_control=None)
        raws.append(edit_object(raw, defer_loading=b"true") if defer else raw)
    draft.set_tools([*raws, search_tool])
    if is_as_sent:
        envelope.injection = settings.tool_search_core, draft.member("tools"), draft.tools
    return True


def deferred_tokens(draft: Draft) -> int:
    """An estimate of the definitions that `inject` kept out of the prompt. The client's own deferrals are left out."""
    own = {tool.name for tool in draft.envelope.tools if tool.traits & m.DEFERRED}
    sizes = (len(raw) for tool, raw in draft.open_tools() if tool.traits & m.DEFERRED and tool.name not in own)
    return estimate_tokens(sum(sizes))


def _must_call_any(draft: Draft) -> bool:
    """Whether the model must call one of the tools. It then has to see them all, or it would pick a wrong one."""
    return (read_object(draft.member("tool_choice")) or {}).get("type") == "any"


def _defers_only_our_finds(draft: Draft) -> bool:
    """Whether the client only echoes what an injected search found, and so has no tool search of its own."""
    found = found_by_orphans(draft)
    return bool(found) and all(tool.name in found for tool in draft.tools if tool.traits & m.SEARCHABLE)


def expand(draft: Draft) -> bool:
    if not (draft.traits | draft.preamble_traits) & (m.SEARCH | m.DEFERRED | m.REFERENCES | m.DEFINITION):
        return False
    # By name, so that a later definition replaces an earlier one in its place.
    declared = [(tool, raw) for tool, raw in draft.open_tools() if not tool.traits & m.DUPLICATE]
    known = {tool.name or f"#{index}": (tool, raw) for index, (tool, raw) in enumerate(declared)}
    blocks = draft.open_found(m.SEARCH | m.REFERENCES | m.DEFINITION)
    wanted = {block.name for _, block in draft.find(m.CALL)} | {draft.envelope.forced_tool or ""}
    withdrawn: set[str] = set()
    for block in blocks.values():
        if block.definition is not None:
            raw = field(field(block.raw, "tool"), "definition")
            known[block.name] = read_tool(raw), raw
        names = block.references or (block.name,)
        wanted.update(names)
        (withdrawn.update if block.type == "tool_removal" else withdrawn.difference_update)(names)
    tools = list(known.values())
    loads_all = any(tool.traits & m.SEARCH for tool, _ in tools) and "toolsearch" not in map(str.casefold, known)

    def is_left_out(tool: Tool) -> bool:
        is_unloaded = tool.traits & m.DEFERRED and not loads_all and tool.name not in wanted
        return bool(tool.traits & (m.SEARCH | m.REFERENCES) or is_unloaded or tool.name in withdrawn)

    if tools:
        plain = [_undeferred(tool, raw) for tool, raw in tools]
        draft.set_tools(without_items(plain, {index for index, (tool, _) in enumerate(tools) if is_left_out(tool)}))
    edit_blocks(draft, {place: _as_text(block) for place, block in blocks.items()})
    return True


def _undeferred(tool: Tool, raw: bytes) -> tuple[Tool, bytes]:
    if not tool.traits & m.DEFERRED and b'"defer_loading"' not in raw:
        return tool, raw
    raw = edit_object(raw, defer_loading=None)
    return read_tool(raw), raw


def _as_text(block: Block) -> list[Block]:
    if block.traits & m.SERVER_CALL:
        return []
    if block.traits & m.RESULT:
        content = field(block.raw, "content")
        parts = [
            part if (name := referenced_name(part)) is None else text_block(f"Tool loaded: {name}").raw
            for part in items(content)
        ]
        return [edit_block(block, content=edit_array(content, parts))]
    if block.traits & m.SERVER_RESULT:
        text = f"Tools found: {', '.join(block.references) or 'none'}"
    else:
        text = f"Tool {'removed' if block.type == 'tool_removal' else 'loaded'}: {block.name}"
    return [with_marker_of(block, text_block(text))]
