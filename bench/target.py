"""Finds out, with one small request, whether a deployment answers and what is behind it."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from bench.agents import STAMP, Agent
from bench.client import BadReplyError, Connection, Endpoint
from bench.subjects import BenchError, Running

_SECONDS = 8
_EVENTS = 7
_HINTS = {401: "Check --key or BENCH_KEY.", 403: "Check --key and --model.", 404: "Check --target and --model."}


async def probe(endpoint: Endpoint, needs_delay: bool, say: Callable[[str], None]) -> Running:
    body, order = Agent(0, 1000, endpoint.model).small_request(_EVENTS, 0, "stamped")
    name, began = endpoint.url.shown, time.monotonic()
    try:
        async with asyncio.timeout(_SECONDS):
            with contextlib.closing(await Connection.open(endpoint)) as connection:
                # The last run may have used up the key's rate.
                while (reply := await connection.send(body)).status == 429 and reply.retry_seconds < _SECONDS / 2:
                    if time.monotonic() - began > _SECONDS / 2:
                        break
                    await asyncio.sleep(reply.retry_seconds)
        if reply.status != 200 or reply.ending(None) != "whole":
            raise BenchError(f"{name} refused a first request, with {reply}. {_HINTS.get(reply.status, '')}")
    except (BadReplyError, OSError) as error:
        raise BenchError(f"{name} gave no answer: {str(error) or f'{_SECONDS} s passed'}.") from None
    text = b"".join(reply.pieces)
    stamps = [int(sent) / 1e6 for sent in STAMP.findall(text)]
    echoes = bool(stamps) and order.nonce.encode() in text
    shares_clock = echoes and began <= stamps[0] <= time.monotonic()
    if needs_delay and not shares_clock:
        raise BenchError("capacity times each event, so --model must lead to `make bench-provider` on this machine.")
    if not echoes:
        say("WARNING: the bench's provider is not behind the target. A real one bills for every request.")
        await asyncio.sleep(3)  # time for Ctrl-C
    return Running(replace(endpoint, echoes=echoes, shares_clock=shares_clock))
