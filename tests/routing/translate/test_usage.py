"""Each host's way to report usage, and what limits and caches it."""

import json

import pytest

from proxy.routing.translate.chat_answer import ChatTranslator
from proxy.routing.translate.responses_answer import ResponsesTranslator
from tests.routing.translate.test_answers import new
from tests.support.blocks import ask, function, human, marked, model, say, tool_result, tool_use
from tests.support.events import openai_stream, read
from tests.support.mending import plan, sent, table_for
from tests.support.upstream import whole

CHAT = '[providers.p]\nformat = "openai-chat"\nbase_url = "${UP}/v1"\n'
CLAUDE = "anthropic/claude-haiku-4.5"


def table(url="http://127.0.0.1:1", more=""):
    return table_for(CHAT.replace("${UP}", url) + more)


def heard(*chunks, kind=ChatTranslator):
    translator = new(kind)
    payloads = (json.dumps(chunk).encode() for chunk in chunks)
    usage = read(translator.feed(b"".join(openai_stream(*payloads, b"[DONE]"))))["usage"]
    return [usage[name] for name in ("input_tokens", "cache_read_input_tokens", "output_tokens")], translator.billing


@pytest.mark.parametrize(
    ("more", "counts"),
    [
        ({"total_tokens": 110, "completion_tokens_details": {"reasoning_tokens": 7}}, [100, 0, 10]),
        ({"total_tokens": 117, "completion_tokens_details": {"reasoning_tokens": 7}}, [100, 0, 17]),
        ({"total_tokens": 117}, [100, 0, 17]),
        ({"total_tokens": 5}, [100, 0, 10]),
        ({"total_tokens": 110, "prompt_tokens": None}, [0, 0, 10]),
        ({"cached_tokens": 60}, [40, 60, 10]),
        ({"cached_tokens": 60, "prompt_tokens_details": {"cached_tokens": 60}}, [40, 60, 10]),
        ({"cached_tokens": 60, "prompt_tokens_details": {"cached_tokens": None}}, [40, 60, 10]),
    ],
)
def test_counts(more, counts):
    usage = {"prompt_tokens": 100, "completion_tokens": 10} | more
    assert heard({"usage": usage})[0] == counts
    text = {"delta": {"content": "a"}}
    assert heard({"choices": [text]}, {"choices": [text | {"usage": usage}]})[0] == counts
    assert heard({"usage": usage, "choices": [text | {"usage": {"prompt_tokens": 1}}]})[0] == counts


STATED = [
    ({"cost": 0.25}, 0.25),
    ({"cost": 0}, 0),
    ({"cost": 0.25, "is_byok": True}, None),
    *(({"cost": odd}, None) for odd in (-1, True, "1", 1e300, 10**400)),
]


@pytest.mark.parametrize("config", [CHAT, '[providers.p]\nbase_url = "${UP}"\n'])
async def test_a_stated_cost_is_billed_only_if_it_is_the_whole_charge(serve, upstream, config):
    proxy = await serve(upstream, config=config)
    for more, cost in STATED:
        usage = {"input_tokens": 1, "output_tokens": 1} | more
        answer = {"model": "acme", "content": [], "choices": [{"message": {"content": "OK"}}], "usage": usage}
        upstream.will(whole(answer | {"stop_reason": "end_turn"}))
        await proxy.post(ask(model="acme"))
        (row,) = await proxy.logged()
        assert (row.get("costUsd", 0), row.get("estimated", False)) == (cost or 0, cost is None), more


