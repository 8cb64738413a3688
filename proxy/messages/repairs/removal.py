"""Replaces and removes blocks and tools, and keeps what is left acceptable. Every rule and policy removes through here.

A removed block's cache marker moves to the nearest earlier block that can carry one. An emptied message goes. A
constant text stands in where removal would leave a shape that the API refuses.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_block
from proxy.messages.outline.draft import Draft, edit_block, marker_of, new_message, text_block
from proxy.messages.outline.model import Block, Message, Place, Tool
from proxy.messages.wire.splice import edit_array, edit_object, field, items

STAND_IN = text_block("(omitted)")

Edits = Mapping[Place, Sequence[Block]]


class _MarkerMover:
    """Moves markers to earlier blocks. Each search stops where the last began, since a marker is already there."""

    def __init__(self, draft: Draft, earlier: list[Message]) -> None:
        self._draft, self._earlier, self._searched = draft, earlier, 0

    def move_back(self, removed: Block, blocks: list[Block], searched: int) -> None:
        """Move a marker back. `blocks` precede it in its message, and the first `searched` need no second look."""
        if (number := last_carrier(blocks, searched)) is not None:
            if not blocks[number].ttl:
                blocks[number] = edit_block(blocks[number], cache_control=marker_of(removed.raw))
        else:
            self._move_to_earlier_message(removed)
        self._searched = len(self._earlier)

    def _move_to_earlier_message(self, removed: Block) -> None:
        for index in range(len(self._earlier) - 1, self._searched - 1, -1):
            message = self._earlier[index]
            if not message.is_transient and (number := last_carrier(message.blocks)) is not None:
                if not message.blocks[number].ttl:
                    opened = self._draft.open(message)
                    opened[number] = edit_block(opened[number], cache_control=marker_of(removed.raw))
                    self._earlier[index] = self._draft.rebuild(message, opened)
                return


def remove_blocks(draft: Draft, places: Iterable[Place]) -> int:
    edits: Edits = dict.fromkeys(places, ())
    edit_blocks(draft, edits)
    return len(edits)


def edit_blocks(draft: Draft, edits: Edits, *, empty: Collection[int] = (), moving: bool = False) -> None:
    """Replace the block at each place with opened blocks, or with none. `empty` names blockless messages to remove.

    With `moving`, a removed block is inserted elsewhere by the same edits, and takes its marker along.
    """
    if not edits and not empty:
        return
    touched: dict[int, dict[int, Sequence[Block]]] = defaultdict(dict, {index: {} for index in empty})
    for (index, number), blocks in edits.items():
        touched[index][number] = blocks
    kept: list[Message] = []
    mover = _MarkerMover(draft, kept)
    last: Message | None = None  # of those kept that belong to a turn
    disturbed = False
    for index, message in enumerate(draft.messages):
        if index in touched:
            blocks = _edit_content(draft.open(message), touched[index], None if moving else mover)
            if not blocks and not _must_stay(message, last, _next_turn(draft.messages, index)):
                disturbed = True
                continue
            message = draft.rebuild(message, blocks or [STAND_IN])
        if not message.is_setting:
            if disturbed and message.role == "system" and not may_precede_system(last):
                kept.append(new_message("user", [STAND_IN]))
            disturbed, last = index in touched, message
        kept.append(message)
    draft.set_messages(kept)


def parts_of(result: Block) -> list[Block]:
    """The parts of an opened result whose content is a list."""
    return list(map(read_block, items(field(result.raw, "content"))))


def edit_parts(result: Block, parts: Iterable[Block]) -> Block:
    return edit_block(result, content=edit_array(field(result.raw, "content"), [part.raw for part in parts]))


def edit_attachments(draft: Draft, holders: Mapping[Place, Block], edit: Callable[[Block], Block]) -> int:
    """Apply `edit` to each opened block, or to its parts if it is a result. Returns how many blocks changed."""
    edits = {}
    for place, block in holders.items():
        edited = edit_parts(block, map(edit, parts_of(block))) if block.traits & m.RESULT else edit(block)
        if edited.raw != block.raw:
            edits[place] = [edited]
    edit_blocks(draft, edits)
    return len(edits)


def edit_definitions(draft: Draft, traits: int, edit: Callable[[bytes], bytes]) -> int:
    """Apply `edit` to each tool that a message defines, if it has any of these traits. Returns how many changed."""
    edits = {}
    places = [place for place, block in draft.find(m.DEFINITION) if block.traits & traits]
    for place, block in draft.open_places(places).items():
        change = field(block.raw, "tool")
        if (edited := edit(old := field(change, "definition"))) != old:
            edits[place] = [edit_block(block, tool=edit_object(change, definition=edited))]
    edit_blocks(draft, edits)
    return len(edits)


def may_precede_system(message: Message | None) -> bool:
    if message is None:
        return False
    return message.role != "assistant" or _ends_on(message, m.SERVER_RESULT)


def _edit_content(
    opened: Sequence[Block], edits: Mapping[int, Sequence[Block]], mover: _MarkerMover | None
) -> list[Block]:
    blocks: list[Block] = []
    gap = False
    searched = 0
    for number, block in enumerate(opened):
        replacement = edits.get(number, (block,))
        if not replacement:
            gap = True
            if block.ttl and mover is not None:
                mover.move_back(block, blocks, searched)
                searched = len(blocks)
            continue
        if gap and blocks and blocks[-1].traits & replacement[0].traits & m.THINKING:
            blocks.append(STAND_IN)
        gap = False
        blocks += replacement
    if gap and blocks and blocks[-1].traits & m.THINKING:
        blocks.append(STAND_IN)
    return blocks


def _must_stay(emptied: Message, before: Message | None, after: Message | None) -> bool:
    if emptied.role == "system":
        return emptied.has_output_config
    is_continued = after is not None and after.role == emptied.role
    if emptied.role == "user":
        # This turn needed a stand-in when it was the last one, so it must keep it, or the cached prefix would change.
        is_continued = is_continued and after is not None and after.origin <= emptied.origin + 1
        return not is_continued and (before is None or before.role != "user")
    if is_continued or after is None:  # at the end, a stand-in would be a prefill
        return False
    return before is not None and (before.role == "system" or _ends_on(before, m.THINKING))


def _ends_on(message: Message, trait: int) -> bool:
    return bool(message.blocks and message.blocks[-1].traits & trait)


def _next_turn(messages: Sequence[Message], index: int) -> Message | None:
    return next((messages[n] for n in range(index + 1, len(messages)) if not messages[n].is_setting), None)


def last_carrier(blocks: Sequence[Block], start: int = 0) -> int | None:
    """The index of the last block that can carry a cache marker."""
    for number in range(len(blocks) - 1, start - 1, -1):
        block = blocks[number]
        is_blank_text = block.type == "text" and block.traits & m.BLANK
        if not (block.traits & m.THINKING or is_blank_text or block.type == "fallback"):
            return number
    return None


def without_items(entries: Iterable[tuple[Tool | Block, bytes]], doomed: Collection[int]) -> list[bytes]:
    """Tools or system blocks, but for those at these indexes. A marker moves to the nearest earlier loaded one."""
    kept: list[bytes] = []
    carrier: int | None = None  # This is the kept entry that can take a marker, unless it has one already.
    for index, (entry, raw) in enumerate(entries):
        if index not in doomed:
            if not entry.traits & m.DEFERRED:
                carrier = None if entry.ttl else len(kept)
            kept.append(raw)
        elif entry.ttl and carrier is not None:
            kept[carrier] = edit_object(kept[carrier], cache_control=marker_of(raw))
            carrier = None
    return kept


def remove_tools(draft: Draft, traits: int) -> int:
    """Remove from `tools` every entry with any of these traits."""
    doomed = {index for index, tool in enumerate(draft.tools) if tool.traits & traits}
    if doomed:
        draft.set_tools(without_items(draft.open_tools(), doomed))
    return len(doomed)


def keep_one_tool_loaded(draft: Draft) -> None:
    """Load a deferred tool if a removal took the only loaded one, since the API needs at least one."""
    if draft.tools and all(tool.traits & m.DEFERRED for tool in draft.tools):
        draft.set_tools([edit_object(raw, defer_loading=None) for _, raw in draft.open_tools()])
