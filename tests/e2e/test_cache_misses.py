"""The real Claude Code against the simulator's cache: what is reported as a miss, and what is not."""

import json

import pytest

from tests.support.blocks import OPUS, SONNET
from tests.support.claude import answered, refusals

STOP_HOOK = json.dumps({"hooks": {"Stop": [{"hooks": [{"type": "prompt", "prompt": "Done? $ARGUMENTS"}]}]}})


async def misses(proxy):
    rows = reversed(await proxy.logged(100))
    return [(miss["cause"], miss["by"], miss["where"]) for row in rows if (miss := row.get("cacheMiss"))]


@pytest.mark.parametrize("model", ["opus", SONNET])
async def test_ordinary_work_is_no_miss(claude, serve, simulator, model):
    proxy = await serve(simulator)
    flags = "--model", model, "--settings", STOP_HOOK
    assert answered(await claude(proxy, "[sim: tool=Read:notes.txt tool=Read:notes.txt]", *flags))
    for prompt in "[sim: tool=Agent:look tool=Agent:look]", "[sim: tool=ToolSearch:select:WebFetch]", "/compact":
        assert not (await claude(proxy, prompt, "-c", *flags))["is_error"]
    assert answered(await claude(proxy, "Go on", "-c", *flags))
    assert not (await claude(proxy, "/compact", "-c", *flags))["is_error"]
    assert answered(await claude(proxy, "Go on", "-c", *flags))
    assert len({row.get("agent") for row in await proxy.logged(100)}) == 3
    for sign in b'"tools":[]', b'"tool_reference"', b"continued from a previous conversation":
        assert any(sign in seen.body for seen in simulator.received)
    assert await misses(proxy) == [] and not refusals(simulator)


async def test_each_change_is_named(claude, serve, simulator):
    proxy = await serve(simulator)
    flags = ["--system-prompt-snapshot", "off", "--model", SONNET]
    assert answered(await claude(proxy, "Hello", *flags))
    for change in "--disallowedTools=Write", "--append-system-prompt=Be terse.", "--effort=low", f"--model={OPUS}":
        flags.append(change)
        assert answered(await claude(proxy, "Go on", "-c", *flags))
    assert await misses(proxy) == [
        ("tools-changed", "client", "tools.Write"),
        ("system-changed", "client", "system.1"),
        ("settings-changed", "client", "output_config.effort"),
        ("model-changed", "client", f"{SONNET} to {OPUS}"),
    ]
