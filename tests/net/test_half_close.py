"""A client that has finished sending gets its answer. One that has left cancels its request."""

import asyncio
import socket

import pytest

from proxy.net import half_close
from tests.support.blocks import ask, dump, human
from tests.support.events import message, stream
from tests.support.proxies import eventually, raw_request
from tests.support.responses import bodies
from tests.support.upstream import LAST_CHUNK, STALL, STREAM_HEAD, chunk, sse, whole

EVENTS, DOCUMENT = stream("one two three"), dump(message("a"))
STREAMED = dump(ask(stream=True))


@pytest.fixture
def hurried(monkeypatch):
    """All the nudges are over within a few turns of the loop."""
    monkeypatch.setattr(half_close, "_FIRST_WAIT", 0.001)
    monkeypatch.setattr(half_close, "_LONGEST_WAIT", 0.001)


def request_of(size):
    request = raw_request(dump(ask(human("x" * size))))
    return raw_request(dump(ask(human("x" * (2 * size - len(request))))))


@pytest.mark.parametrize("size", [1000, 400_000])
@pytest.mark.parametrize("layer", ["tcp", "top"])
async def test_a_client_that_half_closes_gets_its_answers_and_then_the_close(line, hurried, size, layer):
    upstream, _, connect = line
    upstream.will([go_on := asyncio.Event(), *whole(DOCUMENT)], sse(EVENTS))
    wire = await connect(request_of(size) + raw_request(STREAMED))
    wire.sock.shutdown(socket.SHUT_WR) if layer == "tcp" else wire.say_goodbye()
    await wire.read(until=b"HTTP/1.1")
    go_on.set()
    assert bodies(await wire.read()) == [DOCUMENT, b"".join(EVENTS)]


async def test_a_client_may_half_close_in_the_middle_of_a_stream(line, hurried, relay):
    upstream, _, connect = line
    go_on = asyncio.Event()
    upstream.will([STREAM_HEAD, *map(chunk, EVENTS[:4]), go_on, *map(chunk, EVENTS[4:]), LAST_CHUNK])
    wire = await connect(raw_request(STREAMED))
    await wire.read(until=EVENTS[3])
    wire.say_goodbye()
    await wire.read(until=b"\r\n00000000")
    go_on.set()
    assert bodies(await wire.read()) == [b"".join(EVENTS)]


async def test_an_http_1_0_client_that_half_closes_gets_its_stream(line):
    upstream, _, connect = line
    upstream.will([go_on := asyncio.Event(), *sse(EVENTS)])
    wire = await connect(raw_request(STREAMED, b"1.0"))
    wire.say_goodbye()
    await wire.read(until=b"H")
    go_on.set()
    head, _, body = (await wire.read()).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200 OK\r\n") and body == b"".join(EVENTS)


@pytest.mark.parametrize("size", [1000, 400_000])
async def test_half_a_request_is_dropped_at_its_end(line, size):
    upstream, proxy, connect = line
    wire = await connect(request_of(size)[:-1])
    wire.say_goodbye()
    assert await wire.read() == b"" and not upstream.seen
    await eventually(lambda: not proxy.runtime.open and not proxy.runtime.in_flight.used)


@pytest.mark.parametrize("size", [1000, 16 * 1024, 30_000, 700_000])
async def test_a_client_that_leaves_before_its_answer_cancels_it_at_any_size(line, size):
    upstream, proxy, connect = line
    upstream.will([STALL])
    wire = await connect(request_of(size))
    await eventually(lambda: upstream.seen)
    wire.sock.close()
    await eventually(lambda: not upstream.open_connections and not proxy.runtime.open)


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
async def test_a_client_that_leaves_a_silent_stream_cancels_it_before_any_ping(line, version, monkeypatch):
    upstream, proxy, connect = line
    monkeypatch.setattr("proxy.serve.relay.client.PING", b"")
    upstream.will(sse(EVENTS[:4], STALL))
    wire = await connect(raw_request(STREAMED, version))
    await wire.read(until=EVENTS[3])
    wire.sock.close()
    await eventually(lambda: not upstream.open_connections and not proxy.runtime.open)


async def test_a_client_that_half_closes_and_then_leaves_cancels_its_request(line):
    upstream, proxy, connect = line
    upstream.will([STALL])
    wire = await connect(raw_request(STREAMED))
    await eventually(lambda: upstream.seen)
    wire.say_goodbye()
    await wire.read(until=b"H")
    wire.sock.close()
    await eventually(lambda: not upstream.open_connections and not proxy.runtime.open)
