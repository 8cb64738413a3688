"""One request's place in the queues of its targets: which of them it goes to next, and when."""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from functools import partial

from proxy.messages.errors import ApiError, whole_seconds
from proxy.messages.reasons import QUEUED
from proxy.observe.record import Record
from proxy.routing.queue.line import Waiter
from proxy.routing.table import Target
from proxy.serve.relay.home import Home
from proxy.serve.relay.queues import Queue, Queues

# Moving costs a conversation its whole cache, and the miss counts in full against the other account's limit.
_LOYAL_SECONDS = 15.0
_LOOKS_AROUND_SECONDS = 0.25
_LONGEST_RETRY_AFTER = 60.0  # past this, Claude Code does not retry


class Moved(Exception):
    """Another target had room first, so the request is to be planned for that one."""


class Place:
    def __init__(
        self,
        queues: Queues,
        record: Record,
        targets: Sequence[Target],
        queued: Sequence[Target],
        is_low: bool,
        home: Home,
    ) -> None:
        """`queued` are the targets that have a queue. A target where the conversation is warm is first in `targets`."""
        self._record, self._began, self.home = record, time.monotonic(), home
        warm_seconds = home.seconds_at(targets[0])
        self._cold_at = self._began + warm_seconds
        self.left = list(targets)  # These targets have not failed yet.
        self._loyal_to = targets[0] if warm_seconds else None
        self._granted: Target | None = None
        self._joined: Sequence[Target] = ()
        self._has_moved = False
        self._waited_at: Target | None = None
        self._spots: dict[Target, tuple[Queue, Waiter]] = {}
        for target in queued:
            queue = queues.of(target.provider, target.provider.model_id(target.model))
            deadline = min(self._ends_at(target), self._cold_at if target is self._loyal_to else math.inf)
            self._spots[target] = queue, Waiter(record.key or record.owner, is_low, deadline)

    def __iter__(self) -> Iterator[Target]:
        """The targets to try. One that the request has only moved away from may come again."""
        while self.left:
            now = time.monotonic()
            target = self._granted or self._first_with_room(self._choices(now), now) or self.left[0]
            self._has_moved = False
            yield target
            if not self._has_moved:
                self.left.remove(target)
                self._granted = None

    async def wait(self, target: Target) -> tuple[Queue, Waiter] | None:
        """Return once the request may be sent to the target, or raise `Moved` or the client's 429."""
        if self._granted is None:
            now = time.monotonic()
            if self._first_with_room([target], now):
                self._grant(target, now)
            else:
                await self._line_up(target)
        if self._granted is not target:
            self._has_moved = True
            raise Moved
        self._granted = None
        return self._spots.get(target)

    def close(self) -> None:
        if self._waited_at is not None:
            queue, waiter = self._spots[self._waited_at]
            queue.note_wait(waiter, self._record.queued)
            self._record.reasons.append(QUEUED)

    async def _line_up(self, target: Target) -> None:
        began, released = time.monotonic(), asyncio.get_running_loop().create_future()
        try:
            while self._granted is None:
                now = time.monotonic()
                unjoined = [choice for choice in self._choices(now) if choice not in self._joined]
                if roomy := self._first_with_room(unjoined, now):
                    self._grant(roomy, now)
                    return
                wanted = [choice for choice in self.left if now < self._ends_at(choice)]
                if not wanted:
                    raise self._too_long(target, now)
                until = min(map(self._ends_at, wanted))
                if self._loyal_to in wanted and len(self.left) > 1 and now < self._cold_at:
                    # A warm request joins no other line: that would trade its cache for a place that others want.
                    wanted = [self._loyal_to]
                    until = min(until, self._cold_at, max(self._began + _LOYAL_SECONDS, now + _LOOKS_AROUND_SECONDS))
                self._stand_in(wanted, released)
                self._waited_at = wanted[0]
                await asyncio.wait([released], timeout=until - now + 0.001)
        finally:
            self._stand_in([], released)
            if self._waited_at is not None:
                self._record.queued += time.monotonic() - began

    def _stand_in(self, targets: Sequence[Target], released: "asyncio.Future[None]") -> None:
        """Be in the lines of these targets and no others."""
        for target, (queue, waiter) in self._spots.items():
            if target not in targets:
                waiter.on_release = None
                if waiter in queue.waiting:
                    queue.leave(waiter)
            elif waiter not in queue.waiting:
                waiter.on_release = partial(self._on_release, target, released)
                queue.join(waiter)
        self._joined = targets

    def _choices(self, now: float) -> Sequence[Target]:
        home = self._loyal_to
        if home in self.left and now < min(self._began + _LOYAL_SECONDS, self._cold_at, self._ends_at(home)):
            return [home]
        return self.left

    def _first_with_room(self, targets: Sequence[Target], now: float) -> Target | None:
        for target in targets:
            if (spot := self._spots.get(target)) is None or spot[0].has_room(spot[1], now):
                return target
        return None

    def _grant(self, target: Target, now: float) -> None:
        self._granted = target
        if (spot := self._spots.get(target)) is not None:
            spot[0].note_sent(spot[1], now)

    def _on_release(self, target: Target, released: "asyncio.Future[None]") -> None:
        self._granted = self._waited_at = target
        self._stand_in([], released)
        released.set_result(None)

    def _ends_at(self, target: Target) -> float:
        return self._began + (target.provider.settings.queue_seconds or 0)

    def _too_long(self, target: Target, now: float) -> ApiError:
        queue, waiter = self._spots[target]
        seconds = min(max(queue.pace.opens_at, waiter.not_before, now) - now, _LONGEST_RETRY_AFTER)
        message = (
            f'The provider "{target.provider.name}" is at its rate limit for {target.model[:100]}, and this request '
            f"has waited {now - self._began:.0f} s for it. Try again."
        )
        return ApiError(429, message, headers=[(b"retry-after", whole_seconds(seconds).encode())])
