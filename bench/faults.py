"""Many agents, a misbehaving upstream, misbehaving clients and a memory cap, and what must hold all the same."""

import asyncio
import contextlib
import gzip
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from bench.agents import Agent
from bench.client import BadReplyError, Connection
from bench.report.verdicts import Check
from bench.subjects import COMBO, Lab, Running
from proxy.money.ledger.store import Store
from proxy.net.pool import IDLE_SECONDS

_MEMORY_CAP = 1024**3
_TIMEOUT_SECONDS = 4
_SETTLE_SECONDS = int(IDLE_SECONDS) + 15
_LEDGER = "faults.db"
_SUBJECT = replace(
    COMBO,
    config=f'{COMBO.config}server.ledger = "{_LEDGER}"\n',
    environ={f"SEAMLINE_{side}_TIMEOUT_SECONDS": str(_TIMEOUT_SECONDS) for side in ("UPSTREAM", "CLIENT")},
)
_CLIENTS = {"reads": 93, "reads slowly": 1, "stalls in mid-upload": 2, "vanishes": 4}

Tokens = tuple[int, ...]  # input, cache reads, output


class _Storm:
    def __init__(self, proxy: Running, seconds: float) -> None:
        self._proxy = proxy
        self._deadline = time.monotonic() + seconds
        self.outcomes: Counter[str] = Counter()
        self.broken: Counter[str] = Counter()
        self.refusals: dict[str, list[float]] = defaultdict(list)
        self.reported: dict[str, Tokens] = {}  # for each whole answer, by its request's id

    @property
    def is_on(self) -> bool:
        return time.monotonic() < self._deadline

    async def agent(self, seed: int, ramp: float) -> None:
        rng = random.Random(seed)
        await asyncio.sleep(rng.random() * ramp)
        while self.is_on:
            agent = Agent(rng.randrange(10**9), 40_000, self._proxy.endpoint.model, damaged=rng.random() < 0.2)
            with contextlib.closing(await Connection.open(self._proxy.endpoint)) as connection:
                while self.is_on and agent.size < 80_000 and not connection.transport.is_closing():
                    (habit,) = rng.choices(list(_CLIENTS), list(_CLIENTS.values()))
                    try:
                        async with asyncio.timeout(120):
                            self.outcomes[f"{habit}: {await self._turn(connection, agent, habit, rng)}"] += 1
                    except (BadReplyError, TimeoutError) as error:
                        self.broken[f"{habit}: {error!r:.100}"] += 1
                        break

    async def _turn(self, connection: Connection, agent: Agent, habit: str, rng: random.Random) -> str:
        body, order = agent.request(40, 1, "bulky") if habit == "reads slowly" else agent.request(30, 200, "faulty")
        if habit == "stalls in mid-upload":
            reply = await connection.send(body[: len(body) // 2], length=len(body))
            if reply.status != 408:
                raise BadReplyError(f"status {reply.status}")
            return reply.ending(None)
        answer = connection.send(body)
        if habit == "vanishes":
            await asyncio.sleep(rng.random() * 3)
            connection.close()
            return "gone"
        if habit == "reads slowly":
            connection.transport.pause_reading()
            await asyncio.sleep(_TIMEOUT_SECONDS / 2)
            connection.transport.resume_reading()
        reply = await answer
        if (ending := reply.ending(order)) == "whole":
            self.reported[reply.headers[b"seamline-request-id"].decode()] = tuple(order.usage.values())
        return ending

    async def abuse(self) -> None:
        bomb = gzip.compress(b" " * 10**7) * 200
        endless = Agent(0, 1000, self._proxy.endpoint.model).request(1, 0, "endless")[0]
        attempts = {
            "An oversized body": (lambda c: c.send(b" " * 10**6, length=10**9), 413),
            "A body that expands past the limit": (lambda c: c.send(bomb, more="content-encoding: gzip\r\n"), 413),
            "An endless upstream event": (lambda c: c.send(endless), 200),
        }
        while self.is_on:
            for name, (send, status) in attempts.items():
                with contextlib.closing(await Connection.open(self._proxy.endpoint)) as connection:
                    start = time.monotonic()
                    reply = await send(connection)  # type: ignore[no-untyped-call]
                    is_refused = reply.status == status and reply.ending(None) != "whole"
                    self.refusals[name].append(time.monotonic() - start if is_refused else float("inf"))
            await asyncio.sleep(min(20, self._deadline - time.monotonic()))


async def _state(proxy: Running) -> dict[str, float]:
    assert proxy.process is not None
    descriptors = proxy.process.num_fds()
    async with aiohttp.ClientSession() as session, session.get(f"{proxy.endpoint.url.shown}/metrics") as response:
        samples = [s for family in text_string_to_metric_families(await response.text()) for s in family.samples]
    state: dict[str, float] = defaultdict(float, descriptors=descriptors)
    for sample in samples:
        if sample.labels.get("budget") != "outlines":  # a cache, which is meant to outlive its requests
            state[sample.name.removeprefix("seamline_")] += sample.value
    return state


def ledger_check(reported: Mapping[str, Tokens], stored: Iterable[Sequence[Any]]) -> Check:
    """`stored` has each request's id and tokens. A missing row fails, and so does a second one."""
    rows = defaultdict(list)
    for request_id, *tokens in stored:
        rows[request_id].append(tuple(tokens))
    wrong = [request_id for request_id, tokens in reported.items() if rows[request_id] != [tokens]]
    found = f"{len(reported) - len(wrong):,} of {len(reported):,}"
    found += f"; {wrong[0]} has {rows[wrong[0]]}, not {reported[wrong[0]]}" if wrong else ""
    return "The ledger has the upstream's tokens for every whole answer", found, bool(reported) and not wrong


async def run_faults(
    agents: int, seconds: float, refusal_seconds: float, progress: Callable[[str], None]
) -> tuple[Counter[str], list[Check]]:
    """What the clients got, and each check with its figure and verdict."""
    async with Lab.open() as lab, lab.run(_SUBJECT) as proxy:
        assert proxy.process is not None
        if sys.platform == "linux":
            proxy.process.rlimit(psutil.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
        await asyncio.sleep(1)
        rest = await _state(proxy)
        storm, resident = _Storm(proxy, seconds), []

        async def watch() -> None:
            while storm.is_on:
                resident.append(proxy.resident_bytes() / 1e6)
                if len(resident) % 10 == 1:
                    progress(f"{len(resident)} of {seconds:g} s: {storm.outcomes.total()} turns, {resident[-1]:.0f} MB")
                await asyncio.sleep(1)

        ramp = min(seconds / 4, 6)
        await asyncio.gather(watch(), storm.abuse(), *(storm.agent(seed, ramp) for seed in range(agents)))
        progress("waiting for idle connections to close")
        watched = ("descriptors", "tasks", "open_streams", "held_bytes")
        for _ in range(_SETTLE_SECONDS):
            after = await _state(proxy)
            if all(after[name] <= rest[name] for name in watched):
                break
            await asyncio.sleep(1)
        peak = proxy.peak_bytes() / 1e6
        with contextlib.closing(Store(str(lab.folder / _LEDGER)).open()) as db:
            # The row of the target that answered. One that broke off before it may have a row too, with an estimate.
            stored = db.query("SELECT id, input, cache_read, output FROM requests WHERE entry IS NOT NULL")
    quarter = max(len(resident) // 4, 1)
    early, late = statistics.median(resident[quarter : 2 * quarter] or resident), statistics.median(resident[-quarter:])
    return storm.outcomes, [
        ("Every reply ended properly and reached its own client", str(dict(storm.broken) or "yes"), not storm.broken),
        ledger_check(storm.reported, stored),
        ("No internal fault", f"{after['faults_total']:g}", not after["faults_total"]),
        *(
            (f"{name} is refused quickly", f"at most {max(t):.2f} s", max(t) < refusal_seconds)
            for name, t in storm.refusals.items()
        ),
        *(
            (f"{name} back at rest", f"{rest[name]:g}, then {after[name]:g}", after[name] <= rest[name])
            for name in watched
        ),
        ("Memory is flat", f"{early:.0f} MB in the second quarter, {late:.0f} in the last", late < 1.1 * early),
        ("Memory stays under the cap", f"peak {peak:.0f} MB", peak * 1e6 < _MEMORY_CAP),
    ]
