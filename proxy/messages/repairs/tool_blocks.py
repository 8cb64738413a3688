"""Mends what a client tool's call or result holds. Their pairing is left to `client_tools`."""

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import LONGEST_CALL_NAME
from proxy.messages.outline.draft import Draft, edit_block, text_block, with_marker_of
from proxy.messages.outline.model import Block, Place
from proxy.messages.repairs.content import EMPTY_ERROR
from proxy.messages.repairs.references import referenced_name
from proxy.messages.repairs.removal import edit_blocks, edit_parts, parts_of
from proxy.messages.repairs.server_pairs import calls_waiting, server_pairs
from proxy.messages.wire.splice import encode, field
from proxy.messages.wire.text import read_object

_MOVABLE = ("image", "document", "search_result")


def shorten_call_names(draft: Draft) -> int:
    opened = draft.open_found(m.LONG_NAME)
    edits = {place: [edit_block(call, name=encode(call.name[:LONGEST_CALL_NAME]))] for place, call in opened.items()}
    edit_blocks(draft, edits)
    return len(edits)


def wrap_call_inputs(draft: Draft) -> int:
    edits = {}
    for place, call in draft.open_found(m.ODD_INPUT).items():
        value = field(call.raw, "input")
        edits[place] = [edit_block(call, input=b"{}" if value in (b"", b"null") else b'{"input":%b}' % value)]
    edit_blocks(draft, edits)
    return len(edits)


def keep_errors_textual(draft: Draft) -> int:
    """An error result's images and documents follow the results, unless that would end a server call's turn."""
    waiting = calls_waiting(draft.messages, [p for p in server_pairs(draft.messages) if not p.interrupted])
    places = [place for place, _ in draft.find(m.ODD_ERROR)]
    last_result = {index: (index, number) for (index, number), _ in draft.find(m.RESULT)}
    opened = draft.open_places([*places, *(last_result[index] for index, _ in places)])
    edits = {place: [block] for place, block in opened.items()}
    for place in places:
        kept: list[Block] = []
        for part in parts_of(opened[place]):
            if part.type in _MOVABLE and not waiting[place[0]]:
                edits[last_result[place[0]]].append(part)
            else:
                kept.append(part if part.type == "text" else part_as_text(part))
        edits[place][0] = edit_parts(opened[place], kept) if kept else edit_block(opened[place], content=EMPTY_ERROR)
    edit_blocks(draft, edits)
    return len(places)


def part_as_text(part: Block) -> Block:
    """What stands for a part of a result in a place that does not take its kind."""
    if part.type == "tool_reference":
        text = f"Tool found: {referenced_name(part.raw)}"
    elif part.type == "browser_state":
        text = encode(read_object(edit_block(part, cache_control=None).raw), order="sorted").decode()
    else:
        text = f"({part.type} omitted)"
    return with_marker_of(part, text_block(text))


def echo_toolsets(draft: Draft) -> int:
    """A result names the toolset that its call names, and none if that names none."""
    calls: dict[str, str] = {}
    wanted: dict[Place, str] = {}
    for place, block in draft.find(m.CALL | m.RESULT):
        if block.traits & m.CALL:
            calls[block.id] = block.toolset
        elif calls.get(block.id, block.toolset) != block.toolset:
            wanted[place] = calls[block.id]
    edits = {
        place: [edit_block(result, toolset_name=encode(wanted[place]) if wanted[place] else None)]
        for place, result in draft.open_places(wanted).items()
    }
    edit_blocks(draft, edits)
    return len(edits)
