"""Misses as users meet them: through a running proxy, and from the command line."""

import json

import pytest

from tests.app.cli.test_commands import seamline
from tests.support.blocks import SONNET, function, model, thought
from tests.support.events import message, openai_stream
from tests.support.proxies import eventually
from tests.support.turns import TOOLS, step, with_message
from tests.support.upstream import refuses, sse, streams, whole

N = 40_000
COLD = streams("Ok", cache_read_input_tokens=0, cache_creation_input_tokens=N)
CONFIG = f"""
default_provider = "first"
providers.first = {{base_url = "${{UP}}/first", first_party = true}}
providers.chat = {{base_url = "${{UP}}/chat/v1", format = "openai-chat"}}
providers.aws = {{base_url = "${{UP}}/aws", format = "bedrock", region = "us-east-1", api_key = "made-up"}}
combos.pair.targets = ["first/{SONNET}", "aws/{SONNET}"]
"""


async def last_miss(proxy, upstream, *turns):
    for request, *replies in turns:
        upstream.will(*replies)
        assert (await proxy.post(request)).status == 200
    *_, first = rows = await proxy.logged(len(turns))
    assert not first.get("cacheMiss")
    return rows[0].get("cacheMiss")


async def test_a_miss_is_in_the_row_and_the_metrics(proxy, upstream):
    miss = await last_miss(proxy, upstream, (step(2), COLD), (step(3, tools=TOOLS[:2]), COLD))
    lost = pytest.approx(N * (3.75 - 0.3) / 1e6)
    assert miss == {"cause": "tools-changed", "by": "client", "where": "tools.Fetch", "lostTokens": N, "lostUsd": lost}
    assert await proxy.metric("cache_misses_total", cause="tools-changed", by="client") == 1
    assert await proxy.metric("cache_lost_usd_total") == lost


async def test_a_heal_is_the_proxys_own_edit(proxy, upstream):
    before, after = (with_message(step(n), 3, model(thought(), "Done 1")) for n in (2, 3))
    refusal = refuses(400, "messages.3.content.0: Invalid `signature` in `thinking` block")
    miss = await last_miss(proxy, upstream, (before, COLD), (after, refusal, COLD))
    assert (miss["by"], miss["where"]) == ("seamline", "messages.3 (healed-thinking-refused)")


async def test_an_injection_that_is_taken_back(proxy, upstream):
    tools = [function(f"Tool{n}") for n in range(12)]
    turns = (step(2, tools=tools), COLD), (step(3, tools=tools), refuses(400), COLD)
    miss = await last_miss(proxy, upstream, *turns)
    assert (miss["by"], miss["where"]) == ("seamline", "tools.Tool0 (healed-injection-refused, tool-search-injected)")


async def test_a_refused_turn_and_a_count_are_no_predecessors(proxy, upstream):
    upstream.will(COLD, refuses(429), whole({"input_tokens": N}))
    await proxy.post(step(2))
    await proxy.post(step(3, system="Other"))
    await proxy.post(step(3, system="Other"), "/v1/messages/count_tokens")
    upstream.will(COLD)
    await proxy.post(step(3))
    assert (await proxy.logged())[0]["cacheMiss"]["cause"] == "unexplained"


async def test_a_cloud(serve, upstream):
    proxy = await serve(upstream, config=CONFIG)
    cold = whole(message("Ok", cache_creation_input_tokens=N))
    turns = (step(1, model="pair"), cold), (step(2, model="pair"), refuses(529), cold)
    assert (await last_miss(proxy, upstream, *turns))["where"] == "first to aws"
    upstream.will(cold)
    await proxy.post(step(3, model=f"aws/{SONNET}", system="Other"))
    assert (await proxy.logged())[0]["cacheMiss"]["where"] == "system.0"


async def test_an_openai_style_provider(serve, upstream):
    def turn(number, read, **changes):
        usage = {"prompt_tokens": N, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": read}}
        chunk = {"model": "gpt", "choices": [{"delta": {"content": "Ok"}, "finish_reason": "stop"}], "usage": usage}
        return step(number, model="chat/gpt", stream=True, **changes), sse(openai_stream(chunk, b"[DONE]"))

    proxy = await serve(upstream, config=CONFIG)
    miss = await last_miss(proxy, upstream, turn(1, 0), turn(2, N - 100), turn(3, 0, tools=TOOLS[1:]))
    assert (miss["where"], miss["lostTokens"]) == ("tools.Bash", N)


async def test_the_predecessor_ran_in_another_process(serve, upstream, location):
    one, another = [await serve(upstream, ledger=location) for _ in range(2)]
    upstream.will(COLD, COLD)
    await one.post(step(2))
    await eventually(another.logged)
    await another.post(with_message(step(3), 3, model("Trimmed")))

    async def miss():
        return (await another.logged())[0].get("cacheMiss")

    assert (await eventually(miss))["where"] == "messages.3"


def test_explain(tmp_path):
    files = {"before": step(2), "same": step(3), "edited": step(3, tools=[*TOOLS, function("\x1b[2JNew")])}
    for name, request in files.items():
        (tmp_path / name).write_text(json.dumps(request, indent=len(name)), "utf-16" if name == "same" else "utf-8")
    before, same, edited = (tmp_path / name for name in files)
    status, output, _ = seamline("explain", before, same)
    assert status == 0 and "No change" in output
    status, output, _ = seamline("explain", before, edited)
    assert status == 1 and "New" in output and "tools-changed  by the client" in output and "\x1b" not in output
    status, output, _ = seamline("explain", same, before, "--json")
    assert status == 1 and json.loads(output)["cacheMiss"]["where"] == "messages.5"
    status, _, error = seamline("explain", before, tmp_path / "absent")
    assert status == 2 and "absent" in error
