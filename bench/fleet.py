"""Agents that load one subject, here or elsewhere, and the count of what they got."""

import asyncio
import contextlib
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from bench.agents import STAMP, Agent, Order
from bench.client import BadReplyError, Connection, Endpoint, Reply
from bench.meter import Meter, Times, Used
from bench.subjects import Running

Row = dict[str, Any]

_PATIENCE_SECONDS = 60  # for an answer, beyond the time that its events should take
_PROMPT_TOKENS = re.compile(rb'"(cache_read_|cache_creation_|)input_tokens": ?(\d+)')
_FIRST_SEED = random.randrange(10**8, 9 * 10**8)  # a deployment must not take this run's sessions for the last one's


@dataclass(frozen=True)
class Load:
    """What was asked for."""

    agents: int
    mix_kb: Sequence[int]
    events: int
    pace_ms: float
    damaged: float
    seconds: float
    think_seconds: float = 0

    @property
    def cycle_seconds(self) -> float:
        return self.events * self.pace_ms / 1000 + self.think_seconds

    def agent(self, endpoint: Endpoint, number: int, size: int = 0) -> Agent:
        size = size or self.mix_kb[number % len(self.mix_kb)] * 1000
        damaged = round((number + 1) * self.damaged) > round(number * self.damaged)
        # Made-up signatures pass only the bench's own upstream.
        return Agent(_FIRST_SEED + number, size, endpoint.model, damaged=damaged, thinks=endpoint.echoes)


@dataclass
class Tally:
    """One row's measurements, which can be read at any moment."""

    labels: Row = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=lambda: defaultdict(int))
    failures: Counter[str] = field(default_factory=Counter)
    waits: Times = field(default_factory=Times)
    delays: Times = field(default_factory=Times)
    rounds: list[tuple[Used, int]] = field(default_factory=list)  # each with its turns

    def add(self, body: bytes, order: Order, reply: Reply, began: float) -> None:
        self.waits.add(reply.first_byte - began)
        text = b"".join(reply.pieces)
        tokens = {kind: int(count) for kind, count in _PROMPT_TOKENS.findall(text[:1000] + text[-1000:])}
        own = {"bytes": len(body), "prompt": sum(tokens.values()), "cached": tokens.get(b"cache_read_", 0)}
        own |= {"events_got": text.count(b"event: content_block_delta"), "events_asked": order.events}
        for name, value in own.items():
            self.sums[name] += value
        self.sums["ms_got"] += (time.perf_counter() - reply.first_byte) * 1000
        self.sums["ms_asked"] += (order.events + 1) * order.gap_ms

    def row(self) -> Row:
        sums, turns, failed = self.sums, self.waits.total(), self.failures.total()
        seconds, requests = sum(used.seconds for used, _ in self.rounds), turns + failed
        costs = [used.cpu_seconds / count * 1000 for used, count in self.rounds if used.cpu_seconds and count]
        row: Row = {"seconds": seconds, "requests": requests, "turns": turns, "events": sums["events"]}
        row |= {"turns_per_second": turns / seconds, "events_per_second": sums["events"] / seconds}
        row |= self.waits.percentiles() | self.delays.percentiles("event_")
        row["limit"] = ", ".join(sorted({limit for used, _ in self.rounds for limit in used.limits}))
        row["failures"] = dict(sorted(self.failures.items()))
        if requests:
            row |= {"error_percent": 100 * failed / requests, "refused_percent": 100 * self.failures["429"] / requests}
        if costs:
            row["cpu_ms"] = statistics.median(costs)
            row["core_percent"] = 100 * sum(used.cpu_seconds for used, _ in self.rounds) / seconds
        if len(costs) > 1:
            row["cpu_range"] = f"{min(costs):.2f}\N{EN DASH}{max(costs):.2f}"
        unlike = [f"{failed:,} of {requests:,} requests failed"] if failed else []
        if turns:
            events, pace = sums["events_got"] / turns, sums["ms_got"] / (sums["events_got"] + turns)
            asked_pace = sums["ms_asked"] / (sums["events_asked"] + turns)
            row |= {"request_kb": sums["bytes"] / turns / 1000, "events_each": events, "pace_ms": pace}
            row["cached_percent"] = 100 * sums["cached"] / sums["prompt"] if sums["prompt"] else None
            if sums["events_got"] != sums["events_asked"]:
                unlike.append(f"answers had {events:,.0f} events, not {sums['events_asked'] / turns:,.0f}")
            if abs(pace - asked_pace) > 0.2 * asked_pace + 1:
                unlike.append(f"events were {pace:.1f} ms apart, not {asked_pace:.3g}")
        if sums["late"] > turns / 100:
            unlike.append(f"{sums['late']:,} requests were sent late")
        return row | {"unlike": "; ".join(unlike)} | self.labels


