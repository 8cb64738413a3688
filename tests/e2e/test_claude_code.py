"""The real Claude Code against the simulator."""

import json

import pytest

from proxy.simulator.script import ADVICE
from tests.app.cli.test_commands import seamline
from tests.support.blocks import OPUS, SONNET
from tests.support.claude import ADVISED, ANSWER, answered, refusals

BINDING = "claude-opus-5-5"  # binds its thinking to all that came before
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


TRANSLATED = """
default_provider = "anthropic"
providers.anthropic = {base_url = "${UP}", first_party = true}
providers.chat = {base_url = "${UP}/v1", format = "openai-chat"}
providers.responses = {base_url = "${UP}/v1", format = "openai-responses"}
"""


@pytest.mark.parametrize(
    ("target", "refused"),
    [
        ("chat/gemini-3", 0),
        ("chat/qwen3", 1),
        ("chat/mistral-large", 1),
        ("chat/deepseek-v4", 1),
        ("chat/gpt-6-luna", 1),
        ("responses/gpt-4.1", 1),
        ("responses/gpt-6", 0),
    ],
)
async def test_a_tool_loop_on_a_host_with_quirks(claude, serve, simulator, target, refused):
    proxy = await serve(simulator, config=TRANSLATED)
    assert answered(await claude(proxy, "[sim: tool=Read:notes.txt tool=Read:notes.txt]", "--model", target))
    assert answered(await claude(proxy, "[sim: tool=Read:notes.txt]", "-c", "--model", target))
    assert b"swordfish" in simulator.received[-1].body
    assert len(refusals(simulator)) == refused and len(simulator.received) == 5 + refused


async def test_a_session_that_never_searched_recovers_without_the_proxy_by_itself(claude, proxy, simulator):
    assert answered(await claude(proxy, "Hello", "--model", BINDING, ENABLE_TOOL_SEARCH="false"))
    assert answered(await claude(simulator, "Go on", "-c", "--model", BINDING, ENABLE_TOOL_SEARCH="false"))
    (refusal,) = refusals(simulator)
    assert "bound to a different conversation" in refusal


async def test_translated_reasoning_survives_a_resume(claude, serve, simulator):
    proxy = await serve(simulator, config=TRANSLATED)
    for flags in (), ("-c",):
        assert answered(await claude(proxy, "[sim: think]", "--model", "chat/thinker", *flags))
    assert b"let me think" in simulator.received[-1].body


@pytest.mark.parametrize(
    ("name", "prompts", "config"),
    [
        (SONNET, ["[sim: search=WebFetch tool=Read:notes.txt]"], ""),
        (BINDING, ["[sim: tool=Read:notes.txt]", "[sim: search=WebFetch]", "More"], ""),
        (BINDING, ["[sim: tool=Read:notes.txt]", "[sim: search=WebFetch]", "/compact"], ""),
        (BINDING, ["[sim: advisor tool=Read:notes.txt]"], f'advisor = {{mode = "always", model = "{OPUS}"}}'),
        (BINDING, ["[sim: think tool=Read:notes.txt]"], f'combos.{BINDING}.targets = ["chat/gemini-3"]'),
    ],
    ids=["search", "bound-thinking", "compacted", "advisor", "translated"],
)
async def test_a_mended_session_resumes_without_the_proxy(claude, serve, simulator, tmp_path, name, prompts, config):
    proxy = await serve(simulator, config=TRANSLATED + config)
    flags = "--model", name, *(("--advisor", name) if "advisor" in config else ())
    variables = {"ENABLE_TOOL_SEARCH": "false", **(ADVISED if "advisor" in config else {})}
    for number, prompt in enumerate(prompts):
        assert not (await claude(proxy, prompt, *flags, *["-c"] * bool(number), **variables))["is_error"]
    (session,) = tmp_path.glob("home/.claude/projects/*/*.jsonl")
    as_it_was = session.read_bytes()

    async def refusals_on_resume():
        simulator.received.clear()
        await claude(simulator, "Go on", "-c", *flags, **variables)
        return refusals(simulator)

    assert await refusals_on_resume()
    session.write_bytes(as_it_was)
    assert seamline("mend", session)[0] == 0
    assert not await refusals_on_resume()
    (resumed,) = simulator.received
    assert ANSWER.encode() in resumed.body
    assert (b"continued from a previous" if "/compact" in prompts else b"swordfish") in resumed.body
