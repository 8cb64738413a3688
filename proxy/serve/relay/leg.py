"""One upstream response to a Messages request becomes the client's events. This is the hot path."""

import zlib
from collections.abc import Iterator
from itertools import islice

from proxy.messages.errors import ApiError, read_error
from proxy.messages.stream.joiner import Joiner
from proxy.messages.stream.message import is_message, message_events
from proxy.messages.wire.headers import EVENT_STREAM, JSON, Headers
from proxy.messages.wire.inflate import ENCODINGS, Inflater
from proxy.messages.wire.sse import EventTooLargeError, next_event
from proxy.messages.wire.text import read_object
from proxy.net import compiled
from proxy.net.upstream import Connection, UpstreamError
from proxy.routing.providers.base import Decoder
from proxy.routing.queue.buckets import LIMIT_HEADERS
from proxy.routing.queue.line import Waiter
from proxy.routing.table import Target
from proxy.routing.translate.formats import ESTIMATED
from proxy.serve.context import Context
from proxy.serve.relay.client import ClientStream, Form, State
from proxy.serve.relay.queues import Queue
from proxy.serve.relay.results import COMPLETED, PAUSED, WANTS_ADVICE, Broken, Refused, Result
from proxy.serve.relay.shortcut import Shortcut

_EVENT_STARTS = (b"event:", b"data:", b":")
_COUNTED_EVERY = 256 * 1024  # bytes of an answer
_BLOCKS_AT_ONCE = 200  # of an unstreamed answer: a few milliseconds of work
_TOO_LARGE = "sent more in one piece than Seamline will hold"


