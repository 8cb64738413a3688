"""TLS: the `ssl` module's, pumped over a plain transport.

The event loop's own TLS layer keeps a 256 KB read buffer and a buffer as large as the largest write for as long as a
connection lives, which made a stream cost 760 KB. With this one it costs 80.
"""

import asyncio
import contextlib
import ssl
import threading
from collections.abc import Iterable
from typing import Any, cast

from proxy.net import compiled
from proxy.net.sockets import last_words

_RECORD = 16 * 1024  # A TLS record holds at most this much plain text.
_SLICE = 8 * _RECORD


class _Shared(threading.local):
    """All of a loop's sessions encrypt into one buffer, since a buffer never shrinks.

    So whatever calls a session must empty it before anything else runs, or the bytes would go to another peer.
    """

    def __init__(self) -> None:
        self.outgoing = ssl.MemoryBIO()


_shared = _Shared()


class Tls(asyncio.Protocol, asyncio.Transport):
    """The protocol of the transport below it, and the transport of the protocol above."""

    def __init__(
        self, above: Any, context: ssl.SSLContext, host: str | None = None, session: ssl.SSLSession | None = None
    ) -> None:
        """With a host it is a client, and is begun with `start`. With none it is a listener's protocol."""
        self._above: asyncio.Protocol = above
        self._incoming, self._outgoing = ssl.MemoryBIO(), _shared.outgoing
        self._session = context.wrap_bio(self._incoming, self._outgoing, host is None, host, session)
        self._handshake: asyncio.Future[None] | None = asyncio.get_running_loop().create_future()
        self._error: Exception | None = None
        self._decrypter: Any = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """The protocol above is told at once, so that its timeouts cover the handshake."""
        self._below, self._handshake = cast(asyncio.Transport, transport), None  # a read shakes hands as needed
        self._above.connection_made(self)

    async def start(self, below: asyncio.Transport) -> None:
        """Take over the transport below. Returns once the peer's certificate is verified; raises `OSError` if not."""
        handshake, self._below = self._handshake, below
        assert handshake is not None
        if self._below.is_closing():
            raise ConnectionResetError
        self._below.set_protocol(self)
        self._shake_hands(handshake)
        await handshake

    def _shake_hands(self, handshake: "asyncio.Future[None]") -> None:
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            self._send_pending()
        except ssl.SSLError as error:
            self._fail(error)
        else:
            self._send_pending()
            self._handshake = None
            self._use_pump()
            self._above.connection_made(self)
            if not handshake.done():
                handshake.set_result(None)

    def _use_pump(self) -> None:
        """Have the compiled twin of `data_received` take its place."""
        if compiled.pump is not None:
            self._decrypter = compiled.pump.Decrypter(self._incoming, self._outgoing, self._session, self._hand_up)
            self._decrypter.deliver_to(self._above.data_received)
            self.data_received = self._decrypter.data_received  # type: ignore[method-assign]
            self._below.set_protocol(self)  # a transport looks the method up only when it is given a protocol

    def data_received(self, data: bytes) -> None:
        incoming = self._incoming
        incoming.write(data)
        if self._handshake is not None:
            self._shake_hands(self._handshake)
            if self._handshake is not None:
                return
        pieces = []
        ending: ssl.SSLError | None = None
        try:
            # Each read takes one whole record, so an empty buffer means that none is left.
            while incoming.pending:
                if not (piece := self._session.read(_RECORD)):
                    raise ssl.SSLZeroReturnError
                pieces.append(piece)
        except ssl.SSLError as error:
            ending = error.with_traceback(None)
        self._hand_up(pieces, ending)

    def _hand_up(self, pieces: list[bytes], ending: ssl.SSLError | None) -> None:
        self._send_pending()
        if pieces:
            self._above.data_received(b"".join(pieces))
        if isinstance(ending, ssl.SSLZeroReturnError):
            # Nothing reads what follows the peer's goodbye, so it would only pile up.
            if self._incoming.pending or not self.eof_received():
                self._fail(None)
        elif ending is not None and not isinstance(ending, ssl.SSLWantReadError):
            self._fail(ending)

    def eof_received(self) -> bool | None:
        return self._above.eof_received()

    def pause_writing(self) -> None:
        self._above.pause_writing()

    def resume_writing(self) -> None:
        self._above.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is not None and self._handshake is None and (unread := last_words(self._below)):
            self.data_received(unread)
        if self._handshake is None:
            self._above.connection_lost(self._error or exc)
        elif not self._handshake.done():
            self._handshake.set_exception(self._error or exc or ConnectionResetError())
        # These hold this object, and the cycles would keep the session's buffers until a collection.
        self._above, self._decrypter = asyncio.Protocol(), None
        vars(self).pop("data_received", None)

    def write(self, data: Any) -> None:
        self.writelines((data,))

    def writelines(self, list_of_data: Iterable[Any]) -> None:
        records = []
        try:
            for data in list_of_data:
                view = memoryview(data)
                while view:
                    view = view[self._session.write(view[:_SLICE]) :]
                    records.append(self._outgoing.read())
        except ssl.SSLError as error:
            self._fail(error.with_traceback(None))
        if not self._below.is_closing():
            self._below.writelines(records)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._session if name == "ssl_object" else self._below.get_extra_info(name, default)

    def close(self) -> None:
        with contextlib.suppress(ssl.SSLError):  # it would wait for the peer's own goodbye
            self._session.unwrap()
        self._send_pending()
        self._below.close()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._above = cast(asyncio.Protocol, protocol)
        if self._decrypter is not None:
            self._decrypter.deliver_to(self._above.data_received)

    def get_write_buffer_size(self) -> int:
        return self._below.get_write_buffer_size()

    def pause_reading(self) -> None:
        self._below.pause_reading()

    def resume_reading(self) -> None:
        self._below.resume_reading()

    def is_closing(self) -> bool:
        return self._below.is_closing()

    def abort(self) -> None:
        self._below.abort()

    def _send_pending(self) -> None:
        if self._outgoing.pending:
            records = self._outgoing.read()
            if not self._below.is_closing():
                self._below.write(records)

    def _fail(self, error: Exception | None) -> None:
        self._send_pending()  # an alert that tells the peer why
        self._error = self._error or error
        self._below.abort()
