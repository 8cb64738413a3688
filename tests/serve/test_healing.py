from itertools import pairwise

import pytest

from tests.support.blocks import (
    ADVISOR_TOOL,
    advises,
    ask,
    asks,
    dump,
    function,
    human,
    marked,
    model,
    say,
    thought,
    tool_result,
    tool_use,
)
from tests.support.upstream import refuses

BOUND = "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different conversation."
THINKING = ask(human("Go"), model(thought("old"), "a"), human("More"))
MANY = [function(f"mcp_{n}") for n in range(12)]
SEALED = advises(content={"type": "advisor_redacted_result", "encrypted_content": "blob"})


@pytest.mark.parametrize(
    ("cause", "error", "request_", "refused"),
    [
        ("thinking-refused", BOUND, THINKING, b'"old"'),
        (
            "advice-unreadable",
            "Advisor tool result content could not be processed.",
            ask(human("Go"), model(asks(), SEALED, "a"), human("More")),
            b"blob",
        ),
        ("advisor-refused", "tools.1.model: 'a' cannot be used as an advisor", ask(tools=[ADVISOR_TOOL]), b"advisor"),
        ("advisor-refused", "tools.1: Input tag 'advisor_20260301' found", ask(tools=[ADVISOR_TOOL]), b"advisor"),
        (
            "repeated-tool-id",
            "messages.3.content.0: `tool_use` ids must be unique",
            ask(human("Go"), model(tool_use()), human(tool_result()), model(tool_use()), human(tool_result("t1", "2"))),
            b'"t1","content":"2"',
        ),
        (
            "blank-text",
            "messages: text content blocks must contain non-whitespace text",
            ask(human("Go"), model(" ", tool_use()), human(tool_result("t1", [say(" ")])), system=[say(" ")]),
            b'" "',
        ),
        ("injection-refused", "Unknown tool type.", ask(tools=MANY), b"defer_loading"),
    ],
)
async def test_a_400_is_healed_and_paid_only_once(proxy, upstream, cause, error, request_, refused):
    upstream.will(refuses(400, error))
    healed = await proxy.post(request_)
    assert healed.status == 200 and f"healed-{cause}" in healed.reasons
    assert (await proxy.post(request_)).status == 200
    first, resent, next_turn = (seen.body for seen in upstream.seen)
    assert refused in first and refused not in resent and next_turn == resent
    assert await proxy.metric("heals_total", cause=cause, outcome="healed") == 1


async def test_the_memory_is_kept_apart_by_account_conversation_and_preamble(proxy, upstream):
    upstream.will(refuses(400, BOUND))
    await proxy.post(THINKING, x_claude_code_session_id="s")
    upstream.will()
    await proxy.post(THINKING | {"tools": []}, x_claude_code_session_id="s")
    await proxy.post(THINKING, x_claude_code_session_id="other")
    await proxy.post(THINKING, x_claude_code_session_id="s", x_api_key="another account")
    await proxy.post(THINKING, x_claude_code_session_id="s")
    assert [b'"old"' in seen.body for seen in upstream.seen] == [True, True, True, False]


async def test_only_a_repeat_of_the_same_400_gives_the_first_error(proxy, upstream):
    upstream.will(refuses(400, BOUND), refuses(400, BOUND.replace("messages.1", "messages.3")))
    assert (await proxy.post(THINKING)).error == BOUND and len(upstream.seen) == 2
    upstream.will(refuses(400, BOUND), refuses(400, "prompt is too long"))
    assert (await proxy.post(THINKING)).error == "prompt is too long"
    assert b'"old"' in upstream.seen[0].body, "a heal that failed was remembered"
    assert await proxy.metric("heals_total", outcome="failed") == 2


async def test_at_most_two_resends(proxy, upstream):
    upstream.will(refuses(400, BOUND), refuses(400, "cannot be used as an advisor"), refuses(400, "Third."))
    assert (await proxy.post(THINKING | {"tools": [ADVISOR_TOOL, *MANY]})).error == "Third." and len(upstream.seen) == 3


@pytest.mark.parametrize(
    ("error", "request_"),
    [
        (BOUND, THINKING | {"thinking": {"block_binding": {"prefix_mismatch_behavior": "error"}}, "tools": MANY}),
        (BOUND, ask()),
        ("prompt is too long: 9 > 8", ask(tools=MANY)),
    ],
)
async def test_what_is_not_healed(proxy, upstream, error, request_):
    upstream.will(refuses(400, error))
    assert (await proxy.post(request_)).error == error and len(upstream.seen) == 1


@pytest.mark.parametrize("damage", ["a lost tool", "another account"])
async def test_thirty_turns_damaged_at_the_fifth_pay_one_400_and_cache_again(serve, simulator, damage):
    proxy = await serve(simulator)
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    tools = [ADVISOR_TOOL | {"model": "claude-opus-5-5"}, search, function("Late", defer_loading=True)]
    settings = {"model": "claude-opus-5-5", "thinking": {"type": "adaptive"}, "system": "Rules. " * 500, "stream": True}
    history, usages, account = [], [], "first"
    for number in range(1, 31):
        if number == 5:
            tools, account = (tools[:2], account) if damage == "a lost tool" else (tools, "second")
        prompt = f"Turn {number}. " + {2: "[sim: search advisor]", 9: "[sim: advisor]"}.get(number, "")
        request = ask(*history, human(marked(say(prompt))), tools=tools, **settings)
        answer = (await proxy.post(request, x_api_key=account, x_claude_code_session_id="s")).message
        history += human(prompt), model(*answer["content"])
        usages.append(answer["usage"])
    refused = [number for number, seen in enumerate(simulator.received, 1) if seen.refusal]
    assert refused == [5]
    for earlier, later in pairwise(usages[4:]):
        assert (
            later["cache_read_input_tokens"]
            == earlier["cache_read_input_tokens"] + earlier["cache_creation_input_tokens"]
            > 0
        )
    assert dump(history[-3]["content"][0]) in simulator.received[-1].body, "newer thinking was dropped"
