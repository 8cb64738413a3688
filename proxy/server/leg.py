"""One upstream request, from its head to its end. Events are passed on inside the connection's own callbacks."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

from proxy.errors import read_error
from proxy.providers.base import Decoder, Provider
from proxy.server.exchange import Exchange, unreachable
from proxy.server.output import Output
from proxy.server.reply import JSON
from proxy.stream.joiner import Joiner
from proxy.stream.message import is_message, message_events
from proxy.upstream.connection import Connection, Headers, UpstreamError
from proxy.wire.inflate import ENCODINGS, Inflater
from proxy.wire.splice import Buffer
from proxy.wire.sse import EventTooLargeError, next_event
from proxy.wire.text import read_object

_EVENT_STREAM: Headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


@dataclass(slots=True)
class Answer:
    """A response that is not a whole message: an error, a token count, or what stands for a broken stream."""

    status: int
    headers: Headers
    body: bytes
    failure: str = ""  # connect, timeout, cut or error-event
    event: bytes = b""  # the `error` event as it came

    @property
    def is_upstreams_own(self) -> bool:
        return self.failure in ("", "error-event")


class Leg:
    __slots__ = (
        "_body",
        "_destination",
        "_exchange",
        "_headers",
        "_held",
        "_holds",
        "_inflater",
        "_is_events",
        "_joiner",
        "_limit",
        "_on_commit",
        "_output",
        "_request",
        "_translator",
        "_upstream_headers",
        "is_committed",
        "request_id",
        "status",
    )  # fmt: skip

    def __init__(
        self,
        exchange: Exchange,
        destination: Provider,
        joiner: Joiner | None,
        output: Output,
        translator: Decoder,
        on_commit: Callable[[Headers, bool], None],
        *,
        holds: bool,
        limit: int,
    ) -> None:
        """`holds`: commit only at the first content, so that an error before it can still be acted on.

        With no joiner, any response is returned as an `Answer`.
        """
        self._exchange, self._destination, self._joiner, self._output = exchange, destination, joiner, output
        self._translator, self._on_commit, self._holds, self._limit = translator, on_commit, holds, limit
        self._headers: Headers = []
        self._inflater: Inflater | None = None
        self._body = bytearray()
        self._held = bytearray()
        self._is_events = self.is_committed = False
        self.status = 0
        self.request_id = ""

    async def run(self, request: list[Buffer]) -> Answer | None:
        """`None` if a whole message went to the output. Empties `request` as soon as it cannot be needed again."""
        exchange = self._exchange
        self._request = request
        broken = None
        try:
            try:
                timeout = exchange.table.server.connect_timeout_seconds
                await exchange.runtime.pool.fetch(self._destination.url.origin, request, self, timeout)
            except UpstreamError as error:
                broken = error.with_traceback(None)
            if self._is_events:
                return self._stream_ending(broken)
            return self._failure(broken) if broken else self._whole_answer()
        except EventTooLargeError:
            return self._failure(UpstreamError("cut", "sent more in one piece than Seamline will hold"))
        except zlib.error:
            return self._failure(UpstreamError("cut", "sent a compressed answer that is damaged"))
        finally:
            exchange.use_connection(None)

    def on_connection(self, connection: Connection) -> None:
        self._exchange.use_connection(connection)

    def on_head(self, status: int, headers: Headers) -> None:
        self._request.clear()
        self.status, self._upstream_headers = status, headers
        named = dict(headers)
        self.request_id = (named.get(b"request-id") or named.get(b"x-request-id") or b"")[:100].decode("latin-1")
        if (encoding := named.get(b"content-encoding", b"identity").lower()) != b"identity":
            if encoding not in ENCODINGS:
                raise UpstreamError("cut", "answered in a Content-Encoding that was not asked for")
            self._inflater = Inflater()
            headers = [header for header in headers if header[0] != b"content-encoding"]
        self._headers = self._translator.headers(headers)
        is_stream = self._translator.is_stream(named.get(b"content-type", b"").lower())
        self._is_events = is_stream and status == 200 and self._joiner is not None
        if self._is_events and not self._holds:
            self._commit()

    def on_data(self, data: bytes, is_last: bool) -> None:
        if self._inflater is not None:
            data = self._inflate(self._inflater, data)
        joiner, connection = self._joiner, self._exchange.connection
        if not self._is_events or joiner is None or connection is None:
            self._body += data
            if len(self._body) > self._limit:
                raise EventTooLargeError
            return
        # The last write waits for the end of the response, which then shares its packet.
        self._deliver(joiner, self._translator.feed(data), flush=not is_last)
        if joiner.error is not None and not is_last:
            connection.abort()
        elif (
            self.is_committed
            and not is_last
            and joiner.passes_deltas
            and not (self._translator.reframes or self._inflater)
        ):
            self._output.offer_shortcut(connection)

    def _inflate(self, inflater: Inflater, data: bytes) -> bytes:
        inflated = bytearray()
        for piece in inflater.feed(data):
            inflated += piece
            if len(inflated) > self._limit:
                raise EventTooLargeError
        return bytes(inflated)

    def _deliver(self, joiner: Joiner, events: bytes, *, flush: bool) -> None:
        events = joiner.feed(events)
        if not self.is_committed:
            self._held += events
            if len(self._held) > self._limit and not joiner.has_content:
                raise EventTooLargeError
            if not joiner.has_content:
                return
            self._commit()
            events = bytes(self._held)
            self._held.clear()
        self._output.write(events, flush=flush)

    def _commit(self) -> None:
        self.is_committed = True
        headers, self._headers = self._headers, []
        self._on_commit(headers, self._is_events)

    def _stream_ending(self, broken: UpstreamError | None) -> Answer | None:
        joiner = self._joiner
        assert joiner is not None
        if not joiner.is_ended:
            self._deliver(joiner, self._translator.end(), flush=False)
        if joiner.error is not None:
            event = self._destination.mask(joiner.error)
            body = next_event(event, 0)[1]
            return Answer(read_error(body).status, JSON, body, "error-event", event)
        if not joiner.is_ended:
            return self._failure(broken or UpstreamError("cut", "ended its answer before it was complete"))
        if leftover := joiner.leftover():
            self._output.write(leftover, flush=False)
        return None

    def _whole_answer(self) -> Answer | None:
        body, joiner, translator = bytes(self._body), self._joiner, self._translator
        self._body.clear()
        if self.status != 200:
            return self._error(body)
        if joiner is None:
            return Answer(200, self._headers, body)
        body = translator.document(body)
        document = read_object(body)
        if document is None and (translator.reframes or body.lstrip().startswith((b"event:", b"data:", b":"))):
            self._is_events = True  # a stream under another content type
            events = body
        elif document is not None and is_message(document):
            self._output.original = None if self._output.is_open else body
            events = b"".join(message_events(document))
        elif document is not None and document.get("type") == "error" and self._holds:
            return Answer(read_error(body).status, JSON, self._destination.mask(body), "error-event")
        else:
            return Answer(200, self._headers, self._destination.mask(body))
        self._deliver(joiner, events, flush=False)
        return self._stream_ending(None)

    def _error(self, body: bytes) -> Answer:
        headers = [(name, self._destination.mask(value)) for name, value in self._headers]
        body = self._destination.mask(body)
        status, body = self._translator.error(self.status, self._upstream_headers, body)
        return Answer(status, [*JSON, *headers] if self._translator.reframes else headers, body)

    def _failure(self, broken: UpstreamError) -> Answer:
        error = unreachable(self._destination.name, broken)
        return Answer(error.status, JSON, error.body, broken.cause)


def translated_message_headers(headers: Headers, *, streams: bool) -> Headers:
    return [*(_EVENT_STREAM if streams else JSON), *headers]
