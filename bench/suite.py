"""Which scenarios run on which subjects, and the results as plain data."""

import asyncio
import contextlib
import os
import platform
import signal
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from bench import scenarios
from bench.agents import MODEL
from bench.client import BadReplyError, Endpoint
from bench.fleet import Fleet, Load, Row, Tally
from bench.savings import savings
from bench.sessions import sessions
from bench.subjects import DIRECT, NATIVE, ROUTED, SIMULATOR, TEAM, BenchError, Lab, Running, Subject, nginx
from bench.target import probe
from bench.trace import Conversation
from proxy import __version__

FORMAT = 1
USUAL = ("sessions", "capacity", "turn", "latency", "memory", "size")
TRACED = ("replay", "savings")
REMOTE = ("turn", "capacity", "latency", "replay")
Results = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """What to measure, and how much."""

    scenarios: Sequence[str] = USUAL
    routes: Sequence[Subject] = ROUTED
    others: Sequence[Subject] = ()
    target: Endpoint | None = None
    tls: bool = True
    own: Subject = NATIVE
    workers: Sequence[int] = (1,)
    rounds: int = 3
    sessions: int = 10
    fleets: Sequence[int] = (100, 200, 300, 500, 750, 1000, 1500, 2000, 3000)
    fleet_pace_ms: float = 25  # 40 events a second, about as a large model writes
    delay_ms: float = 25
    rates: Sequence[float] = (25, 100, 200, 400)
    streams: Sequence[int] = (250, 500, 1000, 2000)
    sizes: Sequence[int] = (40, 400, 4000, 40000)
    trace: Sequence[Conversation] = ()
    trace_seconds: float = 1e11
    speed: float = 0  # each scenario's own default
    model: str = MODEL


QUICK = Plan(("sessions", "capacity", "turn"), routes=(), rounds=1, sessions=3, fleets=(150,))


