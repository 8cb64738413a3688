"""OpenAI's Chat Completions format, and the servers that imitate it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from proxy.stream.message import Json, as_list, as_object
from proxy.translate.conversation import Call, Conversation, Document, Image, Output, Part, Thought, Turn, system_text
from proxy.translate.writer import Translator, translate_usage
from proxy.wire.splice import encode
from proxy.wire.text import read_object

_MOST_STOPS = 4
_REASONING_FIELDS = ("reasoning_content", "reasoning")


def chat_request(conversation: Conversation) -> Json:
    request = conversation.request
    messages = [{"role": "system", "content": text}] if (text := system_text(request)) else []
    for turn in conversation.turns():
        messages += [_assistant(turn, conversation)] if turn.role == "assistant" else _others(turn, conversation)
    body: Json = {"model": request["model"], "messages": messages, **conversation.sampling()}
    if functions := conversation.functions():
        # Some compatible servers refuse `strict` even when it is false.
        functions = [{key: value for key, value in function.items() if value is not False} for function in functions]
        body["tools"] = [{"type": "function", "function": function} for function in functions]
        body |= conversation.tool_settings(lambda name: {"type": "function", "function": {"name": name}})
    if limit := conversation.max_tokens():
        body[conversation.settings.max_tokens_field or "max_completion_tokens"] = limit
    if stops := request.get("stop_sequences"):
        body["stop"] = stops[:_MOST_STOPS]
        if len(stops) > _MOST_STOPS:
            conversation.drop("stop-sequences")
    if effort := conversation.effort():
        body["reasoning_effort"] = effort
    if schema := conversation.output_schema():
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.get("stream"):
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def _assistant(turn: Turn, conversation: Conversation) -> Json:
    message: Json = {"role": "assistant", "content": "\n\n".join(p for p in turn.parts if isinstance(p, str))}
    for part in turn.parts:
        if isinstance(part, Call):
            function = {"name": part.name, "arguments": part.arguments}
            message.setdefault("tool_calls", []).append({"id": part.id, "type": "function", "function": function})
            message["content"] = message["content"] or None
        elif isinstance(part, Thought):
            chosen = conversation.settings.reasoning_field
            name = part.reasoning.field if chosen in (None, "auto") else chosen
            if isinstance(part.reasoning.payload, list):
                message.setdefault("reasoning_details", []).extend(part.reasoning.payload)
            elif name in _REASONING_FIELDS:
                message[name] = message.get(name, "") + part.text
        elif not isinstance(part, str):
            conversation.drop("block")
    return message


def _others(turn: Turn, conversation: Conversation) -> Iterator[Json]:
    for part in turn.parts:
        if isinstance(part, Output):
            yield {"role": "tool", "tool_call_id": part.id, "content": part.text}
    parts = [_user_part(part, conversation) for part in turn.parts if isinstance(part, str | Image | Document)]
    if any(part["type"] != "text" for part in parts):
        yield {"role": turn.role, "content": parts}
    elif parts:
        yield {"role": turn.role, "content": "\n\n".join(part["text"] for part in parts)}


def _user_part(part: Part, conversation: Conversation) -> Json:
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    if not isinstance(part, Document):
        return {"type": "text", "text": part}
    if part.url.startswith("data:"):
        return {"type": "file", "file": {"filename": part.filename, "file_data": part.url}}
    conversation.drop("document")
    return {"type": "text", "text": f"[A document that this model cannot fetch: {part.url}]"}


@dataclass(slots=True)
class _PartialCall:
    id: object
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class _TextDelta(Struct, forbid_unknown_fields=True, gc=False):
    content: str


class _TextChoice(Struct, gc=False):
    delta: _TextDelta
    finish_reason: None = None


class _TextChunk(Struct, gc=False):
    """Nearly every chunk is only more text. Any other fails to decode as this. Saves 8% of a turn."""

    choices: tuple[_TextChoice]
    error: None = None
    usage: None = None
    x_groq: None = None


_decode_text_chunk = msgspec.json.Decoder(_TextChunk).decode


class ChatTranslator(Translator):
    def __init__(self, provider: str, model: str, long_names: Mapping[str, str], limit: int) -> None:
        super().__init__(provider, model, long_names, limit)
        self._calls: list[_PartialCall] = []
        self._by_index: dict[str, _PartialCall] = {}
        self._finish_reason: object = None

    def on_document(self, document: Json) -> None:
        for choice in map(as_object, as_list(document.get("choices"))):
            choice["delta"] = as_object(choice.get("message"))
            for index, call in enumerate(as_list(choice["delta"].get("tool_calls"))):
                as_object(call)["index"] = index
        self.on_event(document)
        if document.get("choices") and not document.get("error"):
            self.on_end(terminated=True)

    def on_payload(self, payload: bytes) -> None:
        if self._open == b"text" and not self._calls:
            try:
                (choice,) = _decode_text_chunk(payload).choices
            except (ValueError, RecursionError):
                pass
            else:
                self.text(choice.delta.content)
                return
        super().on_payload(payload)

    def on_event(self, event: Json) -> None:
        if event.get("error"):
            self.fail(event)
            return
        self.start(event.get("model"))
        if usage := as_object(event.get("usage") or as_object(event.get("x_groq")).get("usage")):
            details = {"cached_tokens": usage.get("prompt_cache_hit_tokens")} | as_object(
                usage.get("prompt_tokens_details")
            )
            self.usage = translate_usage(usage.get("prompt_tokens"), usage.get("completion_tokens"), details)
        for choice in map(as_object, as_list(event.get("choices"))[:1]):
            self._on_delta(as_object(choice.get("delta")))
            self._finish_reason = choice.get("finish_reason") or self._finish_reason
            if self._finish_reason == "error":
                self.fail(choice)

    def on_end(self, *, terminated: bool) -> None:
        if terminated or self._finish_reason:
            self._send_calls(only_whole=False)
            self.is_refusal |= self._finish_reason == "content_filter"
            self.finish(truncated=self._finish_reason == "length")

    def _on_delta(self, delta: Json) -> None:
        for name in _REASONING_FIELDS:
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
        if arguments := function.get("arguments"):
            call.arguments.append(arguments if isinstance(arguments, str) else encode(arguments).decode())
        self.hold_back(len(call.arguments[-1]) if arguments else 64)

    def _send_calls(self, *, only_whole: bool) -> None:
        while self._calls:
            call = self._calls[0]
            arguments = "".join(call.arguments)
            if only_whole and (not call.name or read_object(arguments.encode()) is None):
                return
            self.call(call.id, call.name or "unknown", arguments)
            del self._calls[0]
