"""The real Claude Code, with a pause that is longer than the simulator's cache lasts."""

import json
import time

import pytest

from proxy.simulator.cache import PromptCache
from tests.e2e.test_cache_misses import STOP_HOOK, misses
from tests.serve.test_renewal import Team, renewals
from tests.support.blocks import SONNET
from tests.support.claude import answered, refusals


@pytest.mark.parametrize("mode", ["off", "on"])
async def test_a_pause_is_a_miss_unless_the_cache_is_kept_warm(claude, serve, simulate, mode):
    team = Team(serve)
    team.now = time.time() - 1800
    api = await simulate(cache=PromptCache(lambda: team.now, lifetime=60))
    proxy = await team.start(api, mode, provider="first_party = true, cache_ttl_seconds = 60")
    real_clock = proxy.runtime.clock

    def ticking():
        team.now += 0.001
        return real_clock()

    proxy.runtime.clock = ticking
    long = "Be careful. " * 8000  # so that hooks and subagents are large enough to be renewed too
    agents = json.dumps({"general-purpose": {"description": "Helps", "prompt": long}})
    flags = "--model", SONNET, "--settings", STOP_HOOK, "--append-system-prompt", long, "--agents", agents

    async def run(prompt, *more):
        return await claude(proxy, prompt, *more, *flags, ANTHROPIC_API_KEY="ana")

    assert not (await run("[sim: tool=Agent:look]"))["is_error"]
    await team.pause(90)
    assert answered(await run("Go on", "-c"))
    assert not (await run("/compact", "-c"))["is_error"]
    await team.pause(600)
    rows = await proxy.logged(100)
    assert any(row.get("agent") and row["usage"][0]["counts"]["cache_write"] > 20_000 for row in rows)
    assert any(b'"tools":[]' in seen.body for seen in api.received) and not refusals(api)
    if mode == "off":
        assert [cause for cause, _, _ in await misses(proxy)] == ["expired"] and not renewals(api)
    else:
        assert await misses(proxy) == [] and (await team.account())[0] > 0
        assert [row.get("agent") for row in rows if row.get("renewal")] == [None]
        assert b'"name":"Agent"' in renewals(api)[0]
