"""Matches each server tool call in a transcript with its result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Block, Message, Place
from proxy.messages.repairs.citations import drop_citations_of
from proxy.messages.repairs.removal import may_precede_system, remove_blocks


@dataclass(slots=True)
class Pair:
    block: Block  # the result if there is one, else the call
    traits: int  # of both halves
    call: Place | None = None
    result: Place | None = None
    interrupted: bool = False  # the turn ended while the call was waiting
    fell_back: bool = False  # another model took the turn over while it was waiting

    @property
    def is_pending(self) -> bool:
        return self.result is None and not self.interrupted and not self.fell_back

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
            elif block.traits & m.FALLBACK:
                for waiting in this_turn.values():
                    waiting.fell_back = True
                this_turn.clear()
    return pairs


def _ends_turn(message: Message, previous: Message | None) -> bool:
    if message.role == "system":
        return bool(message.blocks) and not may_precede_system(previous)
    return message.role == "user" and bool(message.traits & m.CONTENT)


def remove_pairs(draft: Draft, is_doomed: Callable[[Pair], object]) -> int:
    doomed = [pair for pair in server_pairs(draft.messages) if is_doomed(pair)]
    if draft.traits & m.CITES and (lost := {p.result for p in doomed if p.result and p.traits & m.SOURCE}):
        drop_citations_of(draft, lost)
    return remove_blocks(draft, (place for pair in doomed for place in pair.places()))


def calls_waiting(messages: Sequence[Message], pairs: Iterable[Pair]) -> list[int]:
    """For each message, how many of these calls are still to get their results after it."""
    steps = [0] * (len(messages) + 1)
    for pair in pairs:
        if pair.call is not None and (pair.result is not None or pair.is_pending):
            steps[pair.call[0]] += 1
            steps[pair.result[0] if pair.result else len(messages)] -= 1
    return list(accumulate(steps))


def pending_advisor_calls(draft: Draft) -> frozenset[str]:
    if not draft.traits & m.LOOSE:
        return frozenset()
    pairs = server_pairs(draft.messages)
    return frozenset(pair.block.id for pair in pairs if pair.traits & m.ADVISOR and pair.is_pending)
