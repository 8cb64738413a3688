"""How quickly a large ledger answers, and what a stream beside it feels meanwhile."""

import asyncio
import contextlib
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp

from bench.agents import MODEL, Agent
from bench.client import Connection, Endpoint
from bench.scenarios import Row
from bench.subjects import NATIVE, BenchError, Lab, Subject
from proxy.money.bills import Bill
from proxy.money.ledger import rows as ledger
from proxy.money.ledger.store import Store
from proxy.money.ledger.writing import write_rows
from proxy.money.units import micros, moment, new_id
from proxy.money.usage import Pass

_DAYS = 30
_KEYS = 40
_TURNS = 50  # in each session but the long one
_LONG_TURNS = 2000
_SAMPLES = 5
_BATCH = 20_000
_TOKEN = "bench-admin"
_ENTRY_BYTES = 750  # as for a turn of Claude Code


def fill(location: str, count: int) -> None:
    """The last 30 days of 40 people at work at once, written as the proxy writes. One session is named `long`."""
    chance, step = random.Random(1), _DAYS * 86_400 / count
    start, long_every = time.time() - count * step, max(count // _LONG_TURNS, 1)
    names = [f"{chance.getrandbits(128):032x}" for _ in range(count // _TURNS + _KEYS)]
    entry = b'{"padding":"%b"}' % (b"x" * _ENTRY_BYTES)
    models = [Pass("first", model, 9, 300, 90_000, 900, cost=35_000_000) for model in (MODEL, "other")]

    def row(number: int) -> ledger.Row:
        seconds, charge = start + number * step, models[number % 7 == 0]
        is_long = number % long_every == 0
        key = 0 if is_long else number % _KEYS
        session = "long" if is_long else names[number // (_KEYS * _TURNS) * _KEYS + key]
        made = ledger.Row(micros(seconds), new_id(seconds), f"key-{key}", f"team-{key % 5}", session, entry=entry)
        made.provider, made.model, made.bill = charge.provider, charge.model, Bill([charge])
        made.upstream_ids = (f"req_{number:024}",)
        return made

    with contextlib.closing(Store(location).open()) as db:
        for first in range(0, count, _BATCH):
            with db.transaction():
                write_rows(db, list(map(row, range(first, min(first + _BATCH, count)))))


async def measure(lab: Lab, rows: int) -> list[Row]:
    path = lab.folder / "large.db"
    await asyncio.to_thread(fill, str(path), rows)
    month = moment(micros(time.time() - _DAYS * 86_400)).date()
    queries = {
        "a month by key": f"usage?by=key&since={month}",
        "the session list": "sessions",
        "a page of one session": "requests?session=long&limit=1000",
        "one session by agent": "usage?by=agent&session=long",
        "an upstream's request id": f"requests?id=req_{rows // 2:024}",
    }
    settings = {"SEAMLINE_LEDGER": str(path), "SEAMLINE_ADMIN_TOKEN": _TOKEN, "SEAMLINE_REQUIRE_KEY": "false"}
    results: list[Row] = []
    async with (
        lab.run(Subject("seamline, a large ledger", NATIVE.command, environ=settings)) as running,
        aiohttp.ClientSession(running.endpoint.url.shown, headers={"authorization": f"Bearer {_TOKEN}"}) as client,
    ):
        _, quiet = await _beside_a_stream(running.endpoint, partial(asyncio.sleep, 0.1))
        for name, query in queries.items():
            took, gap = await _beside_a_stream(running.endpoint, partial(_ask, client, query))
            figures = {"query_ms": took * 1000, "gap_ms": gap * 1000, "quiet_gap_ms": quiet * 1000}
            results.append({"query": name, "rows": rows, "samples": _SAMPLES, **figures})
    for part in lab.folder.glob("large.db*"):
        part.unlink()
    return results


async def _ask(client: aiohttp.ClientSession, query: str) -> None:
    async with client.get(f"/api/{query}") as response:
        body = await response.read()
    if response.status != 200 or b"[{" not in body:
        raise BenchError(f"/api/{query} found nothing ({response.status}): {body[:200]!r}")


async def _beside_a_stream(endpoint: Endpoint, work: Callable[[], Awaitable[None]]) -> tuple[float, float]:
    """The work's median time, and the longest gap in a stream that has an event every 5 ms."""
    with contextlib.closing(await Connection.open(endpoint)) as connection:
        connection.send(Agent(1, 20_000, endpoint.model).request(20_000, 5)[0])
        await asyncio.sleep(0.1)
        times = []
        for _ in range(_SAMPLES):
            began = time.perf_counter()
            await work()
            times.append(time.perf_counter() - began)
        await asyncio.sleep(0.02)  # for the read that ends a gap
        return statistics.median(times), connection.reply.longest_gap
