"""CPU used during a measurement, and percentiles that its samples can support."""

import itertools
import time
from bisect import bisect
from collections import Counter
from typing import NamedTuple

import psutil

from bench.subjects import Running

BUSY_SHARE = 0.85
SAMPLES_BEYOND = 10  # with fewer above it, a percentile is one slow request's luck


def supports(count: float, rank: int) -> bool:
    return count * (100 - rank) >= SAMPLES_BEYOND * 100


class Times(Counter[int]):
    """Durations, counted by the hundredth of a millisecond so that a run of hours needs little memory."""

    def add(self, seconds: float) -> None:
        self[round(seconds * 1e5)] += 1

    def percentiles(self, prefix: str = "") -> dict[str, float | None]:
        times, count = sorted(self), self.total()
        below = list(itertools.accumulate(self[each] for each in times))
        return {
            f"{prefix}p{rank}_ms": times[bisect(below, count * rank // 100)] / 100 if supports(count, rank) else None
            for rank in (50, 95, 99)
        }


class Used(NamedTuple):
    seconds: float
    cpu_seconds: float  # the subject's; 0 if it cannot be seen from here
    limits: list[str]  # the ways in which the bench itself held the run back


class Meter:
    """Measures the CPU that the subject, the upstream and the bench use, from its creation until `read`."""

    def __init__(self, subject: Running, upstream: Running | None) -> None:
        self._watched = {"subject": subject, "upstream": upstream or Running(subject.endpoint)}
        self._start, self._before = time.perf_counter(), self._clocks()
        psutil.cpu_percent()

    def _clocks(self) -> dict[str, float]:
        clocks = {name: running.cpu_seconds() for name, running in self._watched.items()}
        return clocks | {"generator": time.process_time()}

    def read(self) -> Used:
        used = {name: seconds - self._before[name] for name, seconds in self._clocks().items()}
        elapsed = time.perf_counter() - self._start
        used["machine"] = psutil.cpu_percent() / 100 * elapsed
        busy = [name for name in ("generator", "upstream", "machine") if used[name] > BUSY_SHARE * elapsed]
        return Used(elapsed, used["subject"], [f"the {name} was busy" for name in busy])
