"""A request's way through the proxy, and each way in which it can fail."""

import asyncio
import gzip
import json
import re
from itertools import chain

import aiohttp
import pytest

from proxy.messages.outline import read
from proxy.messages.outline.model import SEARCH
from proxy.messages.repairs import rules
from proxy.messages.stream.joiner import Joiner
from proxy.routing.table import RoutingTable
from tests.support.blocks import ADVISOR_TOOL, SONNET, advises, ask, asks, dump, human, model, say, searched
from tests.support.events import OVERLOADED, message, parse, stream
from tests.support.proxies import eventually, raw_request
from tests.support.upstream import HANG_UP, LAST_CHUNK, STALL, STREAM_HEAD, chunk, refuses, sse, streams, whole

STREAMED = ask(stream=True)
DAMAGED = ask(human("Go"), model(*searched("Gone"), "a"), human("PRIVATE"))


async def test_a_healthy_exchange_is_byte_for_byte(proxy, upstream):
    body = json.dumps(ask(human("é"), tools=[ADVISOR_TOOL], stream=True, future=1.0), indent=2).encode()
    events = stream(asks(), advises(), "one two three")
    upstream.will(sse([*events, b"\n"]))
    got = await proxy.post(body, "/v1/messages?beta=true&x=%2F", anthropic_future="1", authorization="Bearer b", te="x")
    (seen,) = upstream.seen
    assert (seen.body, seen.target, got.body) == (body, "/v1/messages?beta=true&x=/", b"".join(events) + b"\n")
    assert (seen.headers["x-api-key"], seen.headers["authorization"]) == ("caller-secret", "Bearer b")
    assert seen.headers["anthropic-future"] == "1" and "te" not in seen.headers and not got.reasons
    assert await proxy.metric("bodies_total", body="identical") == 1


async def test_a_json_answer_is_passed_on_or_checked(proxy, upstream):
    healthy = json.dumps(message(asks(), advises()), indent=1).encode()
    upstream.will(whole(healthy, request_id="req_1"), whole(message("a", advises()) | {"future": 1}))
    got = await proxy.post(ask(tools=[ADVISOR_TOOL]))
    assert got.body == healthy and got.headers["request-id"] == "req_1"
    assert (await proxy.post(ask(tools=[ADVISOR_TOOL]))).json == message("a") | {"future": 1}
    assert await proxy.metric("advisor_exchanges_total", outcome="withheld") == 1


async def test_a_long_json_answer_is_checked_in_slices_between_which_the_loop_turns(proxy, upstream, monkeypatch):
    feed, pending, overtaken = Joiner.feed, [], []

    def watched(*arguments):
        overtaken.append(bool(pending))
        pending.append(None)
        asyncio.get_running_loop().call_soon(pending.clear)
        return feed(*arguments)

    monkeypatch.setattr(Joiner, "feed", watched)
    upstream.will(whole(message(*map(str, range(1000)), advises())))
    got = await proxy.post(ask(tools=[ADVISOR_TOOL]))
    assert got.json["content"] == [say(str(number)) for number in range(1000)]
    assert got.reasons == ["advisor-exchange-withheld"] and len(overtaken) > 4 and not any(overtaken)


async def test_a_thread_continuation_may_bring_a_result_whose_call_is_not_shown(proxy, upstream):
    upstream.will(streams(advises()))
    assert (await proxy.post(STREAMED | {"thread": {"type": "continue"}})).message["content"] == [advises()]


@pytest.mark.parametrize("status", [307, 400, 429, 529])
async def test_an_upstream_error_passes_unchanged(proxy, upstream, status):
    reply = refuses(status, retry_after="9", location=upstream.url + "/elsewhere")
    upstream.will(reply)
    got = await proxy.post(STREAMED)
    assert (got.status, got.headers["retry-after"], len(upstream.seen)) == (status, "9", 1)
    assert reply[0].endswith(got.body)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
