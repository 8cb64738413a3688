"""Deltas that go around the parser, compiled and in Python: what is taken, and that order and flow control hold."""

import asyncio
import contextlib
import ctypes
import io
import itertools
import os
import random
import re
import socket
import ssl
import subprocess
import sys
from types import SimpleNamespace

import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from proxy.messages.stream.message import PING
from proxy.messages.stream.usage import DELTA_FRAMING
from proxy.messages.wire.sse import encode_event
from proxy.net import compiled
from proxy.net.tls import Tls
from proxy.serve.relay.leg import Leg
from tests.support.blocks import ask, dump
from tests.support.events import stream
from tests.support.proxies import eventually, raw_request
from tests.support.responses import bodies
from tests.support.upstream import LAST_CHUNK, STALL, STREAM_HEAD, chunk, sse

REQUEST = raw_request(dump(ask(stream=True)), more=b"connection: close\r\n")
OPENING, CLOSING = b"".join(stream("a")[:4]), b"".join(stream("a")[4:])
only_compiled = pytest.mark.parametrize("relay", ["compiled"], indirect=True)


def delta(text):
    return encode_event("content_block_delta", index=0, delta={"type": "text_delta", "text": str(text)})


@pytest.fixture
def parsed(monkeypatch):
    """What has gone the usual way."""
    pieces, receive = [], Leg.receive
    monkeypatch.setattr(Leg, "receive", lambda self, data, *more: (pieces.append(data), receive(self, data, *more))[1])
    return pieces


async def begin(line):
    """A stream that has reached its deltas. Gives the client, the proxy's side of it, and the upstream's transport."""
    upstream, proxy, connect = line
    writers, answer = [], upstream._answer
    upstream._answer = lambda seen, reader, writer: (writers.append(writer), answer(seen, reader, writer))[1]
    upstream.will(sse([OPENING], STALL))
    before = set(proxy.runtime.open)
    wire = await connect(REQUEST)
    await wire.read(until=OPENING)
    (exchange,) = set(proxy.runtime.open) - before
    return wire, exchange, writers[0].transport


def transport(write, sock=None, waiting=lambda: 0):
    """With no socket it is one that speaks TLS."""
    extra = {"socket": sock} if sock else {"ssl_object": object()}

    class Transport(asyncio.Transport):
        def write(self, data):
            write(data)

        def is_closing(self):
            return False

        def get_write_buffer_size(self):
            return waiting()

    return Transport(extra)


def deltas_by_the_book(read):
    """The events of a read that is whole chunks of whole deltas, or else None."""
    events = []
    while read:
        if not (head := re.match(rb"([0-9a-fA-F]{1,4})\r\n", read)):
            return None
        size, read = int(head[1], 16), read[head.end() :]
        if read[size : size + 2] != b"\r\n":
            return None
        if not re.fullmatch(rb"(event: content_block_delta\ndata: [^\r\n]*\n\n)+", read[:size]):
            return None
        events += read[:size].split(b"\n\n")[:-1]
        read = read[size + 2 :]
    return events


@only_compiled
def test_a_read_is_taken_only_if_it_is_whole_chunks_of_whole_deltas(relay):
    events = st.one_of(st.builds(delta, st.text(max_size=200)), st.just(delta("x" * 5000)), st.just(PING))
    reads = st.lists(st.lists(events, max_size=3).map(b"".join).map(chunk), min_size=1, max_size=3).map(b"".join)

    def check(read):
        written, declined = [], []
        deltas = compiled.pump.Deltas(transport(written.append), declined.append)
        deltas.data_received(read)
        expected = deltas_by_the_book(read) or []
        assert (written, declined) == (([read], []) if expected else ([], [read]))
        assert deltas.collect() == (b"".join(written), len(expected), sum(len(event) + 2 for event in expected))

    given(reads)(check)()
    sound = chunk(delta("a") + delta("b")) + chunk(delta("c" * 60))
    for at in range(1, len(sound)):
        check(sound[:at]), check(sound[at:])
        for byte in b"", b"\r", b"\n", b"0", b"F", b"g", b"\0", b"\xe1":
            check(sound[: at - 1] + byte + sound[at:])


