"""CPU used during a measurement, and percentiles that its samples can support."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from bench.subjects import Running

BUSY_SHARE = 0.85
SAMPLES_BEYOND = 10  # with fewer above it, a percentile is one slow request's luck


def supports(count: float, rank: int) -> bool:
    return count * (100 - rank) >= SAMPLES_BEYOND * 100


def percentile(values: Sequence[float], rank: int) -> float | None:
    return sorted(values)[len(values) * rank // 100] if supports(len(values), rank) else None


def percentiles(seconds: Sequence[float], prefix: str = "") -> dict[str, float | None]:
    milliseconds = sorted(value * 1000 for value in seconds)
    return {f"{prefix}p{rank}_ms": percentile(milliseconds, rank) for rank in (50, 95, 99)}


class Used(NamedTuple):
    seconds: float
    cpu_seconds: float  # the subject's; 0 if it cannot be seen from here
    limits: list[str]  # the ways in which the bench itself held the run back

    def cpu_ms_each(self, count: int) -> float | None:
        return self.cpu_seconds / count * 1000 if self.cpu_seconds and count else None


class Meter:
    """Starts when it is made."""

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
