"""Writes a translated answer as Anthropic events. Blocks open lazily, one at a time."""

import re
import secrets
from collections.abc import Mapping

from proxy import marks
from proxy.errors import ApiError
from proxy.stream.message import MESSAGE_STOP, Json, as_object, block_events
from proxy.translate.conversation import shorten
from proxy.wire.splice import encode
from proxy.wire.sse import EventBuffer, EventTooLargeError, each_data, encode_event, frame
from proxy.wire.text import read_object

_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b_delta","%b":%b}}\n\n'
)
_OVERFLOW = re.compile(
    r"context[_ ]length[_ ]exceeded|maximum context length|exceeds? the (?:available )?context (?:window|size)"
    r"|exceed_context_size|reduce the length of the messages|prompt is too long",
    re.IGNORECASE,
)
_STREAM_ERROR_STATUSES = {"rate_limit_exceeded": 429, "invalid_request_error": 400, "server_is_overloaded": 529}


def translate_error(status: int | None, body: Json | bytes) -> ApiError:
    """`status` is `None` for an error inside a stream."""
    document = body if isinstance(body, dict) else read_object(body) or {"error": body[:2000].decode(errors="replace")}
    error = as_object(document.get("error")) or document
    message = str(
        error.get("message") or document.get("error") or error.get("detail") or "The provider gave no reason."
    )
    if (status is None or status in (400, 413, 422)) and _OVERFLOW.search(
        f"{error.get('code')} {error.get('type')} {message}"
    ):
        # Claude Code compacts when it reads these words, and only then.
        return ApiError(status or 400, f"prompt is too long: {message}")
    for hint in (error.get("status_code"), error.get("code"), error.get("type")):
        if status is None:
            status = hint if isinstance(hint, int) and 400 <= hint < 600 else _STREAM_ERROR_STATUSES.get(str(hint))
    return ApiError(status or 500, message)


def count(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0


def translate_usage(prompt: object, completion: object, details: Json) -> Json:
    """Their prompt count includes cached tokens; Anthropic's input count does not."""
    read, written = count(details.get("cached_tokens")), count(details.get("cache_write_tokens"))
    return {
        "input_tokens": max(count(prompt) - read - written, 0),
        "output_tokens": count(completion),
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
    }


class Translator:
    """The base of the response translators, which supply `on_event`, `on_document` and `on_end`."""

    def __init__(self, provider: str, model: str, long_names: Mapping[str, str], limit: int) -> None:
        self.reasoning = marks.Reasoning(provider)  # for the signature of the thinking block that is open
        self.usage = translate_usage(0, 0, {})
        self.is_refusal = False
        self._model, self._long_names, self._limit = model, long_names, limit
        self._buffer = EventBuffer(limit)
        self._out: list[bytes] = []
        self._index = 0
        self._open = b""
        self._call_ids: set[str] = set()
        self._held_back = 0
        self._is_started = self._is_finished = False

    def on_payload(self, payload: bytes) -> None:
        if event := read_object(payload):
            self.on_event(event)

    def on_event(self, event: Json) -> None:
        raise NotImplementedError

    def on_document(self, document: Json) -> None:
        """A whole answer that was not streamed."""
        raise NotImplementedError

    def on_end(self, *, terminated: bool) -> None:
        """The stream is over; `terminated` if it said `[DONE]`. Without a call to `finish` it counts as cut."""

    def feed(self, data: bytes) -> bytes:
        for payload in each_data(self._buffer.feed(data)):
            if self._is_finished:
                break
            if payload == b"[DONE]":
                self.on_end(terminated=True)
            elif payload:
                self.on_payload(payload)
        return self._take()

    def end(self) -> bytes:
        """What is still owed once the upstream has stopped sending."""
        last = self.feed(b"\n\n")  # some servers leave out the final blank line
        if not self._is_finished:
            self.on_end(terminated=False)
        return last + self._take()

    def feed_document(self, document: Json) -> bytes:
        self.on_document(document)
        return self._take()

    def start(self, model: object) -> None:
        if self._is_started:
            return
        self._is_started = True
        # A fresh id, because some servers repeat theirs and Claude Code merges messages that share one.
        message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "content": []}
        ending = {"stop_reason": None, "stop_sequence": None, "usage": translate_usage(0, 0, {})}
        name = model if isinstance(model, str) and model else self._model
        self._out.append(encode_event("message_start", message={**message, "model": name, **ending}))

    def text(self, text: object) -> None:
        if text and isinstance(text, str):
            self._write(b"text", text)

    def thinking(self, text: str) -> None:
        """Empty text still opens a block, for reasoning that is encrypted."""
        self._write(b"thinking", text)

    def hold_back(self, size: int) -> None:
        """Account for input that is kept until its block is whole."""
        self._held_back += size
        if self._held_back > self._limit:
            raise EventTooLargeError

    def call(self, call_id: object, name: str, arguments: str) -> None:
        """A call goes out whole, since only then is it known whether its arguments are JSON."""
        self.close_block()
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
        if self._open == b"thinking":
            signature = encode(marks.mint_signature(self.reasoning))
            self._out.append(_DELTA % (self._index, b"signature", b"signature", signature))
            self.reasoning = marks.Reasoning(self.reasoning.provider)
        if self._open:
            self._out.append(encode_event("content_block_stop", index=self._index))
            self._index += 1
            self._open = b""

    def finish(self, *, truncated: bool) -> None:
        self.start(None)
        self.close_block()
        natural = "tool_use" if self._call_ids else "refusal" if self.is_refusal else "end_turn"
        delta = {"stop_reason": "max_tokens" if truncated else natural, "stop_sequence": None}
        self._out += encode_event("message_delta", delta=delta, usage=self.usage), MESSAGE_STOP
        self._is_finished = True

    def fail(self, error: Json) -> None:
        self._out.append(frame("error", translate_error(None, error).body))
        self._is_finished = True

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
        if text:
            self._out.append(_DELTA % (self._index, kind, kind, encode(text)))

    def _take(self) -> bytes:
        out = b"".join(self._out)
        self._out.clear()
        return out
