"""A client that costs little for each event, and checks every reply."""

import asyncio
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import httptools

from bench.agents import MODEL, Order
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
    shares_clock: bool = True  # that upstream runs on this machine, so the stamps in its events give their delay


@dataclass
class Reply:
    status: int = 0
    first_byte: float = 0.0  # on the `perf_counter` clock
    headers: dict[bytes, bytes] = field(default_factory=dict)
    pieces: list[bytes] = field(default_factory=list)

    @property
    def retry_seconds(self) -> float:
        asked = self.headers.get(b"retry-after", b"")
        return max(int(asked), 0.1) if asked.isdigit() else 1

    def __str__(self) -> str:
        return f"status {self.status}: {b''.join(self.pieces)[-300:].decode(errors='replace')!r}"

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
        self._torn = b""
        self.on_lines: Callable[[bytes], None] | None = None  # if set, takes the body's whole lines as they arrive

    @classmethod
    async def open(cls, endpoint: Endpoint) -> "Connection":
        origin = endpoint.url.origin
        tls = (endpoint.tls or True) if origin.tls else None
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: cls(endpoint), origin.host, origin.port, ssl=tls))[1]

    def send(self, body: bytes, *, length: int | None = None, more: str = "") -> "asyncio.Future[Reply]":
        """Send a request. `length` fakes its content-length, and `more` adds header lines."""
        url, key = self.endpoint.url, self.endpoint.key
        head = (
            f"POST {url.path}/v1/messages HTTP/1.1\r\nhost: {url.origin.host_header}\r\nx-api-key: {key}\r\n"
            f"anthropic-version: 2023-06-01\r\nanthropic-beta: {BETA}\r\ncontent-type: application/json\r\n"
            f"{more}content-length: {length or len(body)}\r\n\r\n"
        )
        self._torn, self.reply, self._done = b"", Reply(), asyncio.get_running_loop().create_future()
        self.transport.writelines((head.encode(), body))
        return self._done

    async def turn(self, body: bytes, order: Order) -> Reply:
        """A request that must be answered whole."""
        reply = await self.send(body)
        if (ending := reply.ending(order if self.endpoint.echoes else None)) != "whole":
            raise BadReplyError(f"{ending}, {reply}")
        return reply

    def close(self) -> None:
        done, self._done = self._done, None
        if done is not None:
            done.cancel()
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.reply.first_byte = self.reply.first_byte or time.perf_counter()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self._fail(f"the reply is not HTTP: {data[:100]!r}")
            self.transport.abort()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.reply.headers[name.lower()] = value

    def on_body(self, data: bytes) -> None:
        self.reply.pieces.append(data)
        if self.on_lines is not None:
            lines, _, self._torn = (self._torn + data).rpartition(b"\n")
            self.on_lines(lines)

    def on_message_complete(self) -> None:
        self.reply.status = self._parser.get_status_code()
        if not self._parser.should_keep_alive():
            self.transport.close()
        if self._done is not None and not self._done.done():
            self._done.set_result(self.reply)

    def connection_lost(self, exc: Exception | None) -> None:
        self._fail("the connection closed before the response ended")

    def _fail(self, reason: str) -> None:
        if self._done is not None and not self._done.done():
            self._done.set_exception(BadReplyError(reason))
