"""The requests that wait for one model on one provider's credential, and the order in which they go."""

import math
from bisect import insort
from collections import OrderedDict
from collections.abc import Callable, Hashable
from operator import attrgetter

from msgspec import Struct

from proxy.routing.queue.buckets import Buckets
from proxy.routing.queue.pace import Pace

_NORMAL_IN_A_ROW = 9
# A request may be too large ever to fit, so it holds the others up only for this long.
_LONGEST_STOP_SECONDS = 10.0
_FIRST_PAUSE_SECONDS, _MOST_DOUBLINGS = 0.5, 6


class Waiter(Struct, eq=False):
    """One request's standing in one line. It lasts through every time that the request is sent."""

    caller: str | int  # a key's name, or a number where there are no keys
    is_low: bool = False
    deadline: float = 0.0  # among one caller's requests, the earliest goes first
    on_release: Callable[[], None] | None = None
    not_before: float = -math.inf
    refusals: int = 0
    first_refused_at: float = 0.0
    sent_at: float = 0.0
    number: int = 0  # The line had sent this many requests once this one had gone.


class Line:
    def __init__(self) -> None:
        self.pace, self.buckets = Pace(), Buckets()
        self.waiting: set[Waiter] = set()
        self._resting: list[Waiter] = []  # those whose own `retry-after` has not passed, soonest first
        # Each caller's waiters, with the caller whose turn it is first.
        self._normal: OrderedDict[Hashable, list[Waiter]] = OrderedDict()
        self._low: OrderedDict[Hashable, list[Waiter]] = OrderedDict()
        self._ahead_of_low = 0  # normal requests sent while a low one has waited

    def has_room(self, waiter: Waiter, now: float) -> bool:
        """Whether the request would not wait here."""
        self._rouse(now)
        if now < max(self.pace.opens_at, waiter.not_before) or self._normal:
            return False
        return not self._low and now >= self.buckets.roomy_at if waiter.is_low else not self._is_low_owed

    def note_sent(self, waiter: Waiter, now: float) -> None:
        self.pace.note_sent(now)
        self.buckets.note_sent(now)
        self._ahead_of_low = self._ahead_of_low + 1 if self._low and not waiter.is_low else 0
        waiter.sent_at, waiter.number = now, self.buckets.sent

    def note_refusal(self, waiter: Waiter, retry_after: float, now: float, *, is_alone: bool = False) -> None:
        """Take in a 429 that will pass. `is_alone` says that its limit concerns no other request."""
        pause = retry_after if retry_after > 0 else _FIRST_PAUSE_SECONDS * 2 ** min(waiter.refusals, _MOST_DOUBLINGS)
        waiter.not_before = now + pause
        if not waiter.refusals:
            waiter.first_refused_at = now
        if not is_alone:
            if not waiter.refusals:
                self.pace.slow_down(waiter.sent_at, now)
            self.pace.stop(min(waiter.not_before, waiter.first_refused_at + _LONGEST_STOP_SECONDS), now)
        waiter.refusals += 1

    def join(self, waiter: Waiter) -> None:
        self.waiting.add(waiter)
        insort(self._resting, waiter, key=attrgetter("not_before"))

    def leave(self, waiter: Waiter) -> None:
        self.waiting.remove(waiter)
        turns = self._low if waiter.is_low else self._normal
        own = turns.get(waiter.caller, [])
        (own if waiter in own else self._resting).remove(waiter)
        if not own:
            turns.pop(waiter.caller, None)

    def release(self, now: float) -> Waiter | None:
        """The next waiter that may go now. It has left the line, and counts as sent."""
        self._rouse(now)
        if now < self.pace.opens_at:
            return None
        is_lows_turn = self._is_low_owed or (not self._normal and now >= self.buckets.roomy_at)
        if not (turns := self._low if is_lows_turn else self._normal):
            return None
        waiter = next(iter(turns.values()))[0]
        turns.move_to_end(waiter.caller)
        self.leave(waiter)
        self.note_sent(waiter, now)
        return waiter

    @property
    def due_at(self) -> float:
        """When `release` may next have a waiter, if nothing else happens first."""
        soonest = self._resting[0].not_before if self._resting else math.inf
        if self._normal or self._is_low_owed:
            soonest = -math.inf
        elif self._low:
            soonest = min(soonest, self.buckets.roomy_at)
        return max(soonest, self.pace.opens_at)

    @property
    def _is_low_owed(self) -> bool:
        return bool(self._low) and self._ahead_of_low >= _NORMAL_IN_A_ROW

    def _rouse(self, now: float) -> None:
        while self._resting and self._resting[0].not_before <= now:
            waiter = self._resting.pop(0)
            turns = self._low if waiter.is_low else self._normal
            insort(turns.setdefault(waiter.caller, []), waiter, key=attrgetter("deadline"))
            if waiter.refusals:  # A refused request used its caller's turn in vain, so that caller goes first.
                turns.move_to_end(waiter.caller, last=False)
