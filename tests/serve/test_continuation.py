"""Paused turns and the proxy's own Advisor."""

import asyncio

import pytest

from tests.support.blocks import (
    ADVISOR_TOOL,
    OPUS,
    SONNET,
    WEB_TOOL,
    advises,
    ask,
    asks,
    browsed,
    dump,
    human,
    kinds,
    model,
    say,
    thought,
    tool_result,
    tool_use,
)
from tests.support.events import OVERLOADED, chat_stream, message, parse, stream
from tests.support.proxies import eventually, raw_request
from tests.support.upstream import HANG_UP, STALL, refuses, sse, streams, whole

ADVISED = ask(tools=[ADVISOR_TOOL], stream=True)
PAUSED = streams("one two three", asks(), stop="pause_turn")
CONFIG = f"""
default_provider = "gateway"
providers.gateway.base_url = "${{UP}}/gateway"
providers.wise.base_url = "${{UP}}/wise"
providers.chat = {{base_url = "${{UP}}/chat", format = "openai-chat"}}
advisor = {{mode = "fallback", model = "wise/{OPUS}", max_uses = 2}}
"""
CONSULTS = streams("a", tool_use("x", "advisor"), stop="tool_use")


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_a_paused_turn_becomes_one_message(proxy, upstream, is_streamed):
    def leg(*blocks, **options):
        return streams(*blocks, **options) if is_streamed else whole(message(*blocks, **options))

    searches = {"server_tool_use": {"web_search_requests": 1}}
    first = [thought(), say("one two three"), *browsed(), asks()]
    upstream.will(leg(*first, stop="pause_turn", **searches), leg(advises(), stop="pause_turn"), leg("four five"))
    answer = (await proxy.post(ADVISED | {"stream": is_streamed})).message
    assert answer["content"] == [*first, advises(), say("four five")] and answer["stop_reason"] == "end_turn"
    assert (answer["usage"]["output_tokens"], len(answer["usage"]["iterations"])) == (15, 3)
    assert answer["usage"]["server_tool_use"] == {"web_search_requests": 1}
    last = upstream.seen[2]
    assert last.json["messages"][1:] == [model(*first, advises())] and last.json["tools"] == ADVISED["tools"]
    assert last.headers["anthropic-beta"] == upstream.seen[0].headers["anthropic-beta"]
    assert await proxy.metric("advisor_decisions_total") == 1 and await proxy.metric("held_bytes") == 0


@pytest.mark.parametrize(
    ("settings", "tool", "session", "legs"),
    [
        ({}, WEB_TOOL, "s", 2),
        ({}, WEB_TOOL, None, 1),
        ({"pause_turn": "continue"}, WEB_TOOL, None, 2),
        ({"pause_turn": "relay"}, ADVISOR_TOOL, "s", 1),
        ({"kept_bodies_mb": 0}, ADVISOR_TOOL, "s", 1),
    ],
)
async def test_who_gets_a_continuation(serve, upstream, settings, tool, session, legs):
    proxy = await serve(upstream, **settings)
    upstream.will(streams(*browsed(), stop="pause_turn"))
    answer = (await proxy.post(ask(tools=[tool], stream=True), x_claude_code_session_id=session)).message
    assert len(upstream.seen) == legs and (answer["stop_reason"] == "pause_turn") == (legs == 1)
    assert await proxy.metric("pauses_total", outcome="relayed-budget") == ("kept_bodies_mb" in settings)


async def test_an_answer_that_outgrows_the_budget_is_no_longer_kept(serve, upstream):
    proxy, go_on = await serve(upstream, kept_bodies_mb=1), asyncio.Event()
    steps = streams("x" * 1_500_000, asks(), stop="pause_turn")
    upstream.will([*steps[:5], go_on, *steps[5:]])
    posting = asyncio.create_task(proxy.post(ADVISED))
    await eventually(lambda: upstream.written > 1_500_000 and not proxy.runtime.kept.used)
    go_on.set()
    assert (await posting).message["stop_reason"] == "pause_turn"
    assert await proxy.metric("pauses_total", outcome="relayed-budget") == 1