class Leg:
    """Takes one upstream response, inside its connection's own callbacks."""

    connection: Connection | None = None
    status = 0
    request_id = ""
    is_committed = is_too_large = False
    limited_model: str | None = None  # set if the answer tells of the provider's own limit on that model
    spot: tuple[Queue, Waiter] | None = None  # set if that limit has a queue
    _inflater: Inflater | None = None
    _shortcut: Shortcut | None = None
    _backlog: Iterator[bytes] | None = None  # the events of a whole answer that are yet to be delivered
    _is_events = False
    _peeks = False  # the commit waits for the first event, in case that is an error
    _uncounted, _is_counted = 0, False
    _moved = _withheld_since = 0.0

    def __init__(
        self,
        context: Context,
        target: Target,
        client: ClientStream,
        decoder: Decoder,
        joiner: Joiner | None,
        *,
        delays_commit: bool,
        streams: bool = False,
    ) -> None:
        """With no joiner the answer is not a message, and is passed on whole.

        `delays_commit`: wait for the first content, so that an early error can still fail over.
        `streams`: the client asked for a stream, which decides the form of an answer that is reframed.
        """
        self.context, self.target, self.provider, self.client = context, target, target.provider, client
        self._decoder, self.joiner, self._delays_commit, self._streams = decoder, joiner, delays_commit, streams
        self._limit = context.table.largest_event
        self.headers: Headers = []
        self._waiting = bytearray()  # a body that is not a stream, or the events before the commit

    def on_connection(self, connection: Connection) -> None:
        self.connection, self._moved = connection, 0.0
        if self.client.reply is not None:
            self.client.reply.connection.follow(connection)

    def on_head(self, status: int, headers: Headers, named: dict[bytes, bytes]) -> None:
        request_id = named.get(b"request-id") or named.get(b"x-request-id") or named.get(b"x-amzn-requestid") or b""
        self.status, self.request_id = status, request_id[:100].decode("latin-1")
        if status == 200 and self.limited_model is not None and not named.keys().isdisjoint(LIMIT_HEADERS):
            self.hear_limits(named)
        self.receive_head(headers, named)

    def hear_limits(self, named: dict[bytes, bytes]) -> None:
        self.context.services.queues.show_headroom(self.provider.name, self.limited_model or "", named)
        if self.spot is not None:
            self.spot[0].hear(self.spot[1], named)

    def on_data(self, data: bytes, is_last: bool) -> Shortcut | None:
        bypass = self.receive(data, is_last)
        self._uncounted += len(data)
        if self._uncounted > _COUNTED_EVERY:
            self._uncounted, self._is_counted = 0, True
            if not self.context.hold_answer((held := self._held) + self.client.unsent) and held > _COUNTED_EVERY:
                raise ApiError(529, "Seamline holds too many answers that have not been read. Try again shortly.")
        return bypass

    def let_go(self) -> None:
        """The connection is no longer this leg's."""
        self.settle()
        if self.client.reply is not None:
            self.client.reply.connection.follow(None)

    @property
    def _held(self) -> int:
        """Bytes of the answer that are in memory here."""
        collected = len(self.client.kept or b"") if self.client.form is Form.MESSAGE else 0
        return len(self._waiting) + collected + (self.joiner.held if self.joiner else 0)

    def receive_head(self, headers: Headers, named: dict[bytes, bytes]) -> None:
        if (encoding := named.get(b"content-encoding", b"identity").lower()) != b"identity":
            if encoding not in ENCODINGS:
                raise UpstreamError("cut", "answered in a Content-Encoding that was not asked for")
            self._inflater = Inflater()
            headers = [header for header in headers if header[0] != b"content-encoding"]
        self.headers = headers
        if self.status == 200 and self.joiner is not None:
            self._is_events = self._decoder.is_stream(named.get(b"content-type", b"").lower())
        if self._is_events and not self._delays_commit:
            self._peeks = self._decoder.refuses_in_stream
            if not self._peeks:
                self._commit()

    def receive(self, data: bytes, is_last: bool) -> Shortcut | None:
        joiner, connection = self.joiner, self.connection
        self.settle()
        try:
            if self._inflater is not None:
                data = self._inflate(self._inflater, data)
            if not self._is_events or joiner is None or connection is None:
                self._wait(data)
                return None
            # The last write waits for the end of the response, which then shares its packet.
            self._deliver(joiner, self._decoder.feed(data), flush=not is_last)
        except EventTooLargeError:
            self.is_too_large = True
            raise UpstreamError("cut", _TOO_LARGE) from None
        except zlib.error:
            raise UpstreamError("cut", "sent a compressed answer that is damaged") from None
        if is_last:
            return None
        if joiner.error is not None:
            connection.abort()
        elif self.is_committed and joiner.passes_deltas and self._inflater is None:
            self._shortcut = self._shortcut or Shortcut.offer(connection, self.client, self._decoder, joiner.spend)
            return self._shortcut
        return None

    def tick(self, now: float) -> None:
        joiner, connection, settings = self.joiner, self.connection, self.context.table.server
        if connection is None:
            return
        if self._is_counted:
            self.context.hold_answer(self._held + self.client.unsent)
        if self.settle() | connection.has_moved() or not self._moved:
            self._moved = now
        elif now - self._moved > (patience := settings.upstream_timeout_seconds):
            connection.abort(UpstreamError("timeout", f"sent nothing for {patience:g} s"))
        elif self._is_events and joiner and joiner.is_ended:
            connection.abort()  # the message is whole, and the upstream will not end its response
        if not self.is_committed and (self._peeks or (self._streams and self._decoder.is_writing)):
            # Nothing can be passed on yet, and a load balancer would cut a client that got no ping.
            self._withheld_since = self._withheld_since or now
            if now - self._withheld_since >= settings.ping_seconds:
                self._commit()
                self.client.write(bytes(self._waiting))
                self._waiting.clear()

    def settle(self) -> bool:
        """Bring the answer's size, and the copy that is kept of it, up to date. False if they were."""
        if self._shortcut is None or not self._shortcut.settle():
            return False
        if self.client.reply is not None:
            self.client.reply.wrote = True
        return True

    def result(self, problem: UpstreamError | None) -> Result | None:
        """Once the response is over, whole or with that problem. `None`: give the loop its turn, and ask again."""
        self.settle()
        try:
            if self._backlog is not None and self.joiner is not None:
                return self._deliver_backlog(self.joiner, self._backlog)
            if self._is_events and self.joiner is not None:
                return self._stream_ending(self.joiner, problem)
            return Broken.by(self.provider.name, problem) if problem else self._whole_answer()
        except EventTooLargeError:
            self.is_too_large = True
            return Broken.by(self.provider.name, UpstreamError("cut", _TOO_LARGE))

    def _inflate(self, inflater: Inflater, data: bytes) -> bytes:
        inflated = bytearray()
        for piece in inflater.feed(data):
            inflated += piece
            if len(inflated) > self._limit:
                raise EventTooLargeError
        return bytes(inflated)

    def _wait(self, data: bytes) -> None:
        self._waiting += data
        if len(self._waiting) > self._limit:
            raise EventTooLargeError

    def _deliver(self, joiner: Joiner, events: bytes, *, flush: bool) -> None:
        events = joiner.feed(events, compiled.pump.skip_deltas if compiled.pump else None)
        if not self.is_committed:
            if not joiner.has_content and not (self._peeks and events):
                self._wait(events)
                return
            self._commit()
            events = b"".join((self._waiting, events))
            self._waiting.clear()
        if flush and joiner.is_ended and not joiner.is_held and self.client.reply and (ticket := self.context.ticket):
            ticket.end_stream()
        self.client.write(events, flush=flush)

    def _commit(self) -> None:
        self.is_committed, self._peeks = True, False
        streams = self._streams if self._decoder.reframes else self._is_events
        self.client.commit(self._client_headers(streams=streams), Form.EVENTS if streams else Form.MESSAGE)
        self.headers = []

    def _client_headers(self, *, streams: bool) -> Headers:
        headers = self._decoder.headers(self.headers)
        if not self._decoder.reframes:
            return headers
        return [*(EVENT_STREAM if streams else JSON), *(header for header in headers if header[0] != b"content-type")]

    def _stream_ending(self, joiner: Joiner, problem: UpstreamError | None) -> Result:
        if not joiner.is_ended and (owed := self._decoder.end()):
            self._deliver(joiner, owed, flush=False)
        if self._peeks and joiner.error is None:
            self._commit()
        if joiner.error is not None:
            event = self.provider.mask(joiner.error)
            body = next_event(event, 0)[1]
            return Refused(self.provider.name, read_error(body).status, JSON, body, "error-event", event)
        if not joiner.is_ended:
            return self._cut(problem)
        if joiner.is_held:
            return WANTS_ADVICE if joiner.blocks.asked else PAUSED
        if leftover := joiner.leftover():
            self.client.write(leftover, flush=False)
        return COMPLETED

    def _cut(self, problem: UpstreamError | None = None) -> Broken:
        return Broken.by(self.provider.name, problem or UpstreamError("cut", "ended its answer before it was complete"))

    def _whole_answer(self) -> Result | None:
        status, body = self.status, bytes(self._waiting)
        self._waiting.clear()
        if status != 200:
            status, body = self._decoder.error(status, self.headers, self.provider.mask(body))
        else:
            body = self._decoder.document(body)
        if status != 200:
            headers = [(name, self.provider.mask(value)) for name, value in self._client_headers(streams=False)]
            return Refused(self.provider.name, status, headers, body)
        document = read_object(body)
        if self.joiner is not None and (events := self._as_events(body, document)) is not None:
            self._backlog = events
            return self._deliver_backlog(self.joiner, events)
        if document is None and (self._decoder.reframes or body.lstrip()[:1] in (b"", b"{")):
            return self._cut()  # half of a document
        if document is not None and document.get("type") == "error" and self._delays_commit:
            return Refused(self.provider.name, read_error(body).status, JSON, self.provider.mask(body), "error-event")
        if self.client.state is not State.WAITING:
            return self._cut()
        if self._decoder.estimated:
            self.context.record.reasons.append(ESTIMATED)
            self.client.reasons = [*self.client.reasons, ESTIMATED]
        self.client.send(200, self._client_headers(streams=False), self.provider.mask(body))
        return COMPLETED

    def _deliver_backlog(self, joiner: Joiner, backlog: Iterator[bytes]) -> Result | None:
        some = list(islice(backlog, _BLOCKS_AT_ONCE))
        self._deliver(joiner, b"".join(some), flush=False)
        return None if len(some) == _BLOCKS_AT_ONCE else self._stream_ending(joiner, None)

    def _as_events(self, body: bytes, document: dict[str, object] | None) -> Iterator[bytes] | None:
        if document is None and body.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(_EVENT_STARTS):
            self._is_events = True  # a stream under another content type
            return iter((body,))
        if document is None or not is_message(document):
            return None
        self.client.whole = body if self.client.state is State.WAITING else None
        return message_events(document)
