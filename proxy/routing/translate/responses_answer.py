"""Reads answers in the Responses format."""

from typing import Any

import msgspec
from msgspec import Struct

from proxy.messages.stream.message import Json, as_list, as_object
from proxy.routing.translate.failures import is_error
from proxy.routing.translate.items import Item, Items
from proxy.routing.translate.responses import FINAL_ANSWER
from proxy.routing.translate.writer import Translator

_TEXT_DELTA = "response.output_text.delta"
_REFUSAL_DELTA = "response.refusal.delta"
_ARGUMENTS_DELTA = "response.function_call_arguments.delta"
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_CALL = "function_call"
# Each of these events gives one part whole: the kind of its item, and the field that holds it.
_WHOLE_PARTS = {
    "response.output_text.done": ("message", "text"),
    "response.refusal.done": ("message", "refusal"),
    "response.reasoning_summary_text.done": ("reasoning", "text"),
    "response.reasoning_text.done": ("reasoning", "text"),
    "response.function_call_arguments.done": (_CALL, "arguments"),
}
_ITEM_BYTES = 64  # what keeping track of an item counts against the limit


class _Delta(Struct, gc=False):
    type: str
    delta: str
    item_id: str | None = None
    output_index: int | None = None
    error: None = None


_decode_delta = msgspec.json.Decoder(_Delta).decode


