"""Reads answers in the Chat Completions format."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from proxy.messages.stream.message import Json, as_list, as_object
from proxy.messages.wire.splice import encode
from proxy.messages.wire.text import read_object
from proxy.routing.translate.chat import REASONING_FIELDS
from proxy.routing.translate.failures import is_error
from proxy.routing.translate.writer import Translator

_FAILED = re.compile(
    r"^(?:error|network_error|abort|insufficient_system_resource)$|MALFORMED_FUNCTION_CALL", re.IGNORECASE
)


@dataclass(slots=True)
class _PartialCall:
    id: object
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    signature: str = ""


class _TextDelta(Struct, forbid_unknown_fields=True, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    role: str | None = None
    reasoning: None = None
    refusal: None = None
    tool_calls: None = None


class _TextChoice(Struct, gc=False):
    delta: _TextDelta
    finish_reason: None = None
    usage: None = None
    error: None = None


class _TextChunk(Struct, gc=False):
    """A chunk that is only more text or reasoning, as nearly all are. Decoding it as a struct saves 8% of a turn."""

    choices: tuple[_TextChoice]
    error: None = None
    usage: None = None
    x_groq: None = None


class _CallShape(Struct):
    function: Json | None = None


class _DeltaShape(Struct):
    content: str | list[Json] | None = None
    tool_calls: list[_CallShape] | None = None


class _ChoiceShape(Struct):
    delta: _DeltaShape | None = None


class _ChunkShape(Struct):
    """The places that hold output. What lies there under another type would be lost."""

    choices: list[_ChoiceShape] | None = None


_decode_text_chunk = msgspec.json.Decoder(_TextChunk).decode


class ChatTranslator(Translator):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._calls: list[_PartialCall] = []
        self._by_index: dict[str, _PartialCall] = {}
        self._finish_reason = ""
        self._has_output = False
        self._failure: Json | None = None  # it waits for the end of the stream, since the usage comes last

    def on_document(self, document: Json) -> None:
        for choice in map(as_object, as_list(document.get("choices"))):
            # Nothing of a failed answer goes out, so that another target can still be tried.
            choice["delta"] = {} if _failure_of(choice) else _as_delta(choice.get("message"))
        self.on_event(document)
        if document.get("choices") and not self._is_finished:
            self.on_end(terminated=True)

    def continuation(self, payload: bytes) -> str | None:
        try:
            delta = _decode_text_chunk(payload).choices[0].delta
        except (ValueError, RecursionError):
            return None
        if self._open == b"text":
            return None if delta.reasoning_content or self._calls else delta.content
        return None if delta.content or self.reasoning.field != "reasoning_content" else delta.reasoning_content

    def on_event(self, event: Json) -> None:
        choices = as_list(event.get("choices"))
        choice = as_object(choices[0]) if choices else {}
        # Groq and Kimi each have a place of their own for the usage.
        self.note(event, event.get("usage") or as_object(event.get("x_groq")).get("usage") or choice.get("usage"))
        if is_error(event):
            self.fail(event)
            return
        if not self._has_output and choice.get("finish_reason") and not _has_output(as_object(choice.get("delta"))):
            # Some servers stream a whole message as one chunk. After deltas, it only repeats them.
            choice["delta"] = _as_delta(choice.get("message")) or choice.get("delta")
        if not self._can_read(event, choice):
            self.fail_to_read()
            return
        self.start()
        if choice:
            self._failure = self._failure or _failure_of(choice)
            if self._failure is None:
                self._on_delta(as_object(choice.get("delta")))
                self._finish_reason = str(choice.get("finish_reason") or self._finish_reason)

    def on_end(self, *, terminated: bool) -> None:
        if self._failure is not None:
            self.fail(self._failure)
        elif terminated or self._finish_reason:
            self._send_calls(only_whole=False)
            self.is_refusal |= self._finish_reason == "content_filter"
            self.finish(truncated=self._finish_reason == "length")

    def _can_read(self, event: Json, choice: Json) -> bool:
        try:
            msgspec.convert(event, _ChunkShape)
        except msgspec.ValidationError:
            return False
        is_elsewhere = choice.get("text") or _has_output(as_object(choice.get("message")))
        return self._has_output or choice.get("delta") is not None or not is_elsewhere

    def _on_delta(self, delta: Json) -> None:
        self._has_output = self._has_output or _has_output(delta)
        for name in REASONING_FIELDS:
            if (thought := delta.get(name)) and isinstance(thought, str):
                self.thinking(thought)
                self.reasoning.field = name
                break
        else:
            thought = None
        for detail in map(as_object, as_list(delta.get("reasoning_details"))):
            self.thinking("" if thought else str(detail.get("text") or detail.get("summary") or ""))
            self._keep_detail(detail)
        if content := delta.get("content"):
            self._on_content(content)
        if refusal := delta.get("refusal"):
            self.is_refusal = True
            self.text(refusal)
        for part in as_list(delta.get("tool_calls")):
            self._on_call(as_object(part))

    def _on_content(self, content: Any) -> None:
        if self._calls:
            self._send_calls(only_whole=True)
        self.text(content)
        for part in map(as_object, as_list(content)):  # Mistral sends typed parts
            self.text(part.get("text"))
            for thought in map(as_object, as_list(part.get("thinking"))):
                self.thinking(str(thought.get("text") or ""))

    def _keep_detail(self, detail: Json) -> None:
        """OpenRouter wants its reasoning details back as whole items, and streams them in pieces."""
        self.hold_back(len(encode(detail)))
        details = self.reasoning.payload = self.reasoning.payload or []
        last = details[-1] if details else None
        if last is None or "data" in detail or any(last.get(key) != detail.get(key) for key in ("type", "index")):
            details.append(detail)
            return
        for key, value in detail.items():
            if value:
                last[key] = f"{last.get(key) or ''}{value}" if key in ("text", "summary") else value

    def _on_call(self, part: Json) -> None:
        function, call_id = as_object(part.get("function")), part.get("id")
        call = self._by_index.get(str(part.get("index")))
        # Some servers give every call the same index, or none, and only the id tells them apart.
        if call is None or (call_id and call.id and call_id != call.id and function.get("name")):
            self._send_calls(only_whole=True)
            call = self._by_index[str(part.get("index"))] = _PartialCall(call_id)
            self._calls.append(call)
        call.id = call.id or call_id
        call.name = call.name or str(function.get("name") or "")
        signature = as_object(as_object(part.get("extra_content")).get("google")).get("thought_signature")
        if signature and isinstance(signature, str):
            call.signature = signature
            self.hold_back(len(signature))
        if arguments := function.get("arguments"):
            call.arguments.append(arguments if isinstance(arguments, str) else encode(arguments).decode())
            self._unsent += len(call.arguments[-1])
        self.hold_back(len(call.arguments[-1]) if arguments else 64)

    def _send_calls(self, *, only_whole: bool) -> None:
        while self._calls:
            call = self._calls[0]
            arguments = "".join(call.arguments)
            if only_whole and (not call.name or read_object(arguments.encode()) is None):
                return
            self._unsent -= len(arguments)
            self.call(call.id, call.name or "unknown", arguments, call.signature)
            del self._calls[0]


def _has_output(delta: Json) -> bool:
    return any(map(delta.get, ("content", "tool_calls", "refusal")))


def _as_delta(message: object) -> Json:
    delta = as_object(message)
    for index, call in enumerate(as_list(delta.get("tool_calls"))):
        as_object(call)["index"] = index
    return delta


def _failure_of(choice: Json) -> Json | None:
    """Some hosts report a failure only as the reason why a 200 finished."""
    reason = choice.get("finish_reason")
    if not isinstance(reason, str) or not _FAILED.search(reason):
        return None
    message = f"The provider failed before its answer was complete: {reason[:100]}."
    return {"error": choice.get("error") or {"message": message, "code": reason}}
