"""Prices and cache diagnosis cover the clouds."""

import pytest

from tests.support.blocks import ask, human, marked, model, say
from tests.support.clouds import BOTH
from tests.support.proxies import eventually

HOME = '[providers.home]\nbase_url = "${UP}"\nfirst_party = true\napi_key = "home-secret"\n'


@pytest.mark.parametrize("cloud", ["aws", "google"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_turn_costs_what_it_does_at_anthropic(serve, simulator, cloud, stream):
    anywhere = BOTH.replace('"us-east-1"', '"us-east-1"\ngeography = "global"').replace("us-east5", "global")
    proxy = await serve(simulator, config=HOME + anywhere)
    for provider in "home", cloud:
        await proxy.post(ask(model=f"{provider}/claude-haiku-4-5-20251001", stream=stream))
    there, home = await proxy.logged(2)
    assert there["costUsd"] == home["costUsd"] > 0 and not there.get("estimated")


@pytest.mark.parametrize("cloud", ["aws", "google"])
async def test_a_miss_is_explained_and_a_hit_is_not(serve, simulator, cloud):
    proxy, messages = await serve(simulator, config=BOTH), [human("Go")]
    for system in "AAB":
        request = ask(*messages, system=[marked(say(f"{system} " * 20_000))], model=f"{cloud}/claude-sonnet-4-6")
        assert (await proxy.post(request, x_claude_code_session_id="one")).status == 200
        messages += [model("Done"), human("More")]

    async def causes():
        found = [(row.get("cacheMiss") or {}).get("cause") for row in await proxy.logged(3)]
        return any(found) and found

    assert await eventually(causes) == ["system-changed", None, None]
