"""Which scenarios run on which subjects, and the results as plain data."""

import os
import platform
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from bench import scenarios
from bench.client import BadReplyError, Endpoint
from bench.scenarios import Load, Row
from bench.subjects import COMBO, DIRECT, NATIVE, RELAYING, TRANSLATED, BenchError, Lab, Running, Subject, nginx
from proxy import __version__

SCENARIOS = ("turn", "latency", "memory", "size")
Results = dict[str, Any]


@dataclass(frozen=True)
class Suite:
    load: Load
    scenarios: Sequence[str]
    rounds: int
    rates: Sequence[float]
    streams: Sequence[int]
    sizes: Sequence[int]
    others: Sequence[Subject]
    tls: bool
    progress: Callable[[str], None]

    def _results(self, rows: dict[str, list[Row]]) -> Results:
        machine = (
            f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
        )
        about = {"format": 1, "time": datetime.now(UTC).isoformat(timespec="seconds"), "seamline": __version__}
        return {**about, "machine": machine, "load": asdict(self.load) | {"tls": self.tls}, "scenarios": rows}

    async def run_here(self) -> Results:
        async with Lab.open(tls=self.tls) as lab:
            return self._results({name: await getattr(self, f"_{name}")(lab) for name in self.scenarios})

    async def run_against(self, endpoint: Endpoint) -> Results:
        """Another machine's CPU and memory cannot be seen from here, so this measures time only."""
        target, named = Running(endpoint), {"subject": endpoint.url.shown}
        rows: dict[str, list[Row]] = {name: [] for name in ("turn", "latency") if name in self.scenarios}
        try:
            if "turn" in rows:
                self.progress(f"turn: {self.load.agents} agents for {self.load.seconds:g} s")
                rows["turn"].append({**named, **await scenarios.turns(target, None, self.load)})
            for rate in self.rates if "latency" in rows else ():
                self.progress(f"latency: {rate:g} a second")
                rows["latency"].append({**named, **await self._at_rate(target, None, rate)})
        except (BadReplyError, OSError) as error:
            raise BenchError(f"{endpoint.url.shown} failed: {error}") from None
        return self._results(rows)

    async def _turn(self, lab: Lab) -> list[Row]:
        """Rounds are interleaved, so that a slow spell on the machine falls on every subject."""
        subjects = [*nginx(), NATIVE, COMBO, TRANSLATED, *self.others]
        samples: dict[str, list[Row]] = {subject.name: [] for subject in (DIRECT, *subjects)}
        for number in range(self.rounds):
            for subject in subjects if number else (DIRECT, *subjects):
                self.progress(f"turn: {subject.name}, round {number + 1} of {self.rounds}")
                async with lab.run(subject) as running:
                    samples[subject.name].append(await scenarios.turns(running, lab.upstream, self.load))
        return [{"subject": name, **_medians(rows)} for name, rows in samples.items()]

    async def _latency(self, lab: Lab) -> list[Row]:
        rows: list[Row] = []
        for subject in DIRECT, *nginx(), NATIVE, *self.others:
            async with lab.run(subject) as running:
                for rate in self.rates:
                    self.progress(f"latency: {subject.name}, {rate:g} a second")
                    rows.append({"subject": subject.name, **await self._at_rate(running, lab.upstream, rate)})
        return rows

    async def _at_rate(self, subject: Running, upstream: Running | None, rate: float) -> Row:
        return await scenarios.latency(subject, upstream, self.load, rate, self.load.seconds / 2)

    async def _memory(self, lab: Lab) -> list[Row]:
        rows: list[Row] = []
        for subject in *nginx(), NATIVE, RELAYING, *self.others:
            self.progress(f"memory: {subject.name}")
            async with lab.run(subject) as running:
                rows += [
                    {"subject": subject.name, **row} for row in await scenarios.memory(running, self.load, self.streams)
                ]
        return rows

    async def _size(self, lab: Lab) -> list[Row]:
        rows: list[Row] = []
        for subject in *nginx(), NATIVE, *self.others:
            for kilobytes in self.sizes:
                self.progress(f"size: {subject.name}, {kilobytes} KB")
                async with lab.run(subject) as running:
                    rows.append({"subject": subject.name, **await scenarios.size(running, kilobytes)})
        return rows


def _medians(rows: Sequence[Row]) -> Row:
    merged: Row = {}
    for key in rows[0]:
        numbers = [value for row in rows if isinstance(value := row[key], int | float)]
        merged[key] = statistics.median(numbers) if numbers else next((row[key] for row in rows if row[key]), None)
    return merged
