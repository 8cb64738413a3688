"""Where the events of one message go: to the client as they come, into memory, or both."""

from proxy.server.reply import Reply
from proxy.upstream.connection import Connection, Headers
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

    def offer_shortcut(self, connection: Connection) -> None:
        """Let framed deltas go straight out. In `kept`, their framing reads as an unknown field and a blank line."""
        reply = self.reply
        if self.streams and reply is not None and reply.is_chunked and reply.transport is not None:
            connection.shortcut, connection.copy = reply.transport.write, self.kept
