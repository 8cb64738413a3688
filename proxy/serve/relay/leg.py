"""One upstream response to a Messages request becomes the client's events. This is the hot path."""

import zlib

from proxy.messages.errors import read_error
from proxy.messages.stream.joiner import Joiner
from proxy.messages.stream.message import is_message, message_events
from proxy.messages.wire.headers import EVENT_STREAM, JSON, Headers
from proxy.messages.wire.inflate import ENCODINGS, Inflater
from proxy.messages.wire.sse import EventTooLargeError, next_event
from proxy.messages.wire.text import read_object
from proxy.net.upstream import UpstreamError
from proxy.routing.providers.base import Decoder, Provider
from proxy.routing.translate.formats import ESTIMATED
from proxy.serve.exchange import Exchange
from proxy.serve.relay.client import ClientStream, Form, State
from proxy.serve.relay.results import COMPLETED, PAUSED, WANTS_ADVICE, Broken, Refused, Result
from proxy.serve.relay.send import Receiver
from proxy.serve.relay.shortcut import Shortcut

_EVENT_STARTS = (b"event:", b"data:", b":")
_TOO_LARGE = "sent more in one piece than Seamline will hold"


class Leg(Receiver):
    def __init__(
        self,
        exchange: Exchange,
        provider: Provider,
        client: ClientStream,
        decoder: Decoder,
        joiner: Joiner | None,
        *,
        holds: bool,
        streams: bool = False,
    ) -> None:
        """With no joiner the answer is not a message, and is passed on whole.

        `holds`: commit only at the first content, so that an error before it can still be acted on.
        `streams`: the client asked for a stream, which decides the form of an answer that is reframed.
        """
        super().__init__(exchange, provider, client)
        self._decoder, self.joiner, self._holds, self._streams = decoder, joiner, holds, streams
        self._limit = exchange.table.largest_event
        self._headers: Headers = []
        self._inflater: Inflater | None = None
        self._shortcut: Shortcut | None = None
        self._waiting = bytearray()  # a body that is not a stream, or the events before the commit
        self._is_events = self.is_committed = self.is_too_large = False
        self._peeks = False  # the commit waits a moment for the first event, in case that is a 400

    @property
    def held(self) -> int:
        collected = len(self.client.kept or b"") if self.client.form is Form.MESSAGE else 0
        return len(self._waiting) + collected + (self.joiner.held if self.joiner else 0)

    def receive_head(self, headers: Headers, named: dict[bytes, bytes]) -> None:
        if (encoding := named.get(b"content-encoding", b"identity").lower()) != b"identity":
            if encoding not in ENCODINGS:
                raise UpstreamError("cut", "answered in a Content-Encoding that was not asked for")
            self._inflater = Inflater()
            headers = [header for header in headers if header[0] != b"content-encoding"]
        self._headers = headers
        if self.status == 200 and self.joiner is not None:
            self._is_events = self._decoder.is_stream(named.get(b"content-type", b"").lower())
        if self._is_events and not self._holds:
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
        if self.settle():
            self._moved = now
        super().tick(now)
        joiner, connection = self.joiner, self.connection
        if self._peeks and now - self._moved > 0:
            self._commit()
        if self._is_events and joiner and joiner.is_ended and connection and now - self._moved > 0:
            connection.abort()  # the message is whole, and the upstream will not end its response

    def settle(self) -> bool:
        """Bring the answer's size, and the copy that is kept of it, up to date. False if they were."""
        if self._shortcut is None or not self._shortcut.settle():
            return False
        self.exchange.reply.wrote = True
        return True

    def result(self, problem: UpstreamError | None) -> Result:
        self.settle()
        try:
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
        events = joiner.feed(events)
        if not self.is_committed:
            if not joiner.has_content and not (self._peeks and events):
                self._wait(events)
                return
            self._commit()
            events = b"".join((self._waiting, events))
            self._waiting.clear()
        self.client.write(events, flush=flush)

    def _commit(self) -> None:
        self.is_committed, self._peeks = True, False
        streams = self._streams if self._decoder.reframes else self._is_events
        self.client.commit(self._client_headers(streams=streams), Form.EVENTS if streams else Form.MESSAGE)
        self._headers = []

    def _client_headers(self, *, streams: bool) -> Headers:
        headers = self._decoder.headers(self._headers)
        if not self._decoder.reframes:
            return headers
        return [*(EVENT_STREAM if streams else JSON), *(header for header in headers if header[0] != b"content-type")]

    def _stream_ending(self, joiner: Joiner, problem: UpstreamError | None) -> Result:
        if not joiner.is_ended and (owed := self._decoder.end()):
            self._deliver(joiner, owed, flush=False)
        if self._peeks and (joiner.error is None or read_error(next_event(joiner.error, 0)[1]).status != 400):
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

    def _whole_answer(self) -> Result:
        status, body = self.status, bytes(self._waiting)
        self._waiting.clear()
        if status != 200:
            status, body = self._decoder.error(status, self._headers, self.provider.mask(body))
        else:
            body = self._decoder.document(body)
        if status != 200:
            headers = [(name, self.provider.mask(value)) for name, value in self._client_headers(streams=False)]
            return Refused(self.provider.name, status, headers, body)
        document = read_object(body)
        if self.joiner is not None and (events := self._as_events(body, document)) is not None:
            self._deliver(self.joiner, events, flush=False)
            return self._stream_ending(self.joiner, None)
        if document is None and (self._decoder.reframes or body.lstrip()[:1] in (b"", b"{")):
            return self._cut()  # half of a document
        if document is not None and document.get("type") == "error" and self._holds:
            return Refused(self.provider.name, read_error(body).status, JSON, self.provider.mask(body), "error-event")
        if self.client.state is not State.WAITING:
            return self._cut()
        if self._decoder.estimated:
            self.exchange.record.reasons.append(ESTIMATED)
            self.client.reasons = [*self.client.reasons, ESTIMATED]
        self.client.send(200, self._client_headers(streams=False), self.provider.mask(body))
        return COMPLETED

    def _as_events(self, body: bytes, document: dict[str, object] | None) -> bytes | None:
        if document is None and body.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(_EVENT_STARTS):
            self._is_events = True  # a stream under another content type
            return body
        if document is None or not is_message(document):
            return None
        self.client.whole = body if self.client.state is State.WAITING else None
        return b"".join(message_events(document))
