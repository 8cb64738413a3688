"""The upstream that the bench's proxies talk to. It reads only the order in a request, so it costs little.

Run as `python -m bench.upstream PORT [CERTIFICATE]`. A GET of any path gives its counts of what it has served.
"""

import asyncio
import json
import random
import re
import ssl
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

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
_RENEWAL = re.compile(rb'"max_tokens": ?0\b')
_NO_ORDER = {"type": "error", "error": {"type": "invalid_request_error", "message": "Only the bench is answered here."}}

_served: Counter[str] = Counter()
_cache: dict[str, tuple[float, int, int]] = {}  # by conversation: when its entry ends, its tokens, its prompt's hash


def _json(status: int, value: Any) -> bytes:
    body = json.dumps(value).encode()
    return b"HTTP/1.1 %d \r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (status, len(body), body)


def _message(body: bytes, order: Order, is_renewal: bool) -> dict[str, Any]:
    """Charges for the order's tokens as a prompt cache would. A renewal reads only if its prompt is unchanged."""
    usage = order.usage
    request = json.loads(body) if order.mode in ("primer", "billed") else {}
    if order.tokens and order.mode in ("stamped", "primer", "billed"):
        now, conversation = time.monotonic(), order.nonce.partition("x")[0]
        prompt = hash(json.dumps(request | {"max_tokens": 0, "stream": False}, sort_keys=True))
        ends, held, cached_prompt = _cache.get(conversation, (0, 0, 0))
        shared = order.tokens * (prompt == cached_prompt) if is_renewal else order.shared
        read = min(shared, held, order.tokens) if now <= ends else 0
        _cache[conversation] = now + order.cache_seconds, order.tokens, prompt
        usage = {"input_tokens": 0, "cache_read_input_tokens": read, "cache_creation_input_tokens": order.tokens - read}
    if is_renewal or order.mode != "primer":
        _served.update(usage | {"output_tokens": 0 if is_renewal else order.events})
        _served["renewals" if is_renewal else "requests"] += 1
    message = {"id": "msg_bench", "type": "message", "role": "assistant", "model": request.get("model", MODEL)}
    return message | {"content": [], "usage": usage | {"output_tokens": int(not is_renewal)}}


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _delta(text: str) -> bytes:
    return encode_event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})


def _messages_stream(text: str, order: Order, message: dict[str, Any]) -> tuple[bytes, ...]:
    return (
        encode_event("message_start", message=message)
        + encode_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        _delta(text),
        encode_event("content_block_stop", index=0)
        + encode_event("message_delta", delta={"stop_reason": order.stop}, usage={"output_tokens": order.events})
        + encode_event("message_stop"),
    )


def _bedrock_stream(text: str, order: Order, message: dict[str, Any]) -> tuple[bytes, ...]:
    return tuple(b"".join(map(aws_frame, part.split(b"\n\n")[:-1])) for part in _messages_stream(text, order, message))


def _chat_stream(text: str, order: Order, message: dict[str, Any]) -> tuple[bytes, ...]:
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
        body = b"".join(self._pieces)
        self._pieces.clear()
        try:
            order = Order.found_in(body)
        except ValueError:
            self._transport.write(_json(400, _NO_ORDER) if body else _json(200, _served))
            return
        if _RENEWAL.search(body):
            self._transport.write(_json(200, _message(body, order, True) | {"stop_reason": "max_tokens"}))
            return
        message = _message(body, order, False)
        text, is_stamped = f" {order.nonce}{' ' * 200_000 * (order.mode == 'bulky')}", order.mode == "stamped"
        opening, delta, closing = map(_chunk, self._format(text + stamp().decode() * is_stamped, order, message))

        def fresh(step: bytes) -> bytes:
            if is_stamped and step is delta and self._format is _bedrock_stream:  # its frames hide the stamp in base64
                return _chunk(aws_frame(_delta(text + stamp().decode()).rstrip()))
            return STAMP.sub(stamp(), step) if is_stamped else step

        steps = [self._head + opening, *[delta] * order.events, closing + b"0\r\n\r\n"]
        ending = "whole"
        if order.mode == "endless":
            steps, ending = [steps[0], *[_chunk(b"data: " + b"x" * 1_000_000)] * 2000], "reset"
        elif order.mode == "faulty" and random.random() < _SHARE_OF_FAULTS:
            steps, ending = _spoil(steps, delta)
        if order.gap_ms or order.mode == "endless":
            self._play(steps[::-1], order.gap_ms / 1000, ending, fresh)
        else:
            self._transport.write(b"".join(steps))

    def _play(self, steps: list[bytes], gap: float, ending: str, fresh: Callable[[bytes], bytes]) -> None:
        if self._transport.is_closing():
            return
        if steps and not self._is_paused:
            self._transport.write(fresh(steps.pop()))
        if steps:
            asyncio.get_running_loop().call_later(gap, self._play, steps, gap, ending, fresh)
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


async def serve(host: str, port: int, certificate: str | None = None) -> None:
    tls = None
    if certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate)
    loop = asyncio.get_running_loop()
    await loop.create_server(_Upstream, host, port, ssl=tls, backlog=BACKLOG)
    await asyncio.Event().wait()


if __name__ == "__main__":
    raise_descriptor_limit()
    uvloop.run(serve("127.0.0.1", int(sys.argv[1]), *sys.argv[2:]))
