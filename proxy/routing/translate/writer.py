"""Writes a translated answer as Anthropic events. Blocks open lazily, one at a time."""

import secrets
from collections.abc import Callable, Mapping, Sequence

from proxy.messages import signatures
from proxy.messages.stream.message import MESSAGE_STOP, Json, as_object, block_events
from proxy.messages.wire.headers import Headers
from proxy.messages.wire.splice import encode
from proxy.messages.wire.sse import SOLE_EVENT, EventBuffer, EventTooLargeError, each_data, encode_event, frame
from proxy.messages.wire.text import read_object
from proxy.routing.providers.base import Decoder
from proxy.routing.translate.chunks import ends_in_half, payload_of, read_chunk, read_sound_chunk, rejoin
from proxy.routing.translate.failures import translate_error
from proxy.routing.translate.parts import shorten
from proxy.routing.translate.stops import Stops
from proxy.routing.translate.usage import translate_usage

_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b_delta","%b":%b}}\n\n'
)
_NO_USAGE = translate_usage({})
_KEPT_HEADERS = {
    b"retry-after": b"retry-after",
    b"retry-after-ms": b"retry-after-ms",
    b"x-should-retry": b"x-should-retry",
    b"x-request-id": b"request-id",
}


class Translator(Decoder):
    """The base of the response translators, which supply `continuation`, `on_event`, `on_document` and `on_end`."""

    reframes = True
    billing: Json
    note_refusal: Callable[[int, Headers, bytes], None]  # The provider sets this, to hear of each error.

    def __init__(
        self,
        provider: str,
        asked_model: str,
        long_names: Mapping[str, str],
        limit: int,
        *,
        stops: Sequence[str] = (),
        wants_thinking: bool = False,
        wants_no_answer: bool = False,
        writes_for_an_hour: bool = False,
    ) -> None:
        self.reasoning = signatures.Reasoning(provider)  # for the signature of the thinking block that is open
        self.billing = {}
        self.is_refusal = False
        self._asked_model, self._long_names, self._limit = asked_model, long_names, limit
        self._stops = Stops(stops) if stops else None
        self._wants_thinking, self._writes_for_an_hour = wants_thinking, writes_for_an_hour
        # Once this is set, the rest of the answer is read only for its usage.
        self._early_ending = "max_tokens" if wants_no_answer else ""
        self._buffer = EventBuffer(limit)
        self._out: list[bytes] = []
        self._index = 0
        self._open = b""
        self._plain_delta = b""  # the template of the open block's deltas, unless stop sequences must be looked for
        self._call_ids: set[str] = set()
        self._held_back = 0  # bytes that were kept until their block was whole
        self._unsent = 0  # characters of calls that are not yet whole, and of output after an early ending
        self._half = b""  # a chunk that ends inside a character, and waits for the next
        self._is_started = self._is_finished = False
        self._is_over = False  # the upstream has stopped, so a torn chunk means only that the stream was cut

    @property
    def withheld(self) -> int:
        return self._unsent + (len(self._stops.held) if self._stops else 0)

    @property
    def is_writing(self) -> bool:
        return bool(self._held_back or self.withheld)

    def continuation(self, payload: bytes) -> str | None:
        """The text of an event that is only more of the open block, as nearly all are. It changes nothing."""
        raise NotImplementedError

    def on_continuation(self, text: str) -> None:
        """The text that `continuation` gave is going out."""

    def on_event(self, event: Json) -> None:
        raise NotImplementedError

    def on_document(self, document: Json) -> None:
        """A whole answer that was not streamed."""
        raise NotImplementedError

    def on_end(self, *, terminated: bool) -> None:
        """The stream is over; `terminated` if it said `[DONE]`. Without a call to `finish` it counts as cut."""

    def decode_one_delta(self, data: bytes) -> bytes:
        if self._plain_delta and not self._buffer.torn and not self._half and (event := SOLE_EVENT.fullmatch(data)):
            text = self.continuation(event[1])
            return self._continue(text) if text else b""
        return b""

    def feed(self, data: bytes) -> bytes:
        for payload in each_data(self._buffer.feed(data), payload_of):
            if self._half and payload and self.continuation(payload) != "":
                (earlier, payload), self._half = rejoin(self._half, payload), b""
                self._on_odd_payload(earlier)
            if self._is_finished:
                break
            if self._plain_delta and (text := self.continuation(payload)):
                self._out.append(self._continue(text))
            else:
                self._on_payload(payload)
        return self._take()

    def end(self) -> bytes:
        self._is_over = True
        last = self.feed(b"\n\n")  # some servers leave out the final blank line
        if self._half:
            self._on_odd_payload(self._half)
        if not self._is_finished:
            self.on_end(terminated=False)
        if not self._is_finished and self._early_ending == "stop_sequence":
            self.finish(truncated=False)
        return last + self._take()

    def document(self, body: bytes) -> bytes:
        if (document := read_chunk(body)) is None:  # It may be a stream under another content type.
            return self.feed(body) + self.end()
        self.on_document(document)
        return self._take()

    def headers(self, headers: Headers) -> Headers:
        return [(_KEPT_HEADERS[name], value) for name, value in headers if name in _KEPT_HEADERS]

    def error(self, status: int, headers: Headers, body: bytes) -> tuple[int, bytes]:
        self.note_refusal(status, headers, body)
        error = translate_error(status if status >= 400 else 502, body)
        return error.status, error.body

    def note(self, answer: Json, usage: object) -> None:
        """Keep what a chunk or a response says about its price."""
        if (model := answer.get("model")) and isinstance(model, str):
            self.model = model
        if (tier := answer.get("service_tier")) and isinstance(tier, str):
            self.billing["service_tier"] = tier
        if usage and (reported := as_object(usage)):
            counts = translate_usage(reported, writes_for_an_hour=self._writes_for_an_hour)
            self.usage = self.usage if counts == _NO_USAGE else counts  # Some servers pad later chunks with zeros.
            if reported.get("cost") is not None:
                self.billing |= {"cost": reported["cost"], "is_byok": reported.get("is_byok")}

    def start(self) -> None:
        if self._is_started:
            return
        self._is_started = True
        # The id is fresh, because some servers repeat theirs and Claude Code merges messages that share one. The model
        # is the one that was asked for, because Claude Code drops the thinking of any other model when it resumes.
        message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "content": []}
        ending = {"stop_reason": None, "stop_sequence": None, "usage": _NO_USAGE}
        self._out.append(encode_event("message_start", message={**message, "model": self._asked_model, **ending}))

    def text(self, text: object) -> None:
        if not text or not isinstance(text, str):
            return
        if self._early_ending:
            self._unsent += len(text)
        elif self._stops is None:
            self._write(b"text", text)
        else:
            self._write_until_stop(self._stops, text, is_last=False)

    def thinking(self, text: str) -> None:
        """Empty text still opens a block, for a signature to ride on."""
        self._release_text()
        if self._early_ending:
            self._unsent += len(text)
        else:
            self._write(b"thinking", text)

    def hold_back(self, size: int) -> None:
        """Account for input that is kept until its block is whole."""
        self._held_back += size
        if self._held_back > self._limit:
            raise EventTooLargeError

    def call(self, call_id: object, name: str, arguments: str, signature: str = "") -> None:
        """A call goes out whole, since only then is it known whether its arguments are JSON."""
        if signature:
            self.thinking("")
            self.reasoning.call_signature = signature
        self.close_block()
        if self._early_ending:
            self._unsent += len(arguments)
            return
        legal = shorten(call_id, 64) if isinstance(call_id, str) and call_id else ""
        if not legal or legal in self._call_ids:
            legal = f"toolu_{secrets.token_hex(12)}"
        self._call_ids.add(legal)
        value = read_object(arguments.encode()) if arguments.strip() not in ("", "null") else {}
        # The client's own validation then tells the model what it wrote, and it can try again.
        value = {"invalid_arguments": arguments} if value is None else value
        block = {"type": "tool_use", "id": legal, "name": self._long_names.get(name, name), "input": value}
        self._out.append(block_events(self._index, block))
        self._index += 1

    def close_block(self) -> None:
        self._release_text()
        if self._open == b"thinking":
            signature = encode(signatures.mint_signature(self.reasoning))
            self._out.append(_DELTA % (self._index, b"signature", b"signature", signature))
            self.reasoning = signatures.Reasoning(self.reasoning.provider)
        if self._open:
            self._out.append(encode_event("content_block_stop", index=self._index))
            self._index += 1
            self._open = self._plain_delta = b""

    def finish(self, *, truncated: bool) -> None:
        self.start()
        self.close_block()
        natural = "tool_use" if self._call_ids else "refusal" if self.is_refusal else "end_turn"
        reason = self._early_ending or ("max_tokens" if truncated else natural)
        delta = {"stop_reason": reason, "stop_sequence": (self._stops and self._stops.found) or None}
        usage = self.usage or _NO_USAGE
        self._out += encode_event("message_delta", delta=delta, usage=usage), MESSAGE_STOP
        self._is_finished = True

    def fail(self, error: Json) -> None:
        if self._early_ending == "stop_sequence":  # the client has had all that it asked for
            self.finish(truncated=False)
            return
        self._out.append(frame("error", translate_error(None, error).body))
        self._is_finished, self._plain_delta = True, b""

    def fail_to_read(self, what: str = "of an unknown shape") -> None:
        """Skipping a chunk that cannot be read would leave a hole in an answer that looks whole."""
        self.fail({"message": f'The provider "{self.reasoning.provider}" sent a chunk that is {what}.'})

    def _continue(self, text: str) -> bytes:
        self.on_continuation(text)
        return self._plain_delta % encode(text)

    def _on_payload(self, payload: bytes) -> None:
        if (event := read_sound_chunk(payload)) is not None:
            self.on_event(event)
        elif (payload := payload.strip()) == b"[DONE]":
            self.on_end(terminated=True)
        elif ends_in_half(payload):
            self._half = payload
        elif payload:
            self._on_odd_payload(payload)

    def _on_odd_payload(self, payload: bytes) -> None:
        if (event := read_chunk(payload)) is not None:
            self.on_event(event)
        elif not self._is_over:
            self.fail_to_read("not a JSON object")

    def _release_text(self) -> None:
        if self._stops is not None and self._stops.held:
            self._write_until_stop(self._stops, "", is_last=True)

    def _write_until_stop(self, stops: Stops, text: str, *, is_last: bool) -> None:
        text = stops.feed(text, is_last=is_last)
        held, stops.held = stops.held, ""  # Held text is set aside, since opening the block would release it.
        if text:
            self._write(b"text", text)
        stops.held = held
        if stops.found:
            self._early_ending = "stop_sequence"
            self.close_block()

    def _write(self, kind: bytes, text: str) -> None:
        if self._open != kind:
            self.close_block()
            block = (
                {"type": "text", "text": ""}
                if kind == b"text"
                else {"type": "thinking", "thinking": "", "signature": ""}
            )
            self._out.append(encode_event("content_block_start", index=self._index, content_block=block))
            self._open = kind
            self._plain_delta = b"" if self._stops else _DELTA % (self._index, kind, kind, b"%b")
        if text:
            self._out.append(_DELTA % (self._index, kind, kind, encode(text)))

    def _take(self) -> bytes:
        out = b"".join(self._out)
        self._out.clear()
        return out
