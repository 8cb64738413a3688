"""Reads answers in the Responses format."""

from typing import Any

import msgspec
from msgspec import Struct

from proxy.messages.stream.message import Json, as_list, as_object
from proxy.routing.translate.responses import FINAL_ANSWER
from proxy.routing.translate.writer import Translator, translate_usage

_TEXT_DELTA = "response.output_text.delta"
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


class _Delta(Struct, gc=False):
    type: str
    delta: str
    error: None = None


_decode_delta = msgspec.json.Decoder(_Delta).decode


class ResponsesTranslator(Translator):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # The kinds of unfinished item whose text came in deltas. Some servers finish all items at the very end.
        self._streamed: set[str] = set()
        self._phase = ""  # of the current message, until its text begins

    def continuation(self, payload: bytes) -> str | None:
        try:
            event = _decode_delta(payload)
        except (ValueError, RecursionError):
            return None
        if self._open == b"text":
            continues = event.type == _TEXT_DELTA and "message" in self._streamed and not self._phase
        else:
            continues = event.type in _REASONING_DELTAS and "reasoning" in self._streamed
        return event.delta if continues else None

    def on_document(self, document: Json) -> None:
        self._note(document)
        if document.get("error") or document.get("status") == "failed":
            self.fail(document)
        elif isinstance(document.get("output"), list):
            self.start()
            for item in document["output"]:
                self._on_item(as_object(item))
            self._on_ending(document)

    def on_event(self, event: Json) -> None:
        kind, response = event.get("type"), as_object(event.get("response"))
        self._note(response)
        if kind in ("error", "response.failed") or event.get("error"):
            self.fail(response or event)
            return
        self.start()
        if kind in (_TEXT_DELTA, "response.refusal.delta"):
            self._streamed.add("message")
            self.is_refusal |= kind != _TEXT_DELTA
            self._say(event.get("delta"))
        elif kind in _REASONING_DELTAS:
            if "reasoning" not in self._streamed:
                self.close_block()
            self._streamed.add("reasoning")
            self.thinking(str(event.get("delta") or ""))
        elif kind == "response.reasoning_summary_part.added":
            if event.get("summary_index") and "reasoning" in self._streamed:
                self.thinking("\n\n")
        elif kind == "response.output_item.added":
            self._phase = str(as_object(event.get("item")).get("phase") or "")
        elif kind == "response.output_item.done":
            self._on_item(as_object(event.get("item")))
        elif kind in ("response.completed", "response.incomplete"):
            self._on_ending(response)

    def _note(self, response: Json) -> None:
        self.note_model(response.get("model"))
        if usage := as_object(response.get("usage")):
            details = as_object(usage.get("input_tokens_details"))
            self.usage = translate_usage(usage.get("input_tokens"), usage.get("output_tokens"), details)

    def _on_item(self, item: Json) -> None:
        """Only a finished item has its whole arguments and its whole encrypted reasoning."""
        kind = str(item.get("type"))
        was_streamed = kind in self._streamed
        parts = [] if was_streamed else list(map(as_object, as_list(item.get("summary") or item.get("content"))))
        self._streamed.discard(kind)
        if kind == "function_call":
            self.call(item.get("call_id"), str(item.get("name")), str(item.get("arguments") or ""))
        elif kind == "message":
            self._phase = str(item.get("phase") or "")
            for part in parts:
                self.is_refusal |= bool(part.get("refusal"))
                self._say(part.get("text") or part.get("refusal"))
            self._phase = ""
            self.close_block()
        elif kind == "reasoning":
            # Its block stays open, to take the phase of a message that may follow.
            if not was_streamed:
                self.close_block()
            if parts or item.get("encrypted_content"):
                self.thinking("\n\n".join(str(part.get("text", "")) for part in parts))
            if item.get("encrypted_content"):
                self.reasoning.payload = {"id": item.get("id"), "encrypted_content": item["encrypted_content"]}

    def _say(self, text: object) -> None:
        if text and self._phase:
            # A client that asked for no thinking may take a plain answer's first block for its text.
            if self._wants_thinking or self._open == b"thinking" or self._phase != FINAL_ANSWER:
                self.thinking("")
                self.reasoning.phase = self._phase
            self._phase = ""
        self.text(text)

    def _on_ending(self, response: Json) -> None:
        reason = as_object(response.get("incomplete_details")).get("reason")
        self.is_refusal |= reason == "content_filter"
        self.finish(truncated=reason not in (None, "content_filter"))
