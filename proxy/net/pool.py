"""Keeps connections for reuse, and runs one exchange on one."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator

from proxy.config.urls import Origin
from proxy.messages.wire.splice import Buffer
from proxy.net.dial import Dialer
from proxy.net.upstream import Connection, Listener, UpstreamError

_MOST_IDLE = 1024
# An agent's tools often run for longer than half a minute, and a new TLS connection costs as much CPU as a turn.
IDLE_SECONDS = 90.0
# A reused connection that closes this soon after the send was stale. Later, the provider may have done the work.
_STALE_SECONDS = 1.0
_JOINED_WRITE = 32 * 1024  # uvloop writes one buffer at once and queues several: 2% of a small request
_ONE_WRITE = 1024 * 1024
# Larger bodies go in slices, or TLS would hold a second, encrypted copy of all of one.
_SLICE = 256 * 1024
_FEW_PIECES = 16


class Pool:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._idle: dict[Origin, list[Connection]] = defaultdict(list)

    async def fetch(
        self,
        origin: Origin,
        request: list[Buffer],
        listener: Listener,
        connect_timeout: float,
        upload: AsyncIterator[Buffer] | None = None,
        head_only: bool = False,
    ) -> None:
        """Send `request`, then `upload`, and return when the listener has had the whole response.

        `request` is emptied once the response has begun. Cancelling closes the connection.
        """
        # An upload cannot be sent twice, so it takes no chance on a connection that may be stale.
        connection = self._take_idle(origin) if upload is None else None
        size = sum(map(len, request))
        while True:
            is_fresh = connection is None
            connection = connection or await self._dialer.connect(origin, connect_timeout)
            try:
                done = connection.begin(listener, request, head_only)
                if connection.transport.is_closing():
                    connection.abort(UpstreamError("connect", "hung up without answering"))
                elif upload is None and size <= _JOINED_WRITE:
                    connection.transport.write(b"".join(request))
                elif upload is None and size <= _ONE_WRITE:
                    connection.transport.writelines(request if len(request) < _FEW_PIECES else _gathered(request))
                else:
                    await _send_until(done, connection, request, upload)
                sent_at = time.monotonic()
                error = await done
            except BaseException:
                connection.abort()
                raise
            if error is None:
                if is_fresh and origin.tls:
                    self._dialer.keep_session(origin, connection)
                self._release(origin, connection)
                return
            is_unanswered = not connection.has_answered and getattr(error, "cause", "") == "connect"
            if is_fresh or not is_unanswered or time.monotonic() - sent_at > _STALE_SECONDS:
                try:
                    raise error
                finally:
                    del error, done  # the traceback holds this frame, and the cycle would keep the leg's buffers
            connection = None

    def expire(self, now: float) -> None:
        for origin, idle in list(self._idle.items()):
            for connection in idle:
                if now - connection.idle_since > IDLE_SECONDS:
                    connection.abort()
            idle[:] = [connection for connection in idle if connection.is_reusable]
            if not idle:
                del self._idle[origin]

    def close(self) -> None:
        self.expire(float("inf"))

    def _take_idle(self, origin: Origin) -> Connection | None:
        idle = self._idle[origin]
        while idle:
            if (connection := idle.pop()).is_reusable:
                return connection
        return None

    def _release(self, origin: Origin, connection: Connection) -> None:
        idle = self._idle[origin]
        # Unsent bytes mean that the answer came before the request was read to its end.
        if connection.is_reusable and len(idle) < _MOST_IDLE and not connection.transport.get_write_buffer_size():
            connection.resume()
            connection.idle_since = time.monotonic()
            idle.append(connection)
        else:
            connection.abort()


async def _send_until(
    done: "asyncio.Future[Exception | None]",
    connection: Connection,
    request: list[Buffer],
    upload: AsyncIterator[Buffer] | None,
) -> None:
    """An early answer ends the sending, even while that waits for more of the client's upload."""
    sending = asyncio.create_task(_send_slowly(connection, tuple(request), upload))
    try:
        await asyncio.wait((sending, done), return_when=asyncio.FIRST_COMPLETED)
        if not (sending.done() and sending.result()):
            connection.is_reusable = False
    finally:
        sending.cancel()
        del sending  # an error's traceback holds this frame


async def _send_slowly(connection: Connection, request: Iterable[Buffer], upload: AsyncIterator[Buffer] | None) -> bool:
    """False if the exchange was over before all was sent."""
    for piece in _gathered(request):
        if not await connection.write(piece):
            return False
    if upload is not None:
        async for piece in upload:
            if not await connection.write(piece):
                return False
    return True


def _gathered(pieces: Iterable[Buffer]) -> Iterator[Buffer]:
    """Large pieces in slices, and small ones joined: a translated body has one for each message."""
    run: list[Buffer] = []
    size = 0
    for piece in pieces:
        if run and size + len(piece) > _SLICE:
            yield b"".join(run)
            run, size = [], 0
        if len(piece) > _SLICE:
            yield from (memoryview(piece)[start : start + _SLICE] for start in range(0, len(piece), _SLICE))
        else:
            run.append(piece)
            size += len(piece)
    if run:
        yield b"".join(run)