class Fleet:
    def __init__(self, subject: Running, upstream: Running | None = None) -> None:
        self.subject, self.endpoint, self._upstream = subject, subject.endpoint, upstream
        self.tally = Tally()  # Outside a measurement, this one is thrown away.
        self._idle: dict[Agent, list[Connection]] = defaultdict(list)

    def close(self, *agents: Agent) -> None:
        """Close these agents' connections, or everyone's if none is named."""
        for connection in [each for agent in agents or list(self._idle) for each in self._idle.pop(agent, ())]:
            connection.close()

    @contextlib.contextmanager
    def measuring(self, tally: Tally) -> Iterator[None]:
        """Count into `tally` during the block. What was measured is kept, however the block ends."""
        self.tally, meter, before = tally, Meter(self.subject, self._upstream), tally.waits.total()
        try:
            yield
        finally:
            tally.rounds.append((meter.read(), tally.waits.total() - before))
            tally.labels["resident_mb"] = self.subject.resident_bytes() / 1e6 or None
            self.tally = Tally()

    def _count(self, lines: bytes) -> None:
        self.tally.sums["events"] += lines.count(b"event: content_block_delta")
        now = time.monotonic()
        for sent in STAMP.findall(lines) if self.endpoint.shares_clock else ():
            self.tally.delays.add(now - int(sent) / 1e6)

    async def ask(self, agent: Agent, body: bytes, order: Order, due: float = 0, more: str = "") -> float:
        """Send a request, and return the seconds until a retry, or 0 if it was answered. A torn answer raises."""
        began, idle, connection, reply = due or time.perf_counter(), self._idle[agent], None, Reply()
        idle[:] = [each for each in idle if not each.transport.is_closing()]
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS + 2 * order.events * order.gap_ms / 1000):
                connection = idle.pop() if idle else await Connection.open(self.endpoint)
                connection.on_lines = self._count
                answer = connection.send(body, more=f"x-claude-code-session-id: {agent.session}\r\n{more}")
                reply = connection.reply
                await answer
        except (BadReplyError, OSError) as error:
            if reply.first_byte:
                raise BadReplyError(str(error) or "an answer stalled part way") from None
        finally:
            if connection is not None:
                idle.append(connection)
                if not reply.status:
                    connection.close()
        if reply.status != 200:
            self.tally.failures[str(reply.status or "no answer")] += 1
        elif reply.ending(order if self.endpoint.echoes else None) != "whole":
            self.tally.failures["error event"] += 1
        else:
            self.tally.add(body, order, reply, began)
            return 0
        return reply.retry_seconds

    async def work(self, agent: Agent, load: Load, after: float, seconds: float = float("inf")) -> None:
        """One turn after another. A request that fails is sent again when the subject says, as a client's is."""
        await asyncio.sleep(after)
        deadline, wait = time.perf_counter() + seconds, 0.0
        while time.perf_counter() < deadline:
            if not wait:
                agent.restart_if_long()
                request = agent.request(load.events, load.pace_ms, "stamped")
            wait = await self.ask(agent, *request)
            pause = wait or load.think_seconds * random.expovariate(1)
            left = deadline - time.perf_counter()
            await asyncio.sleep(min(pause, left))
            if pause >= left:  # a timer may end a little early
                break
