"""Where the events of one message go: to the client as they come, into memory, or both."""

from collections.abc import Callable

from proxy.server.reply import Reply
from proxy.upstream.connection import Headers
from proxy.wire.sse import EventTooLargeError


class Output:
    __slots__ = ("_limit", "headers", "is_open", "kept", "original", "reply", "streams")

    def __init__(self, reply: Reply | None, limit: int) -> None:
        self.reply = reply
        self._limit = limit
        self.is_open = self.streams = False
        self.headers: Headers = []  # of a message that is being collected
        self.kept: bytearray | None = None  # the events so far, if they will be needed as a message
        self.original: bytes | None = None  # the upstream's JSON, to be sent if nothing changes

    def open(self, headers: Headers, *, streams: bool, keeps: bool) -> None:
        self.is_open = True
        self.streams = streams and self.reply is not None
        self.kept = bytearray() if keeps or not self.streams else None
        if self.streams and self.reply is not None:
            self.reply.start(200, headers)
        else:
            self.headers = headers

    def write(self, events: bytes, *, flush: bool = True) -> None:
        if self.kept is not None:
            self.kept += events
            if len(self.kept) > self._limit:
                raise EventTooLargeError
        if self.streams and self.reply is not None:
            self.reply.add(events)
            if flush:
                self.reply.flush()

    def shortcut(self) -> Callable[[bytes], object] | None:
        """A way to send events that are already framed as a chunk."""
        if not self.streams or self.reply is None or not self.reply.is_chunked:
            return None
        if self.kept is not None:
            return self._keep_and_send
        return None if self.reply.transport is None else self.reply.transport.write

    def _keep_and_send(self, chunk: bytes) -> None:
        # The framing is kept too. To an SSE reader it is an unknown field and a blank line.
        if self.kept is not None:
            self.kept += chunk
        self.reply.protocol.transport.write(chunk)  # type: ignore[union-attr]
