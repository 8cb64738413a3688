"""One client connection: how its bytes are read, and when it has stalled.

It stands between the transport and aiohttp's protocol, so that a large body can go from the socket straight into one
buffer. Through aiohttp, each byte of it would be copied three more times.
"""

import asyncio
import fcntl
import sys
import termios
from typing import Any, Protocol, cast

from aiohttp import StreamReader, web
from aiohttp.http import HttpRequestParser, RawRequestMessage

from proxy.config.schema import Server
from proxy.messages.errors import ApiError
from proxy.net.half_close import HalfClose
from proxy.net.upstream import Connection

_READ_BYTES = 256 * 1024
_LONGEST_HEADER = 32 * 1024
# Every connection of the loop reads into this, and copies what came at once.
_SHARED = memoryview(bytearray(_READ_BYTES))
_SHARED_FOR_HEADS = _SHARED[: 16 * 1024]


class Answer(Protocol):
    @property
    def can_nudge(self) -> bool: ...

    def nudge(self) -> None: ...


class _Parser(web.RequestHandler):
    """All that Seamline knows of aiohttp's insides is in this file. Its version is held in pyproject.toml."""

    __slots__ = ("connection",)
    connection: "ClientConnection"

    @property
    def heads_read(self) -> int:
        return self._request_count

    @property
    def is_garbled(self) -> bool:
        """aiohttp queues a framing error behind the request whose body it broke."""
        return bool(self._messages) and not isinstance(self._messages[-1][0], RawRequestMessage)

    def start_afresh(self) -> None:
        """After a body that went around it, expect the next request's head."""
        self._parser = HttpRequestParser(
            self,
            self._loop,
            _READ_BYTES,
            max_field_size=_LONGEST_HEADER,
            max_headers=self.max_headers,
            payload_exception=web.RequestPayloadError,
            auto_decompress=False,
            max_msg_queue_size=self._max_msg_queue_size,
        )

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        """Only its own errors are left for aiohttp to write."""
        if isinstance(resp, web.StreamResponse):
            return await super().finish_response(request, resp, start_time)
        resp.keep_alive &= not self._upgraded
        return resp, False

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp's own would log and echo the offending line, which may be a credential."""
        error = ApiError(status, "The request is not valid HTTP/1.1, or a header is too long.")
        response = web.Response(status=status, body=error.body, content_type="application/json")
        response.force_close()
        return response


