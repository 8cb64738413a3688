"""The client's connection: reading bodies, framing, timeouts and TLS."""

import asyncio
import os
import socket
import ssl

import aiohttp
import pytest
import trustme

from proxy.config.problems import ConfigError
from proxy.net.downstream import ClientConnection
from tests.support.blocks import ask, dump, human
from tests.support.events import message
from tests.support.proxies import eventually, raw_request
from tests.support.upstream import refuses, whole

LARGE = dump(ask(human("é" * 200_000)))


async def read_answer(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
    return int(head.split()[1])


@pytest.mark.parametrize("piece", [5000, 70_000, 10**7])
async def test_large_bodies_arrive_whole_however_they_are_cut_or_pipelined(proxy, upstream, piece):
    bodies = [LARGE, dump(ask()), LARGE.replace("é".encode(), b"ab"), dump(ask())]
    sent = b"".join(map(raw_request, bodies))
    reader, writer = await proxy.raw(b"")
    for start in range(0, len(sent), piece):
        writer.write(sent[start : start + piece])
        await asyncio.sleep(0.001)
    assert [await read_answer(reader) for _ in bodies] == [200] * 4
    assert [seen.body for seen in upstream.seen] == bodies
    writer.close()


async def test_a_large_body_is_not_read_in_small_pieces_however_soon_it_follows_its_head(proxy, monkeypatch):
    parsed, parse = [], ClientConnection._parse
    monkeypatch.setattr(ClientConnection, "_parse", lambda self, data: (parsed.append(len(data)), parse(self, data)))
    body = dump(ask(human("a" * 60_000)))
    reader, writer = await proxy.raw(raw_request(dump(ask())))
    assert await read_answer(reader) == 200
    client = socket.socket(fileno=os.dup(writer.get_extra_info("socket").fileno()))  # writes without the loop's delay
    for turns_of_the_loop in range(4):
        parsed.clear()
        client.sendall(raw_request(body).removesuffix(body))
        for _ in range(turns_of_the_loop):
            await asyncio.sleep(0)
        client.sendall(body)
        assert await read_answer(reader) == 200 and len(parsed) <= 3
    client.close()
    writer.close()


async def test_a_claimed_length_takes_no_room_until_it_is_believable(proxy):
    _, writer = await proxy.raw(raw_request(bytes(100_000_000))[:50_000])
    assert await eventually(lambda: proxy.runtime.in_flight.used) < 50_000
    writer.close()


async def test_a_large_upload_that_stalls_or_vanishes_gives_its_room_back(serve, upstream):
    proxy = await serve(upstream, client_timeout_seconds=0.1)
    stalled, vanishing = [await proxy.raw(raw_request(LARGE)[:-1]) for _ in range(2)]
    await eventually(lambda: proxy.runtime.in_flight.used == 2 * len(LARGE))
    vanishing[1].close()
    assert await read_answer(stalled[0]) == 408 and not proxy.runtime.in_flight.used and not upstream.seen
    stalled[1].close()


async def test_broken_chunks_are_a_400_at_once(proxy):
    reader, writer = await proxy.raw(b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n")
    await eventually(lambda: proxy.runtime.open)
    writer.write(b"not hex\r\n")
    assert await asyncio.wait_for(read_answer(reader), 30) == 400
    writer.close()


@pytest.mark.parametrize(
    ("setting", "sent"),
    [
        ("client_timeout_seconds", b""),
        ("client_timeout_seconds", raw_request(b"{}")[:30]),
        ("idle_timeout_seconds", raw_request(dump(ask()))),
    ],
)
async def test_a_silent_connection_is_closed_by_its_own_timeout(serve, upstream, setting, sent):
    other = ({"client_timeout_seconds", "idle_timeout_seconds"} - {setting}).pop()
    closing, patient = [await (await serve(upstream, **{name: 0.1})).raw(sent) for name in (setting, other)]
    await asyncio.wait_for(closing[0].read(), 30)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(patient[0].read(), 0.7)
    closing[1].close(), patient[1].close()


async def test_an_unread_answer_counts_until_its_client_is_dropped(serve, upstream):
    proxy = await serve(upstream, client_timeout_seconds=0.6)
    upstream.will(whole(message("x" * 16_000_000)))
    _, writer = await proxy.raw(raw_request(dump(ask())))
    writer.transport.pause_reading()
    await eventually(lambda: any(exchange.connection.is_behind for exchange in proxy.runtime.open))
    assert proxy.runtime.in_flight.used > 1_000_000
    await eventually(lambda: not proxy.runtime.open and not proxy.runtime.in_flight.used)
    writer.close()


async def test_headers_that_connection_names_stop_here(proxy, upstream):
    upstream.will(whole(message(), connection="X-Back", x_back="1", x_kept="1"))
    got = await proxy.post(ask(), connection="keep-alive, X-Hop", x_hop="1", x_kept="1")
    for headers in upstream.seen[0].headers, got.headers:
        assert headers.keys() & {"x-hop", "x-back", "x-kept"} == {"x-kept"}


async def test_upstream_connections_have_keepalive(proxy, upstream):
    upstream.will([go_on := asyncio.Event(), *whole(message())])
    posting = asyncio.create_task(proxy.post(ask()))
    await eventually(lambda: upstream.seen)
    (exchange,) = proxy.runtime.open
    sock = exchange.connection.source.transport.get_extra_info("socket")
    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    go_on.set()
    await posting


async def test_a_refusal_sent_before_the_body_is_read_is_relayed(serve, stack):
    async def refuse_and_reset(reader, writer):
        await reader.readline()
        writer.write(b"HTTP/1.1 413 No\r\ncontent-length: 3\r\n\r\nBig")
        writer.transport.abort()

    server = await asyncio.start_server(refuse_and_reset, "127.0.0.1", 0)
    stack.callback(server.close)
    proxy = await serve(config=f'providers.a.base_url = "http://127.0.0.1:{server.sockets[0].getsockname()[1]}"')
    for _ in range(5):
        assert (await proxy.post(ask(human("x" * 8_000_000)))).body == b"Big"


def certify(folder):
    authority, context = trustme.CA(), ssl.create_default_context()
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    authority.configure_trust(context)
    return context


TLS = 'providers.a.base_url = "${UP}"\nserver = {tls_cert = "cert.pem", tls_key = "key.pem"}'


async def test_tls_is_served_and_a_new_certificate_taken_up(serve, upstream, tmp_path):
    async def is_served(trusted):
        url, body = f"https://127.0.0.1:{proxy.port}/v1/messages", LARGE[:-1] + b',"stream":true}'
        try:
            async with proxy.session.post(url, data=body, ssl=trusted) as response:
                return b"message_stop" in await response.read() and upstream.seen[-1].body == body
        except aiohttp.ClientConnectorCertificateError:
            return False

    old = certify(tmp_path)
    proxy = await serve(upstream, config=TLS, client_timeout_seconds=1)
    assert await is_served(old) and await is_served(old)
    for sent in b"", raw_request(b"{}"):  # no handshake, and plain HTTP
        reader, writer = await proxy.raw(sent)
        assert b"HTTP" not in await asyncio.wait_for(reader.read(), 30)
        writer.close()
    new = certify(tmp_path)
    await eventually(lambda: is_served(new))


async def test_a_key_that_is_not_the_certificates_is_named(serve, upstream, tmp_path):
    certify(tmp_path)
    trustme.CA().private_key_pem.write_to_path(tmp_path / "key.pem")
    with pytest.raises(ConfigError, match="tls_key: is not the key of tls_cert"):
        await serve(upstream, config=TLS)


async def test_an_early_answer_is_relayed_while_the_upload_pauses(serve, stack):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(refuses(413)[0])
        await reader.read()
        writer.close()

    server = await asyncio.start_server(refuse, "127.0.0.1", 0)
    stack.callback(server.close)
    proxy = await serve(config=f'providers.a.base_url = "http://127.0.0.1:{server.sockets[0].getsockname()[1]}"')
    reader, writer = await proxy.raw(b"POST /v1/files HTTP/1.1\r\nhost: x\r\ncontent-length: 100000\r\n\r\nabc")
    assert await asyncio.wait_for(read_answer(reader), 30) == 413
    await eventually(lambda: not proxy.runtime.open)
    writer.close()


async def test_a_connections_next_request_is_judged_by_its_own_headers(serve, upstream):
    config = 'providers.a = {base_url = "${UP}", api_key = "x"}\nkeys.k.key = "right"'
    proxy, statuses = await serve(upstream, config=config), []
    reader, writer = await proxy.raw(b"")
    for key, text in (b"right", "a"), (b"right", "longer"), (b"wrong", "a"), (b"right", "a"), (b"right", "revoked"):
        if text == "revoked":
            await proxy.admin("DELETE", "keys/k")
        writer.write(raw_request(dump(ask(human(text))), more=b"x-api-key: %b\r\n" % key))
        statuses.append(await read_answer(reader))
    assert statuses == [200, 200, 401, 200, 401] and upstream.seen[1].body == dump(ask(human("longer")))
    writer.close()