@dataclass
class Suite:
    load: Load
    plan: Plan
    progress: Callable[[str], None]
    rows: dict[str, list[Row | Tally]] = field(default_factory=lambda: defaultdict(list))
    is_whole: bool = False
    _scenario: str = ""
    _stage: str = ""
    _tally: Tally = field(default_factory=Tally)
    _target: Running | None = None

    def results(self) -> Results:
        plan, python = self.plan, f"Python {platform.python_version()}"
        about = {"format": FORMAT, "time": datetime.now(UTC).isoformat(timespec="seconds"), "seamline": __version__}
        about["machine"] = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {python}"
        load = asdict(self.load) | {"transcript_kb": round(statistics.mean(self.load.mix_kb)), "team": plan.own is TEAM}
        load["tls"] = plan.target.url.origin.tls if plan.target else plan.tls
        rows = {
            name: [each.row() if isinstance(each, Tally) else each for each in own if getattr(each, "rounds", True)]
            for name, own in self.rows.items()
        }
        return about | {"load": load, "whole": self.is_whole, "scenarios": {n: own for n, own in rows.items() if own}}

    async def run(self) -> None:
        """A signal ends the run early, with what it has measured."""
        measuring, reporting = asyncio.create_task(self._measure()), asyncio.create_task(self._report())
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, lambda: (reporting.cancel(), measuring.cancel()))
        await asyncio.wait([measuring])
        # Ctrl-C reaches the subjects too, and the answers that it tears are no fault of theirs.
        if not measuring.cancelled() and (error := measuring.exception()) and not reporting.cancelling():
            raise error

    async def _measure(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self.plan.target:
                self._target = await probe(self.plan.target, "capacity" in self.plan.scenarios, self.progress)
            else:
                self._lab = await stack.enter_async_context(Lab.open(tls=self.plan.tls))
            for name in self.plan.scenarios:
                self._scenario = name
                await getattr(self, f"_{name}")()
        self.is_whole = True

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(5)
            turns, failed, labels = self._tally.waits.total(), self._tally.failures.total(), self._tally.labels
            step = "".join(f", {name} {labels[name]:g}" for name in {"agents", "rate"} & {*labels})
            self.progress(self._stage + step + f": {turns:,} turns, {failed:,} failed" * bool(turns or failed))

    def _begin(self, stage: str) -> None:
        self._stage, self._tally = f"{self._scenario}: {stage}", Tally()
        self.progress(self._stage)

    def _new_tally(self, subject: Subject, **labels: Any) -> Tally:
        self._tally = Tally({"subject": subject.name, **labels})
        self.rows[self._scenario].append(self._tally)
        return self._tally

    def _subjects(self, *more: Subject, direct: bool = False) -> list[Subject]:
        if self.plan.target:
            return [Subject(self.plan.target.url.shown)]
        own, names = self.plan.own, {n: NATIVE.name + f", {n} workers" * (n > 1) for n in self.plan.workers}
        sized = [replace(own, name=names[n], command=f"{own.command} --workers {n}") for n in names]
        return [*[DIRECT] * direct, *nginx(), *sized, *more, *self.plan.others]

    @contextlib.asynccontextmanager
    async def _fleet(self, subject: Subject, stage: str = "") -> AsyncIterator[Fleet]:
        """The one place where a local run and a deployment's differ."""
        self._begin(subject.name + stage)
        async with contextlib.AsyncExitStack() as stack:
            running = self._target or await stack.enter_async_context(self._lab.run(subject))
            with contextlib.closing(Fleet(running, None if self._target else self._lab.upstream)) as fleet:
                try:
                    yield fleet
                except* BadReplyError as errors:
                    raise BenchError(f"{subject.name} failed: {errors.exceptions[0]}") from None

    async def _sessions(self) -> None:
        async with self._lab.run(SIMULATOR) as simulator:
            for subject in DIRECT, NATIVE, *self.plan.others:
                self._begin(subject.name)
                async with self._lab.run(subject, simulator) as running:
                    rows = await sessions(running.endpoint, self.plan.sessions)
                    self.rows["sessions"] += ({"subject": subject.name, **row} for row in rows)

    async def _capacity(self) -> None:
        plan = self.plan
        for subject in self._subjects():
            async with self._fleet(subject) as fleet:
                tallies = (self._new_tally(subject, agents=count, allowed_ms=plan.delay_ms) for count in plan.fleets)
                await scenarios.capacity(fleet, replace(self.load, pace_ms=plan.fleet_pace_ms), tallies)

    async def _turn(self) -> None:
        """Rounds are interleaved, so that a slow spell on the machine falls on every subject."""
        tallies = [(subject, self._new_tally(subject)) for subject in self._subjects(*self.plan.routes, direct=True)]
        for number in range(self.plan.rounds):
            for subject, tally in tallies:
                if subject != DIRECT or not number:
                    async with self._fleet(subject, f", round {number + 1} of {self.plan.rounds}") as fleet:
                        self._tally = tally
                        await scenarios.turns(fleet, self.load, tally)

    async def _latency(self) -> None:
        for subject in self._subjects(direct=True):
            async with self._fleet(subject) as fleet:
                for rate in self.plan.rates:
                    await scenarios.latency(fleet, self.load, self._new_tally(subject, rate=rate))

    async def _replay(self) -> None:
        trace, speed, load = self.plan.trace, self.plan.speed or 1, replace(self.load, seconds=self.plan.trace_seconds)
        span = max(each.turns[-1].start for each in trace) - min(each.turns[0].start for each in trace)
        for subject in self._subjects():
            async with self._fleet(subject, f", for {min(span / speed, load.seconds):,.0f} s") as fleet:
                await scenarios.replay(fleet, load, self._new_tally(subject), trace, speed)

    async def _memory(self) -> None:
        relaying = replace(self.plan.own, name="seamline, pause_turn=relay", environ={"SEAMLINE_PAUSE_TURN": "relay"})
        for subject in self._subjects(relaying):
            async with self._fleet(subject) as fleet:
                async for row in scenarios.memory(fleet.subject, self.load, self.plan.streams):
                    self.rows["memory"].append({"subject": subject.name, **row})

    async def _size(self) -> None:
        for subject in self._subjects():
            for kilobytes in self.plan.sizes:
                async with self._fleet(subject, f", {kilobytes:,} KB") as fleet:
                    row = await scenarios.size(fleet.subject, kilobytes, self.plan.rounds)
                    self.rows["size"].append({"subject": subject.name, **row})

    async def _savings(self) -> None:
        self._begin("keep_warm off and on")
        self.rows["savings"].append(await savings(self.plan.trace, self.plan.model, self.plan.speed or 20, self._tally))
