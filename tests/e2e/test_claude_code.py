"""The real Claude Code against the simulator."""

import json

import pytest

from proxy.simulator.script import ADVICE
from tests.support.blocks import OPUS, SONNET
from tests.support.claude import ADVISED, answered, refusals
from tests.support.claude import claude as claude

WITH_ADVISOR = ("--advisor", "opus")
STOP_HOOK = json.dumps({"hooks": {"Stop": [{"hooks": [{"type": "prompt", "prompt": "Done? $ARGUMENTS"}]}]}})


@pytest.fixture
async def proxy(serve, simulator):
    return await serve(simulator)


async def test_a_tool_loop_passes_untouched(claude, proxy, simulator):
    assert answered(await claude(proxy, "[sim: tool=Read:notes.txt tool=Read:notes.txt]"))
    assert b"swordfish" in simulator.received[-1].body and not refusals(simulator)
    assert await proxy.metric("bodies_total", body="identical") == len(simulator.received) == 3
    assert await proxy.metric("tokens_total", kind="cache_read") > 0


async def test_a_stop_hook_after_a_tool_search(claude, proxy, serve, simulator):
    async def failing_requests(server):
        simulator.received.clear()
        flags = "[sim: search=WebFetch]", "--settings", STOP_HOOK
        assert answered(await claude(server, *flags, ENABLE_TOOL_SEARCH="false"))
        assert any(b"tool_search_tool_regex" in seen.body for seen in simulator.received)
        return len(refusals(simulator))

    # The search needs the injected tool, so "without the proxy" is a proxy that repairs nothing.
    assert await failing_requests(await serve(simulator, repair="off")) == 12
    assert await failing_requests(proxy) == 0
    assert await proxy.metric("repairs_total", rule="tool-search-pair") == 1


async def test_advice_is_replayed_on_resume(claude, proxy, simulator):
    flags = "--model", SONNET, "--advisor", OPUS
    assert answered(await claude(proxy, "[sim: advisor]", *flags, **ADVISED))
    assert answered(await claude(proxy, "Go on", "-c", *flags, **ADVISED))
    assert ADVICE.encode() in simulator.received[-1].body and not refusals(simulator)
    assert await proxy.metric("bodies_total", body="identical") == 2


async def test_a_paused_consultation_is_continued(claude, proxy, simulator):
    assert (await claude(simulator, "[sim: pause]", *WITH_ADVISOR, **ADVISED))["is_error"]
    assert answered(await claude(proxy, "[sim: pause]", *WITH_ADVISOR, **ADVISED))
    assert answered(await claude(proxy, "Go on", "-c", *WITH_ADVISOR, **ADVISED))
    assert b"advisor_tool_result" in simulator.received[-1].body and not refusals(simulator)


async def test_a_stray_advisor_result(claude, proxy, simulator):
    assert answered(await claude(proxy, "[sim: stray]", *WITH_ADVISOR, **ADVISED))
    assert await proxy.metric("advisor_exchanges_total", outcome="withheld") == 1
    await claude(simulator, "[sim: stray]", "-c", *WITH_ADVISOR, **ADVISED)  # direct, so this one is stored
    assert answered(await claude(proxy, "Go on", "-c", *WITH_ADVISOR, **ADVISED))
    assert await proxy.metric("repairs_total", rule="advisor-orphan-result") == 1 and not refusals(simulator)


async def test_the_advisor_is_withheld_for_a_gateway(claude, serve, simulate):
    gateway = await simulate(is_gateway=True)
    proxy = await serve(gateway, config='providers.gateway.base_url = "${UP}"')
    assert answered(await claude(proxy, "[sim: advisor]", *WITH_ADVISOR, **ADVISED))
    assert await proxy.metric("advisor_decisions_total", decision="advisor-tool-unsupported-destination") == 1
    assert not refusals(gateway)


@pytest.mark.parametrize("format_", ["openai-chat", "openai-responses"])
async def test_the_proxys_advisor_on_an_openai_style_provider(claude, serve, simulator, format_):
    proxy = await serve(
        simulator,
        config=f"""
        providers.anthropic = {{base_url = "${{UP}}", first_party = true}}
        providers.other = {{base_url = "${{UP}}/v1", format = "{format_}"}}
        combos.{SONNET}.targets = ["other/gpt"]
        advisor = {{mode = "fallback", model = "anthropic/{OPUS}"}}
        """,
    )
    flags = "--model", SONNET, *WITH_ADVISOR
    assert answered(await claude(proxy, "[sim: think advisor tool=Read:notes.txt]", *flags, **ADVISED))
    assert b"let me think" in simulator.received[-1].body
    assert answered(await claude(proxy, "Go on", "-c", *flags, **ADVISED))
    last = simulator.received[-1].body
    assert b"toolu_seamline1_" in last and b"swordfish" in last and not refusals(simulator)
    assert await proxy.metric("advisor_exchanges_total", outcome="proxy-advised") == 1


async def test_compaction(claude, proxy, simulator):
    assert answered(await claude(proxy, "[sim: advisor tool=Read:notes.txt]", *WITH_ADVISOR, **ADVISED))
    assert not (await claude(proxy, "/compact", "-c", *WITH_ADVISOR, **ADVISED))["is_error"]
    assert answered(await claude(proxy, "Go on", "-c", *WITH_ADVISOR, **ADVISED))
    assert b"continued from a previous conversation" in simulator.received[-1].body and not refusals(simulator)


async def test_a_failover(claude, serve, simulator, unused_tcp_port):
    proxy = await serve(
        simulator,
        config=f"""
        providers.down.base_url = "http://127.0.0.1:{unused_tcp_port}"
        providers.up = {{base_url = "${{UP}}", first_party = true}}
        combos.coding.targets = ["down/{OPUS}", "up/{OPUS}"]
        """,
    )
    assert answered(await claude(proxy, "[sim: tool=Read:notes.txt]", "--model", "coding"))
    assert await proxy.metric("failovers_total", provider="down") == 1 and not refusals(simulator)
