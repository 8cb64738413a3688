"""Mends client tool calls and results: their ids, their order, and halves that are missing."""

import hashlib
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_block
from proxy.messages.outline.draft import Draft, edit_block, new_block, new_message, text_block, with_marker_of
from proxy.messages.outline.model import Block, Message, Place
from proxy.messages.repairs.references import referenced_name
from proxy.messages.repairs.removal import edit_blocks
from proxy.messages.repairs.tool_blocks import part_as_text
from proxy.messages.wire import splice

_ILLEGAL = re.compile(r"[^a-zA-Z0-9_-]")
# Without this label, a tool's output would read as the user's own words.
_ORPHAN_LABEL = text_block("Output of an earlier tool call:")


@dataclass(slots=True)
class _Round:
    """An assistant turn's calls, and the messages up to the next assistant turn."""

    calls: dict[str, Block] = field(default_factory=dict)  # those that need a result, by id
    replies: list[int] = field(default_factory=list)
    results: dict[str, Place] = field(default_factory=dict)  # the valid ones, in order
    orphans: list[Place] = field(default_factory=list)
    misplaced: list[Place] = field(default_factory=list)  # valid, but behind other content

    @property
    def missing(self) -> list[Block]:
        return [call for call in self.calls.values() if call.id not in self.results] if self.replies else []


def _rounds(draft: Draft) -> Iterator[_Round]:
    current = _Round()
    running: set[str] = set()
    called: set[str] = set()
    behind_content = False
    for index, message in enumerate(draft.messages):
        if message.is_setting:
            continue
        if message.role != "assistant":
            current.replies.append(index)
        elif current.replies:
            yield current
            current, called, behind_content = _Round(), set(), False
        for number, block in enumerate(message.blocks):
            if not block.traits & m.RESULT:
                if message.role != "assistant":
                    behind_content = True
                elif block.traits & m.CALL:
                    current.calls[block.id] = block
                    called.add(block.id)
                elif block.traits & m.FALLBACK and draft.keeps_fallen_calls:
                    current.calls.clear()
            elif (
                message.role != "user" or block.id in current.results or not (block.id in called or block.id in running)
            ):
                current.orphans.append((index, number))
            else:
                current.results[block.id] = index, number
                if behind_content:
                    current.misplaced.append((index, number))
                if block.traits & m.RUNNING:
                    running.add(block.id)
    yield current


def keep_orphan_results(draft: Draft) -> int:
    anchors: dict[Place, Place] = {}
    for turn in _rounds(draft):
        last_valid = next(reversed(turn.results.values()), (0, 0))
        for place in turn.orphans:
            anchors[place] = max(place, last_valid) if draft.messages[place[0]].role == "user" else place
    opened = draft.open_places([*anchors, *anchors.values()])
    edits: dict[Place, list[Block]] = {place: [] if place in anchors else [block] for place, block in opened.items()}
    for place, anchor in anchors.items():
        edits[anchor] += _as_content(opened[place], text_only=draft.messages[place[0]].role != "user")
    edit_blocks(draft, edits, moving=True)
    return len(anchors)


def _as_content(result: Block, *, text_only: bool) -> list[Block]:
    content = splice.field(result.raw, "content")
    parts = splice.items(content) if content.startswith(b"[") else []
    if content.startswith(b'"'):
        parts = [b'{"type":"text","text":%b}' % content]
    blocks = [_ORPHAN_LABEL]
    for part in parts:
        name = referenced_name(part) if result.references else None
        block = read_block(part) if name is None else text_block(f"Tool found: {name}")
        if block.type == "browser_state":  # Only a result may hold such a block.
            block = part_as_text(block)
        if not block.traits & m.BLANK and (block.type == "text" or not text_only):
            blocks.append(block)
    return [*blocks[:-1], with_marker_of(result, blocks[-1])]


def answer_every_call(draft: Draft) -> int:
    count = _put_user_turns_first(draft)
    turns = [turn for turn in _rounds(draft) if turn.misplaced or turn.missing]
    places = [place for turn in turns for place in (*turn.results.values(), (turn.replies[0], 0))]
    opened = draft.open_places(places)
    edits: dict[Place, Sequence[Block]] = {}
    for turn in turns:
        added = [*(opened[place] for place in turn.misplaced), *map(_interrupted, turn.missing)]
        edits |= dict.fromkeys(turn.misplaced, ())
        if leading := list(turn.results.values())[: len(turn.results) - len(turn.misplaced)]:
            edits[leading[-1]] = [opened[leading[-1]], *added]
        else:
            edits[turn.replies[0], 0] = [*added, opened[turn.replies[0], 0]]
        count += len(added)
    edit_blocks(draft, edits, moving=True)
    return count


def _put_user_turns_first(draft: Draft) -> int:
    """Move system messages from between calls and their results to behind that user turn, which may have to be made."""
    messages = draft.messages
    slots: dict[int, list[Message]] = {}
    count = 0
    for turn in _rounds(draft):
        if not (turn.calls or turn.results) or not turn.replies:
            continue
        needed = max((index for index, _ in turn.results.values()), default=turn.replies[0])
        if all(messages[index].role == "user" and messages[index].blocks for index in turn.replies if index <= needed):
            continue
        replies = [messages[index] for index in turn.replies if messages[index].blocks]
        users = [message for message in replies if message.role == "user"]
        users = users or [new_message("user", list(map(_interrupted, turn.missing)))]
        slots |= {index: [] for index in turn.replies}
        slots[turn.replies[0]] = users + [message for message in replies if message.role != "user"]
        count += 1
    if slots:
        draft.set_messages([new for index, message in enumerate(messages) for new in slots.get(index, (message,))])
    return count


def _interrupted(call: Block) -> Block:
    content = "The tool call was interrupted before it returned a result."
    result = {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": True}
    return new_block(result | ({"toolset_name": call.toolset} if call.toolset else {}))


def rename_tool_ids(draft: Draft, *, illegal: bool, across_turns: bool = False) -> int:
    """Rename repeated ids, and illegal ones if asked. The nth result for an id answers its nth call."""
    seen: Counter[str] = Counter()
    waiting: dict[str, deque[str]] = defaultdict(deque)
    latest: dict[str, str] = {}
    names: dict[Place, str] = {}
    role = ""
    for index, message in enumerate(draft.messages):
        if message.role == "assistant" and role != "assistant":
            waiting.clear()
            if not across_turns:
                seen.clear()
        role = role if message.is_setting else message.role
        for number, block in enumerate(message.blocks):
            name = block.id
            if block.traits & m.CALL:
                if seen[block.id] or (illegal and block.traits & m.ODD_ID):
                    name = _new_id(block.id, seen[block.id])
                seen[block.id] += 1
                waiting[block.id].append(name)
            elif block.traits & m.RESULT:
                if waiting.get(block.id):
                    latest[block.id] = waiting[block.id].popleft()
                name = latest.get(block.id, block.id)
            if name != block.id:
                names[index, number] = name
    edits = {
        place: [edit_block(block, **{"id" if block.traits & m.CALL else "tool_use_id": splice.encode(names[place])})]
        for place, block in draft.open_places(names).items()
    }
    edit_blocks(draft, edits)
    return len(edits)


def _new_id(old: str, repeat: int) -> str:
    digest = hashlib.sha256(f"{repeat}:{old}".encode()).hexdigest()[:10]
    return f"{_ILLEGAL.sub('_', old)[:29]}_{digest}"
