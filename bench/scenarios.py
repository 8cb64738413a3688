"""The measurements. Each drives one running subject and returns one row of figures."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from bench.agents import Agent
from bench.client import Connection, Endpoint
from bench.subjects import Running

Row = dict[str, float | str | None]

_BUSY_SHARE = 0.85
_LATE_SECONDS = 0.005


@dataclass(frozen=True)
class Load:
    agents: int
    transcript_kb: int
    events: int
    pace_ms: float
    damaged: float
    seconds: float

    def new_agents(self, endpoint: Endpoint, count: int | None = None) -> list[Agent]:
        count = count or self.agents
        damaged = round(count * self.damaged)
        size = self.transcript_kb * 1000
        # Made-up signatures pass only the bench's own upstream.
        return [Agent(n, size, endpoint.model, damaged=n < damaged, thinks=endpoint.echoes) for n in range(count)]


class _Meter:
    """CPU used from here on by the subject, and whether the bench's own processes held the run back."""

    def __init__(self, subject: Running, upstream: Running | None) -> None:
        self._watched = {"subject": subject, "upstream": upstream or Running(subject.endpoint)}
        self._start, self._used = time.perf_counter(), self._read()
        psutil.cpu_percent()

    def _read(self) -> dict[str, float]:
        used = {name: running.cpu_seconds() for name, running in self._watched.items()}
        return used | {"generator": time.process_time()}

    def row(self, waits: Sequence[float], lateness: Sequence[float] = (0,)) -> Row:
        used = {name: seconds - self._used[name] for name, seconds in self._read().items()}
        elapsed = time.perf_counter() - self._start
        limits = [f"the {name} was busy" for name in ("generator", "upstream") if used[name] > _BUSY_SHARE * elapsed]
        limits += ["the machine was busy"] if psutil.cpu_percent() > 100 * _BUSY_SHARE else []
        limits += ["the generator sent late"] if _percentile(lateness, 0.99) > _LATE_SECONDS else []
        return {
            "turns": len(waits),
            "cpu_ms": used["subject"] / len(waits) * 1000 if self._watched["subject"].process else None,
            **{f"p{share}_ms": _percentile(waits, share / 100) * 1000 for share in (50, 95, 99)},
            "limit": ", ".join(limits),
        }


def _percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]


async def turns(subject: Running, upstream: Running | None, load: Load) -> Row:
    """Agents that each take one paced turn after another."""
    agents, waits = load.new_agents(subject.endpoint), []
    stagger = min(load.events * load.pace_ms / 1000, load.seconds) / load.agents

    async def work(number: int, agent: Agent) -> None:
        await asyncio.sleep(number * stagger)
        deadline = time.perf_counter() + load.seconds
        with contextlib.closing(await Connection.open(subject.endpoint)) as connection:
            while time.perf_counter() < deadline:
                request = agent.request(load.events, load.pace_ms, grows=agent.size < 2000 * load.transcript_kb)
                sent = time.perf_counter()
                waits.append((await connection.turn(*request)).first_byte - sent)

    meter = _Meter(subject, upstream)
    await asyncio.gather(*itertools.starmap(work, enumerate(agents)))
    return meter.row(waits) | {"resident_mb": subject.resident_bytes() / 1e6 or None}


async def latency(subject: Running, upstream: Running | None, load: Load, rate: float, seconds: float) -> Row:
    """Requests at a fixed rate, however slow the answers. Each is timed from when it was due, so no stall hides."""
    agents = load.new_agents(subject.endpoint)
    idle = [await Connection.open(subject.endpoint) for _ in range(4)]
    waits: list[float] = []
    lateness: list[float] = []

    async def arrive(agent: Agent, due: float) -> None:
        request = agent.request(20, 0, grows=False)
        await asyncio.sleep(due - time.perf_counter() - 0.001)
        while time.perf_counter() < due:  # timers are only good to a millisecond
            await asyncio.sleep(0)
        lateness.append(time.perf_counter() - due)
        connection = idle.pop() if idle else await Connection.open(subject.endpoint)
        try:
            waits.append((await connection.turn(*request)).first_byte - due)
        finally:
            idle.append(connection)

    try:
        for agent in agents if subject.endpoint.echoes else ():  # conversations are under way, not new
            await idle[0].turn(*agent.request(1, 0))
        meter, start = _Meter(subject, upstream), time.perf_counter() + 0.05
        arrivals = []
        for number in range(max(int(rate * seconds), 1)):
            due = start + number / rate
            await asyncio.sleep(due - time.perf_counter() - 0.003)
            arrivals.append(asyncio.create_task(arrive(agents[number % len(agents)], due)))
        await asyncio.gather(*arrivals)
        return {"rate": rate} | meter.row(waits, lateness)
    finally:
        for connection in idle:
            connection.close()


async def memory(subject: Running, load: Load, counts: Sequence[int]) -> list[Row]:
    """Resident memory as more and more streams are held open, each after a request of full size."""
    agents, before = load.new_agents(subject.endpoint), subject.resident_bytes()
    connections: list[Connection] = []
    rows: list[Row] = []
    try:
        for count in sorted(counts):
            while len(connections) < count:
                batch = [await Connection.open(subject.endpoint) for _ in range(min(8, count - len(connections)))]
                answers = []
                for connection in batch:
                    body, _ = agents[len(connections) % len(agents)].request(3600, 1000, grows=False)
                    answers.append(connection.send(body))
                    connections.append(connection)
                while not all(c.reply.pieces or answer.done() for c, answer in zip(batch, answers, strict=True)):
                    await asyncio.sleep(0.001)
            await asyncio.sleep(0.3)
            if ended := sum(bool(c.reply.status or c.transport.is_closing()) for c in connections):
                raise ConnectionError(f"{ended} of {count} streams ended early; is `ulimit -Hn` above {2 * count}?")
            resident = subject.resident_bytes()
            rows.append(
                {"streams": count, "resident_mb": resident / 1e6, "kb_each": (resident - before) / count / 1000}
            )
    finally:
        for connection in connections:
            connection.close()
    return rows


async def size(subject: Running, kilobytes: int) -> Row:
    """One transcript's first two turns, and the longest pause that they cause in another client's stream."""
    agent = Agent(1, kilobytes * 1000, subject.endpoint.model)
    requests = [agent.request(5, 0) for _ in range(2)]
    before = peak = subject.resident_bytes()
    waits = []
    with contextlib.closing(await Connection.open(subject.endpoint)) as bystander:
        bystander.send(Agent(2, 1000, subject.endpoint.model).request(100_000, 2)[0])
        await asyncio.sleep(0.1)
        bystander.reply.longest_gap = 0
        with contextlib.closing(await Connection.open(subject.endpoint)) as connection:
            for request in requests:
                sent = time.perf_counter()
                waits.append((await connection.turn(*request)).first_byte - sent)
                peak = max(peak, subject.peak_bytes())
        await asyncio.sleep(0.02)
        return {
            "transcript_kb": kilobytes,
            "first_turn_ms": waits[0] * 1000,
            "next_turn_ms": waits[1] * 1000,
            "peak_over_body": (peak - before) / len(requests[1][0]),
            "stall_ms": bystander.reply.longest_gap * 1000,
        }
