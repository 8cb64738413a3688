"""Each host's refusals, through a running proxy: the turn is answered, and the next one pays for no refusal."""

import asyncio
import json
from pathlib import Path

import pytest

from proxy.routing.translate.chat_answer import ChatTranslator
from proxy.routing.translate.quirks import HEALS
from tests.routing.translate.test_requests import IMAGE, PDF
from tests.support.blocks import ask, dump, function, human, kinds, model, notice, thought, tool_result, tool_use
from tests.support.claude import refusals
from tests.support.events import chat_stream, openai_stream, read
from tests.support.upstream import STREAM_HEAD, chunk, sse, whole

CONFIG = """
default_provider = "first"
providers.first = {base_url = "${UP}", first_party = true}
providers.chat = {base_url = "${UP}/v1", format = "openai-chat"}
providers.other = {base_url = "${UP}/v1", format = "openai-chat"}
providers.responses = {base_url = "${UP}/v1", format = "openai-responses", api_key = "${KEY}"}
combos.either.targets = ["chat/one", "other/two"]
"""
LOOP = [human("Go"), model(thought(), tool_use("toolu_1"), tool_use("toolu_2"))]
LOOP.append(human(tool_result("toolu_1"), tool_result("toolu_2")))
MORE_LOOP = [model(tool_use("toolu_3")), human(tool_result("toolu_3"))]
HIGH = {"output_config": {"effort": "high"}, "thinking": {"type": "adaptive"}}


