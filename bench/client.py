"""A client that costs little for each event, and checks every reply."""

import asyncio
import ssl
import time
from dataclasses import dataclass, field
from typing import cast

import httptools

from bench.agents import MODEL, STAMP, Order
from proxy.config.urls import BaseUrl
from proxy.messages.outline.advisor_shape import BETA


class BadReplyError(Exception):
    pass


@dataclass(frozen=True)
class Endpoint:
    url: BaseUrl
    model: str = MODEL
    key: str = "bench-key"
    echoes: bool = True  # the bench's own upstream is behind it, so a reply's text is known
    tls: ssl.SSLContext | None = None


@dataclass
class Reply:
    status: int = 0
    first_byte: float = 0.0  # on the `perf_counter` clock
    longest_gap: float = 0.0
    request_id: str = ""
    pieces: list[bytes] = field(default_factory=list)

    def ending(self, order: Order | None) -> str:
        """`whole`, `error event` or `error status`. Raises for anything else, or for another request's text."""
        body = b"".join(self.pieces)
        if self.status != 200:
            if b'"error"' not in body:
                raise BadReplyError(f"status {self.status} with no error envelope: {body[:200]!r}")
            return "error status"
        last = body.rstrip().rpartition(b"event:")[2].strip()
        if not body.endswith((b"\n\n", b"\r\n\r\n")) or not last.startswith((b"message_stop", b"error")):
            raise BadReplyError(f"the stream has no ending: {body[-200:]!r}")
        if order is not None:
            own = body.count(order.nonce.encode())
            if body.count(b"nonce") != own:
                raise BadReplyError("the stream holds another request's text")
            if last.startswith(b"message_stop") and own != order.events:
                raise BadReplyError(f"{own} of {order.events} events arrived")
        return "whole" if last.startswith(b"message_stop") else "error event"


class Connection(asyncio.Protocol):
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._parser = httptools.HttpResponseParser(self)
        self.reply = Reply()
        self._done: asyncio.Future[Reply] | None = None
        self._last_read = 0.0
        self.delays: list[float] | None = None  # if set, takes each stamped event's seconds since the upstream sent it

    @classmethod
    async def open(cls, endpoint: Endpoint) -> "Connection":
        origin = endpoint.url.origin
        tls = (endpoint.tls or True) if origin.tls else None
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: cls(endpoint), origin.host, origin.port, ssl=tls))[1]

    def send(self, body: bytes, *, length: int | None = None, more: str = "") -> "asyncio.Future[Reply]":
        """`length` is what the head claims, if that is to differ."""
        url, key = self.endpoint.url, self.endpoint.key
        head = (
            f"POST {url.path}/v1/messages HTTP/1.1\r\nhost: {url.origin.host_header}\r\nx-api-key: {key}\r\n"
            f"anthropic-version: 2023-06-01\r\nanthropic-beta: {BETA}\r\ncontent-type: application/json\r\n"
            f"{more}content-length: {length or len(body)}\r\n\r\n"
        )
        self.reply, self._done = Reply(), asyncio.get_running_loop().create_future()
        self.transport.writelines((head.encode(), body))
        return self._done

    async def turn(self, body: bytes, order: Order) -> Reply:
        """A request that must be answered whole."""
        reply = await self.send(body)
        if (ending := reply.ending(order if self.endpoint.echoes else None)) != "whole":
            raise BadReplyError(f"{ending} ({reply.status}): {b''.join(reply.pieces)[-200:]!r}")
        return reply

    def close(self) -> None:
        done, self._done = self._done, None
        if done is not None:
            done.cancel()
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        now, reply = time.perf_counter(), self.reply
        if not reply.first_byte:
            reply.first_byte = now
        elif now - self._last_read > reply.longest_gap:
            reply.longest_gap = now - self._last_read
        self._last_read = now
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name == b"seamline-request-id":
            self.reply.request_id = value.decode()

    def on_body(self, data: bytes) -> None:
        self.reply.pieces.append(data)
        if self.delays is not None:
            for sent in STAMP.findall(data):
                self.delays.append(time.monotonic() - int(sent) / 1e6)

    def on_message_complete(self) -> None:
        self.reply.status = self._parser.get_status_code()
        if not self._parser.should_keep_alive():
            self.transport.close()
        if self._done is not None and not self._done.done():
            self._done.set_result(self.reply)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._done is not None and not self._done.done():
            self._done.set_exception(BadReplyError("the connection closed before the response ended"))
