"""The only writer to the client, and the only owner of the commit point.

Before `commit`, a request may be healed or fail over. After it, never.
"""

from collections.abc import Callable
from enum import Enum, auto

from proxy.messages.errors import ApiError, read_error
from proxy.messages.stream.message import PING, assemble
from proxy.messages.wire.headers import JSON, Headers
from proxy.messages.wire.splice import encode
from proxy.messages.wire.sse import EventTooLargeError, frame
from proxy.net.reply import Reply


class State(Enum):
    WAITING = auto()
    COMMITTED = auto()
    ENDED = auto()


class Form(Enum):
    EVENTS = auto()  # a message, streamed
    MESSAGE = auto()  # a message, collected from its events and sent as JSON at its end
    BYTES = auto()  # anything else, streamed


class ClientStream:
    """One response to a client. With no `reply` the client is the proxy, which reads `kept` or `whole`."""

    __slots__ = (
        "_headers",
        "_id",
        "_limit",
        "_wrote_at",
        "form",
        "kept",
        "on_commit",
        "reasons",
        "reply",
        "state",
        "whole",
    )

    def __init__(self, reply: Reply | None, limit: int, request_id: str = "") -> None:
        self.reply, self._limit, self._id = reply, limit, request_id
        self.state, self.form = State.WAITING, Form.MESSAGE
        self.reasons: list[str] = []  # what was changed in the request that the response answers
        self.kept: bytearray | None = None  # the events so far; set it to have those of a stream kept too
        self.whole: bytes | None = None  # JSON to send in place of the collected events
        self.on_commit: Callable[[], None] | None = None
        self._wrote_at = 0.0

    def commit(self, headers: Headers, form: Form, status: int = 200, length: int | None = None) -> None:
        """Begin the response. For a message's later legs this does nothing."""
        if self.state is not State.WAITING:
            return
        self.state = State.COMMITTED
        if self.reply is None or form is Form.MESSAGE:
            self._headers, self.kept = headers, bytearray()
        else:
            self.form = form
            self.reply.start(status, self._with_own(headers), length)
        if self.on_commit is not None:
            self.on_commit()

    def write(self, data: bytes, *, flush: bool = True) -> None:
        if self.kept is not None:
            self.kept += data
            if len(self.kept) > self._limit:
                raise EventTooLargeError
        if self.form is not Form.MESSAGE and self.reply is not None:
            self.reply.add(data)
            if flush:
                self.reply.flush()

    @property
    def takes_chunks(self) -> bool:
        """Whether events that are framed as HTTP chunks already can go straight to this client's transport."""
        reply = self.reply
        if self.form is not Form.EVENTS or reply is None:
            return False
        return reply.is_chunked and not reply.connection.transport.is_closing()

    @property
    def unsent(self) -> int:
        """Bytes that the client has yet to take."""
        return self.reply.connection.transport.get_write_buffer_size() if self.reply else 0

    def ping_if_silent(self, now: float, seconds: float) -> None:
        reply = self.reply
        if reply is None or self.form is not Form.EVENTS or self.state is not State.COMMITTED:
            return
        if self._wrote_at and now - self._wrote_at > seconds and not (reply.wrote or reply.connection.is_behind):
            self.write(PING)
        if reply.wrote or not self._wrote_at:
            reply.wrote, self._wrote_at = False, now

    def end(self) -> None:
        """End a committed response as a whole one."""
        if self.reply is None or self.state is State.ENDED:
            return
        if self.form is Form.MESSAGE:
            self.send(200, self._headers, self.whole or encode(assemble(bytes(self.kept or b""))))
        else:
            self.reply.end()
            self._close()

    def send(self, status: int, headers: Headers, body: bytes) -> None:
        """A whole response, in place of anything that has been collected."""
        if self.reply is None:
            self.whole = body
        else:
            self.reply.send(status, body, self._with_own(headers))
            self._close()

    def fail(self, status: int, headers: Headers, body: bytes, event: bytes = b"") -> None:
        """Tell the client, as well as what it has had allows. `event` is the error as an event, if it came as one."""
        if self.reply is None or self.state is State.ENDED:
            return
        if self.form is Form.MESSAGE:
            self.send(status, headers, body)
            return
        if self.form is Form.EVENTS:
            self.reply.add(event or frame("error", ApiError(max(status, 400), read_error(body).message).body))
            self.reply.end()
        else:
            self.reply.abort()
        self._close()

    def refuse(self, error: ApiError) -> None:
        retry = [(b"retry-after", b"1")] if error.status == 529 else []
        self.fail(error.status, [*JSON, *retry, *error.headers], error.body, frame("error", error.body))

    def _with_own(self, headers: Headers) -> Headers:
        headers = [*headers, (b"seamline-request-id", self._id.encode())]
        return [*headers, (b"seamline-reasons", ",".join(self.reasons).encode())] if self.reasons else headers

    def _close(self) -> None:
        self.state = State.ENDED
        self.kept = self.whole = self.on_commit = None