@pytest.mark.parametrize("failure", [refuses(529), sse([stream()[0], OVERLOADED]), sse(stream()[:2], HANG_UP)])
async def test_a_failed_continuation_relays_the_pause(proxy, upstream, failure):
    upstream.will(PAUSED, failure)
    assert (await proxy.post(ADVISED)).body == b"".join(stream("one two three", asks(), stop="pause_turn"))


async def test_the_sixth_pause_is_relayed(proxy, upstream):
    upstream.will(*[streams("a", stop="pause_turn")] * 9)
    answer = (await proxy.post(ADVISED)).message
    assert len(upstream.seen) == len(answer["content"]) == 6 and answer["stop_reason"] == "pause_turn"


async def test_a_continuation_cut_after_content_ends_in_an_error(proxy, upstream):
    upstream.will(PAUSED, sse(stream(advises())[:4], HANG_UP))
    assert parse((await proxy.post(ADVISED)).body)[-1]["type"] == "error"


@pytest.fixture
async def advising(serve, upstream):
    return await serve(upstream, config=CONFIG, ping_seconds=0.1)


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_advice_replays_as_the_executor_saw_it_on_any_replica(advising, serve, upstream, is_streamed):
    upstream.will(CONSULTS, streams("Try X.", input_tokens=700), streams(thought(), "b"))
    request = ask(human("The task"), tools=[ADVISOR_TOOL | {"max_tokens": 2048}], stream=is_streamed)
    got = await advising.post(request)
    answer, (_, consultation, resumed) = got.message, upstream.seen
    assert kinds(answer["content"]) == ["text", "server_tool_use", "advisor_tool_result", "thinking", "text"]
    assert answer["content"][2]["content"] == {"type": "advisor_result", "text": "Try X.", "stop_reason": "end_turn"}
    assert kinds(answer["usage"]["iterations"]) == ["message", "advisor_message", "message"]
    assert answer["usage"]["input_tokens"] == 100 and got.reasons == ["advisor-tool-shadowed-by-proxy-advisor"]
    assert (consultation.provider, consultation.json["max_tokens"]) == ("wise", 2048)
    assert b"The task" in consultation.body and "tools" not in consultation.json
    assert await advising.metric("tokens_total", provider="wise", role="advisor", kind="input") == 700
    request["messages"] += model(*answer["content"]), human("More")
    await (await serve(upstream, config=CONFIG)).post(request)
    assert upstream.seen[-1].body.startswith(resumed.body[: resumed.body.index(b'],"tools"')])


async def test_beside_a_client_tool_the_message_ends_with_tool_use(advising, upstream):
    upstream.will(streams(tool_use("x", "advisor"), tool_use(arguments={"a": 1}), stop="tool_use"), streams("Try X."))
    answer = (await advising.post(ADVISED)).message
    assert kinds(answer["content"])[:2] == ["server_tool_use", "advisor_tool_result"]
    assert answer["content"][2] == tool_use(arguments={"a": 1}) and answer["stop_reason"] == "tool_use"
    await advising.post(ask(human("Hi"), model(*answer["content"]), human(tool_result()), tools=[ADVISOR_TOOL]))
    assert [kinds(m["content"]) for m in upstream.seen[2].json["messages"][1:]] == [
        ["tool_use"] * 2,
        ["tool_result"] * 2,
    ]


@pytest.mark.parametrize(
    ("failure", "code"),
    [
        (refuses(429), "too_many_requests"),
        (refuses(400, "prompt is too long"), "prompt_too_long"),
        (sse([*stream("a")[:4], OVERLOADED]), "overloaded"),
        (streams(), "unavailable"),
    ],
)
async def test_a_failed_consultation_becomes_an_error_result(advising, upstream, failure, code):
    upstream.will(CONSULTS, failure)
    content = (await advising.post(ADVISED)).message["content"]
    assert content[2]["content"]["error_code"] == code and content[3] == say("OK")


