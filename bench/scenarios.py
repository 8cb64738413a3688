"""The measurements. Each drives one running subject and returns one row of figures."""

import asyncio
import contextlib
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from bench.agents import Agent
from bench.client import Connection, Endpoint
from bench.meter import Meter, percentile, percentiles
from bench.subjects import Running

Row = dict[str, float | str | None]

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


async def turns(subject: Running, upstream: Running | None, load: Load) -> tuple[Row, list[float]]:
    """Agents that each take one paced turn after another. Also gives each turn's wait for its first byte."""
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

    meter = Meter(subject, upstream)
    await asyncio.gather(*itertools.starmap(work, enumerate(agents)))
    used = meter.read()
    row: Row = {"cpu_ms": used.cpu_ms_each(len(waits)), "resident_mb": subject.resident_bytes() / 1e6 or None}
    return row | {"limit": ", ".join(used.limits)}, waits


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
        meter, start = Meter(subject, upstream), time.perf_counter() + 0.05
        arrivals = []
        for number in range(max(int(rate * seconds), 1)):
            due = start + number / rate
            await asyncio.sleep(due - time.perf_counter() - 0.003)
            arrivals.append(asyncio.create_task(arrive(agents[number % len(agents)], due)))
        await asyncio.gather(*arrivals)
        used = meter.read()
        is_late = (percentile(lateness, 99) or percentile(lateness, 95) or 0) > _LATE_SECONDS
        limit = ", ".join([*used.limits, *["the generator sent late"] * is_late])
        row: Row = {
            "rate": int(rate) if rate == int(rate) else rate,
            "turns": len(waits),
            "cpu_ms": used.cpu_ms_each(len(waits)),
        }
        return {**row, **percentiles(waits), "limit": limit}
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


async def size(subject: Running, kilobytes: int, samples: int) -> Row:
    """The first two turns of a few conversations, one at a time."""
    before = subject.resident_bytes()
    waits: tuple[list[float], list[float]] = [], []
    peaks = []
    with contextlib.closing(await Connection.open(subject.endpoint)) as connection:
        for seed in range(samples):
            agent = Agent(seed, kilobytes * 1000, subject.endpoint.model)
            for own in waits:
                request = agent.request(5, 0)
                sent = time.perf_counter()
                own.append((await connection.turn(*request)).first_byte - sent)
            peaks.append((subject.peak_bytes() - before) / agent.size)
    return {
        "transcript_kb": kilobytes,
        "samples": samples,
        "first_turn_ms": statistics.median(waits[0]) * 1000,
        "next_turn_ms": statistics.median(waits[1]) * 1000,
        "peak_over_body": peaks[0],  # later ones include what is kept of earlier conversations
    }