@only_compiled
def test_the_rest_of_a_short_send_goes_to_the_transport_and_is_not_overtaken(relay):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setblocking(False)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        buffered, large, small = bytearray(), chunk(delta("x" * 60_000)), chunk(delta("y"))
        deltas = compiled.pump.Deltas(transport(buffered.extend, ours, buffered.__len__), None)
        deltas.data_received(large)
        got = theirs.recv(100_000)
        deltas.data_received(small)  # the kernel has room for it by now
        assert got and got + buffered == large + small


async def test_lone_deltas_go_around_the_parser_and_are_counted_and_kept(relay, line, parsed):
    wire, exchange, source = await begin(line)
    exchange.client.kept, leg = bytearray(), exchange.timed[-1]
    counted, events = leg.joiner.spend.output_characters, [delta(f"word {n}") for n in range(5)]
    parsed.clear()
    for event in events:
        source.write(chunk(event))
        await wire.read(until=event)
    leg.settle()
    assert not parsed and exchange.client.kept == b"".join(map(chunk, events))
    assert leg.joiner.spend.output_characters - counted == sum(len(event) - DELTA_FRAMING for event in events)


@only_compiled
async def test_several_deltas_chunks_or_records_in_one_read_take_the_pump(relay, line, parsed):
    wire, exchange, source = await begin(line)
    leg, events = exchange.timed[-1], [delta(f"word {n}") for n in range(4)]
    counted = leg.joiner.spend.output_characters
    parsed.clear()
    source.write(chunk(events[0] + events[1]) + chunk(events[2]))
    source.write(chunk(events[3]))
    await wire.read(until=events[3])
    leg.settle()
    assert not parsed
    assert leg.joiner.spend.output_characters - counted == sum(len(event) - DELTA_FRAMING for event in events)


async def shake_hands(got, version=ssl.TLSVersion.TLSv1_3, host="localhost"):
    """Joins a `Tls` to a server in memory. Gives both, and the buffers that the server reads and writes."""
    authority = trustme.CA()
    serving, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("localhost").configure_cert(serving)
    authority.configure_trust(trusting)
    serving.maximum_version, serving.verify_mode = version, ssl.CERT_OPTIONAL
    serving.post_handshake_auth = trusting.post_handshake_auth = True
    to_server, from_server = ssl.MemoryBIO(), ssl.MemoryBIO()
    server = serving.wrap_bio(to_server, from_server, server_side=True)
    tls = Tls(SimpleNamespace(connection_made=id, data_received=got.extend), trusting, host)
    below = SimpleNamespace(write=to_server.write, is_closing=bool, set_protocol=id)
    below.abort = lambda: tls.connection_lost(None)
    starting = asyncio.create_task(tls.start(below))
    while not starting.done():
        await asyncio.sleep(0)
        with contextlib.suppress(ssl.SSLError):
            server.do_handshake()
        if from_server.pending:
            tls.data_received(from_server.read())
    await starting
    return tls, server, to_server, from_server


async def test_what_tls_says_by_itself_goes_to_its_own_peer(relay):
    got = bytearray()
    with pytest.raises(ssl.SSLCertVerificationError):  # this leaves an alert to send
        await shake_hands(got, host="elsewhere")
    tls, server, to_server, from_server = await shake_hands(got)
    server.verify_client_post_handshake()
    server.write(b"after a question")
    assert not to_server.pending
    tls.data_received(from_server.read())
    assert got == b"after a question" and to_server.pending


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_tls_records_are_all_delivered_wherever_reads_cut_them(relay, version):
    got = bytearray()
    tls, server, _, from_server = await shake_hands(got, version)
    rng, sent = random.Random(0), b""
    for _ in range(300):
        for _ in range(rng.choice((1, 1, 2, 5))):
            sent += (text := rng.randbytes(rng.choice((1, 150, 150, 20_000))))
            server.write(text)
        outgoing = from_server.read()
        cuts = sorted({0, len(outgoing), *rng.sample(range(len(outgoing)), rng.choice((0, 0, 1, 3)))})
        for start, end in itertools.pairwise(cuts):
            tls.data_received(outgoing[start:end])
        assert got == sent
        got.clear()
        sent = b""


