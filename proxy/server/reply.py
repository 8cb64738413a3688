"""The client's side of a connection. aiohttp parses requests; responses are written straight to the transport."""

import asyncio
from http import HTTPStatus
from typing import Any, cast

from aiohttp import web

from proxy.errors import ApiError
from proxy.outline.model import Outline
from proxy.upstream.connection import Connection, Headers

JSON: Headers = [(b"content-type", b"application/json")]
_STATUS_LINES = {status.value: b"HTTP/1.1 %d %b\r\n" % (status.value, status.phrase.encode()) for status in HTTPStatus}


class _Written:
    """What aiohttp is given for a response that has already gone out."""

    def __init__(self, keep_alive: bool) -> None:
        self.keep_alive = keep_alive

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self) -> None:
        pass


_WRITTEN = {keep_alive: cast(web.StreamResponse, _Written(keep_alive)) for keep_alive in (False, True)}


class ClientProtocol(web.RequestHandler):
    """Ties the upstream read to the client's pace, and to its presence."""

    __slots__ = ("small_outline", "source")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.source: Connection | None = None
        self.small_outline: Outline | None = None  # of its last small request

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.source is not None:
            self.source.pause()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.source is not None:
            self.source.resume()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.small_outline = None
        if self.source is not None:
            self.source.shortcut = None

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp's own would log and echo the offending line, which may be a credential."""
        error = ApiError(status, "The request is not valid HTTP/1.1, or a header is too long.")
        response = web.Response(status=status, body=error.body, content_type="application/json")
        response.force_close()
        return response


class ClientServer(web.Server):
    def __call__(self) -> ClientProtocol:
        return ClientProtocol(self, loop=self._loop, **self._kwargs)


class Reply:
    __slots__ = ("_is_head", "_pending", "is_chunked", "is_ended", "keep_alive", "protocol", "status", "wrote")

    def __init__(self, request: web.BaseRequest) -> None:
        self.protocol = cast(ClientProtocol, request.protocol)
        self.is_chunked = request.version >= (1, 1)
        self.keep_alive = request.keep_alive and self.is_chunked
        self.status = 0
        self.is_ended = False
        self.wrote = False  # cleared by whoever watches for silence
        self._is_head = request.method == "HEAD"
        self._pending: list[bytes] = []

    @property
    def transport(self) -> asyncio.Transport | None:
        return self.protocol.transport

    @property
    def written(self) -> web.StreamResponse:
        return _WRITTEN[self.keep_alive]

    def follow(self, source: Connection | None) -> None:
        self.protocol.source = source
        if source is not None and self.protocol.writing_paused:
            source.pause()

    def start(self, status: int, headers: Headers, length: int | None = None) -> None:
        """The head waits for `flush`, so that it can share a packet with the first of the body."""
        self.status = status
        self.is_chunked &= length is None and not self._is_head and status not in (204, 304)
        pending = self._pending
        pending.append(_STATUS_LINES.get(status) or b"HTTP/1.1 %d Status\r\n" % status)
        pending += [b"%b: %b\r\n" % header for header in headers]
        if length is not None:
            pending.append(b"content-length: %d\r\n" % length)
        elif self.is_chunked:
            pending.append(b"transfer-encoding: chunked\r\n")
        pending.append(b"\r\n" if self.keep_alive else b"connection: close\r\n\r\n")

    def add(self, data: bytes) -> None:
        if data and not self._is_head:
            self._pending += (b"%x\r\n" % len(data), data, b"\r\n") if self.is_chunked else (data,)

    def flush(self) -> None:
        if self._pending:
            transport = self.protocol.transport
            if transport is not None and not transport.is_closing():
                transport.write(b"".join(self._pending))
            self._pending.clear()
            self.wrote = True

    def end(self) -> None:
        if self.is_chunked:
            self._pending.append(b"0\r\n\r\n")
        self.is_ended = True
        self.flush()

    def send(self, status: int, body: bytes, headers: Headers = JSON) -> None:
        self.start(status, headers, len(body))
        self.add(body)
        self.end()

    def refuse(self, error: ApiError) -> None:
        self.send(error.status, error.body, [*JSON, (b"retry-after", b"1")] if error.status == 529 else JSON)

    def abort(self) -> None:
        self.keep_alive, self.is_ended = False, True
        if self.protocol.transport is not None:
            self.protocol.transport.abort()
