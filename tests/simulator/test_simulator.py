import pytest

from tests.support.blocks import (
    ADVISOR_TOOL,
    SEARCH_TOOL,
    SONNET,
    WEB_TOOL,
    advises,
    ask,
    asks,
    change,
    function,
    human,
    kinds,
    marked,
    model,
    notice,
    refers,
    say,
    searched,
    thought,
    tool_result,
    tool_use,
)
from tests.support.mending import refusal
from tests.support.proxies import Client, new_session

GO = human("Go")


@pytest.fixture
async def api(stack, simulator):
    return Client(await stack.enter_async_context(new_session()), simulator.url)


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (ask(GO, max_tokens=0, stream=True), "max_tokens: 0 cannot be used with stream"),
        (ask(GO, max_tokens=0, thinking={"type": "enabled", "budget_tokens": 1024}), "with thinking.type"),
        (ask(GO, max_tokens=0, output_config={"format": {"type": "json_schema"}}), "with output_config.format"),
        (ask(GO, max_tokens=0, tool_choice={"type": "any"}), "with a forced tool_choice"),
        (ask(GO, model(asks()), GO, model(advises()), GO), "messages.3.content.0: unexpected `tool_use_id`"),
        (ask(GO, notice("n"), model(asks()), GO), "messages.1: `advisor` tool use with id `srvtoolu_1` was found"),
        (ask(GO, model(asks())), "but no `advisor` tool was provided"),
        (ask(tools=[ADVISOR_TOOL | {"model": SONNET}]), f"tools.1.model: '{SONNET}' cannot be used as an advisor"),
        (ask(GO, model(*searched("X")), GO, tools=[SEARCH_TOOL]), "Tool reference 'X' not found in available tools"),
        (ask(GO, notice(change("addition", "X"))), "references unknown tool 'X'"),
        (ask(GO, model(tool_use()), human(tool_result("t1", [say("a"), refers("Bash")]))), "cannot be mixed"),
        (ask() | {"tools": [function("A", defer_loading=True)]}, "All tools cannot be deferred"),
        (ask(tools=[marked(function("A", defer_loading=True))]), "cannot have both defer_loading=true and cache"),
        (ask(tools=[function("Bash")]), "Tool names must be unique"),
        (ask(GO, model(tool_use()), human("a", tool_result())), "messages.1: `tool_use` ids were found without"),
        (ask(GO, model(tool_use()), human(tool_result(), tool_result())), "each tool_use must have a single result"),
        (ask(GO, model(thought()), GO), "The final block in an assistant message cannot be `thinking`"),
        (ask(GO, model("Sure")), "does not support assistant message prefill"),
        (ask(notice("n"), model("a"), GO), "role 'system' must follow a 'user' message"),
        (ask(GO, notice("n"), model=SONNET), "role 'system' is not supported on this model"),
        (ask(human(*[marked(say("a"))] * 5)), "A maximum of 4 blocks with cache_control may be provided. Found 5."),
        (ask(model="claude-opus-5-5", tool_choice={"type": "any"}), "are not supported for this model"),
        ({"model": SONNET, "messages": [GO]}, "max_tokens: Field required"),
    ],
)  # fmt: skip
def test_it_refuses_in_the_apis_words(request_, words):
    assert words in refusal(request_)


def test_the_advisor_needs_its_beta_and_is_unknown_to_a_gateway():
    request = ask(tools=[ADVISOR_TOOL])
    assert refusal(request) is None
    assert "Input tag 'advisor_20260301'" in refusal(request, betas=()) == refusal(request, is_gateway=True)


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_a_prompt_directs_the_turn(api, is_streamed):
    tools = [ADVISOR_TOOL, SEARCH_TOOL, WEB_TOOL, function("Late", defer_loading=True)]
    history, seen = [human("[sim: search web pause tool=Late words=2]")], []
    for _ in range(3):
        answer = (await api.post(ask(*history, tools=tools, stream=is_streamed))).message
        seen.append((kinds(answer["content"]), answer["stop_reason"]))
        history.append(model(*answer["content"]))
        history += [human(tool_result(block["id"])) for block in answer["content"] if block["type"] == "tool_use"]
    call = "server_tool_use"
    assert seen == [
        ([call, "tool_search_tool_result", call, "web_search_tool_result", call], "pause_turn"),
        (["advisor_tool_result", "tool_use"], "tool_use"),
        (["text"], "end_turn"),
    ]
    assert (await api.post(ask(human("[sim: dance]")))).status == 400
    assert (await api.post(ask(human("[sim: fail=429]")))).status == 429


async def test_cache_reads_need_the_same_prefix(api):
    async def read_and_written(*messages, **headers):
        usage = (await api.post(ask(*messages), **headers)).message["usage"]
        return usage["cache_read_input_tokens"] > 0, usage["cache_creation_input_tokens"] > 0

    long, later = "word " * 1000, [model("a"), human(marked(say("b")))]
    assert await read_and_written(human(marked(say("short")))) == (False, False)
    assert await read_and_written(human(marked(say(long)))) == (False, True)
    assert await read_and_written({"role": "user", "content": long}, *later) == (True, True)
    assert await read_and_written(human(long + "!"), *later) == (False, True)
    assert await read_and_written(human(long), *later, x_api_key="another") == (False, True)


async def test_thinking_is_bound_to_its_prefix_and_advice_to_its_account(api):
    def request(*messages):
        return ask(*messages, model="claude-opus-5-5", tools=[ADVISOR_TOOL | {"model": "claude-opus-5-5"}])

    history = [human("[sim: think advisor]")]
    for _ in range(3):
        history += model(*(await api.post(request(*history))).message["content"]), human("[sim: think]")

    def without_thinking_in(index):
        return request(*(model(*m["content"][1:]) if n == index else m for n, m in enumerate(history)))

    assert [(await api.post(without_thinking_in(n))).status for n in (1, 3, 5)] == [200, 400, 200]
    assert "bound to a different conversation" in (await api.post(request(GO, *history[1:]))).error
    assert "could not be processed" in (await api.post(request(*history), x_api_key="another")).error
    history[1]["content"][0]["thinking"] += "!"
    assert (await api.post(request(*history))).error.endswith("Invalid `signature` in `thinking` block")


async def test_a_request_for_no_tokens_gets_none(api):
    answer = (await api.post(ask(GO, max_tokens=0, thinking={"type": "adaptive"}))).message
    assert (answer["content"], answer["stop_reason"], answer["usage"]["output_tokens"]) == ([], "max_tokens", 0)
