"""A worker's queues for its providers' rate limits: their timers, their metrics, and what answers teach them."""

import asyncio
import math
import time
from collections.abc import Mapping

from proxy.messages.errors import read_error
from proxy.money.usage import Usage
from proxy.observe.metrics import Metrics
from proxy.routing.choice import retry_after
from proxy.routing.providers.base import Provider
from proxy.routing.queue.buckets import read_limits
from proxy.routing.queue.line import Line, Waiter
from proxy.serve.relay.results import Refused

Name = tuple[str, str]  # This is a provider's name, and its id for a model.
Headers = Mapping[bytes, bytes]
_SHOWN_EVERY_SECONDS = 0.25
# A caller chooses the model's name, so what is kept for each must be bounded.
_MOST_MODELS, _LONGEST_NAME = 100, 100
_OWN_LIMIT = "schema_compilation_rate_limit_exceeded"


class Queue(Line):
    """A line that lets its waiters go on the event loop's timer."""

    def __init__(self, provider: str, metrics: Metrics) -> None:
        super().__init__()
        self._provider, self._metrics = provider, metrics
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf

    def join(self, waiter: Waiter) -> None:
        super().join(waiter)
        self._metrics.queue_waiting.labels(self._provider, priority_of(waiter)).inc()
        self.set_timer()

    def leave(self, waiter: Waiter) -> None:
        super().leave(waiter)
        self._metrics.queue_waiting.labels(self._provider, priority_of(waiter)).dec()

    def note_sent(self, waiter: Waiter, now: float) -> None:
        super().note_sent(waiter, now)
        self.set_timer()

    def note_wait(self, waiter: Waiter, seconds: float) -> None:
        self._metrics.queue_seconds.labels(self._provider, priority_of(waiter)).observe(seconds)

    def hear(self, waiter: Waiter, headers: Headers) -> None:
        self.buckets.hear(read_limits(headers), waiter.number, waiter.sent_at, time.monotonic())
        self.set_timer()

    def learn(self, usage: Usage) -> None:
        passes = [one for one in usage.passes if one.role == usage.first.role]  # advice draws on its own model's limit
        self.buckets.note_usage(sum(one.input + one.cache_write for one in passes), sum(one.output for one in passes))

    def take(self, waiter: Waiter, refusal: Refused, headers: Headers) -> None:
        """Take in a 429 that will pass."""
        is_alone = read_error(refusal.body).code == _OWN_LIMIT
        self.note_refusal(waiter, retry_after(list(headers.items()), 0), time.monotonic(), is_alone=is_alone)
        refusal.is_queued = True

    def set_timer(self) -> None:
        if self.waiting and (due_at := self.due_at) < self._timer_at:
            if self._timer is not None:
                self._timer.cancel()
            # The loop rounds to milliseconds, and a timer that fired early would only be set again.
            delay = max(due_at - time.monotonic(), 0) + 0.001
            self._timer, self._timer_at = asyncio.get_running_loop().call_later(delay, self._let_out), due_at

    def _let_out(self) -> None:
        self._timer, self._timer_at = None, -math.inf
        while (waiter := self.release(time.monotonic())) is not None:
            assert waiter.on_release is not None
            waiter.on_release()
        self._timer_at = math.inf
        self.set_timer()


class Queues:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self.by_name: dict[tuple[str, str, int], Queue] = {}  # The least recently used comes first.
        self.headroom: dict[Name, dict[str, float]] = {}
        self._unread: dict[Name, Headers] = {}

    def of(self, provider: Provider, model: str) -> Queue:
        """A reload that gives the provider another account starts a new queue. Earlier requests keep the old one."""
        name = provider.name, model[:_LONGEST_NAME], provider.account
        queue = self.by_name.pop(name, None)
        if queue is None and len(self.by_name) >= _MOST_MODELS:
            idle = [old for old, line in self.by_name.items() if not line.waiting]
            # A model that no provider has answered for goes first, so made-up names cannot push out real ones.
            if unwanted := min(idle, key=lambda old: self.by_name[old].buckets.answers > 0, default=None):
                del self.by_name[unwanted]
        queue = self.by_name[name] = queue or Queue(provider.name, self._metrics)
        return queue

    def waiters(self) -> dict[Name, list[Waiter]]:
        found: dict[Name, list[Waiter]] = {}
        for (provider, model, _), queue in self.by_name.items():
            if queue.waiting:
                found.setdefault((provider, model), []).extend(queue.waiting)
        return found

    def show_headroom(self, provider: str, model: str, headers: Headers) -> None:
        """Only the newest headers are read, a moment later, so that a request does not pay for it."""
        if not self._unread:
            asyncio.get_running_loop().call_later(_SHOWN_EVERY_SECONDS, self.read_headroom)
        self._unread[provider, model] = headers

    def read_headroom(self) -> None:
        unread, self._unread = self._unread, {}
        for (provider, model), headers in unread.items():
            name = provider, model[:_LONGEST_NAME]
            if name in self.headroom or len(self.headroom) < _MOST_MODELS:
                for limit, (remaining, per_minute) in read_limits(headers).items():
                    ratio = self.headroom.setdefault(name, {})[limit] = min(remaining / per_minute, 1)
                    self._metrics.headroom.labels(*name, limit).set(ratio)


def priority_of(waiter: Waiter) -> str:
    return "low" if waiter.is_low else "normal"
