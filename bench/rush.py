"""Many agents on several workers rush one budget, until each is told that it is spent."""

import asyncio
import contextlib
import dataclasses
import re
import shlex
import sys
import time

from bench.agents import MODEL, Agent
from bench.client import BadReplyError, Connection, Endpoint
from bench.scenarios import Row
from bench.subjects import Lab, Subject

# The hardest case: every turn uses all the output that it reserved, and nothing else has a price.
_OUTPUT_TOKENS = 25
_USD_A_MILLION = 10_000
_TURN_USD = _OUTPUT_TOKENS * _USD_A_MILLION / 1e6
_TURNS_AN_AGENT = 1.5  # so that the budget runs out while all of them are at work
_RETRY_SECONDS = 0.05  # far sooner than they are told to
_LONGEST_SECONDS = 60
_MAX_TOKENS = re.compile(rb'"max_tokens":\d+')
_CONFIG = f"""
server.ledger = "rush-{{port}}.db"
providers.bench = {{base_url = "{{upstream}}", first_party = true, api_key = "provider-key"}}
prices."{MODEL}" = {{input = 0, output = {_USD_A_MILLION}}}
keys.bench.key = "bench-key"
keys.rush.key = "rush-key"
"""


async def measure(lab: Lab, agents: int, workers: int) -> Row:
    """The spend is counted from the answers that the agents got, not from the ledger that is being judged."""
    budget = round(agents * _TURNS_AN_AGENT * _TURN_USD, 2) + 0.01
    command = f"{shlex.quote(sys.executable)} -m proxy serve --port {{port}} --workers {workers} --config {{config}}"
    async with lab.run(Subject("seamline", command, f"{_CONFIG}keys.rush.budget_usd = {budget}\n")) as running:
        endpoint = dataclasses.replace(running.endpoint, key="rush-key")
        crowd = [Agent(number, 20_000) for number in range(agents)]
        turns = sum(await asyncio.gather(*(_until_spent(endpoint, agent) for agent in crowd)))
        spent = turns * _TURN_USD
        if spent < budget:
            raise BadReplyError(f"told that ${budget:.2f} was spent, after ${spent:.2f}")
    figures = {"budget_usd": budget, "spent_usd": spent, "turns": turns, "overshoot": (spent - budget) / _TURN_USD}
    return {"agents": agents, "workers": workers, **figures}


async def _until_spent(endpoint: Endpoint, agent: Agent) -> int:
    """How many turns it got."""
    turns, deadline = 0, time.monotonic() + _LONGEST_SECONDS
    with contextlib.closing(await Connection.open(endpoint)) as connection:
        while time.monotonic() < deadline:
            body, order = agent.request(_OUTPUT_TOKENS, 20, grows=False)
            reply = await connection.send(_MAX_TOKENS.sub(b'"max_tokens":%d' % _OUTPUT_TOKENS, body))
            if reply.ending(order) == "whole":
                turns += 1
            elif reply.status != 429:
                raise BadReplyError(f"status {reply.status}: {b''.join(reply.pieces)[-200:]!r}")
            elif b"billing_error" in b"".join(reply.pieces):
                return turns
            else:
                await asyncio.sleep(_RETRY_SECONDS)
    raise BadReplyError(f"the budget was not spent after {_LONGEST_SECONDS} s")
