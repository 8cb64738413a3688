"""Removes content that the API refuses in itself: empty text, and thinking that it cannot verify."""

from itertools import pairwise, takewhile

from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft, edit_block
from proxy.messages.outline.model import Block, Place
from proxy.messages.repairs.removal import STAND_IN, edit_blocks, edit_parts, parts_of, remove_blocks, without_items
from proxy.messages.wire.splice import edit_array, encode, items

EMPTY_ERROR = encode("The tool failed without a message.")


def remove_thinking(draft: Draft, traits: int) -> int:
    return remove_blocks(draft, (place for place, _ in draft.find(traits)))


def remove_trailing_thinking(draft: Draft) -> int:
    """Remove the thinking that a request ends on. Text behind it would be a prefill, which newer models refuse."""
    places: list[Place] = []
    for index in () if draft.resumes else range(len(draft.messages) - 1, -1, -1):
        message = draft.messages[index]
        if message.role != "assistant" and not message.is_setting:
            break
        run = sum(1 for _ in takewhile(lambda block: block.traits & m.THINKING, reversed(message.blocks)))
        places += [(index, number) for number in range(len(message.blocks) - run, len(message.blocks))]
        if run < len(message.blocks):
            break
    return remove_blocks(draft, places) if places else 0


def end_turns_on_text(draft: Draft) -> int:
    """Put text behind thinking that ends an earlier turn. Some hosts take such a turn, so this waits for a refusal."""
    spoken = [(index, message) for index, message in enumerate(draft.messages) if message.blocks]
    places = [
        (index, len(message.blocks) - 1)
        for (index, message), (_, after) in pairwise(spoken)
        if message.role == "assistant" and after.role != "assistant" and message.blocks[-1].traits & m.THINKING
    ]
    edit_blocks(draft, {place: [block, STAND_IN] for place, block in draft.open_places(places).items()})
    return len(places)


def remove_empty_content(draft: Draft) -> int:
    places: list[Place] = []
    empty: list[int] = []
    for index, message in enumerate(draft.messages):
        if not message.traits & m.EMPTY or message.is_setting:
            continue
        if not message.blocks:
            if message.role != "assistant" or index < len(draft.messages) - 1:
                empty.append(index)
            continue
        all_blank = all(block.type == "text" and block.traits & m.BLANK for block in message.blocks)
        places += [
            (index, number) for number, block in enumerate(message.blocks) if all_blank or block.traits & m.EMPTY
        ]
    edits = {
        place: [edit_block(block, content=EMPTY_ERROR)] if block.traits & m.RESULT else []
        for place, block in draft.open_places(places).items()
    }
    edit_blocks(draft, edits, empty=empty)
    return len(edits) + len(empty) + remove_system_text(draft, m.EMPTY)


def remove_blank_text(draft: Draft) -> int:
    """Remove all blank text. The API often accepts it beside other content, so this waits for a refusal."""
    edits = {
        place: [_without_blank_parts(block)] if block.traits & m.RESULT else []
        for place, block in draft.open_found(m.BLANK).items()
    }
    edit_blocks(draft, edits)
    return len(edits) + remove_system_text(draft, m.BLANK)


def _without_blank_parts(result: Block) -> Block:
    return edit_parts(result, (part for part in parts_of(result) if not part.traits & m.BLANK))


def remove_system_text(draft: Draft, trait: int) -> int:
    doomed = {index for index, block in enumerate(draft.system) if block.traits & trait}
    if doomed:
        source = draft.member("system")
        kept = without_items(zip(draft.system, items(source), strict=True), doomed)
        draft.set_member("system", edit_array(source, kept) if kept else None)
    return len(doomed)