async def test_an_executor_that_never_stops_asking_is_stopped(advising, upstream):
    upstream.will(CONSULTS, streams("1"), CONSULTS, streams("2"), *[CONSULTS] * 9)
    answer = (await advising.post(ADVISED | {"tool_choice": {"type": "tool", "name": "advisor"}})).message
    results = [block["content"] for block in answer["content"] if block["type"] == "advisor_tool_result"]
    assert [result.get("text") or result["error_code"] for result in results] == ["1", "2", *["max_uses_exceeded"] * 3]
    assert answer["stop_reason"] == "end_turn"
    assert ["tool_choice" in seen.json for seen in upstream.seen] == [True] + [False] * 6


async def test_an_executor_that_fails_after_the_advice_ends_in_an_error_event(advising, upstream):
    upstream.will(CONSULTS, streams("Try X."), refuses(529, "Busy."))
    assert parse((await advising.post(ADVISED)).body)[-1]["error"] == {"type": "overloaded_error", "message": "Busy."}


async def test_the_client_sees_the_call_and_pings_and_can_cancel(advising, upstream):
    upstream.will(CONSULTS, [STALL])
    reader, writer = await advising.raw(raw_request(dump(ADVISED)))
    await reader.readuntil(b'"server_tool_use"')
    await reader.readuntil(b"event: ping")
    open_before = upstream.open_connections
    writer.close()
    await eventually(lambda: upstream.open_connections == open_before - 1 and not advising.runtime.open)


async def test_an_unstreamed_translation_is_one_json_message(advising, upstream):
    upstream.will(sse(chat_stream({"content": "a"})))
    got = await advising.post(ask(model="chat/gpt"))
    assert got.json["content"] == [say("a")] and "stream" not in upstream.seen[0].json
    counted = await advising.post(ask(model="chat/gpt"), "/v1/messages/count_tokens")
    assert counted.json["input_tokens"] > 0 and counted.reasons == ["token-count-estimated"] and len(upstream.seen) == 1


@pytest.mark.parametrize("first_party_model", [SONNET, "claude-sonnet-5-5"])
async def test_a_conversation_can_move_between_all_formats(serve, simulate, first_party_model):
    api, gateway = await simulate(), await simulate(is_gateway=True)
    proxy = await serve(
        config=f"""
        providers.api = {{base_url = "{api.url}", first_party = true}}
        providers.gateway.base_url = "{gateway.url}"
        providers.chat = {{base_url = "{api.url}/v1", format = "openai-chat"}}
        providers.responses = {{base_url = "{api.url}/v1", format = "openai-responses"}}
        advisor = {{mode = "fallback", model = "api/{OPUS}"}}
        """
    )
    names = [f"api/{first_party_model}", f"gateway/{SONNET}", "chat/gpt", "responses/gpt"]
    history = []
    for number in range(20):
        history.append(human(f"Turn {number} [sim: think advisor tool=Bash]"))
        for expected in "tool_use", "end_turn":
            tools = [ADVISOR_TOOL | {"model": "claude-opus-5-5"}]
            request = ask(*history, model=names[number % 4], tools=tools, stream=number % 3 > 0)
            answer = (await proxy.post(request)).message
            assert answer["stop_reason"] == expected and "thinking" in kinds(answer["content"])
            history.append(model(*answer["content"]))
            if expected == "tool_use":
                assert "advisor_tool_result" in kinds(answer["content"])
                history.append(human(tool_result(answer["content"][-1]["id"])))
    refusals = {seen.refusal for seen in (*api.received, *gateway.received) if seen.refusal}
    if first_party_model == SONNET:
        assert not refusals
    else:  # this model binds thinking to `tools`, which differ between targets, and only its 400 can show that
        assert refusals and all("bound to a different conversation" in refusal for refusal in refusals)


async def test_deltas_are_counted_up_to_the_moment_that_the_client_leaves(proxy, upstream):
    start, block, *_ = stream("a")
    text = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "x" * 400}}
    upstream.will(sse([start, block, *[b"event: content_block_delta\ndata: %b\n\n" % dump(text)] * 20], STALL))
    reader, writer = await proxy.raw(raw_request(dump(ADVISED)))
    for _ in range(20):
        await reader.readuntil(b'x"}}')
    writer.close()
    await eventually(lambda: not proxy.runtime.open)
    assert await proxy.metric("tokens_total", kind="output") == pytest.approx(2000, rel=0.1)
