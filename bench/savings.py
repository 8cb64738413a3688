"""What keeping caches warm saves on a trace, by the upstream's own bill.

A turn that follows another closely costs the same with renewals and without, so it is priced and not sent. Each long
pause, and each conversation's end, is replayed as a short session of its own, with small bodies and the trace's counts.
"""

import asyncio
import contextlib
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import aiohttp

from bench.agents import CACHE_SECONDS, Agent
from bench.fleet import Fleet, Row, Tally
from bench.subjects import TEAM, BenchError, Lab, Running
from bench.trace import Conversation, Turn
from proxy.money.prices import built_in

_KINDS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_PAUSES_A_SECOND = 30
_LEAD_SECONDS = 1.5  # the least by which a renewal precedes an expiry
_LEDGER_SECONDS = 3  # by when the account has every turn
_CONFIG = """
server.admin_token = "bench-admin"
cache.keep_warm = "{setting}"
providers.bench = {{base_url = "{{upstream}}", first_party = true, api_key = "made-up", cache_ttl_seconds = {ttl}}}
prices."{model}" = {{input = {0}, output = {1}, cache_read = {2}, cache_write = {3}}}
keys.bench = {{key = "bench-key", keep_warm = "off"}}  # for the turns that show that it has started
keys.trace.key = "trace-key"
"""
Pause = tuple[Turn, Turn | None, bool]  # the turn before it, the one after if there is one, and whether a subagent's


def split(trace: Sequence[Conversation], shortest: float) -> tuple[Counter[str], list[Pause]]:
    """The tokens of the turns that no renewal can affect, and the pauses."""
    tokens: Counter[str] = Counter()
    pauses: list[Pause] = []
    for conversation in trace:
        for before, turn in zip([None, *conversation.turns], [*conversation.turns, None], strict=True):
            if before and (turn is None or turn.start - before.start >= shortest):
                pauses.append((before, turn, conversation.subagent))
            elif turn:
                read = min(turn.shared, before.input) if before else 0
                tokens.update(dict(zip(_KINDS, (0, turn.output, read, turn.input - read), strict=True)))
    return tokens, pauses


async def _get(running: Running, path: str) -> Any:
    url, headers = running.endpoint.url.shown + path, {"authorization": "Bearer bench-admin"}
    async with aiohttp.request("GET", url, headers=headers, raise_for_status=True) as response:
        return await response.json()


async def savings(trace: Sequence[Conversation], model: str, speed: float, tally: Tally) -> Row:
    if model not in built_in().models or speed > 100:
        raise BenchError("savings needs a --model of the built-in price table, and a --speed of 100 at most.")
    prices, ttl = built_in().models[model].prices[:4], CACHE_SECONDS / speed
    # No renewal keeps an entry for longer than this, so no pause needs to be waited out further.
    reach = (min(round((prices[3] - prices[2]) / prices[2] / 4), 12) + 1) * ttl
    unsent, pauses = split(trace, 0.95 * CACHE_SECONDS - _LEAD_SECONDS * speed)
    # In the trace's order, a run of losing pauses would fall into one moment and could stop the renewals.
    random.Random(0).shuffle(pauses)

    async def replay(fleet: Fleet, number: int, before: Turn, after: Turn | None, subagent: bool) -> None:
        await asyncio.sleep(number / _PAUSES_A_SECOND)
        agent = Agent(number, 1000, model)

        async def send(turn: Turn, mode: str) -> None:
            stop = "tool_use" if turn.stop == "tool_use" else "end_turn"
            counts: Row = {"tokens": turn.input, "shared": turn.shared, "cache_seconds": ttl, "stop": stop}
            request = agent.request(turn.output if mode == "billed" else 1, 0, mode, result_bytes=10, **counts)
            if await fleet.ask(agent, *request, more="x-claude-code-agent-id: sub\r\n" * subagent):
                raise BenchError(f"savings: a turn failed: {dict(tally.failures)}.")
            fleet.close(agent)

        await send(before, "primer")
        await asyncio.sleep(min((after.start - before.start) / speed if after else math.inf, reach))
        if after:
            await send(after, "billed")
            await send(Turn(0, 1, 0, 1), "primer")  # A turn too small to renew ends this session's renewals.

    async def bill(setting: str) -> tuple[float, int, float]:
        config = _CONFIG.format(*prices, setting=setting, ttl=ttl, model=model)
        async with Lab.open() as lab, lab.run(replace(TEAM, config=config, model=model)) as proxy:
            warm_up = Counter(await _get(lab.upstream, "/"))
            with contextlib.closing(Fleet(Running(replace(proxy.endpoint, key="trace-key")))) as fleet:
                fleet.tally = tally
                await asyncio.gather(*(replay(fleet, number, *pause) for number, pause in enumerate(pauses)))
            await asyncio.sleep(_LEDGER_SECONDS)
            served = Counter(await _get(lab.upstream, "/")) - warm_up + unsent
            rows = (await _get(proxy, "/api/savings?by=lever"))["rows"]
        usd = sum(served[kind] * price for kind, price in zip(_KINDS, prices, strict=True)) / 1e6
        return usd, served["renewals"], sum(row["savedUsd"] or 0 for row in rows if row["lever"] == "keep-warm")

    (off, _, _), (on, renewals, claimed) = await asyncio.gather(bill("off"), bill("on"))
    row: Row = {"model": model, "turns": sum(len(each.turns) for each in trace), "renewals": renewals}
    row |= {"off_usd": off, "on_usd": on, "saved_usd": off - on, "claimed_usd": claimed}
    # A turn that is held up stretches its pause, which may then end on the other side of an expiry.
    row["limit"] = "turns were slow for this --speed" * ((tally.waits.percentiles()["p95_ms"] or 0) > ttl * 1000 / 100)
    return row | {"saved_percent": 100 * (off - on) / off if off else None}
