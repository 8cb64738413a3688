"""The histograms of delay, which tell Seamline's share of it from the provider's.

No clock inside a worker sees how long a request lay in its socket while the loop was busy. The worker's timer samples
that wait, and each request is charged the sample that was in force when it was read.
"""

import contextlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import inf

from msgspec import Struct
from prometheus_client import CollectorRegistry, Histogram

from proxy.observe.record import Record

WAITS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
_OVERHEADS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8)
_TIMER_ERROR = 0.002  # the loop's clock counts milliseconds, so an idle loop's timer can seem this late
_MOST_SAMPLES = 16_384  # at least an hour of them is kept, which outlasts a request


class Wait(Struct, gc=False):
    """One sample of how long work waits for the worker, in seconds."""

    for_loop: float = 0.0
    for_accept: float = 0.0  # what a request on a new connection waits besides
    newcomers: int = 0  # how many requests are yet to be charged that


class Latency:
    def __init__(self, registry: CollectorRegistry) -> None:
        def histogram(name: str, text: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"seamline_{name}_seconds", text, labels, buckets=buckets, registry=registry)

        self._first_byte = histogram("first_byte", "From a request's arrival to its response's first byte.", WAITS)
        self._duration = histogram("request", "From a request's arrival to its response's end.", WAITS)
        self._overhead = histogram("overhead", "Seamline's share of the time to the first byte.", _OVERHEADS)
        self._upstream = histogram("upstream_first_byte", "From a send to its answer's first byte.", WAITS, "provider")
        self._changes: list[float] = []  # the moments at which the loop's wait changed
        self._waits = [Wait()]  # the wait before each of them, and since the last

    def start_series(self, providers: Iterable[str]) -> None:
        for provider in providers:
            self._observe_upstream(provider, [])

    def note_wait(self, since: float, wait: Wait) -> None:
        """The sample stands from `since`, on the monotonic clock, until the next."""
        if wait.for_loop <= _TIMER_ERROR:
            wait.for_loop = 0.0
        if wait != self._waits[-1]:
            self._changes.append(since)
            self._waits.append(wait)
        if len(self._changes) > _MOST_SAMPLES:
            del self._changes[: _MOST_SAMPLES // 2], self._waits[: _MOST_SAMPLES // 2]

    def observe(self, records: Sequence[Record]) -> None:
        changes, waits = self._changes, self._waits
        durations, first_bytes, overheads = [], [], []
        upstreams: dict[str, list[float]] = defaultdict(list)
        for record in records:
            started, first_byte = record.started, record.first_byte
            wait = waits[bisect_right(changes, started)]
            waited = wait.for_loop
            if wait.newcomers:
                wait.newcomers -= 1
                waited += wait.for_accept
            durations.append(record.seconds + waited)
            if first_byte is None:
                first_byte = inf
            else:
                first_bytes.append(first_byte + waited)
            for attempt in record.attempts:
                began, ended = attempt.at_ms / 1000, (attempt.at_ms + attempt.ms) / 1000
                if began > first_byte:
                    break  # the client's stream had begun, and nothing times the first byte of a later leg
                if attempt.purpose != "advisor" and (attempt.status or attempt.failure == "timeout"):
                    answered = ended if ended < first_byte else first_byte
                    # The answer lay unread as well, and that time is not the provider's.
                    if unread := waits[bisect_right(changes, started + answered)].for_loop:
                        unread = unread if unread < answered - began else answered - began
                        waited += unread
                    upstreams[attempt.provider].append(answered - began - unread)
            if record.overhead is not None:
                overheads.append(record.overhead + waited)
        _observe_all(self._duration, durations)
        _observe_all(self._first_byte, first_bytes)
        _observe_all(self._overhead, overheads)
        for provider, samples in upstreams.items():
            self._observe_upstream(provider, samples)

    def _observe_upstream(self, provider: str, samples: list[float]) -> None:
        with contextlib.suppress(OSError):  # the file cannot grow for a new series
            _observe_all(self._upstream.labels(provider), samples)


def _observe_all(histogram: Histogram, samples: list[float]) -> None:
    """`Histogram.observe` for a batch, which the library lacks. One by one, it was 5% of a small request."""
    samples.sort()
    histogram._sum.inc(sum(samples))
    counted = 0
    for bound, bucket in zip(histogram._upper_bounds, histogram._buckets, strict=True):
        if counted == len(samples):
            break
        if (within := bisect_right(samples, bound)) > counted:
            bucket.inc(within - counted)
            counted = within
