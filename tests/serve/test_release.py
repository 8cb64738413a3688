"""However a request ends, its buffers are freed at once. A reference cycle would keep them until a full collection."""

import asyncio
import contextlib
import gc
import tracemalloc

import pytest

from proxy.messages.outline.model import Outline
from proxy.serve.relay.client import ClientStream
from proxy.serve.relay.leg import Leg
from proxy.serve.turn.turn import Turn
from tests.support.blocks import ADVISOR_TOOL, ask, asks, dump, human
from tests.support.events import OVERLOADED, stream
from tests.support.proxies import eventually, raw_request
from tests.support.upstream import HANG_UP, STALL, refuses, sse, streams

CONFIG = """
default_provider = "a"
providers.a = {base_url = "${UP}/a", first_party = true}
providers.b = {base_url = "${UP}/b", first_party = true}
providers.gone.base_url = "http://127.0.0.1:${GONE}"
combos.pair.targets = ["gone/m", "a/m", "b/m"]
"""
BEGUN = stream("a b")[:4]
REQUEST = ask(human("x" * 20_000), stream=True, tools=[ADVISOR_TOOL]) | {"model": "pair"}


@pytest.fixture
async def proxy(serve, upstream, unused_tcp_port):
    settings = {"upstream_timeout_seconds": 0.1, "client_timeout_seconds": 0.1, "max_event_mb": 1}
    settings["outline_cache_mb"] = 0
    return await serve(upstream, config=CONFIG, environ={"GONE": str(unused_tcp_port)}, **settings)


def alive():
    return [type(found).__name__ for found in gc.get_objects() if type(found) in (Turn, ClientStream, Leg, Outline)]


@contextlib.asynccontextmanager
async def leaving_nothing(proxy):
    gc.collect()
    gc.disable()
    try:
        before = alive()
        yield
        await eventually(lambda: proxy.metric("requests_total"))
        await asyncio.sleep(0)
        assert alive() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "replies",
    [
        [streams("a")],
        [streams(asks(), stop="pause_turn")],
        [refuses(529), refuses(529)],
        [refuses(400)],
        [[HANG_UP]],
        [[b"not HTTP\r\n\r\n"]],
        [sse(BEGUN, HANG_UP)],
        [sse(BEGUN, STALL)],
        [sse([*BEGUN, OVERLOADED], STALL)],
        [sse([*BEGUN, b"data: " + b"x" * 2_000_000], STALL)],
    ],
    ids=["whole", "paused", "busy", "refused", "hung-up", "garbled", "cut", "silent", "error", "endless"],
)
async def test_an_upstreams_ending(proxy, upstream, replies):
    upstream.will(*replies)
    async with leaving_nothing(proxy):
        await proxy.post(REQUEST)


@pytest.mark.parametrize("reply", [[STALL], sse(BEGUN, STALL)], ids=["waiting", "streaming"])
async def test_a_client_that_leaves(proxy, upstream, reply):
    upstream.will(reply)
    async with leaving_nothing(proxy):
        _, writer = await proxy.raw(raw_request(dump(REQUEST)))
        await eventually(lambda: upstream.seen and (upstream.written or reply == [STALL]))
        writer.close()


@pytest.mark.parametrize("sent", [raw_request(b"{}")[:-1], raw_request(b"{"), raw_request(b"[]")])
async def test_a_bad_upload(proxy, sent):
    async with leaving_nothing(proxy):
        reader, writer = await proxy.raw(sent)
        await reader.readline()
        writer.close()


async def test_a_large_body_that_is_refused_in_a_thread(proxy):
    body = dump(ask(human("x" * 3_000_000)))[:-1]
    gc.disable()
    tracemalloc.start()
    try:
        assert (await proxy.post(body)).status == 400
        await eventually(lambda: tracemalloc.get_traced_memory()[0] < 2_000_000)
    finally:
        tracemalloc.stop()
        gc.enable()
