"""The measurements. Each drives one running subject, and fills a tally or gives rows of figures."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Iterator, Sequence

from bench.agents import BYTES_PER_TOKEN, Agent
from bench.client import Connection, Endpoint
from bench.fleet import Fleet, Load, Row, Tally
from bench.meter import supports
from bench.subjects import Running
from bench.trace import Conversation

_LATE_SECONDS = 0.005
# A subject that is slow to start its answers has fewer events to delay, so their rate must hold up as well.
_LEAST_SHARE_OF_EVENTS = 0.8
MOST_ERROR_PERCENT = 1


def _agents(endpoint: Endpoint, load: Load) -> list[Agent]:
    return [load.agent(endpoint, number) for number in range(load.agents)]


async def turns(fleet: Fleet, load: Load, tally: Tally) -> None:
    agents, stagger = _agents(fleet.endpoint, load), min(load.cycle_seconds, load.seconds) / load.agents
    with fleet.measuring(tally):
        async with asyncio.TaskGroup() as group:
            for number, agent in enumerate(agents):
                group.create_task(fleet.work(agent, load, number * stagger, load.seconds))


async def capacity(fleet: Fleet, load: Load, tallies: Iterator[Tally]) -> None:
    """A fleet that grows to each tally's `agents`, and stops at the first size that is not carried."""
    working: list[asyncio.Task[None]] = []
    async with asyncio.TaskGroup() as group:
        for tally in tallies:
            # Newcomers join over the length of one turn, so that turns keep starting evenly.
            joining = range(len(working), tally.labels["agents"])
            for number in joining:
                working.append(group.create_task(fleet.work(load.agent(fleet.endpoint, number), load, 0)))
                await asyncio.sleep(load.cycle_seconds / len(joining))
            with fleet.measuring(tally):
                await asyncio.sleep(load.seconds)
            tally.labels["carried"] = verdict(tally.row(), load)
            if tally.labels["carried"] == "no":
                break
        for task in working:
            task.cancel()


def verdict(row: Row, load: Load) -> str:
    due = _LEAST_SHARE_OF_EVENTS * row["agents"] * load.events / load.cycle_seconds * row["seconds"]
    if row.get("error_percent", 0) > MOST_ERROR_PERCENT or (supports(due, 99) and row["events"] < due):
        return "no"
    worst = row["event_p99_ms"]
    return "too few events" if worst is None else "yes" if worst <= row["allowed_ms"] else "no"


async def latency(fleet: Fleet, load: Load, tally: Tally) -> None:
    """Requests at a fixed rate, however slow the answers. Each is timed from when it was due, so no stall hides."""
    agents, rate = _agents(fleet.endpoint, load), tally.labels["rate"]

    async def arrive(agent: Agent, due: float) -> None:
        agent.restart_if_long()
        request = agent.request(20, 0, "stamped", result_bytes=100)
        await asyncio.sleep(due - time.perf_counter() - 0.001)
        while time.perf_counter() < due:  # timers are only good to a millisecond
            await asyncio.sleep(0)
        tally.sums["late"] += time.perf_counter() - due > _LATE_SECONDS
        await fleet.ask(agent, *request, due)

    for agent in agents if fleet.endpoint.echoes else ():  # conversations are under way, not new
        await fleet.ask(agent, *agent.request(1, 0, "stamped"))
    with fleet.measuring(tally):
        async with asyncio.TaskGroup() as group:
            first = time.perf_counter() + 0.005
            for number in range(max(int(rate * load.seconds / 2), 1)):
                await asyncio.sleep(first + number / rate - time.perf_counter() - 0.003)
                group.create_task(arrive(agents[number % len(agents)], first + number / rate))


async def replay(fleet: Fleet, load: Load, tally: Tally, trace: Sequence[Conversation], speed: float) -> None:
    """Each turn is sent at its time, or when the one before it ends, with an event for each token of its output."""
    origin, began = min(each.turns[0].start for each in trace), time.perf_counter()

    async def converse(number: int, conversation: Conversation) -> None:
        agent, before = None, 0
        for turn in conversation.turns:
            if (due := (turn.start - origin) / speed) > load.seconds:
                break
            await asyncio.sleep(began + due - time.perf_counter())
            size = turn.input * BYTES_PER_TOKEN
            agent = agent or load.agent(fleet.endpoint, number, max(size, 1))
            # Traces count shared tokens in blocks, so a prefix that is whole may seem a little short.
            agent.fit(turn.shared * BYTES_PER_TOKEN if turn.shared < 0.98 * before else agent.size, size)
            counts: Row = {"tokens": turn.input, "shared": turn.shared}
            counts["result_bytes"] = min(max(size - agent.size - 1500, 0), 6000)
            tally.sums["late"] += time.perf_counter() - began - due > 1
            await fleet.ask(agent, *agent.request(turn.output, load.pace_ms / speed, "stamped", **counts))
            before = turn.input
        if agent:
            fleet.close(agent)

    with fleet.measuring(tally):
        async with asyncio.TaskGroup() as group:
            for number, conversation in enumerate(trace):
                group.create_task(converse(number, conversation))


async def memory(subject: Running, load: Load, counts: Sequence[int]) -> AsyncIterator[Row]:
    """Resident memory as more and more streams are held open, each after a request of full size."""
    agents, before = _agents(subject.endpoint, load), subject.resident_bytes()
    connections: list[Connection] = []
    with contextlib.ExitStack() as stack:
        for count in counts:
            while len(connections) < count:
                connection = stack.enter_context(contextlib.closing(await Connection.open(subject.endpoint)))
                agent = agents[len(connections) % len(agents)]
                before_turn, _ = agent.size, connection.send(agent.request(3600, 1000)[0])
                agent.fit(before_turn, 0)
                connections.append(connection)
                batch = connections[-8:] if len(connections) % 8 == 0 or len(connections) == count else []
                while not all(each.reply.pieces or each.transport.is_closing() for each in batch):
                    await asyncio.sleep(0.001)
            await asyncio.sleep(0.3)
            if ended := sum(bool(c.reply.status or c.transport.is_closing()) for c in connections):
                raise ConnectionError(f"{ended} of {count} streams ended early; is `ulimit -Hn` above {2 * count}?")
            resident = subject.resident_bytes()
            yield {"streams": count, "resident_mb": resident / 1e6, "kb_each": (resident - before) / count / 1000}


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
