"""The metrics of the worker itself: its CPU, memory, descriptors and loop. A scrape adds up all workers."""

import time
from collections import deque
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from proxy import __version__
from proxy.net import compiled

_RECENT_SAMPLES = 30  # These span more than a usual scrape interval, so that no stall falls between two scrapes.
_SCHEDULER = Path("/proc/thread-self/schedstat")
_SIZES = {
    "process_resident_memory_bytes": "Resident memory of all workers.",
    "process_open_fds": "Open file descriptors of all workers.",
}


class Vitals:
    def __init__(self, registry: CollectorRegistry) -> None:
        def worst(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(name, text, labels, registry=registry, multiprocess_mode="livemax")

        def total(name: str, text: str) -> Gauge:
            return Gauge(name, text, registry=registry, multiprocess_mode="livesum")

        build = worst("seamline_build_info", "The version, and whether its relay is compiled.", "version", "compiled")
        build.labels(__version__, "false" if compiled.pump is None else "true").set(1)
        total("seamline_workers", "Workers that are running.").set(1)
        self._lag = worst("seamline_loop_lag_seconds", "The worst recent timer delay.")
        self._busy = worst("seamline_worker_busy_ratio", "The busiest worker's share of time on a CPU or awaiting one.")
        self._cpu = Counter("process_cpu_seconds_total", "CPU time of all workers.", registry=registry)
        self._sizes = {name: total(name, text) for name, text in _SIZES.items()}
        self._process = ProcessCollector(registry=None)
        self._lags: deque[float] = deque(maxlen=_RECENT_SAMPLES)
        self._demands: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)
        self._counted_cpu, self._starved = time.process_time(), 0.0
        self._cpu.inc(self._counted_cpu)
        self.sample_sizes()

    def sample(self, now: float, lag: float) -> None:
        """Call it from the loop's thread, on each tick of the timer."""
        self._lags.append(lag)
        self._lag.set(max(self._lags))
        cpu = time.process_time()
        self._cpu.inc(cpu - self._counted_cpu)
        self._counted_cpu = cpu
        # A worker that is throttled, or shares its core, is out of CPU long before it uses a whole one.
        self._starved = _seconds_awaiting_cpu() or self._starved
        self._demands.append((now, cpu + self._starved))
        since, earlier = self._demands[0]
        if now > since:
            self._busy.set(min((cpu + self._starved - earlier) / (now - since), 1))

    def sample_sizes(self) -> None:
        """This blocks while it lists every descriptor. Without /proc, both sizes stay at zero."""
        for family in self._process.collect():
            if family.name in self._sizes:
                self._sizes[family.name].set(family.samples[0].value)


def _seconds_awaiting_cpu() -> float | None:
    """How long this thread has been ready to run with no CPU to run on. Only Linux says."""
    try:
        return int(_SCHEDULER.read_bytes().split()[1]) / 1e9
    except OSError:
        return None