def test_a_last_chunk_of_zeros_does_not_erase_the_counts():
    choice = {"delta": {}, "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
    assert heard({"choices": [choice]}, {"usage": {"prompt_tokens": 0, "completion_tokens": 0}})[0] == [100, 0, 10]


def test_the_tier_that_served_the_answer_is_kept():
    assert heard({"service_tier": "flex"}, {"service_tier": None})[1] == {"service_tier": "flex"}
    created = {"type": "response.created", "response": {"service_tier": "auto"}}
    usage = {"input_tokens": 5, "output_tokens": 1, "total_tokens": 9}
    completed = {"type": "response.completed", "response": {"service_tier": "priority", "usage": usage}}
    assert heard(created, completed, kind=ResponsesTranslator) == ([5, 0, 4], {"service_tier": "priority"})


@pytest.mark.parametrize(
    ("url", "name", "more", "is_newer"),
    [
        *(("http://127.0.0.1:1", name, "", False) for name in ("deepseek-v4", "gpt-oss-20b", "olmo", "openai/gpt-5")),
        *(("http://127.0.0.1:1", name, "", True) for name in ("gpt-5.4", "o3")),
        ("https://eu.api.openai.com", "ft:mine", "", True),
        ("https://mine.openai.azure.com", "mine", "", True),
        ("https://notopenai.com", "mine", "", False),
        ("https://api.openai.com", "gpt-5.4", 'max_tokens_field = "max_tokens"', False),
        ("http://127.0.0.1:1", "llama", 'max_tokens_field = "max_completion_tokens"', True),
    ],
)
def test_the_limit_goes_under_the_name_that_the_server_reads(url, name, more, is_newer):
    limits = {key: value for key, value in sent(ask(model=name), table(url, more)).items() if key.startswith("max_")}
    assert limits == {"max_completion_tokens" if is_newer else "max_tokens": 64}


@pytest.mark.parametrize(
    ("name", "limit", "cause"),
    [("azure-mine", {"max_completion_tokens": 9000}, "parameter"), ("deepseek-chat", {"max_tokens": 8192}, "limit")],
)
async def test_a_refused_limit_is_healed_once(serve, simulator, name, limit, cause):
    proxy = await serve(simulator, config=CHAT)
    for requests in 2, 3:
        got = await proxy.post(ask(model=name, max_tokens=9000))
        assert (got.status, got.reasons, len(simulator.received)) == (200, [f"healed-{cause}-refused"], requests)
        assert limit.items() <= json.loads(simulator.received[-1].body).items()


async def test_the_simulated_hosts_keep_to_the_limit_and_count_their_reasoning(serve, simulator):
    proxy = await serve(simulator, config=CHAT)
    assert (await proxy.post(ask(model="deepseek-v4", max_tokens=2))).message["stop_reason"] == "max_tokens"
    answers = [await proxy.post(ask(human("[sim: think]"), model=name, stream=True)) for name in ("m", "grok", "kimi")]
    assert len({got.message["usage"]["output_tokens"] for got in answers}) == 1


HOUR = {"type": "ephemeral", "ttl": "1h"}
IN_A_RESULT = human("Go"), model(tool_use()), human(tool_result(content=[marked(say("a"), "1h")]))


@pytest.mark.parametrize(
    ("request_", "marker"),
    [
        (ask(), None),
        (ask(human(marked(say("a"))), system=[marked(say("b"), "1h")]), {"type": "ephemeral"}),
        (ask(*IN_A_RESULT), HOUR),
        (ask(cache_control=HOUR), HOUR),
        (ask(tools=[marked(function("A"), "1h")]), HOUR),
    ],
)
def test_claude_alone_is_sent_the_last_cache_marker(request_, marker):
    made, body = plan(request_ | {"model": CLAUDE}, table())
    assert json.loads(body).get("cache_control") == marker and body.count(b"cache_control") == bool(marker)
    assert not made.reasons and b"cache_control" not in plan(request_ | {"model": "openai/gpt-5"}, table())[1]


@pytest.mark.parametrize("name", [CLAUDE, "kimi"])
async def test_a_second_turn_reads_the_cache(serve, simulator, name):
    proxy, opening = await serve(simulator, config=CHAT), "word " * 2000
    await proxy.post(ask(human(marked(say(opening))), model=name))
    got = await proxy.post(ask(human(opening), model("OK"), human(marked(say("More"))), model=name, stream=True))
    assert got.message["usage"]["cache_read_input_tokens"] > 2000


async def test_a_marked_system_prompt_is_read_by_another_question(serve, simulator):
    proxy, system = await serve(simulator, config=CHAT), [marked(say("word " * 2000), "1h")]
    first, second = [(await proxy.post(ask(human(q), model=CLAUDE, system=system))).json["usage"] for q in "ab"]
    assert first["cache_creation"]["ephemeral_1h_input_tokens"] == second["cache_read_input_tokens"] > 2000


async def test_a_host_that_refuses_the_marker_goes_without(serve, upstream):
    proxy = await serve(upstream, config=CHAT)
    refusal = whole({"error": {"message": "Unrecognized request argument supplied: cache_control"}}, 400)
    upstream.will(refusal, whole({"choices": [{"message": {"content": "OK"}}]}))
    got = await proxy.post(ask(human(marked(say("a"))), model=CLAUDE))
    assert got.status == 200 and "dropped-cache-control" in got.reasons and b"cache_" not in upstream.seen[1].body
