"""One HTTP/1.1 connection to a provider. Response bytes go to a listener straight from `data_received`."""

import asyncio
from typing import Protocol, cast

import httptools

from proxy.messages.wire.headers import Headers
from proxy.messages.wire.splice import Buffer
from proxy.net.sockets import last_words

_LONGEST_HEAD = 256 * 1024


class UpstreamError(Exception):
    """`cause` is `connect`, `timeout`, `cut` or `auth`. The message completes the words "The provider ..."."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class Listener(Protocol):
    def on_connection(self, connection: "Connection") -> None: ...

    def on_head(self, status: int, headers: Headers, named: dict[bytes, bytes]) -> None: ...

    def on_data(self, data: bytes, is_last: bool) -> "Bypass | None":
        """Called once for each read after the head, with no data if the read held none. It may offer a bypass."""


class Bypass(asyncio.Protocol):
    """Gets a connection's reads in its place, while its parser is between two chunks.

    A subclass may take a read that is whole chunks, and must `decline` any other.
    """

    __slots__ = ("_connection",)

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection

    def decline(self, data: bytes) -> None:
        self._connection.data_received(data)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)


class Connection(asyncio.Protocol):
    __slots__ = (
        "_bypass", "_done", "_has_length", "_head_bytes", "_headers", "_heard", "_is_chunked", "_is_complete",
        "_is_head_only", "_listener", "_loop", "_parser", "_pieces", "_request", "_status", "_unsent", "_writable",
        "has_answered", "idle_since", "is_paused", "is_reusable", "on_body", "transport",
    )  # fmt: skip

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._listener: Listener | None = None
        self._writable: asyncio.Future[None] | None = None
        self._done: asyncio.Future[Exception | None] | None = None
        self._bypass: Bypass | None = None
        self._heard = False  # a flag, since a clock read for each event would cost more
        self._unsent = 0
        self.is_paused = False
        self.is_reusable = True
        self.idle_since = 0.0

    def begin(self, listener: Listener, request: list[Buffer], head_only: bool) -> "asyncio.Future[Exception | None]":
        """The future gets `None` when the response is whole, or else what ended it.

        `request` is emptied at the response's first byte, after which it can never be sent again.
        """
        self._listener, self._request, self._is_head_only = listener, request, head_only
        self._done = self._loop.create_future()
        self._headers: Headers = []
        self._status = self._head_bytes = 0
        self._is_chunked = self._has_length = self._is_complete = self.has_answered = False
        listener.on_connection(self)
        return self._done

    async def write(self, data: Buffer) -> bool:
        """Write, and wait while the peer is behind. False if the exchange is already over."""
        if self._listener is None:
            return False
        self.transport.write(data)
        self._heard = True
        if self._writable is not None:
            await self._writable
        return self._listener is not None

    def has_moved(self) -> bool:
        """Since the last call, it parsed a read or took more of the request; or the wait is not the peer's doing."""
        unsent = 0 if self.has_answered else self.transport.get_write_buffer_size()
        has_moved = self._heard or self.is_paused or unsent != self._unsent
        self._heard, self._unsent = False, unsent
        return has_moved

    def pause(self) -> None:
        if self._listener is not None and not self.is_paused:
            self.is_paused = True
            self.transport.pause_reading()

    def resume(self) -> None:
        if self.is_paused:
            self.is_paused = False
            if not self.transport.is_closing():
                self.transport.resume_reading()

    def abort(self, error: Exception | None = None) -> None:
        self.is_reusable = False
        self._finish(error)
        self.transport.abort()

    def use_bypass(self, bypass: Bypass | None) -> None:
        if bypass is not self._bypass:
            self._bypass = bypass
            self.transport.set_protocol(bypass or self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._heard = True
        try:
            self._parse(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort(UpstreamError("cut", "sent a response that is not valid HTTP"))
        except Exception as error:
            self.abort(error.with_traceback(None) if isinstance(error, UpstreamError) else error)

    def _parse(self, data: bytes) -> None:
        listener = self._listener
        if listener is None or self._parser is None:
            self.abort()
            return
        self.has_answered = True
        self._request.clear()
        had_head = self._status
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            if not self._is_complete:
                raise
            self.is_reusable = False  # bytes after the response
        if not self._status:
            self._head_bytes += len(data)
            if self._head_bytes > _LONGEST_HEAD:
                raise UpstreamError("cut", "sent response headers without end")
            return
        if not had_head:
            headers, self._headers = self._headers, []
            named = dict(headers)
            self._has_length = b"content-length" in named
            self._is_chunked = named.get(b"transfer-encoding", b"").strip().lower().endswith(b"chunked")
            listener.on_head(self._status, headers, named)
        body = b"".join(self._pieces)
        self._pieces.clear()
        bypass = listener.on_data(body, self._is_complete)
        if self._is_complete:
            self._finish(None)
        else:
            # Only if the read ended on a chunk's closing CRLF is the parser between chunks.
            is_safe = self._is_chunked and len(body) >= 16 and data.endswith(body[-16:] + b"\r\n")
            self.use_bypass(bypass if is_safe else None)

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # trailers are dropped
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if self._is_complete:
            raise ValueError("a second response to one request")
        status = self._parser.get_status_code()
        if status < 200:
            self._headers.clear()
            return
        self._status = status
        self._is_complete = self._is_head_only
        self.is_reusable &= self._parser.should_keep_alive() and not self._is_head_only

    def on_message_complete(self) -> None:
        self._is_complete = bool(self._status)

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable is not None and not writable.done():
            writable.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is not None and self._listener is not None and (unread := last_words(self.transport)):
            self.data_received(unread)
        self.is_reusable = False
        self._parser = None
        if self._listener is not None:
            ends_by_closing = self._status and not (self._is_chunked or self._has_length or exc)
            when = "before its answer was complete" if self.has_answered else "without answering"
            self._finish(
                None if ends_by_closing else UpstreamError("cut" if self._status else "connect", f"hung up {when}")
            )

    def _finish(self, error: Exception | None) -> None:
        self._listener, self._request = None, []
        self.use_bypass(None)
        self.resume_writing()
        done, self._done = self._done, None
        if done is not None and not done.done():
            done.set_result(error)