def takes(name, strict=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return function(name, input_schema=schema, strict=strict)


UNICODE = takes("Tag", label={"type": "string", "pattern": r"^\p{L}+$"}, pattern={"type": "string"})
NO_ITEMS = takes("List", strict=True, default={"anyOf": [{"type": "array"}]})
URI = takes("Fetch", strict=True, url={"type": "string", "format": "uri"})
NEGATED = takes("Deny", strict=True, word={"not": {"type": "null"}})
UNION = function("Either", input_schema={"type": "object", "oneOf": [{"properties": {"a": {}}}, {"required": ["b"]}]})
SOUND = takes("Sound", strict=True, day={"type": "string", "format": "date", "pattern": "^2"})
SCHEMAS = [UNICODE, NO_ITEMS, URI, UNION, SOUND]


@pytest.fixture
def route(serve):
    return lambda upstream, key="one-account": serve(upstream, config=CONFIG, environ={"KEY": key})


@pytest.fixture
async def proxy(route, simulator):
    return await route(simulator)


def last_sent(simulator):
    return json.loads(simulator.received[-1].body)


@pytest.mark.parametrize(
    ("target", "request_", "causes"),
    [
        ("chat/gemini-3", ask(*LOOP), ["call-unsigned"]),
        ("chat/qwen3", ask(human("Go"), notice("A note"), system="Be brief."), ["late-system-message"]),
        ("responses/qwen3", ask(human("Go"), notice("A note")), ["late-system-message"]),
        ("chat/mistral-large", ask(human("Go"), notice("A note")), ["role-order"]),
        ("chat/mistral-large", ask(*LOOP, notice("A note")), ["role-order"]),
        ("chat/mistral-large", ask(*LOOP), ["call-id-refused"]),
        ("chat/mistral-large", ask(*LOOP[:2], human(*LOOP[2]["content"], IMAGE, "Stop")), ["role-order"]),
        ("chat/deepseek-v4", ask(human(IMAGE, PDF), *LOOP), ["media-refused", "reasoning-missing"]),
        ("chat/kimi-k3", ask(*LOOP), ["reasoning-missing"]),
        ("chat/gpt-4.1", ask(tools=SCHEMAS, **HIGH), ["parameter-refused"]),
        ("responses/gpt-4.1", ask(tools=SCHEMAS, **HIGH), ["parameter-refused"]),
        ("chat/gpt-4.1", ask(tools=[UNION]), ["schema-refused"]),
        ("responses/gpt-4.1", ask(tools=[NEGATED, UNICODE]), ["schema-refused"]),
        (
            "chat/gpt-4.1",
            ask(output_config={"format": {"type": "json_schema", "schema": URI["input_schema"]}}),
            ["schema-refused"],
        ),
        (
            "chat/gpt-6-luna",
            ask(tools=SCHEMAS, temperature=0, top_p=0.5, **HIGH),
            ["parameter-refused", "effort-refused"],
        ),
        ("chat/gpt-6-luna", ask(tools=SCHEMAS, stop_sequences=["END"]), ["parameter-refused", "effort-refused"]),
        ("responses/gpt-6-pro", ask(output_config={"effort": "low"}), ["effort-refused"]),
    ],
)
async def test_a_refusal_is_paid_for_once(proxy, simulator, target, request_, causes):
    request_ = request_ | {"model": target}
    got = await proxy.post(request_)
    assert got.message["model"] == target and len(refusals(simulator)) == len(causes)
    assert [reason for reason in got.reasons if reason.startswith("healed-")] == [f"healed-{c}" for c in causes]
    before = last_sent(simulator)
    later = request_ | {"messages": [*request_["messages"], *MORE_LOOP, notice("Another note")]}
    assert (await proxy.post(later)).message and len(refusals(simulator)) == len(causes)
    after, key = last_sent(simulator), "input" if "input" in before else "messages"
    assert after | {key: after[key][: len(before[key])]} == before


async def test_a_lesson_stays_with_its_conversation_and_model(proxy, simulator):
    request_ = ask(human(IMAGE), model="chat/deepseek-v4")
    assert "dropped-image" in (await proxy.post(request_, x_claude_code_session_id="a")).reasons
    await proxy.post(request_ | {"model": "chat/sighted"}, x_claude_code_session_id="a")
    assert b"image_url" in simulator.received[-1].body
    await proxy.post(request_, x_claude_code_session_id="b")
    assert len(refusals(simulator)) == 2


async def test_only_the_refused_parts_of_schemas_change(proxy, simulator):
    await proxy.post(ask(tools=SCHEMAS, model="responses/gpt-4.1"))
    tools = {tool["name"]: (tool["parameters"]["properties"], tool["strict"]) for tool in last_sent(simulator)["tools"]}
    assert tools["Tag"] == ({"label": {"type": "string"}, "pattern": {"type": "string"}}, False)
    assert tools["List"] == ({"default": {"anyOf": [{"type": "array", "items": {}}]}}, False)
    assert tools["Fetch"] == (URI["input_schema"]["properties"], False)
    assert tools["Sound"] == (SOUND["input_schema"]["properties"], True)


async def test_a_model_with_no_way_to_take_tools_says_so(proxy):
    got = await proxy.post(ask(model="chat/gpt-6-pro", **HIGH))
    assert got.status == 400 and "use /v1/responses" in got.error


@pytest.mark.parametrize("stream", [False, True])
async def test_geminis_signature_returns_to_it_alone(proxy, simulator, stream):
    request_ = ask(human("[sim: tool=Bash]"), model="chat/gemini-3", stream=stream)
    content = (await proxy.post(request_)).message["content"]
    request_["messages"] += [model(*content), human(tool_result(content[-1]["id"]))]
    assert (await proxy.post(request_)).message and not refusals(simulator)
    assert b"thought_signature" in simulator.received[-1].body
    for elsewhere in "other/gpt", "claude-opus-4-8":
        assert (await proxy.post(request_ | {"model": elsewhere})).message
        assert b"signature" not in simulator.received[-1].body


async def test_reasoning_from_another_account_gives_way_to_newer(route, proxy, simulator):
    request_ = ask(human("[sim: think]"), model="responses/gpt-6")
    old = (await (await route(simulator, "another-account")).post(request_)).message["content"]
    request_["messages"] += [model(*old), human("[sim: think]")]
    got = await proxy.post(request_)
    assert "healed-reasoning-unreadable" in got.reasons
    request_["messages"] += [model(*got.message["content"]), human("More")]
    assert (await proxy.post(request_)).message and len(refusals(simulator)) == 1
    items = [item.get("phase") or item.get("role", "reasoning") for item in last_sent(simulator)["input"]]
    assert items == ["user", "final_answer", "user", "reasoning", "final_answer", "user"]


@pytest.mark.parametrize("target", ["chat/gpt", "responses/gpt"])
async def test_warming_the_cache_gives_no_content(proxy, simulator, target):
    answer = (await proxy.post(ask(human("[sim: think tool=Bash]"), model=target, max_tokens=0))).message
    assert (answer["content"], answer["stop_reason"]) == ([], "max_tokens") and answer["usage"]["input_tokens"]
    assert last_sent(simulator).get("max_completion_tokens", 1) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("target", ["chat/gpt", "chat/gpt-6", "responses/gpt"])
async def test_a_stop_sequence_that_was_not_sent_is_applied(proxy, target, stream):
    stops = [*"1234", "you, and"]
    answer = (await proxy.post(ask(model=target, stop_sequences=stops, stream=stream))).message
    assert answer["content"] == [{"type": "text", "text": "The simulator heard "}]
    assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "you, and")
    assert answer["usage"]["output_tokens"]


