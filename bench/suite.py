"""Which scenarios run on which subjects, and the results as plain data."""

import os
import platform
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

from bench import ledger, rush, scenarios
from bench.capacity import capacity
from bench.client import BadReplyError, Endpoint
from bench.meter import percentiles
from bench.scaling import scaling
from bench.scenarios import Load, Row
from bench.sessions import sessions
from bench.shares import shares
from bench.subjects import DIRECT, NATIVE, RELAYING, ROUTED, SIMULATOR, BenchError, Lab, Running, Subject, nginx
from proxy import __version__

FORMAT = 1
SCENARIOS = ("sessions", "capacity", "turn", "shares", "latency", "scaling", "memory", "size", "rush", "ledger")
_RUSHED_WORKERS = 4
Results = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """How much to measure."""

    scenarios: Sequence[str] = SCENARIOS
    routes: Sequence[Subject] = ROUTED
    rounds: int = 3
    sessions: int = 10
    fleets: Sequence[int] = (100, 200, 300, 500, 750)
    delay_ms: float = 25
    rates: Sequence[float] = (25, 100, 200, 400)
    workers: Sequence[int] = (1, 2, 4)
    streams: Sequence[int] = (250, 500, 1000, 2000)
    sizes: Sequence[int] = (40, 400, 4000, 40000)
    crowd: int = 200
    rows: int = 1_000_000


QUICK = Plan(("sessions", "capacity", "turn"), routes=(), rounds=1, sessions=3, fleets=(150,))


@dataclass(frozen=True)
class Suite:
    load: Load
    plan: Plan
    tls: bool
    progress: Callable[[str], None]
    others: Sequence[Subject]
    rows: dict[str, list[Row]] = field(default_factory=dict)  # of the scenarios that have ended

    def results(self) -> Results:
        machine = (
            f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
        )
        about = {"format": FORMAT, "time": datetime.now(UTC).isoformat(timespec="seconds"), "seamline": __version__}
        return {**about, "machine": machine, "load": asdict(self.load) | {"tls": self.tls}, "scenarios": self.rows}

    async def run_here(self) -> None:
        async with Lab.open(tls=self.tls) as lab:
            for name in self.plan.scenarios:
                self.rows[name] = await getattr(self, f"_{name}")(lab)

    async def run_against(self, endpoint: Endpoint) -> None:
        """Another machine's CPU and memory cannot be seen from here, so this measures time only."""
        target, subject = Running(endpoint), Subject(endpoint.url.shown)
        try:
            if "turn" in self.plan.scenarios:
                self.progress(f"turn: {self.load.agents} agents for {self.load.seconds:g} s")
                self.rows["turn"] = _named(subject, [_pooled([await scenarios.turns(target, None, self.load)])])
            if "latency" in self.plan.scenarios:
                self.progress("latency")
                self.rows["latency"] = _named(subject, await self._at_each_rate(target, None))
        except (BadReplyError, OSError) as error:
            raise BenchError(f"{subject.name} failed: {error}") from None

    async def _sessions(self, lab: Lab) -> list[Row]:
        rows: list[Row] = []
        async with lab.run(SIMULATOR) as simulator:
            for subject in DIRECT, NATIVE, *self.others:
                self.progress(f"sessions: {subject.name}")
                async with lab.run(subject, simulator) as running:
                    rows += _named(subject, await sessions(running.endpoint, self.plan.sessions))
        return rows

    async def _capacity(self, lab: Lab) -> list[Row]:
        rows: list[Row] = []
        for subject in *nginx(), NATIVE, *self.others:
            self.progress(f"capacity: {subject.name}")
            async with lab.run(subject) as running:
                steps = capacity(running, lab.upstream, self.load, self.plan.fleets, self.plan.delay_ms)
                rows += _named(subject, [row async for row in steps])
        return rows

    async def _turn(self, lab: Lab) -> list[Row]:
        """Rounds are interleaved, so that a slow spell on the machine falls on every subject."""
        subjects = [*nginx(), NATIVE, *self.plan.routes, *self.others]
        rounds: dict[str, list[tuple[Row, list[float]]]] = {subject.name: [] for subject in (DIRECT, *subjects)}
        for number in range(self.plan.rounds):
            for subject in subjects if number else (DIRECT, *subjects):
                self.progress(f"turn: {subject.name}, round {number + 1} of {self.plan.rounds}")
                async with lab.run(subject) as running:
                    rounds[subject.name].append(await scenarios.turns(running, lab.upstream, self.load))
        return [{"subject": name, **_pooled(own)} for name, own in rounds.items()]

    async def _shares(self, lab: Lab) -> list[Row]:
        self.progress("shares")
        return await shares(lab, self.load)

    async def _latency(self, lab: Lab) -> list[Row]:
        rows: list[Row] = []
        for subject in DIRECT, *nginx(), NATIVE, *self.others:
            self.progress(f"latency: {subject.name}")
            async with lab.run(subject) as running:
                rows += _named(subject, await self._at_each_rate(running, lab.upstream))
        return rows

    async def _at_each_rate(self, subject: Running, upstream: Running | None) -> list[Row]:
        seconds = self.load.seconds / 2
        return [await scenarios.latency(subject, upstream, self.load, rate, seconds) for rate in self.plan.rates]

    async def _scaling(self, lab: Lab) -> list[Row]:
        self.progress("scaling")
        return _named(NATIVE, [await scaling(lab, self.load, workers) for workers in sorted(self.plan.workers)])

    async def _memory(self, lab: Lab) -> list[Row]:
        rows: list[Row] = []
        for subject in *nginx(), NATIVE, RELAYING, *self.others:
            self.progress(f"memory: {subject.name}")
            async with lab.run(subject) as running:
                rows += _named(subject, await scenarios.memory(running, self.load, self.plan.streams))
        return rows

    async def _size(self, lab: Lab) -> list[Row]:
        rows: list[Row] = []
        for subject in *nginx(), NATIVE, *self.others:
            self.progress(f"size: {subject.name}")
            for kilobytes in self.plan.sizes:
                async with lab.run(subject) as running:
                    rows += _named(subject, [await scenarios.size(running, kilobytes, self.plan.rounds)])
        return rows

    async def _rush(self, lab: Lab) -> list[Row]:
        self.progress("rush")
        return [await rush.measure(lab, self.plan.crowd, _RUSHED_WORKERS)]

    async def _ledger(self, lab: Lab) -> list[Row]:
        self.progress(f"ledger: writing {self.plan.rows:,} rows, then reading them")
        return await ledger.measure(lab, self.plan.rows)


def _named(subject: Subject, rows: Sequence[Row]) -> list[Row]:
    return [{"subject": subject.name, **row} for row in rows]


def _pooled(rounds: Sequence[tuple[Row, list[float]]]) -> Row:
    """The median of the rounds' figures, the range of their CPU, and percentiles over all their turns."""
    waits = [wait for _, own in rounds for wait in own]
    merged: Row = {"turns": len(waits), **percentiles(waits)}
    for key in rounds[0][0]:
        values = [row[key] for row, _ in rounds if row[key]]
        numbers = [value for value in values if isinstance(value, int | float)]
        merged[key] = statistics.median(numbers) if numbers else next(iter(values), None)
        if key == "cpu_ms" and len(numbers) > 1:
            merged["cpu_range"] = f"{min(numbers):.2f}\N{EN DASH}{max(numbers):.2f}"
    return merged
