"""Matches each server tool call in a transcript with its result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from proxy.outline import model as m
from proxy.outline.draft import Draft
from proxy.outline.model import Block, Message, Place
from proxy.repairs.removal import may_precede_system, remove_blocks


@dataclass(slots=True)
class Pair:
    block: Block  # the result if there is one, else the call
    traits: int  # of both halves
    call: Place | None = None
    result: Place | None = None
    interrupted: bool = False  # the turn ended while the call was waiting

    @property
    def is_pending(self) -> bool:
        return self.result is None and not self.interrupted

    def places(self) -> Iterator[Place]:
        return (place for place in (self.call, self.result) if place is not None)


def server_pairs(messages: Sequence[Message]) -> list[Pair]:
    pairs: list[Pair] = []
    unanswered: dict[str, Pair] = {}
    this_turn: dict[str, Pair] = {}  # those of them that were made in this turn
    previous: Message | None = None
    halves = m.SERVER_CALL | m.SERVER_RESULT
    for index, message in enumerate(messages):
        if not (this_turn or message.traits & halves):
            continue
        if this_turn and _ends_turn(message, previous):
            for waiting in this_turn.values():
                waiting.interrupted = True
            this_turn.clear()
        if message.blocks:
            previous = message
        misplaced = message.role != "assistant"
        for number, block in enumerate(message.blocks):
            if block.traits & m.SERVER_CALL:
                pairs.append(Pair(block, block.traits, call=(index, number), interrupted=misplaced))
                if misplaced:
                    continue
                if superseded := unanswered.get(block.id):
                    superseded.interrupted = True
                unanswered[block.id] = this_turn[block.id] = pairs[-1]
            elif block.traits & m.SERVER_RESULT:
                if not misplaced and (pair := unanswered.pop(block.id, None)):
                    this_turn.pop(block.id, None)
                    pair.block, pair.result = block, (index, number)
                    pair.traits |= block.traits
                else:
                    pairs.append(Pair(block, block.traits, result=(index, number)))
    return pairs


def _ends_turn(message: Message, previous: Message | None) -> bool:
    if message.role == "system":
        return bool(message.blocks) and not may_precede_system(previous)
    return message.role == "user" and bool(message.traits & m.CONTENT)


def remove_pairs(draft: Draft, is_doomed: Callable[[Pair], object]) -> int:
    pairs = server_pairs(draft.messages)
    return remove_blocks(draft, (place for pair in pairs if is_doomed(pair) for place in pair.places()))


def pending_advisor_calls(draft: Draft) -> frozenset[str]:
    if not draft.traits & m.LOOSE:
        return frozenset()
    pairs = server_pairs(draft.messages)
    return frozenset(pair.block.id for pair in pairs if pair.traits & m.ADVISOR and pair.is_pending)
