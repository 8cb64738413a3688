"""How many agents one process carries before their events arrive late."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from bench.agents import Agent
from bench.client import Connection
from bench.meter import Meter, Used, percentiles
from bench.scenarios import Load, Row
from bench.subjects import Running

PACE_MS = 25  # 40 events a second, about as a large model writes
# A subject that is slow to start its answers has fewer events to delay, so their rate must hold up as well.
_LEAST_SHARE_OF_EVENTS = 0.8


async def capacity(
    subject: Running, upstream: Running, load: Load, counts: Sequence[int], delay_ms: float
) -> AsyncIterator[Row]:
    """A fleet that grows through `counts`, and stops at the first size that is not carried."""
    turn_seconds = load.events * PACE_MS / 1000
    agents = load.new_agents(subject.endpoint, max(counts))  # made first, since making them would delay events
    delays: list[float] = []
    working: list[asyncio.Task[None]] = []

    async def work(agent: Agent, after: float) -> None:
        await asyncio.sleep(after)
        with contextlib.closing(await Connection.open(subject.endpoint)) as connection:
            connection.delays = delays
            while True:
                grows = agent.size < 2000 * load.transcript_kb
                await connection.turn(*agent.request(load.events, PACE_MS, "stamped", grows=grows))

    async def run_for(seconds: float) -> None:
        for failed in (await asyncio.wait(working, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION))[0]:
            failed.result()

    try:
        for count in sorted(counts):
            # Newcomers join over the length of one turn, so that turns keep starting evenly.
            joining = agents[len(working) : count]
            working += (asyncio.create_task(work(a, turn_seconds * n / len(joining))) for n, a in enumerate(joining))
            await run_for(turn_seconds)
            meter = Meter(subject, upstream)
            delays.clear()
            await run_for(load.seconds)
            row = judge(count, delays, meter.read(), delay_ms)
            yield row
            if row["carried"] == "no":
                return
    finally:
        for task in working:
            task.cancel()
        await asyncio.gather(*working, return_exceptions=True)


def judge(agents: int, delays: Sequence[float], used: Used, delay_ms: float) -> Row:
    figures, rate = percentiles(delays, "event_"), len(delays) / used.seconds
    worst = figures["event_p99_ms"]
    keeps_up = rate >= _LEAST_SHARE_OF_EVENTS * agents * 1000 / PACE_MS
    return {
        "agents": agents,
        "events": len(delays),
        "events_per_second": rate,
        **figures,
        "core_percent": 100 * used.cpu_seconds / used.seconds,
        "allowed_ms": delay_ms,
        "carried": "too few events" if worst is None else "yes" if keeps_up and worst <= delay_ms else "no",
        "limit": ", ".join(used.limits),
    }
