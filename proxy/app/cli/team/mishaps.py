"""What can befall a conversation. Each mishap is set up for real, and it is the proxy that finds out what it was."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

from proxy.app.cli.team import provider
from proxy.app.cli.team.agent import Agent, text, tool
from proxy.app.cli.team.provider import Fault, refuses

Mishap = Callable[[Agent], Awaitable[object]]
SONNET, OPUS, HAIKU = "claude-sonnet-4-6", "claude-opus-4-8", "claude-haiku-4-5"


def changes(edit: Callable[[Agent], object]) -> Mishap:
    async def mishap(agent: Agent) -> None:
        edit(agent)
        await agent.turn()

    return mishap


def meets(fault: Fault, **settings: Any) -> Mishap:
    async def mishap(agent: Agent) -> None:
        agent.world.provider.faults.append(fault)
        await agent.turn(**settings)
        agent.world.provider.faults.clear()

    return mishap


def _idle(agent: Agent) -> None:
    agent.world.clock.now += agent.world.dice.uniform(400, 900)


IDLES = changes(_idle)
LOADS_A_TOOL = changes(lambda agent: agent.request["tools"].append(tool(f"mcp__tracker__search_{len(agent.messages)}")))
MISSES: list[Mishap] = [
    IDLES,
    LOADS_A_TOOL,
    changes(lambda agent: agent.request.update(model=SONNET if agent.request["model"] == OPUS else OPUS)),
    changes(lambda agent: agent.request["system"].insert(0, text(f"The time is {agent.world.clock.now:.0f}."))),
    changes(lambda agent: agent.request.update(output_config={"effort": "low"})),
    changes(lambda agent: agent.messages[2].update(content=[text("(cleared to save room)")])),
    changes(lambda agent: agent.world.provider.lose_cache()),
    lambda agent: agent.turn(is_marked=False),
]


OVERLOADED = meets(refuses(529, "overloaded_error", "Overloaded"))
OUTAGES: list[Mishap] = [
    OVERLOADED,
    meets(refuses(500, "api_error", "Internal server error")),
    meets(refuses(429, "rate_limit_error", "This request would exceed your rate limit.")),
    meets(refuses(402, "billing_error", "Your credit balance is too low.")),
    meets(refuses(404, "not_found_error", "No such model.")),
    meets(refuses(408, "timeout_error", "Request timed out.")),
    meets(provider.sends_an_error_event, stream=True),
    meets(provider.sends_nothing, stream=True),
    lambda agent: agent.turn(model="via-retired"),
]
"""These faults make a combo fail over."""

LONG_RATE_LIMIT = meets(refuses(429, "rate_limit_error", "This request would exceed your rate limit.", 1800))
TOO_LONG = meets(refuses(400, "invalid_request_error", "prompt is too long: 204716 tokens > 200000 maximum"))


async def _leaves(agent: Agent) -> None:
    """The user presses Escape."""
    has_arrived = asyncio.Event()

    async def hangs(request: Any) -> Any:
        has_arrived.set()
        return await provider.falls_silent(request)

    turn = asyncio.ensure_future(meets(hangs)(agent))
    await has_arrived.wait()
    turn.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await turn


ERRORS: list[Mishap] = [
    OVERLOADED,
    lambda agent: agent.turn("cut", stream=True),
    lambda agent: agent.turn("error", stream=True),
    lambda agent: agent.turn(model=f"retired/{SONNET}"),
    meets(provider.falls_silent),
    _leaves,
]
"""These faults reach the client when there is only one target."""
