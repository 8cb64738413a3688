"""What a repair, an edit in flight and a consultation leave in the row, the log and the header."""

import json

import pytest

from proxy.observe import log
from tests.support.blocks import (
    ADVISOR_TOOL,
    OPUS,
    SONNET,
    advises,
    advisor_error,
    ask,
    asks,
    human,
    model,
    say,
    searched,
    tool_use,
)
from tests.support.events import OVERLOADED, message, stream
from tests.support.upstream import HANG_UP, refuses, sse, streams, whole

CONFIG = f"""
default_provider = "first"
providers.first = {{base_url = "${{UP}}/first", first_party = true}}
providers.gateway.base_url = "${{UP}}/gateway"
providers.wise.base_url = "${{UP}}/wise"
providers.chat = {{base_url = "${{UP}}/chat", format = "openai-chat"}}
combos.mixed.targets = ["first/{SONNET}", "chat/gpt"]
advisor = {{mode = "fallback", model = "wise/{OPUS}"}}
"""
WITHHELD, CLOSED = "advisor-exchange-withheld", "advisor-exchange-closed"
NOVEL = advises(content={"type": "advisor_novel_result", "notes": ["Measure."]})
SHADOWED = ask(tools=[ADVISOR_TOOL], model=f"gateway/{SONNET}", stream=True)
CONSULTS = streams("a", tool_use("x", "advisor"), stop="tool_use")
DAMAGED = ask(human("Go"), model(*searched("Gone"), "a"), human("More"))


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=CONFIG, log_format="json")


async def log_lines(proxy, capfd):
    return [json.loads(line) for line in (await proxy.lines(capfd)).splitlines()]


def answer(is_streamed, *blocks):
    return streams(*blocks) if is_streamed else whole(message(*blocks))


def edits(reasons):
    return [reason for reason in reasons if reason.startswith("advisor-exchange-")]


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ([advises(), advises("srvtoolu_2")], [WITHHELD]),
        ([asks(arguments={"question": "Why?"}), advises()], [WITHHELD]),
        ([asks()], [CLOSED]),
        ([advises("srvtoolu_2"), asks()], [WITHHELD, CLOSED]),
        ([asks(), advises()], []),
    ],
)
async def test_an_edit_in_flight_is_named(proxy, upstream, capfd, is_streamed, blocks, expected):
    upstream.will(answer(is_streamed, "a", *blocks))
    got = await proxy.post(ask(tools=[ADVISOR_TOOL], stream=is_streamed))
    (row,), (line,) = await proxy.logged(), await log_lines(proxy, capfd)
    assert edits(row["reasons"]) == edits(line["reasons"]) == expected
    assert edits(got.reasons) == ([] if is_streamed else expected)


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize(("name", "result"), [("mixed", advisor_error("unavailable")), (SONNET, NOVEL)])
async def test_a_result_of_an_unknown_variant_is_emitted_only_where_it_can_be_replayed(
    proxy, upstream, is_streamed, name, result
):
    request = ask(human("Go"), tools=[ADVISOR_TOOL], model=name, stream=is_streamed)
    for number in range(2):  # the second turn follows the first one's precedent
        call_id = f"srvtoolu_{number}"
        upstream.will(answer(is_streamed, asks(call_id), NOVEL | {"tool_use_id": call_id}, "b"))
        content = (await proxy.post(request)).message["content"]
        assert content == [asks(call_id), result | {"tool_use_id": call_id}, say("b")]
        assert upstream.seen[0].json["messages"] == request["messages"]
        assert edits((await proxy.logged())[0]["reasons"]) == ([] if result is NOVEL else [CLOSED])
        request["messages"] += model(*content), human("More")


@pytest.mark.parametrize(("mode", "reason"), [("on", "tool-search-pair"), ("observe", "observed:tool-search-pair")])
async def test_a_repairs_log_line_has_its_count_of_blocks(serve, upstream, capfd, mode, reason):
    proxy = await serve(upstream, repair=mode, log_format="text")
    await proxy.post(ask())
    await proxy.post(DAMAGED)
    assert [row.get("repairedBlocks") for row in await proxy.logged(2)] == [{"tool-search-pair": 2}, None]
    assert f"[{reason} (2 blocks)]" in await proxy.lines(capfd)


async def test_the_row_names_the_model_that_advised_in_place_of_the_one_declared(proxy, upstream):
    upstream.will(CONSULTS, streams("Try X."), streams("b"))  # the advice says that Sonnet wrote it
    await proxy.post(SHADOWED)
    assert (await proxy.logged())[0]["advisedBy"] == [f"wise/{SONNET}"]


async def test_the_row_names_a_providers_advisor_too(proxy, upstream):
    passes = [{"type": "message", "input_tokens": 50}, {"type": "advisor_message", "model": OPUS, "input_tokens": 70}]
    upstream.will(streams(asks(), advises(), "b", iterations=passes))
    await proxy.post(ask(tools=[ADVISOR_TOOL], stream=True))
    await proxy.post(ask(tools=[ADVISOR_TOOL], stream=True))
    assert [row.get("advisedBy") for row in await proxy.logged(2)] == [None, [f"first/{OPUS}"]]


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (refuses(401), "auth"),
        (refuses(400, "Your credit balance is too low"), "auth"),
        (refuses(404), "not-found"),
        (refuses(400, "Cannot read: a private prompt"), "refused"),
        (sse([*stream("a")[:4], OVERLOADED]), "error-event"),
        (sse(stream("a")[:4], then=HANG_UP), "cut"),
        (streams(), "empty"),
    ],
)
async def test_a_failing_advisor_is_counted_and_warned_of_once(proxy, upstream, capfd, failure, cause):
    for _ in range(2):
        upstream.will(CONSULTS, failure)
        assert (await proxy.post(SHADOWED)).status == 200
    assert await proxy.metric("advisor_failures_total", provider="wise", cause=cause) == 2
    lines = await log_lines(proxy, capfd)
    (warning,) = [line for line in lines if "Advisor failed" in line.get("message", "")]
    assert (warning["level"], warning["provider"], warning["cause"]) == ("warning", "wise", cause)
    assert "private" not in str(lines) and "advisedBy" not in str(lines)


def test_a_repeated_warning_comes_back_with_its_count(monkeypatch):
    written, logger = [], log.Log("json")
    monkeypatch.setattr(log.stderr, "write", written.extend)
    for now, cause in (0, "auth"), (1, "auth"), (2, "cut"), (59, "auth"), (61, "auth"):
        monkeypatch.setattr(log.time, "monotonic", lambda now=now: now)
        logger.warn_seldom("It failed", {"cause": cause})
    lines = map(json.loads, written)
    assert [(line["cause"], line["times"]) for line in lines] == [("auth", 1), ("cut", 1), ("auth", 3)]
