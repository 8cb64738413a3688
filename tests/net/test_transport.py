"""Connections, through the whole proxy: TLS, tunnels, reuse, framing and backpressure."""

import asyncio
import gzip
import ssl
import zlib

import pytest
import trustme

from proxy.net import pool
from tests.support.blocks import ask, dump, human, say
from tests.support.events import chat_stream, message, parse, read, stream
from tests.support.proxies import eventually, raw_request
from tests.support.upstream import HANG_UP, LAST_CHUNK, STALL, STREAM_HEAD, ScriptedUpstream, chunk, sse, whole

STREAMED = ask(stream=True)
pytestmark = pytest.mark.usefixtures("relay")


def sources(proxy):
    return [exchange.connection.source for exchange in proxy.runtime.open if exchange.connection.source]


@pytest.fixture
def context(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return context


@pytest.fixture
async def secure(stack, context, tmp_path):
    upstream = await stack.enter_async_context(ScriptedUpstream().serving(context))
    upstream.trusted = {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    return upstream


@pytest.fixture(params=["http", "https"])
async def tunnel(stack, context, request):
    """A CONNECT proxy that reaches loopback only; gives its URL and the requests it has had."""
    heads = []

    async def pipe(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def serve(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        if "Basic dTpw" not in heads[-1]:
            writer.write(b"HTTP/1.1 407 No\r\ncontent-length: 0\r\n\r\n")
            writer.close()
            return
        far = await asyncio.open_connection("127.0.0.1", int(heads[-1].split()[1].rpartition(":")[2]))
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(pipe(reader, far[1]), pipe(far[0], writer), return_exceptions=True)

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=context if request.param == "https" else None)
    stack.callback(server.close)
    return f"{request.param}://localhost:{server.sockets[0].getsockname()[1]}", heads


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_tls_is_verified_against_the_given_authority(serve, secure, context, version):
    context.maximum_version = version
    proxy = await serve(secure, environ=secure.trusted)
    large = ask(human("x" * 3_000_000), stream=True)
    for request in STREAMED, large:
        assert (await proxy.post(request)).message["content"] == [say("OK")]
    assert secure.seen[1].body == dump(large) and secure.connections == 1


async def test_an_unknown_authority_or_a_wrong_name_is_refused(serve, secure):
    untrusting = await serve(secure)
    secure.url = secure.url.replace("localhost", "127.0.0.1")
    for proxy in untrusting, await serve(secure, environ=secure.trusted):
        got = await proxy.post(STREAMED)
        assert got.status == 502 and "certificate" in got.error
    assert not secure.seen


@pytest.mark.parametrize("ending", [LAST_CHUNK, HANG_UP])
async def test_tls_carries_small_and_large_events_to_a_slow_client(serve, secure, ending):
    proxy, events = await serve(secure, environ=secure.trusted), stream("a b " + "x" * 1_000_000)
    events[5:6] *= 20
    head, frame = (
        (STREAM_HEAD, chunk) if ending is LAST_CHUNK else (STREAM_HEAD.partition(b"transfer")[0] + b"\r\n", bytes)
    )
    secure.will([head, *map(frame, events), ending])
    reader, writer = await proxy.raw(raw_request(dump(STREAMED), b"1.0"))
    await eventually(lambda: any(source.is_paused for source in sources(proxy)))
    assert (await reader.read()).partition(b"\r\n\r\n")[2] == b"".join(events)
    writer.close()


@pytest.mark.parametrize("fate", ["whole", "cut", "spoiled"])
async def test_tls_records_that_arrive_in_pieces(serve, secure, stack, fate):
    events, go_on = stream("one two"), asyncio.Event()

    async def pipe(reader, writer, is_answer=False):
        while data := await reader.read(97):
            if is_answer and go_on.is_set() and fate != "whole":
                writer.write(data[:20] if fate == "cut" else bytes(data[:5]) + b"x" * 20_000)
                break
            writer.write(data)
            await asyncio.sleep(0.001)
        writer.close()

    async def relay(reader, writer):
        far = await asyncio.open_connection("127.0.0.1", secure.port)
        await asyncio.gather(pipe(reader, far[1]), pipe(far[0], writer, True), return_exceptions=True)

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    stack.callback(server.close)
    secure.url = f"https://localhost:{server.sockets[0].getsockname()[1]}"
    secure.will([STREAM_HEAD, *map(chunk, events[:4]), go_on, *map(chunk, events[4:]), LAST_CHUNK])
    async with (await serve(secure, environ=secure.trusted)).open(STREAMED) as response:
        assert await response.content.readexactly(len(b"".join(events[:4]))) == b"".join(events[:4])
        go_on.set()
        rest = await response.read()
    assert rest == b"".join(events[4:]) if fate == "whole" else [event["type"] for event in parse(rest)] == ["error"]


@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 400 Plain\r\n\r\n", None])
async def test_a_handshake_that_is_dropped_garbled_or_unanswered_is_a_502(serve, stack, answer):
    async def no_tls(reader, writer):
        await reader.read(-1 if answer is None else 1)
        writer.write(answer or b"")
        writer.close()

    server = await asyncio.start_server(no_tls, "127.0.0.1", 0)
    stack.callback(server.close)
    config = f'providers.a.base_url = "https://127.0.0.1:{server.sockets[0].getsockname()[1]}"'
    got = await (await serve(config=config, connect_timeout_seconds=0.3)).post(STREAMED)
    assert got.status == 502 and "could not be reached" in got.error


async def test_a_tls_connection_that_the_upstream_closed_is_replaced(serve, secure):
    proxy = await serve(secure, environ=secure.trusted)
    secure.will([*sse(stream("a")), HANG_UP], sse(stream("b")), [HANG_UP])
    for _ in range(3):
        assert (await proxy.post(STREAMED)).message
    assert secure.connections == 3


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_later_tls_connections_resume_the_first_ones_session(serve, secure, context, version):
    context.maximum_version = version
    proxy = await serve(secure, environ=secure.trusted)
    secure.will(*[[*sse(stream("a")), HANG_UP]] * 3)
    for _ in range(3):
        assert (await proxy.post(STREAMED)).message
    assert (secure.connections, context.session_stats()["hits"]) == (3, 2)


async def test_https_proxy_and_no_proxy(serve, secure, tunnel):
    address, heads = tunnel
    environ = secure.trusted | {"HTTPS_PROXY": address.replace("//", "//u:p@").removeprefix("http://")}
    bypassing = await serve(secure, environ=environ | {"NO_PROXY": "example.com,localhost"})
    assert (await bypassing.post(STREAMED)).message and not heads
    tunnelling = await serve(secure, environ=environ)
    assert (await tunnelling.post(STREAMED)).message and (await tunnelling.post(STREAMED)).message
    assert len(heads) == 1 and heads[0].startswith(f"CONNECT localhost:{secure.port} ") and "caller" not in heads[0]
    refused = await (await serve(secure, environ=environ | {"HTTPS_PROXY": address})).post(STREAMED)
    assert refused.status == 502 and "407" in refused.error


async def test_a_stale_connection_is_retried_once(proxy, upstream):
    await proxy.post(STREAMED)
    upstream.will([HANG_UP])
    assert (await proxy.post(STREAMED)).message and upstream.connections == 2
    upstream.will([HANG_UP], [HANG_UP])
    assert (await proxy.post(STREAMED)).status == 502 and len(upstream.seen) == 2


async def test_a_request_that_the_provider_had_time_to_work_on_is_not_sent_again(proxy, upstream, monkeypatch):
    monkeypatch.setattr(pool, "_STALE_SECONDS", 0.01)
    await proxy.post(STREAMED)
    upstream.will([go_on := asyncio.Event(), HANG_UP])
    posting = asyncio.create_task(proxy.post(STREAMED))
    await eventually(lambda: upstream.seen)
    await asyncio.sleep(0.05)
    go_on.set()
    assert (await posting).status == 502 and len(upstream.seen) == upstream.connections == 1


async def test_nothing_is_retried_once_a_byte_has_come(proxy, upstream):
    await proxy.post(STREAMED)
    upstream.will([b"HTTP/1.1 2", HANG_UP])
    assert (await proxy.post(STREAMED)).status == 502 and len(upstream.seen) == 1


async def test_compressed_answers_are_inflated(proxy, upstream):
    events, packer = stream("one two"), zlib.compressobj(wbits=31)
    packed = [packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH) for event in events]
    head = STREAM_HEAD.replace(b"\r\n\r\n", b"\r\ncontent-encoding: gzip\r\n\r\n")
    document = dump(message("a"))
    upstream.will(
        [head, *map(chunk, [*packed, packer.flush()]), LAST_CHUNK],
        whole(gzip.compress(document), content_encoding="gzip"),
        whole(b"not gzip", content_encoding="gzip"),
    )
    assert (await proxy.post(STREAMED)).body == b"".join(events)
    got = await proxy.post(ask())
    assert got.body == document and "content-encoding" not in got.headers
    assert (await proxy.post(ask())).status == 502


async def test_any_framing_gives_the_same_stream(proxy, upstream):
    events = stream("one two three")
    body, framed = b"".join(events), b"".join(map(chunk, events))
    closing = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"
    replies = [
        [closing, *events, HANG_UP],
        whole(body, content_type="text/event-stream"),
        [STREAM_HEAD, *(framed[n : n + 61] for n in range(0, len(framed), 61)), b"0\r\ntrailer: x\r\n\r\n"],
        sse([*events[:3], events[3] + events[4], *events[5:]]),
    ]
    upstream.will(*replies)
    for _ in replies:
        assert (await proxy.post(STREAMED)).body == body


async def test_bytes_that_only_look_like_a_chunk_are_not_taken_for_one(proxy, upstream):
    events = stream("one two")
    inner = chunk(events[3])
    payload = b"".join(events[:3]) + inner + b"".join(events[3:])
    head, tail = chunk(payload).split(inner)
    upstream.will([STREAM_HEAD, head, inner, tail, LAST_CHUNK])
    assert (await proxy.post(STREAMED)).body == payload


@pytest.mark.parametrize("reply", [[b"not http\r\n\r\n"], [b"HTTP/1.1 200 OK\r\n", b"a: b\r\n" * 100_000, STALL]])
async def test_an_answer_that_is_not_http_is_a_502(proxy, upstream, reply):
    upstream.will(reply)
    assert (await proxy.post(STREAMED)).status == 502


async def test_a_slow_client_pauses_the_upstream_read(proxy, upstream):
    events = stream("x" * 1_000_000)
    upstream.will(sse([*events[:3], *[events[3]] * 40, *events[4:]]))
    reader, writer = await proxy.raw(raw_request(dump(STREAMED), b"1.0"))
    await eventually(lambda: any(source.is_paused for source in sources(proxy)))
    assert upstream.written < 30_000_000
    body = (await reader.read()).partition(b"\r\n\r\n")[2]
    assert body == b"".join([*events[:3], *[events[3]] * 40, *events[4:]])
    writer.close()


async def test_a_slow_upstream_pauses_the_upload(serve, stack):
    stuck = asyncio.Event()

    async def never_read(reader, writer):
        await stuck.wait()
        writer.close()

    server = await asyncio.start_server(never_read, "127.0.0.1", 0)
    stack.callback(server.close)
    proxy = await serve(config=f'providers.a.base_url = "http://127.0.0.1:{server.sockets[0].getsockname()[1]}"')
    posting = asyncio.create_task(proxy.post(ask(human("x" * 30_000_000))))

    def unsent():
        return sum(source.transport.get_write_buffer_size() for source in sources(proxy))

    assert await eventually(unsent) < 1_000_000
    stuck.set()
    assert (await posting).status == 502


@pytest.mark.parametrize("sent_so_far", [[], [STREAM_HEAD], [STREAM_HEAD, *map(chunk, stream("a b")[:4])]])
async def test_a_client_that_leaves_releases_everything(proxy, upstream, sent_so_far):
    upstream.will([*sent_so_far, STALL])
    _, writer = await proxy.raw(raw_request(dump(STREAMED), more=b"x-claude-code-session-id: s\r\n"))
    await eventually(lambda: upstream.seen and upstream.written == sum(map(len, sent_so_far)))
    writer.close()
    await eventually(lambda: not upstream.open_connections)
    assert await proxy.metric("requests_total", outcome="cancelled") == 1
    assert await proxy.metric("open_streams") == await proxy.metric("held_bytes") == 0


async def test_silence_gets_pings_and_then_a_timeout(serve, upstream):
    proxy = await serve(upstream, ping_seconds=0.1, upstream_timeout_seconds=0.4)
    upstream.will([STALL], sse([*stream("a")[:4], b"event: torn"], STALL))
    unanswered = asyncio.create_task(proxy.post(STREAMED))
    await eventually(lambda: upstream.seen)
    kinds = [event["type"] for event in parse((await proxy.post(STREAMED)).body)]
    assert set(kinds[4:-1]) == {"ping"} and kinds[-1] == "error"
    assert (await unanswered).status == 504 and 'provider "upstream"' in (await unanswered).error


async def test_a_whole_message_ends_even_if_its_response_does_not(proxy, upstream):
    upstream.will(sse(stream("a"), STALL))
    assert (await proxy.post(STREAMED)).body == b"".join(stream("a"))


async def test_a_combos_client_gets_pings_while_a_translated_call_is_written(serve, upstream):
    config = """providers.chat = {format = "openai-chat", base_url = "${UP}"}
    combos.pair.targets = ["chat/first", "chat/second"]"""
    proxy, heard = await serve(upstream, config=config, ping_seconds=0.1), asyncio.Event()
    parts = {"name": "Write", "arguments": '{"text":'}, {"arguments": '"a"}'}
    head, opening, *rest = sse(chat_stream(*({"tool_calls": [{"index": 0, "function": part}]} for part in parts)))
    upstream.will([head, opening, heard, *rest])
    async with proxy.open(ask(model="pair", stream=True)) as response:
        early = await response.content.readuntil(b"event: ping")
        heard.set()
        assert read(early + await response.read())["content"][0]["input"] == {"text": "a"}