async def test_deltas_without_end_still_meet_the_limit_on_what_is_kept(relay, line):
    wire, exchange, source = await begin(line)
    exchange.client.kept, exchange.client._limit = bytearray(), 50_000
    reading = asyncio.create_task(wire.read())
    for _ in range(200):
        if not source.is_closing():
            source.write(chunk(delta("x" * 2000)))
            await asyncio.sleep(0.001)
    got = await reading
    assert b"event: error" in got and len(got) < 300_000


async def test_short_sends_keep_their_order_and_pause_the_upstream(relay, line):
    wire, exchange, source = await begin(line)
    client, sent = exchange.connection, [OPENING]
    client.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)

    async def send_one():
        sent.append(delta(f"{len(sent)} " + "x" * 700))
        source.write(chunk(sent[-1]))
        await asyncio.sleep(0.001)

    while not client.is_behind:
        await send_one()
        assert len(sent) < 1000
    assert client.source.is_paused and client.transport.get_write_buffer_size() < 200_000
    reading = asyncio.create_task(wire.read())
    for _ in range(50):  # these come while the kernel has room again and the transport still holds bytes
        await send_one()
    source.write(chunk(CLOSING) + LAST_CHUNK)
    assert bodies(await reading) == [b"".join(sent) + CLOSING]


async def test_deltas_for_a_client_that_has_left_never_reach_the_next_owner_of_its_descriptor(relay, line, stack):
    wire, exchange, source = await begin(line)
    transport, upstream_side = exchange.connection.transport, exchange.connection.source
    descriptor = transport.get_extra_info("socket").fileno()
    source.write(chunk(delta("first")))
    await wire.read(until=b"first")
    shortcut = upstream_side._bypass
    wire.sock.close()
    await eventually(lambda: not line[0].open_connections)
    ends = {}
    while descriptor not in ends:
        one, other = map(stack.enter_context, socket.socketpair())
        ends |= {one.fileno(): other, other.fileno(): one}
        assert len(ends) < 500
    with contextlib.suppress(RuntimeError):  # which a closed transport raises
        shortcut.data_received(chunk(delta("secret")))
    with pytest.raises(BlockingIOError):
        ends[descriptor].recv(1000, socket.MSG_DONTWAIT)


@pytest.mark.parametrize("seed", range(3))
async def test_a_stream_is_the_same_however_it_is_cut_into_chunks_and_reads(relay, line, seed):
    upstream, _, connect = line
    rng = random.Random(seed)
    middle = [rng.choice((delta(n), delta(n), delta("é\n" * rng.randrange(400)), PING)) for n in range(60)]
    events = [OPENING, *middle, CLOSING]

    def recut(pieces):
        """Most cuts stay where they were, some go, and a few fall anywhere."""
        whole = b"".join(pieces)
        cuts = {at for at in itertools.accumulate(map(len, pieces)) if rng.random() < 0.7}
        cuts |= {0, len(whole), *rng.sample(range(len(whole)), 6)}
        return [whole[start:end] for start, end in itertools.pairwise(sorted(cuts))]

    upstream.will([STREAM_HEAD, *recut([*map(chunk, recut(events)), LAST_CHUNK])])
    assert bodies(await (await connect(REQUEST)).read()) == [b"".join(events)]


@only_compiled
@pytest.mark.parametrize(("setting", "expected"), [("", "compiled"), ("1", "python")])
def test_the_environment_can_turn_the_pump_off(relay, setting, expected):
    command = [sys.executable, "-c", "from proxy.net.compiled import RELAY; print(RELAY)"]
    said = subprocess.check_output(command, env=os.environ | {"SEAMLINE_NO_EXTENSIONS": setting}, text=True)
    assert said.strip() == expected


@pytest.mark.parametrize("relay", ["compiled"], indirect=True)
@pytest.mark.parametrize("length", [0, 1, 32_767, 32_768, 32_769, 406_886, 3_000_001])
def test_a_body_with_room_to_spare_is_exactly_its_length(relay, length):
    body, wanted = io.BytesIO(compiled.pump.room(length)), b"x" * length
    body.write(wanted)
    got = body.getvalue()
    assert got == wanted and hash(got) == hash(wanted) and ctypes.c_char_p(got).value == wanted