async def test_a_repair_is_disclosed_counted_and_logged(proxy, upstream, path, capfd):
    assert (await proxy.post(DAMAGED, path)).reasons == ["tool-search-pair"]
    assert upstream.seen[0].json["messages"][1] == model("a")
    assert await proxy.metric("repaired_blocks_total", rule="tool-search-pair", applied="true") == 2
    (line,) = (await proxy.lines(capfd)).splitlines()
    assert json.loads(line)["reasons"] == ["tool-search-pair"] and not re.search("PRIVATE|secret", line)


async def test_a_log_line_for_a_terminal(serve, upstream, capfd):
    proxy = await serve(upstream, log_format="text")
    await proxy.post(DAMAGED | {"model": "m\x1b[2J"})
    await proxy.get("/metrics")
    pattern = r"[\d:]{8} 200 ok m.\[2J -> upstream \d+ ms input=50 output=5 \[tool-search-pair \(2 blocks\)\]\n"
    assert re.fullmatch(pattern, line := await proxy.lines(capfd)) and "\x1b" not in line


@pytest.mark.parametrize(("mode", "counted"), [("observe", 1), ("off", 0)])
async def test_without_repair_the_original_is_sent(serve, upstream, mode, counted):
    proxy = await serve(upstream, repair=mode)
    body = dump(DAMAGED).replace(b"PRIVATE", rb"\ud83d")
    assert not (await proxy.post(body)).reasons and upstream.seen[0].body == body
    assert await proxy.metric("repairs_total", rule="tool-search-pair", applied="false") == counted
    assert await proxy.metric("repairs_total", applied="true") == 0


async def test_tokens_are_counted_by_the_upstreams_model_names(proxy, upstream):
    iterations = [
        {"type": "message", "input_tokens": 7},
        {"type": "advisor_message", "model": "wise", "input_tokens": 11},
    ]
    upstream.will(streams("a", iterations=iterations))
    await proxy.post(STREAMED)
    assert await proxy.metric("tokens_total", model=SONNET, role="executor", kind="input") == 7
    assert await proxy.metric("tokens_total", model="wise", role="advisor", kind="input") == 11


