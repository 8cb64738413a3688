"""The two keys that have cache savings switched on: a person who takes breaks, and a bot that sends no markers."""

import asyncio
import math

from proxy.app.cli.team.agent import Agent, World, filler, text
from proxy.app.cli.team.mishaps import OPUS, SONNET

_HOUR = 3600


async def takes_breaks(world: World) -> None:
    agent = Agent(world, "fay", OPUS)
    agent.request["system"].insert(0, text(filler(30_000)))
    for _ in range(3):
        await agent.work(2)
        await _pause(world, world.dice.uniform(330, 800))
    await agent.work(1)
    await _pause(world, _HOUR)  # Renewals must end, or one would take a fault scripted for a later turn.


async def sends_no_markers(world: World) -> None:
    agent = Agent(world, "support-bot", SONNET)
    agent.request["system"] = f"Answer ticket {agent.session}. {filler(12_000)}"
    for _ in range(7):
        await agent.turn(is_marked=False)


async def _pause(world: World, seconds: float) -> None:
    """Move the clock on, stopping for each renewal."""
    until, renewer = world.clock.now + seconds, world.renewer
    while True:
        times = [held.due_at for held in renewer.held.values()]
        if math.inf in times:  # its turn or its renewal is still under way
            await asyncio.sleep(0.002)
        elif times and min(times) <= until:
            world.clock.now = min(times)
            await renewer.renew_due()
        else:
            world.clock.now = until
            return
