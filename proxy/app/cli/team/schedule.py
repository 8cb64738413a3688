"""Who does what, and when: ordinary days since the start of last month, and every mishap in the last weeks."""

from datetime import UTC, datetime, timedelta

from proxy.app.cli.team import damage, mishaps, thrift
from proxy.app.cli.team.agent import Agent, World
from proxy.app.cli.team.mishaps import HAIKU, OPUS, SONNET, Mishap

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_HABITS = {"ana": OPUS, "ben": "coding", "chen": OPUS, "dara": OPUS, "eli": SONNET, "ci": HAIKU}
_USUAL_MISHAPS = [*mishaps.MISSES, damage.STALE_SEARCH, damage.INTERRUPTED]
_MOST_TRIES = 20


async def play(world: World) -> None:
    now = world.clock.now
    await _ordinary_days(world, now - _DAY)
    await _every_mishap(world, now)
    await _savings(world, now)
    await _death_at_three(world, now)
    await _limits(world, now)
    world.clock.now = now - 20 * _MINUTE
    await _session(world, "ben", "coding", mishaps.LONG_RATE_LIMIT, turns=2)  # last, since it leaves a target cooling


async def _session(world: World, key: str, model: str, *befall: Mishap, turns: int = 3) -> Agent:
    agent = Agent(world, key, model)
    await agent.work(turns)
    for mishap in befall:
        await mishap(agent)
        await agent.work(2)
    return agent


async def _ordinary_days(world: World, until: float) -> None:
    dice = world.dice
    this_month = datetime.fromtimestamp(world.clock.now, UTC).replace(day=1, hour=0, minute=0)
    day = (this_month - timedelta(days=1)).replace(day=1)
    while day.timestamp() + _DAY / 2 < until:
        for key in dice.sample(list(_HABITS), dice.randint(3, 4) if day.weekday() < 5 else 1):
            world.clock.now = day.timestamp() + dice.uniform(7, 18) * _HOUR
            befall = [dice.choice(_USUAL_MISHAPS)] if dice.random() < 0.15 else []
            agent = await _session(world, key, _HABITS[key], *befall, turns=dice.randint(2, 5))
            if key != "ci" and dice.random() < 0.7:  # people come back from a break, and jobs do not
                await mishaps.IDLES(agent)
        day += timedelta(days=1)


async def _every_mishap(world: World, now: float) -> None:
    sessions = [
        *(("dara", SONNET, damage.REPAIRS[first::6]) for first in range(6)),
        *(("eli", SONNET, damage.HEALS[first::6]) for first in range(6)),
        *(("ben", "coding", mishaps.OUTAGES[first::2]) for first in range(2)),
        ("chen", OPUS, mishaps.MISSES),
        ("ci", SONNET, mishaps.ERRORS),
    ]
    world.dice.shuffle(sessions)
    for number, (key, model, befall) in enumerate(sessions):
        world.clock.now = now - (len(sessions) - number) * _DAY + 2 * _HOUR
        await _session(world, key, model, *befall)


async def _savings(world: World, now: float) -> None:
    for days_ago in 9, 3, 0:
        world.clock.now = now - days_ago * _DAY - 2 * _HOUR
        await thrift.sends_no_markers(world)
        await thrift.takes_breaks(world)


async def _death_at_three(world: World, now: float) -> None:
    """A long session, with subagents, that ends on an error at about the latest three in the afternoon."""
    three = datetime.fromtimestamp(now - 10 * _MINUTE).replace(hour=15, minute=0).timestamp()
    three -= _DAY * (three > now - 10 * _MINUTE)
    world.clock.now = three - 36 * _MINUTE
    agent = await _session(world, "ana", "coding", turns=9)
    helpers = [agent.subagent(HAIKU), agent.subagent(SONNET)]
    for _ in range(3):
        for helper in helpers:
            await helper.turn()
    for mishap in (mishaps.LOADS_A_TOOL, mishaps.OVERLOADED, mishaps.IDLES, damage.FORGED_THINKING):
        await agent.work(7)
        await mishap(agent)
    await agent.subagent(SONNET).work(4)
    await agent.work(3)
    await damage.INTERRUPTED(agent)
    await agent.work(3)
    await mishaps.TOO_LONG(agent)


async def _limits(world: World, now: float) -> None:
    """One key that comes close to its budget, and five that go on until they are refused."""
    world.dice.seed(2)  # the first key must spend the same on any day
    world.clock.now = now - 30 * _MINUTE
    await _session(world, "reviews", SONNET, turns=12)
    for key, model in (("contractor", SONNET), ("ci", OPUS), ("triage", HAIKU), ("eli", OPUS), ("nightly", OPUS)):
        world.clock.now = now - world.dice.uniform(25, 60) * _MINUTE
        agent = Agent(world, key, model)
        for _ in range(_MOST_TRIES):
            if await agent.turn() != 200:
                break