@pytest.mark.parametrize("body", [b'{"model": tru}', b""])
async def test_invalid_json_is_a_400_that_names_the_cause(proxy, upstream, body):
    got = await proxy.post(body)
    assert got.status == 400 and "not valid JSON" in got.error and not upstream.seen
    assert got.json["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("body", [b"[1]", b'{"model":"m","stream":true,"messages":{}}'])
async def test_json_of_another_shape_is_forwarded_as_it_is(proxy, upstream, body):
    assert (await proxy.post(body)).message["content"] == [say("OK")] and upstream.seen[0].body == body


async def test_bad_http_is_refused_without_being_quoted(proxy, capfd):
    reader, writer = await proxy.raw(b"POST /v1/messages HTTP/1.1\r\nx-api-key secret\r\n\r\n")
    answer = await reader.read()
    assert b" 400 " in answer and b"invalid_request_error" in answer
    assert b"secret" not in answer and "secret" not in (await proxy.lines(capfd))
    writer.close()


async def test_a_compressed_or_chunked_body_is_read(proxy, upstream):
    async def in_pieces():
        yield dump(STREAMED)[:9]
        yield dump(STREAMED)[9:]

    await proxy.post(gzip.compress(dump(STREAMED)), content_encoding="gzip")
    await proxy.post(in_pieces(), expect="100-continue")
    assert [seen.body for seen in upstream.seen] == [dump(STREAMED)] * 2
    assert not {"content-encoding", "expect"} & {name for seen in upstream.seen for name in seen.headers}
    assert (await proxy.post(gzip.compress(dump(STREAMED))[:-9], content_encoding="gzip")).status == 400
    assert (await proxy.post(b"x", content_encoding="br")).status == 415


async def test_a_body_over_the_limit_is_refused_before_it_is_read(serve, upstream):
    proxy = await serve(upstream, max_body_mb=1)
    reader, writer = await proxy.raw(raw_request(b" " * 2_000_000)[:200])
    assert b" 413 " in await reader.readline()
    writer.close()
    got = await proxy.post(gzip.compress(b" " * 50_000_000), content_encoding="gzip")
    assert got.json["error"]["type"] == "request_too_large" and await proxy.metric("held_bytes") == 0


@pytest.mark.parametrize("limit", [{"max_streams": 1}, {"max_inflight_mb": 1}])
async def test_too_much_in_flight_is_a_529(serve, upstream, limit):
    proxy, go_on = await serve(upstream, **limit), asyncio.Event()
    request = ask(human("x" * 600_000))
    upstream.will([go_on, *whole(message())])
    first = asyncio.create_task(proxy.post(request))
    await eventually(lambda: upstream.seen)
    second = await proxy.post(request)
    assert second.status == 529 and second.headers["retry-after"]
    go_on.set()
    assert (await first).status == (await proxy.post(request)).status == 200


async def test_clients_that_stall_are_dropped(serve, upstream):
    proxy = await serve(upstream, client_timeout_seconds=0.1)
    events = stream("x" * 1_000_000)
    upstream.will(sse([*events[:3], *[events[3]] * 30], STALL))
    uploading, reading = await proxy.raw(raw_request(b"{}")[:-1]), await proxy.raw(raw_request(dump(STREAMED)))
    assert b" 408 " in await uploading[0].readline()
    await eventually(lambda: upstream.seen and not proxy.runtime.open)
    uploading[1].close(), reading[1].close()


async def test_an_unreachable_upstream_is_a_502_that_names_it(serve, unused_tcp_port):
    proxy = await serve(config=f'providers.far.base_url = "http://127.0.0.1:{unused_tcp_port}"')
    got = await proxy.post(STREAMED)
    assert got.status == 502 and 'provider "far"' in got.error
    assert await proxy.metric("requests_total", provider="far", outcome="unreachable") == 1


@pytest.mark.parametrize("ending", [[HANG_UP], [LAST_CHUNK], [chunk(b"event: message_st"), HANG_UP]])
async def test_a_cut_stream_ends_in_an_error_event(proxy, upstream, ending):
    events = stream("a b")[:-1]
    upstream.will([STREAM_HEAD, *map(chunk, events), *ending])
    body = (await proxy.post(STREAMED)).body
    assert [event["type"] for event in parse(body.removeprefix(b"".join(events)))] == ["error"]


async def test_an_error_event_is_the_only_ending(proxy, upstream):
    events = [*stream("a")[:4], OVERLOADED]
    upstream.will(sse(events))
    assert (await proxy.post(STREAMED)).body == b"".join(events)
    assert (await proxy.logged())[0]["outcome"] == "upstream-error"


async def test_an_endless_event_is_cut_off(serve, upstream):
    proxy = await serve(upstream, max_event_mb=1)
    upstream.will(sse([*stream("a")[:3], b"data: ", *[b"x" * 500_000] * 4], STALL))
    assert parse((await proxy.post(STREAMED)).body)[-1]["type"] == "error"


async def test_a_bug_in_a_rule_sends_the_original(proxy, upstream, monkeypatch, capfd):
    def half_done(draft):
        draft.set_messages([])
        raise ValueError("PRIVATE")

    monkeypatch.setattr("proxy.routing.policy.plan.RULES", (rules.Rule("tool-search-pair", SEARCH, half_done),))
    assert (await proxy.post(DAMAGED)).status == 200 and upstream.seen[0].body == dump(DAMAGED)
    assert await proxy.metric("faults_total", stage="repair") == 1
    log = await proxy.lines(capfd)
    assert "half_done" in log and "PRIVATE" not in log


async def test_an_http_1_0_client_gets_an_unchunked_stream(proxy):
    reader, writer = await proxy.raw(raw_request(dump(STREAMED), b"1.0"))
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    assert b"chunked" not in head and body == b"".join(stream("OK"))
    writer.close()


async def test_other_paths_are_streamed_through(proxy, upstream):
    async def upload():
        yield b"one "
        yield b"two"

    bodiless = [b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\n"]
    upstream.will(sse([b"a", b"b"]), whole(b"no", 404), bodiless, [b"HTTP/1.1 204 No\r\n\r\n"])
    assert (await proxy.post(upload(), "/v1/files?x=1")).body == b"ab"
    assert (await proxy.get("/v1/models")).status == 404
    assert (await proxy.post(None, "/v1/files/1", "HEAD")).headers["content-length"] == "5"
    assert (await proxy.post(None, "/v1/files/1", "DELETE")).status == 204
    seen = upstream.seen[0]
    assert (seen.target, seen.body, seen.headers["x-api-key"]) == ("/v1/files?x=1", b"one two", "caller-secret")


async def test_the_proxys_own_pages(proxy):
    assert [(await proxy.get(path)).status for path in ("/healthz", "/readyz", "/v1/messages")] == [200, 200, 405]


async def test_a_query_goes_upstream_as_it_was_written(proxy, upstream):
    query = b"?a=%2F%26+b&a=%C3%A9&empty&%0D%0A=%25"
    for path in b"/v1/messages", b"/v1/files/a%2Fb":
        reader, writer = await proxy.raw(raw_request(dump(STREAMED)).replace(b"/v1/messages", path + query))
        assert b" 200 " in await reader.readline() and upstream.seen[-1].target == (path + query).decode()
        writer.close()


@pytest.mark.parametrize("reply", [sse([b"half"], HANG_UP), [whole(b"half of it")[0][:-6], HANG_UP]])
async def test_a_truncated_passthrough_is_not_passed_off_as_whole(proxy, upstream, reply):
    upstream.will(reply)
    with pytest.raises(aiohttp.ClientPayloadError):
        await proxy.get("/v1/files/1/content")
    assert (await proxy.logged())[0]["outcome"] != "ok"


async def test_any_other_bug_is_a_500_that_quotes_nothing(proxy, upstream, monkeypatch):
    def broken(table, name):
        raise ValueError("PRIVATE")

    monkeypatch.setattr(RoutingTable, "resolve", broken)
    got = await proxy.post(STREAMED)
    assert (got.status, got.json["error"]["type"]) == (500, "api_error") and b"PRIVATE" not in got.body
    assert (
        await proxy.metric("faults_total", stage="other") == await proxy.metric("requests_total", outcome="fault") == 1
    )


async def test_deltas_go_around_the_parsers(proxy, upstream, monkeypatch):
    parsed, feed = [], Joiner.feed
    monkeypatch.setattr(Joiner, "feed", lambda *given: parsed.append(given[1]) or feed(*given))
    events = stream("one two three four")
    gates = [asyncio.Event() for _ in events]
    upstream.will([STREAM_HEAD, *chain(*zip(map(chunk, events), gates, strict=True)), LAST_CHUNK])
    async with proxy.open(STREAMED) as response:
        for event, gate in zip(events, gates, strict=True):
            assert await response.content.readexactly(len(event)) == event
            gate.set()
    assert b"message_stop" in b"".join(parsed) and b"text_delta" not in b"".join(parsed)


@pytest.mark.parametrize("size", [100, 20_000])
async def test_a_later_turn_reads_only_its_new_messages(proxy, monkeypatch, size):
    history = [human("x" * size), model("a"), human("b"), model("c"), human("d")]
    await proxy.post(ask(*history))
    seen, read_message = [], read.read_message
    monkeypatch.setattr(read, "read_message", lambda raw, *more: seen.append(bytes(raw)) or read_message(raw, *more))
    assert (await proxy.post(ask(*history, model("e"), human("f")))).message
    assert seen == [dump(model("e")), dump(human("f"))]


async def test_a_flood_of_fields_is_refused(proxy, upstream):
    got = await proxy.post(ask() | {f"field{n}": n for n in range(1000)})
    assert got.status == 400 and "top-level fields" in got.error and not upstream.seen
