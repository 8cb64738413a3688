"""Mends server tool calls and results that do not pair up. Advice is kept wherever it can be."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

import msgspec

from proxy.messages.outline import advisor_shape
from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft, edit_block, new_block, text_block, with_marker_of
from proxy.messages.outline.model import Block, Message, Place, Tool
from proxy.messages.repairs.removal import edit_blocks
from proxy.messages.repairs.server_pairs import Pair, calls_waiting, remove_pairs, server_pairs
from proxy.messages.wire.splice import encode, field

_LONGEST_PATTERN = 200


def remove_malformed_advice(draft: Draft) -> int:
    return remove_pairs(draft, lambda pair: pair.traits & m.MALFORMED)


def add_advisor_beta(draft: Draft) -> int:
    if any(map(advisor_shape.is_beta, draft.betas)):
        return 0
    draft.betas += (advisor_shape.BETA,)
    return 1


def remove_server_orphans(draft: Draft) -> int:
    has_advisor = any(tool.traits & m.ADVISOR for tool in draft.declared_tools())

    def is_orphan(pair: Pair) -> bool:
        if pair.traits & m.SERVER_CALL and pair.result is None and pair.block.type != "server_tool_use":
            return False  # a kind of call that is not known here
        if pair.fell_back and pair.result is None:
            return not draft.keeps_fallen_calls
        if pair.is_pending:
            return bool(pair.traits & m.ADVISOR) and not has_advisor
        if pair.traits & m.ADVISOR and pair.result is not None:
            return False  # the Advisor's own rules keep these
        return pair.call is None or pair.interrupted

    return remove_pairs(draft, is_orphan)


def remove_foreign_server_calls(draft: Draft) -> int:
    return remove_pairs(draft, lambda pair: pair.traits & m.ODD_ID)


def restore_advisor_calls(draft: Draft) -> int:
    pairs = server_pairs(draft.messages)
    seen: Counter[str] = Counter()
    orphans: dict[Place, int] = {}
    for pair in pairs:
        if pair.result is not None and pair.call is None and pair.traits & m.ADVISOR:
            orphans[pair.result] = seen[pair.block.id]
        seen[pair.block.id] += 1
    edits: dict[Place, list[Block]] = {}
    for place, result in draft.open_places(orphans).items():
        if draft.messages[place[0]].role != "assistant":
            edits[place] = _advice_as_text(result)
            continue
        if repeats := orphans[place]:
            result = edit_block(result, tool_use_id=encode(f"{result.id}_repeat{repeats}"))
        edits[place] = [new_block(advisor_shape.call_block(result.id)), result]
    edit_blocks(draft, edits)
    return len(edits)


def restore_search_calls(draft: Draft) -> int:
    """Put back a search's lost call. Removing its result would unload the tools that it found, on every turn."""
    tool = next((tool for tool in draft.declared_tools() if tool.traits & m.SEARCH), None)
    if tool is None:
        return 0
    seen: set[str] = set()
    places: list[Place] = []
    for pair in server_pairs(draft.messages):
        is_orphan = pair.call is None and pair.traits & m.SEARCH and pair.block.id not in seen
        if is_orphan and pair.result and draft.messages[pair.result[0]].role == "assistant":
            places += [pair.result] if advisor_shape.is_server_id(pair.block.id) else []
        seen.add(pair.block.id)
    edits = {place: [_search_call(tool, result), result] for place, result in draft.open_places(places).items()}
    edit_blocks(draft, edits)
    return len(edits)


def _search_call(tool: Tool, result: Block) -> Block:
    """Make a call for a search result. The real query is lost, so this one asks for what was found."""
    key, joint = ("query", " ") if "bm25" in tool.name else ("pattern", "|")
    asked = joint.join(result.references)[:_LONGEST_PATTERN] or "tools"
    return new_block({"type": "server_tool_use", "id": result.id, "name": tool.name, "input": {key: asked}})


def _advice_as_text(result: Block) -> list[Block]:
    """Turn advice into text, for a result outside an assistant message, where no pair can stand."""
    if result.name != "advisor_result":
        return []
    advice = msgspec.json.decode(field(field(result.raw, "content"), "text"))
    return [with_marker_of(result, text_block(f"Advice from the advisor:\n{advice}"))]


def rejoin_split_advice(draft: Draft) -> int:
    pairs = server_pairs(draft.messages)
    splits = _advisor_splits(pairs)
    if not splits:
        return 0
    _move_intruders(draft, pairs, splits)
    if remaining := _advisor_splits(server_pairs(draft.messages)):
        opened = draft.open_places([place for split in remaining for place in split])
        edits: dict[Place, Sequence[Block]] = {call: () for call, _ in remaining}
        edits |= {result: (opened[call], opened[result]) for call, result in remaining}
        edit_blocks(draft, edits, moving=True)
    return 2 * len(splits)


def _advisor_splits(pairs: Sequence[Pair]) -> list[tuple[Place, Place]]:
    return [(p.call, p.result) for p in pairs if p.call and p.result and p.interrupted and p.traits & m.ADVISOR]


def _move_intruders(draft: Draft, pairs: Sequence[Pair], splits: Sequence[tuple[Place, Place]]) -> None:
    messages = draft.messages
    landings = _next_landings(messages, pairs)
    runs = groupby(range(len(messages)), lambda index: messages[index].role == "assistant")
    turns = [list(run) for is_assistant, run in runs if not is_assistant]
    starts = [turn[0] for turn in turns]
    intruders: dict[int, int | None] = {}  # where each goes, by its number in `turns`
    for (call_index, _), (result_index, _) in splits:
        number = bisect(starts, call_index)
        if bisect(starts, result_index) == number + 1:  # no other turn lies between
            intruders[number] = landings[result_index]
    destinations = {
        index: landing
        for number, landing in intruders.items()
        if landing is not None and all(_is_plain_user(messages[index]) for index in turns[number])
        for index in turns[number]
    }
    if not destinations:
        return
    arrivals: dict[int, list[Block]] = defaultdict(list)
    groups: list[tuple[Message, list[Block] | None]] = []
    for index, message in enumerate(messages):
        if index in destinations:
            arrivals[destinations[index]] += draft.open(message)
        elif index - 1 in destinations:
            first, joined = groups[-1]
            joined = draft.open(first) if joined is None else joined
            joined += draft.open(message)
            groups[-1] = first, joined
        elif index in arrivals:
            blocks = draft.open(message)
            behind = max((number + 1 for number, block in enumerate(blocks) if block.traits & m.RESULT), default=0)
            groups.append((message, [*blocks[:behind], *arrivals[index], *blocks[behind:]]))
        else:
            groups.append((message, None))
    draft.set_messages([message if blocks is None else draft.rebuild(message, blocks) for message, blocks in groups])


def _is_plain_user(message: Message) -> bool:
    return message.role == "user" and not message.traits & m.RESULT


def _next_landings(messages: Sequence[Message], pairs: Sequence[Pair]) -> list[int | None]:
    """For each message, where the results end in the next user turn that leaves no server call pending."""
    waiting = calls_waiting(messages, pairs)
    landings: list[int | None] = [None] * len(messages)
    landing: int | None = None
    turn_has_results = False
    for index in range(len(messages) - 1, -1, -1):
        message = messages[index]
        if message.role == "assistant":
            turn_has_results = False
        elif message.role == "user" and not waiting[index] and not turn_has_results:
            landing, turn_has_results = index, bool(message.traits & m.RESULT)
        landings[index] = landing
    return landings
