"""Mends references to tools that the request does not have."""

from collections.abc import Callable

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_block
from proxy.messages.outline.draft import Draft, edit_block
from proxy.messages.outline.model import Block, Place
from proxy.messages.repairs.removal import edit_blocks, remove_tools
from proxy.messages.repairs.server_pairs import remove_pairs, server_pairs
from proxy.messages.wire.splice import edit_array, edit_object, encode, field, items
from proxy.messages.wire.text import read_object

_NO_TOOLS_LEFT = encode([{"type": "text", "text": "The tools found here are no longer available."}])


def dead_name_test(draft: Draft) -> Callable[[str], bool]:
    """Tells whether a name is surely absent."""
    tools = draft.declared_tools()
    live = {tool.name for tool in tools if not tool.traits & m.REFERENCES}
    if draft.envelope.has_mcp_servers or draft.traits & m.HIDDEN_TOOLS or any(t.traits & m.HIDDEN_TOOLS for t in tools):
        return lambda name: _is_search_tool(name) and name not in live
    return lambda name: name not in live


def _is_search_tool(name: str) -> bool:
    return name.startswith("tool_search_tool_")


def remove_stale_searches(draft: Draft) -> int:
    can_search = any(tool.traits & m.SEARCH for tool in draft.declared_tools())
    is_dead = dead_name_test(draft)

    def is_stale(block: Block) -> bool:
        return block.type == "tool_search_tool_result" and (not can_search or any(map(is_dead, block.references)))

    if not any(is_stale(block) for _, block in draft.find(m.SEARCH)):
        return 0
    # The tools that those searches found must be loaded, since no search is left to do it.
    if not can_search and (found := found_by_orphans(draft)):
        tools = [(raw, tool.traits & m.DEFERRED and tool.name in found) for tool, raw in draft.open_tools()]
        if any(is_stranded for _, is_stranded in tools):
            draft.set_tools(
                [edit_object(raw, defer_loading=None) if is_stranded else raw for raw, is_stranded in tools]
            )
    return remove_pairs(draft, lambda pair: is_stale(pair.block))


def found_by_orphans(draft: Draft) -> set[str]:
    """Tools named by search results that have no call. pydantic-ai replays them so, and marks those tools deferred."""
    if not draft.traits & m.LOOSE:
        return set()
    orphans = (pair.block for pair in server_pairs(draft.messages) if pair.call is None)
    return {name for result in orphans for name in result.references}


def remove_dead_references(draft: Draft) -> int:
    return remove_tools(draft, m.REFERENCES) + _remove_references(draft, dead_name_test(draft))


def remove_references_to_search(draft: Draft) -> int:
    """Remove references to the search tool itself. Most hosts take them, so this waits for a refusal."""
    edits = {}
    places = [place for place, block in draft.find(m.SEARCH) if any(map(_is_search_tool, block.references))]
    for place, result in draft.open_places(places).items():
        content = field(result.raw, "content")
        found = field(content, "tool_references")
        kept = [raw for raw, name in zip(items(found), result.references, strict=True) if not _is_search_tool(name)]
        edits[place] = [edit_block(result, content=edit_object(content, tool_references=edit_array(found, kept)))]
    edit_blocks(draft, edits)
    return len(edits) + _remove_references(draft, _is_search_tool)


def _remove_references(draft: Draft, is_dead: Callable[[str], bool]) -> int:
    places = [
        place
        for place, block in draft.find(m.REFERENCES)
        if block.traits & m.MIXED or any(map(is_dead, block.references))
    ]
    edits: dict[Place, list[Block]] = {
        place: _without_dead_references(block, is_dead) if block.traits & m.RESULT else []
        for place, block in draft.open_places(places).items()
    }
    edit_blocks(draft, edits)
    return len(edits)


def referenced_name(part: bytes) -> str | None:
    value = read_object(part) or {}
    return str(value.get("tool_name", "")) if value.get("type") == "tool_reference" else None


def _without_dead_references(result: Block, is_dead: Callable[[str], bool]) -> list[Block]:
    content = field(result.raw, "content")
    parts = [(part, referenced_name(part)) for part in items(content)]
    live = [part for part, name in parts if name is not None and not is_dead(name)]
    other = [part for part, name in parts if name is None]
    if not live:
        return [edit_block(result, content=edit_array(content, other) if other else _NO_TOOLS_LEFT)]
    # The API refuses references beside other content, so that content follows the result.
    return [edit_block(result, content=edit_array(content, live)), *map(read_block, other)]
