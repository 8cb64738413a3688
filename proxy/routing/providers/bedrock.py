"""Amazon Bedrock's InvokeModel: the model is in the path, the betas are in the body, and events come in frames."""

import base64
import re

import msgspec

from proxy.messages.errors import ApiError
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs.healing import Lessons
from proxy.messages.stream.message import as_object
from proxy.messages.wire import sse
from proxy.messages.wire.eventstream import FrameReader
from proxy.messages.wire.headers import Caller
from proxy.messages.wire.splice import Buffer, encode
from proxy.messages.wire.text import read_object
from proxy.routing.providers.base import Order, Outbound
from proxy.routing.providers.cloud import Cloud, CloudDecoder, CountDecoder
from proxy.routing.providers.cloud_errors import cloud_error
from proxy.routing.providers.model_ids import path_segment, without_geography

# This is Bedrock's name for API version 2023-06-01. Its newer version is only stricter, and older models refuse it.
_VERSION = b'"bedrock-2023-05-31"'
_DELTA = b'{"type":"content_block_delta"'
_EVENT_NAME = re.compile(r"[\w.-]+", re.ASCII)


class _Chunk(msgspec.Struct, gc=False):
    data: bytes = msgspec.field(name="bytes")


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class Frames(CloudDecoder):
    """One answer's frames, as the events that they hold."""

    reframes = refuses_in_stream = True

    def __init__(self, provider: str, limit: int, cloud: Cloud | None = None) -> None:
        super().__init__(cloud)
        self._provider, self._reader = provider, FrameReader(limit)
        self._has_failed = False

    def is_stream(self, content_type: bytes) -> bool:
        return content_type.startswith(b"application/vnd.amazon.eventstream")

    def feed(self, data: bytes) -> bytes:
        if self._has_failed:
            return b""
        events = []
        try:
            for headers, payload in self._reader.feed(data):
                if headers.get(":event-type") == "chunk":
                    events.append(self._event(_decode_chunk(payload).data))
                elif headers.get(":message-type") in ("exception", "error"):
                    name = headers.get(":exception-type") or headers.get(":error-code", "")
                    words = payload or headers.get(":error-message", "").encode()
                    return self._fail(events, cloud_error(502, words, name, self._model_advice))
            damage = self._reader.damage
        except (ValueError, RecursionError):
            damage = "a frame that holds no event"
        if damage:
            return self._fail(events, ApiError(502, f'The provider "{self._provider}" sent {damage}.'))
        return b"".join(events)

    def decode_one_delta(self, data: bytes) -> bytes:
        frame = self._reader.peek(data)
        if frame is None or self._has_failed or frame[0].get(":event-type") != "chunk":
            return b""
        try:
            data = _decode_chunk(frame[1]).data
        except (ValueError, RecursionError):
            return b""
        return self._event(data) if data.startswith(_DELTA) else b""

    def _fail(self, events: list[bytes], error: ApiError) -> bytes:
        self._has_failed = True
        return b"".join(events) + sse.frame("error", error.body)

    def _event(self, data: bytes) -> bytes:
        # In JSON a line break is only spacing, but it would end the event.
        data = data.replace(b"\n", b" ").replace(b"\r", b" ")
        if data.startswith(_DELTA):
            return b"event: content_block_delta\ndata: %b\n\n" % data
        if (event := read_object(data)) is None:
            raise ValueError
        name = event.get("type")
        return sse.frame(name, data) if isinstance(name, str) and _EVENT_NAME.fullmatch(name) else b""


class Bedrock(Cloud):
    key_style = "bearer"
    replaced_headers = frozenset((b"anthropic-version", b"accept"))

    def adapt(self, draft: Draft, lessons: Lessons) -> list[str]:
        """Gather the betas first: a client that knows it is talking to Bedrock may have put some in the body."""
        if raw := draft.member("anthropic_beta"):
            try:
                draft.betas = tuple(dict.fromkeys((*draft.betas, *msgspec.json.decode(raw, type=list[str]))))
            except ValueError:
                raise ApiError(400, "anthropic_beta: must be a list of strings.") from None
        return super().adapt(draft, lessons)

    def wrap(self, order: Order) -> Outbound:
        draft = order.draft.copy() if order.counts_tokens else self.with_profile(order)
        betas = encode(draft.betas) if draft.betas else None
        for key, value in ("model", None), ("stream", None), ("anthropic_version", _VERSION), ("anthropic_beta", betas):
            draft.set_member(key, value)
        if order.counts_tokens:
            path = f"/model/{path_segment(without_geography(order.model), ':')}/count-tokens"
            return Outbound(path, _counted_body(draft), (), "spliced", CountDecoder(self, order.draft))
        action = "invoke-with-response-stream" if draft.envelope.stream else "invoke"
        path = f"/model/{path_segment(order.model, ':')}/{action}"
        return Outbound(path, draft.render(), (), "spliced", Frames(self.name, order.limit, self))

    def client_lines(self, caller: Caller, request: Outbound) -> bytes:
        return super().client_lines(caller, request) + b"accept: application/json\r\n"


def _counted_body(draft: Draft) -> list[Buffer]:
    """Wrap a request for counting. It must be one that could be sent, with `max_tokens` above any thinking budget."""
    budget = as_object(read_object(draft.member("thinking"))).get("budget_tokens")
    draft.set_member("max_tokens", b"%d" % max(budget + 1 if isinstance(budget, int) else 0, 1024))
    return [b'{"input":{"invokeModel":{"body":"', base64.b64encode(b"".join(draft.render())), b'"}}}']