class ClientConnection(asyncio.BufferedProtocol):
    __slots__ = (
        "_begun", "_body", "_filled", "_half_close", "_has_head", "_heard", "_is_held", "_moved", "_parser", "_room",
        "_unsent", "_waiter", "address", "answer", "is_behind", "is_uploading", "peers", "remembered", "source",
        "transport",
    )  # fmt: skip

    def __init__(self, server: web.Server, peers: set["ClientConnection"]) -> None:
        """It is in `peers` while it is open."""
        self._parser = _Parser(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # `read_body` inflates in steps that let other streams run
            keepalive_timeout=1e9,  # `tick` keeps the time
            read_bufsize=_READ_BYTES,
            max_field_size=_LONGEST_HEADER,
        )
        self._parser.connection = self
        self.peers = peers
        self.source: Connection | None = None  # the upstream, which is read no faster than this client reads
        self.remembered: Any = None  # what its last request left for the next; only `serve/` looks inside
        self.answer: Answer | None = None  # the response that is not yet written to its end
        self.is_behind = self.is_uploading = self._is_held = False
        self._half_close: HalfClose | None = None
        self._body: StreamReader | None = None  # of the request that is being served
        self._room: memoryview | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._has_head = self._heard = True  # a new connection owes a request
        self._begun = self._filled = self._unsent = 0
        self._moved = 0.0

    @staticmethod
    def of(request: web.BaseRequest) -> "ClientConnection":
        return cast(_Parser, request.protocol).connection

    def begin(self, body: StreamReader) -> None:
        self._body = body
        self._begun += 1
        if self._is_held and body.is_eof():
            self.read_on()  # a client that leaves is noticed only by reading

    def end(self) -> None:
        self._body, self._has_head, self._heard = None, False, True
        self.answer = None
        if self._half_close is not None and self._parser.heads_read == self._begun:
            self.transport.close()
        elif self._is_held:
            self.read_on()

    def read_on(self) -> None:
        """Let the rest of the body come through aiohttp."""
        if self._is_held:
            self._is_held = False
            if not self.transport.is_closing():
                self.transport.resume_reading()

    def whole_body(self) -> bytes:
        """One that came with its head. `read_nowait` would also run the parser and the transport's flow control."""
        assert self._body is not None
        if self._parser._reading_paused or not self._body.total_bytes:  # an empty body has no buffer
            return self._body.read_nowait()
        pieces = self._body._buffer
        body = b"".join(pieces)
        pieces.clear()
        return body

    def check_framing(self) -> None:
        if self._body is not None and self._parser.is_garbled and not self._body.is_eof():
            self._body.set_exception(web.RequestPayloadError())

    def unread(self) -> int:
        """Bytes that have reached the kernel."""
        return self._ask_kernel(termios.FIONREAD)

    async def fill(self, room: memoryview, filled: int) -> None:
        """Read the rest of the body into `room`. aiohttp must have given up all that it has read of it."""
        self._room, self._filled, self.is_uploading = room, filled, True
        self._waiter = asyncio.get_running_loop().create_future()
        self.read_on()
        try:
            await self._waiter
        finally:
            self._room, self._waiter, self.is_uploading = None, None, False

    async def catch_up(self) -> None:
        """Wait until the client has taken nearly all that was written."""
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def follow(self, source: Connection | None) -> None:
        self.source = source
        if source is not None and self.is_behind:
            source.pause()

    def quiet_seconds(self, now: float) -> float:
        """Since the client last did something that it was waited for to do."""
        return 0.0 if self._heard else now - self._moved

    @property
    def is_idle(self) -> bool:
        return self._body is None and not self.transport.get_write_buffer_size()

    def tick(self, now: float, settings: Server) -> None:
        """Close a connection that has stalled. A stalled upload is left to its request, which can still answer."""
        if (self.is_behind or self._body is None) and (buffered := self.transport.get_write_buffer_size()):
            # The kernel takes more only when much of its buffer is free, which would hide a slow reader's progress.
            unsent = buffered + self._ask_kernel(termios.TIOCOUTQ)
            self._heard, self._unsent = unsent != self._unsent, unsent
            patience = settings.client_timeout_seconds
        elif self._body is None:
            patience = settings.client_timeout_seconds if self._has_head else settings.idle_timeout_seconds
        else:
            self._heard |= not self.is_uploading
            patience = float("inf")
        if self._heard:
            self._heard, self._moved = False, now
        elif now - self._moved > patience:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.address = str((transport.get_extra_info("peername") or ("",))[0])
        self.peers.add(self)
        self._parser.connection_made(transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._room is not None:
            return self._room[self._filled :]
        return _SHARED_FOR_HEADS if self._body is None else _SHARED

    def buffer_updated(self, nbytes: int) -> None:
        self._heard = True
        if self._room is None:
            self._parse(bytes(_SHARED[:nbytes]))
            return
        self._filled += nbytes
        if self._filled == len(self._room):
            assert self._body is not None
            self._room = None
            self._body.feed_eof()
            self._parser.start_afresh()
            self._wake()

    def data_received(self, data: bytes) -> None:
        """From TLS, which has a buffer of its own."""
        if self._room is not None:
            size = min(len(data), len(self._room) - self._filled)
            self._room[self._filled : self._filled + size] = memoryview(data)[:size]
            self.buffer_updated(size)
            data = data[size:]
        if data:
            self._heard = True
            self._parse(data)

    def eof_received(self) -> bool:
        """The client will send no more. It may still be waiting for its answer."""
        if self._half_close is None:
            is_owed = self._body is not None or self._parser.heads_read > self._begun
            # If the client cannot be nudged, an end in mid-response is taken to mean that it left, as it nearly always
            # has.
            if is_owed and (self.answer is None or self.answer.can_nudge):
                self._half_close = HalfClose(self.transport, self._nudge)
            else:
                self.transport.close()
        return True

    def pause_writing(self) -> None:
        self.is_behind = True
        if self.source is not None:
            self.source.pause()

    def resume_writing(self) -> None:
        self.is_behind, self._unsent = False, 0
        if self.source is not None:
            self.source.resume()
        if self._room is None:
            self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.peers.discard(self)
        self._parser.connection_lost(exc)
        self.remembered, self.is_behind = None, False
        if self._half_close is not None:
            self._half_close.stop()
            self._half_close = None
        del self._parser.connection
        if self.source is not None:
            self.source.use_bypass(None)

    def _parse(self, data: bytes) -> None:
        self._parser.data_received(data)
        if self._body is not None:
            self.check_framing()
            return
        self._has_head = True
        if len(data) >= len(_SHARED_FOR_HEADS) and self._parser.heads_read > self._begun:
            # More is waiting. The request will say where it goes, once it has been admitted.
            self._is_held = True
            self.transport.pause_reading()

    def _nudge(self) -> bool:
        if self._body is not None and not self._body.is_eof():
            if not self._parser._reading_paused:  # if it is paused, aiohttp may hold the rest
                self.transport.close()  # the request can never be whole
            return False
        if self.answer is None or not self.answer.can_nudge:
            return False
        self.answer.nudge()
        return True

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _ask_kernel(self, question: int) -> int:
        sock: Any = self.transport.get_extra_info("socket")
        try:
            return int.from_bytes(fcntl.ioctl(sock.fileno(), question, bytes(4)), sys.byteorder)
        except (OSError, ValueError, AttributeError):  # it has just closed
            return 0