class ResponsesTranslator(Translator):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._items = Items()
        self._current = Item("")  # the item whose deltas fill the open block
        self._latest_message: Item | None = None
        self._phase = ""  # This holds the current message's phase until its text begins.

    def continuation(self, payload: bytes) -> str | None:
        try:
            event = _decode_delta(payload)
        except (ValueError, RecursionError):
            return None
        item = self._current
        if event.output_index != item.index or event.item_id != item.id:
            return None
        if self._open == b"text":
            continues = event.type == _TEXT_DELTA and item.kind == "message" and not self._phase
        else:
            continues = event.type in _REASONING_DELTAS and item.kind == "reasoning"
        return event.delta if continues else None

    def on_continuation(self, text: str) -> None:
        if self._current.kind == "message":  # Reasoning is never completed, so it needs no checksum.
            self._current.note_text(text)

    def on_document(self, document: Json) -> None:
        self.note(document, document.get("usage"))
        if document.get("error") or document.get("status") == "failed":
            self.fail(document)
        elif isinstance(document.get("output"), list):
            self.start()
            self._on_ending(document)

    def on_event(self, event: Json) -> None:
        kind, response = event.get("type"), as_object(event.get("response"))
        self.note(response, response.get("usage"))
        if kind == "response.failed" or is_error(event):
            self.fail(response or event)
            return
        self.start()
        if (delta := event.get("delta")) and isinstance(delta, str):
            self._on_delta(kind, event, delta)
        elif delta and kind in (_TEXT_DELTA, _REFUSAL_DELTA, _ARGUMENTS_DELTA):
            self.fail_to_read()
        elif place := _WHOLE_PARTS.get(str(kind)):
            self._on_whole_part(event, *place)
        elif kind == "response.reasoning_summary_part.added":
            if event.get("summary_index") and self._current.kind == "reasoning":
                self.thinking("\n\n")
        elif kind == "response.output_item.added":
            self._on_added(as_object(event.get("item")), event.get("output_index"))
        elif kind == "response.output_item.done":
            whole = as_object(event.get("item"))
            names = str(whole.get("type")), whole.get("id"), event.get("output_index")
            self._finish_item(self._items.find(*names, is_finishing=True) or self._add(*names), whole)
        elif kind in ("response.completed", "response.incomplete"):
            self._on_ending(response)

    def _add(self, kind: str, item_id: object, index: object) -> Item:
        self.hold_back(_ITEM_BYTES + len(str(item_id)))
        return self._items.add(kind, item_id, index)

    def _on_added(self, opening: Json, index: object) -> None:
        item = self._add(str(opening.get("type")), opening.get("id"), index)
        self._phase, self._current = str(opening.get("phase") or ""), Item("")
        if item.kind == _CALL:
            item.opening = {"call_id": opening.get("call_id"), "name": opening.get("name")}
            self.hold_back(len(str(item.opening)))

    def _on_delta(self, kind: object, event: Json, delta: str) -> None:
        if kind in (_TEXT_DELTA, _REFUSAL_DELTA):
            self._stream(self._item_of("message", event))
            self.is_refusal |= kind != _TEXT_DELTA
            self._say(self._current, delta)
        elif kind in _REASONING_DELTAS:
            self._stream(self._item_of("reasoning", event))
            self.thinking(delta)
        elif kind == _ARGUMENTS_DELTA:
            self.hold_back(len(delta))
            self._item_of(_CALL, event).arguments.append(delta)
            self._unsent += len(delta)

    def _on_whole_part(self, event: Json, kind: str, field: str) -> None:
        """Keep a part in case its item ends empty. One that comes after its item has ended only repeats it."""
        names = kind, event.get("item_id"), event.get("output_index")
        item = self._items.find(*names)
        if item is None and kind == "message" and not self._items.has_any(kind):
            item = self._add(*names)
        if item is not None and (part := event.get(field)) and isinstance(part, str):
            self.hold_back(len(part))
            self.is_refusal |= field == "refusal"
            item.parts.append(part)

    def _item_of(self, kind: str, event: Json) -> Item:
        names = kind, event.get("item_id"), event.get("output_index")
        return self._items.find(*names) or self._add(*names)

    def _stream(self, item: Item) -> None:
        """Each item gets a block of its own. Thinking stays open for a message, whose phase it may have to carry."""
        if not item.is_said and (item.kind == "reasoning" or self._open == b"text"):
            self.close_block()
        item.is_said, self._current = True, item

    def _finish_item(self, item: Item, whole: Json) -> None:
        """Say what its deltas have not. Only a finished item has its whole arguments and its encrypted reasoning."""
        if item is not self._current and item.kind == "message" and self._open == b"text":
            self.close_block()
        item.is_finished, self._current = True, Item("")
        if item.kind == _CALL:
            streamed, item.arguments = "".join(item.arguments), []
            self._unsent -= len(streamed)
            item.opening |= {name: whole[name] for name in ("call_id", "name") if name in whole}
            if arguments := whole.get("arguments") or (item.parts[-1] if item.parts else streamed):
                self._send_call(item, str(arguments))
            else:  # The final output may yet have them.
                self.hold_back(len(str(item.opening)))
        elif item.kind == "message":
            self._phase = "" if item.is_said else str(whole.get("phase") or "")
            self.is_refusal |= any(as_object(part).get("refusal") for part in as_list(whole.get("content")))
            self._say(item, self._unsaid(item, whole))
            self._phase = ""
            self.close_block()
        elif item.kind == "reasoning":
            parts = [] if item.is_said else _texts(whole) or item.parts
            # The thinking block stays open, to carry the next message's phase. It can carry only one payload.
            if not item.is_said or self.reasoning.payload:
                self.close_block()
            if parts or whole.get("encrypted_content"):
                self.thinking("\n\n".join(parts))
            if whole.get("encrypted_content"):
                self.reasoning.payload = {"id": whole.get("id"), "encrypted_content": whole["encrypted_content"]}

    def _send_call(self, item: Item, arguments: str) -> None:
        item.is_said = True
        self.call(item.opening.get("call_id"), str(item.opening.get("name") or "unknown"), arguments)

    def _unsaid(self, message: Item, whole: Json) -> str:
        """Only the latest message can be completed, since the rest of an earlier one may be in those that follow."""
        if message.is_said and message is not self._latest_message:
            return ""
        return message.rest_of("".join(_texts(whole)) or "".join(message.parts))

    def _say(self, item: Item, text: str) -> None:
        if not text:
            return
        item.is_said, self._latest_message = True, item
        item.note_text(text)
        if self._phase:
            # A client that asked for no thinking may take a plain answer's first block for its text.
            if self._wants_thinking or self._open == b"thinking" or self._phase != FINAL_ANSWER:
                self.thinking("")
                self.reasoning.phase = self._phase
            self._phase = ""
        self.text(text)

    def _settle(self, item: Item, whole: Json) -> None:
        has_more = self._unsaid(item, whole) if item.kind == "message" else item.kind == _CALL and not item.is_said
        if has_more or not item.is_finished:
            self._finish_item(item, whole)
        if item.kind == _CALL and not item.is_said:
            self._send_call(item, "")

    def _on_ending(self, response: Json) -> None:
        """Some servers show an item, or its content, only here, and some never finish one."""
        for item, whole in self._items.pair(list(map(as_object, as_list(response.get("output"))))):
            self._settle(item, whole)
        for item in self._items.all:
            if item.opening or item.parts:
                self._settle(item, {})
        reason = as_object(response.get("incomplete_details")).get("reason")
        self.is_refusal |= reason == "content_filter"
        self.finish(truncated=reason not in (None, "content_filter"))


def _texts(whole: Json) -> list[str]:
    parts = map(as_object, as_list(whole.get("summary") or whole.get("content")))
    return [str(part.get("text") or part.get("refusal") or "") for part in parts]