async def test_an_error_inside_a_router_or_an_array_is_healed(route, upstream):
    hidden = dump([{"error": {"message": "Function call is missing a thought_signature in functionCall parts."}}])
    wrapped = {"error": {"message": "Provider returned error", "metadata": {"raw": hidden.decode()}}}
    blind = {"error": {"message": "No endpoints found that support image input"}}
    upstream.will(whole(blind, 404), whole(wrapped, 400), sse(chat_stream({"content": "OK"})))
    got = await (await route(upstream)).post(ask(human(IMAGE), *LOOP, model="chat/any", stream=True))
    assert kinds(got.message["content"]) == ["text"]
    assert b"skip_thought_signature" in upstream.seen[2].body and b"image_url" not in upstream.seen[2].body


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_finish_fails_over_if_nothing_has_gone_out(route, upstream, stream):
    failed = {"choices": [{"message": {"content": "Half a"}, "finish_reason": "network_error"}]}
    upstream.will(sse(chat_stream(finish="abort")) if stream else whole(failed), sse(chat_stream({"content": "OK"})))
    got = await (await route(upstream)).post(ask(model="either", stream=stream))
    assert got.message["content"][0]["text"] == "OK" and got.message["model"] == "either"
    assert [seen.json["model"] for seen in upstream.seen] == ["one", "two"]


def test_every_cause_is_in_the_manual():
    page = (Path(__file__).parents[3] / "docs/openai-providers.md").read_text()
    assert [heal.cause for heal in HEALS if f"`{heal.cause}`" not in page] == []


async def test_plain_text_chunks_go_around_the_parsers(route, upstream, monkeypatch):
    fed, feed = [], ChatTranslator.feed
    monkeypatch.setattr(ChatTranslator, "feed", lambda self, data: fed.append(data) or feed(self, data))
    first, *rest = chat_stream(*({"content": word} for word in ("One", " two", " three")))
    heard = asyncio.Event(), asyncio.Event()
    upstream.will([STREAM_HEAD, chunk(first), heard[0], chunk(rest[0]), heard[1], *sse(rest[1:])[1:]])
    async with (await route(upstream)).open(ask(model="chat/gpt", stream=True)) as response:
        body = await response.content.readuntil(b"One")
        heard[0].set()
        body += await response.content.readuntil(b"two")
        heard[1].set()
        body += await response.content.read()
    assert read(body)["content"][0]["text"] == "One two three" and b"two" not in b"".join(fed)


async def test_usage_before_a_failure_is_counted_under_the_providers_name(route, upstream):
    *events, done = chat_stream({"content": "Half"}, finish="error")
    upstream.will(sse([*events, *openai_stream({"usage": {"prompt_tokens": 70}}), done]))
    proxy = await route(upstream)
    assert b"event: error" in (await proxy.post(ask(model="chat/alias", stream=True))).body
    assert await proxy.metric("tokens_total", model="gpt", kind="input") == 70


def forbids(*names):
    return [
        {"type": "extra_forbidden", "loc": ["body", name], "msg": "Extra inputs are not permitted"} for name in names
    ]


@pytest.mark.parametrize(
    "refusal",
    [
        whole({"message": {"detail": forbids("stream_options", "max_completion_tokens")}}, 422),
        whole({"detail": forbids("max_completion_tokens", "stream_options")}, 422),
        whole({"message": dump(forbids("max_completion_tokens", "stream_options")).decode()}, 400),
        whole({"error": "Unrecognized request arguments supplied: max_completion_tokens, stream_options"}, 400),
    ],
)
async def test_a_host_that_knows_only_the_older_parameters_gets_those(route, upstream, refusal):
    upstream.will(refusal, sse(chat_stream({"content": "OK"})))
    got = await (await route(upstream)).post(ask(model="chat/gpt-any", stream=True, max_tokens=77))
    first, second = (seen.json for seen in upstream.seen)
    assert got.message and first.keys() - second.keys() == {"max_completion_tokens", "stream_options"}
    assert second["max_tokens"] == 77


@pytest.mark.parametrize(
    "words", ["Invalid schema for function 'Bash': 'text' is not a type.", "This is not a multimodal model."]
)
async def test_the_same_bytes_are_never_sent_again(route, upstream, words):
    upstream.will(whole({"error": {"message": words}}, 400))
    got = await (await route(upstream)).post(ask(model="chat/any"))
    assert (got.status, got.error, len(upstream.seen)) == (400, words, 1)
