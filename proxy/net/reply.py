"""HTTP framing for one response. aiohttp parses requests; responses are written straight to the transport."""

from http import HTTPStatus

from aiohttp import web

from proxy.messages.wire.headers import JSON, Headers
from proxy.net.downstream import ClientConnection

_STATUS_LINES = {status.value: b"HTTP/1.1 %d %b\r\n" % (status.value, status.phrase.encode()) for status in HTTPStatus}
_EVERY_START = b"HTTP/1.1 "


class Reply:
    __slots__ = ("_is_head", "_pending", "_sent_ahead", "connection", "is_chunked", "keep_alive", "status", "wrote")

    def __init__(self, request: web.BaseRequest, connection: ClientConnection, *, may_keep: bool) -> None:
        self.connection = connection
        self.is_chunked = request.version >= (1, 1)
        self.keep_alive = request.keep_alive and self.is_chunked and may_keep
        self.status = 0
        self.wrote = False  # cleared by whoever watches for silence
        self._is_head = request.method == "HEAD"
        self._pending: list[bytes] = []
        self._sent_ahead = 0  # bytes of the status line
        connection.answer = self

    def start(self, status: int, headers: Headers, length: int | None = None) -> None:
        """The head waits for `flush`, so that it can share a packet with the first of the body."""
        self.status = status
        self.is_chunked &= length is None and not self._is_head and status not in (204, 304)
        pending = self._pending
        pending.append((_STATUS_LINES.get(status) or b"HTTP/1.1 %d Status\r\n" % status)[self._sent_ahead :])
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
            transport = self.connection.transport
            if not transport.is_closing():
                transport.write(b"".join(self._pending))
            self._pending.clear()
            self.wrote = True

    @property
    def can_nudge(self) -> bool:
        return not self.status or self.is_chunked

    def nudge(self) -> None:
        """Send a byte that changes nothing: the status line's next, or a zero to lead the next chunk's size."""
        if self.status:
            self._pending.append(b"0")
        else:
            self._pending.append(_EVERY_START[self._sent_ahead : self._sent_ahead + 1])
            self._sent_ahead += 1
        self.flush()

    def end(self) -> None:
        self.connection.answer = None
        if self.is_chunked:
            self._pending.append(b"0\r\n\r\n")
        self.flush()

    def send(self, status: int, body: bytes, headers: Headers = JSON) -> None:
        self.start(status, headers, len(body))
        self.add(body)
        self.end()

    def abort(self) -> None:
        self.keep_alive = False
        self.connection.transport.abort()
