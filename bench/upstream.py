"""The upstream that the bench's proxies talk to. It reads only the order in a request, so it costs little.

Run as `python -m bench.upstream PORT [CERTIFICATE]`. Several can share one port.
"""

import asyncio
import json
import random
import ssl
import sys
from typing import cast

import httptools
import uvloop

from bench.agents import MODEL, STAMP, Order, stamp
from proxy.app.process.system import BACKLOG, raise_descriptor_limit
from proxy.messages.wire.sse import encode_event
from proxy.simulator.clouds import aws_frame

_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_BEDROCK_HEAD = _HEAD.replace(b"text/event-stream", b"application/vnd.amazon.eventstream")
_BUSY = b'{"type":"error","error":{"type":"overloaded_error","message":"Overloaded"}}'
_FAULTS = ("529", "reset", "stall", "torn", "error")
_SHARE_OF_FAULTS = 0.15


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _messages_stream(text: str, order: Order) -> tuple[bytes, bytes, bytes]:
    usage = order.usage | {"output_tokens": 1}
    message = {"id": "msg_bench", "type": "message", "role": "assistant", "model": MODEL, "content": [], "usage": usage}
    return (
        encode_event("message_start", message=message)
        + encode_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        encode_event("content_block_delta", index=0, delta={"type": "text_delta", "text": text}),
        encode_event("content_block_stop", index=0)
        + encode_event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": order.events})
        + encode_event("message_stop"),
    )


def _bedrock_stream(text: str, order: Order) -> tuple[bytes, bytes, bytes]:
    opening, delta, closing = (
        b"".join(map(aws_frame, part.split(b"\n\n")[:-1])) for part in _messages_stream(text, order)
    )
    return opening, delta, closing


def _chat_stream(text: str, order: Order) -> tuple[bytes, bytes, bytes]:
    def data(delta: dict[str, str], finish: str | None = None) -> bytes:
        head = {"id": "chatcmpl-bench", "object": "chat.completion.chunk", "created": 1, "model": "gpt"}
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        return f"data: {json.dumps({**head, 'choices': [choice]}, separators=(',', ':'))}\n\n".encode()

    return data({"role": "assistant"}), data({"content": text}), data({}, "stop") + b"data: [DONE]\n\n"


class _Upstream(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser = httptools.HttpRequestParser(self)
        self._is_paused = False

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False

    def on_url(self, url: bytes) -> None:
        self._head, self._format = _HEAD, _chat_stream if b"/chat/" in url else _messages_stream
        if url.startswith(b"/model/"):
            self._head, self._format = _BEDROCK_HEAD, _bedrock_stream

    def on_message_complete(self) -> None:
        order = Order.found_in(b"".join(self._pieces))
        self._pieces.clear()
        self._stamps = order.mode == "stamped"
        padding = " " * 200_000 if order.mode == "bulky" else stamp().decode() if self._stamps else ""
        opening, delta, closing = map(_chunk, self._format(f" {order.nonce}{padding}", order))
        steps = [self._head + opening, *[delta] * order.events, closing + b"0\r\n\r\n"]
        ending = "whole"
        if order.mode == "endless":
            steps, ending = [steps[0], *[_chunk(b"data: " + b"x" * 1_000_000)] * 2000], "reset"
        elif order.mode == "faulty" and random.random() < _SHARE_OF_FAULTS:
            steps, ending = _spoil(steps, delta)
        if order.gap_ms or order.mode != "sound":
            self._play(steps[::-1], order.gap_ms / 1000, ending)
        else:
            self._transport.write(b"".join(steps))

    def _play(self, steps: list[bytes], gap: float, ending: str) -> None:
        if self._transport.is_closing():
            return
        if steps and not self._is_paused:
            self._transport.write(STAMP.sub(stamp(), steps.pop()) if self._stamps else steps.pop())
        if steps:
            asyncio.get_running_loop().call_later(gap, self._play, steps, gap, ending)
        elif ending == "reset":
            self._transport.abort()


def _spoil(steps: list[bytes], delta: bytes) -> tuple[list[bytes], str]:
    fault = random.choice(_FAULTS)
    if fault == "529":
        return [b"HTTP/1.1 529 Busy\r\nretry-after: 0\r\ncontent-length: %d\r\n\r\n%b" % (len(_BUSY), _BUSY)], "whole"
    steps = steps[: random.choice((0, random.randrange(1, len(steps))))]
    if fault == "error":
        return [*(steps or [_HEAD]), _chunk(b"event: error\ndata: %b\n\n" % _BUSY) + b"0\r\n\r\n"], "whole"
    if fault == "torn":
        return [*(steps or [_HEAD]), delta[: len(delta) // 2]], "reset"
    return steps, fault


async def _serve(port: int, certificate: str | None) -> None:
    tls = None
    if certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate)
    loop = asyncio.get_running_loop()
    await loop.create_server(_Upstream, "127.0.0.1", port, ssl=tls, backlog=BACKLOG, reuse_port=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    raise_descriptor_limit()
    uvloop.run(_serve(int(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else None))
