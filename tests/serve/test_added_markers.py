"""Cache markers for requests that have none."""

import json

import pytest

from tests.support.blocks import SONNET, ask, dump, function, human, marked, model, say, thought, tool_result, tool_use
from tests.support.events import message
from tests.support.upstream import refuses, whole

CONFIG = """
default_provider = "first"
providers.first = {base_url = "${UP}", api_key = "provider-secret", first_party = true}
providers.chat = {base_url = "${UP}/v1", format = "openai-chat"}
keys = {ana = {key = "caller-secret", add_markers = "on"}, ben = {key = "ben", add_markers = "on"}, chen.key = "chen"}
"""
MARKER = b',"cache_control":{"type":"ephemeral"}'
PROMPT = "Follow the rules. " * 1000


def loop(steps, **fields):
    history = [human("Go")]
    for step in range(steps):
        history += [model(tool_use(f"t{step}")), human(tool_result(f"t{step}"))]
    return ask(*history) | {"system": [say(PROMPT)]} | fields


def places(body):
    sent = json.loads(body)
    parts = {"tools": sent.get("tools", []), "system": sent.get("system", [])}
    parts |= {f"messages.{index}": one["content"] for index, one in enumerate(sent["messages"])}
    return [f"{name}.{n}" for name, part in parts.items() for n, block in enumerate(part) if "cache_control" in block]


@pytest.fixture
async def marking(serve, simulator):
    return await serve(simulator, config=CONFIG)


async def test_each_turn_of_a_loop_reads_the_last_and_only_markers_are_added(marking, simulator):
    cached = 0
    for steps in 1, 2, 3:
        got = await marking.post(loop(steps))
        sent, usage = simulator.received[-1].body, got.message["usage"]
        assert places(sent) == ["system.0", f"messages.{2 * steps}.0"] and sent.replace(MARKER, b"") == dump(
            loop(steps)
        )
        assert usage["cache_read_input_tokens"] == cached and got.reasons == ["markers-added"]
        cached += usage["cache_creation_input_tokens"]
    own = loop(4, system=[marked(say(PROMPT))])
    assert not (await marking.post(own)).reasons and simulator.received[-1].body == dump(own)


async def test_without_tools_only_what_the_key_repeats_is_marked(marking, simulator):
    async def marks(*texts, key="caller-secret", system=PROMPT):
        messages = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(texts)]
        assert (await marking.post(ask(*messages, system=system), x_api_key=key)).status == 200
        return places(simulator.received[-1].body)

    assert await marks("One") == await marks("One", key="ben") == await marks("One", system="Other") == []
    assert await marks("Two") == await marks("Three", "Yes", "More") == ["system.0"]
    assert await marks("One", "Yes", "More") == ["system.0", "messages.2.0"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"system": "", "tools": [function("Bash"), function("Late", defer_loading=True)]},
            ["tools.0", "messages.2.0"],
        ),
        ({"messages": [*loop(1)["messages"], model(thought(), "So")]}, ["system.0", "messages.2.0"]),
        ({"model": "llama-4"}, []),
        ({"cache_control": {"type": "ephemeral"}}, []),
    ],
)
async def test_where_markers_go(serve, upstream, changes, expected):
    await (await serve(upstream, config=CONFIG)).post(loop(1) | changes)
    assert places(upstream.seen[0].body) == expected


async def test_a_gateway_that_speaks_chat_completions_gets_its_marker(marking, simulator):
    got = await marking.post(loop(1, model="chat/anthropic/claude-sonnet-4.6"))
    assert got.status == 200 and b"cache_control" in simulator.received[-1].body


async def test_a_refusal_takes_them_back_for_the_conversation(serve, upstream):
    proxy = await serve(upstream, config=CONFIG)
    upstream.will(refuses(400))
    assert (await proxy.post(loop(1))).reasons == ["healed-markers-refused"]
    await proxy.post(loop(2))
    assert [seen.body for seen in upstream.seen[1:]] == [dump(loop(1)), dump(loop(2))]


async def test_observing_changes_nothing_and_claims_what_marking_saves(marking, simulator):
    for key in "ben", "chen":
        for steps, prompt in (1, PROMPT), (2, PROMPT), (3, PROMPT), (4, f"New. {PROMPT}"):
            await marking.post(request := loop(steps, system=[say(prompt)]), x_api_key=key)
    assert simulator.received[-1].body == dump(request)
    rows = {row["key"]: row for row in (await marking.admin("GET", "savings?by=key")).json["rows"]}
    bills = {row["key"]: row["costUsd"] for row in (await marking.admin("GET", "usage?by=key")).json["rows"]}
    gain = pytest.approx(bills["chen"] - bills["ben"], abs=1e-6)
    assert (rows["ben"]["savedUsd"], rows["chen"]["couldSaveUsd"]) == (gain, gain) and bills["chen"] > bills["ben"]


@pytest.mark.parametrize(
    "headers", [{}, {"x_claude_code_session_id": "s"}, {"x_claude_code_request_class": "compaction"}]
)
async def test_what_is_marked_is_in_the_account_even_if_it_is_no_turn(serve, upstream, headers):
    proxy = await serve(upstream, config=CONFIG)
    for number, usage in enumerate(("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")):
        upstream.will(whole(message("Ok", **{usage: 10_000})))
        await proxy.post(ask(human(f"Question {number}"), system=PROMPT, model=SONNET) | {"tools": []}, **headers)
    (row,) = (await proxy.admin("GET", "savings")).json["rows"]
    assert row["savedUsd"] == pytest.approx(10_000 * 3e-6 * (0.9 - 0.25))


async def test_a_request_may_extend_another_with_no_reply_between(marking, simulator):
    for count in 1, 2:
        await marking.post(ask(*[human(PROMPT), human("And this.")][:count]))
    assert places(simulator.received[-1].body) == ["tools.0", "messages.1.0"]


async def test_a_gateway_that_caches_unasked_leaves_nothing_to_claim(serve, upstream):
    proxy = await serve(upstream, config=CONFIG)
    upstream.will(whole(message("Ok", input_tokens=5000, cache_read_input_tokens=5000)))
    await proxy.post(loop(1), x_api_key="chen")
    assert (await proxy.admin("GET", "savings?by=lever")).json["rows"] == []
