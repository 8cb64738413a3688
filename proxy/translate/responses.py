"""OpenAI's Responses format, used statelessly: nothing is stored there, and reasoning travels encrypted."""

from collections.abc import Iterator, Mapping

from proxy.stream.message import Json, as_list, as_object
from proxy.translate.conversation import Call, Conversation, Document, Image, Output, Thought, Turn, system_text
from proxy.translate.writer import Translator, translate_usage

_FEWEST_OUTPUT_TOKENS = 16
_REASONING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")


def responses_request(conversation: Conversation) -> Json:
    request = conversation.request
    body: Json = {"model": request["model"], "store": False, **conversation.sampling()}
    if text := system_text(request):
        body["instructions"] = text
    body["input"] = [item for turn in conversation.turns() for item in _items(turn, conversation)]
    if functions := conversation.functions():
        body["tools"] = [{"type": "function", **function} for function in functions]
        body |= conversation.tool_settings(lambda name: {"type": "function", "name": name})
    if limit := conversation.max_tokens():
        body["max_output_tokens"] = max(limit, _FEWEST_OUTPUT_TOKENS)
    if request.get("stop_sequences"):
        conversation.drop("stop-sequences")
    reasoning = {"effort": effort} if (effort := conversation.effort()) else {}
    if conversation.settings.reasoning_field != "none":
        body["include"] = ["reasoning.encrypted_content"]
        if (request.get("thinking") or {}).get("type") in ("enabled", "adaptive"):
            reasoning["summary"] = "auto"
    if reasoning:
        body["reasoning"] = reasoning
    if schema := conversation.output_schema():
        body["text"] = {"format": {"type": "json_schema", **schema}}
    return body | ({"stream": True} if request.get("stream") else {})


def _items(turn: Turn, conversation: Conversation) -> Iterator[Json]:
    content: list[Json] = []
    # The API refuses a reasoning item that nothing follows.
    thoughts: list[Json] = []
    for part in turn.parts:
        if isinstance(part, Thought):
            if isinstance(part.reasoning.payload, dict):
                summary = [{"type": "summary_text", "text": part.text}] if part.text else []
                thoughts.append({"type": "reasoning", "summary": summary, **part.reasoning.payload})
            continue
        yield from thoughts
        thoughts.clear()
        if isinstance(part, Call):
            yield {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments}
        elif isinstance(part, Output):
            yield {"type": "function_call_output", "call_id": part.id, "output": part.text}
        elif turn.role != "assistant":
            content.append(_input_part(part))
        elif isinstance(part, str):
            yield {"type": "message", "role": "assistant", "content": part}
        else:
            conversation.drop("block")
    if content:
        yield {"type": "message", "role": turn.role, "content": content}


def _input_part(part: str | Image | Document) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if part.url.startswith("data:"):
        return {"type": "input_file", "filename": part.filename, "file_data": part.url}
    return {"type": "input_file", "file_url": part.url}


class ResponsesTranslator(Translator):
    def __init__(self, provider: str, model: str, long_names: Mapping[str, str], limit: int) -> None:
        super().__init__(provider, model, long_names, limit)
        self._is_streamed = False  # the current item's text came in deltas

    def on_document(self, document: Json) -> None:
        if isinstance(document.get("output"), list) and not document.get("error"):
            self.start(document.get("model"))
            for item in document["output"]:
                self._on_item(as_object(item))
            self._on_ending(document)
        elif document.get("error"):
            self.fail(document)

    def on_event(self, event: Json) -> None:
        kind, response = event.get("type"), as_object(event.get("response"))
        if kind in ("error", "response.failed") or event.get("error"):
            self.fail(response or event)
            return
        self.start(response.get("model"))
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self._is_streamed = True
            self.is_refusal |= kind == "response.refusal.delta"
            self.text(event.get("delta"))
        elif kind in _REASONING_DELTAS:
            self._is_streamed = True
            self.thinking(str(event.get("delta") or ""))
        elif kind == "response.reasoning_summary_part.added" and event.get("summary_index"):
            self.thinking("\n\n")
        elif kind == "response.output_item.done":
            self._on_item(as_object(event.get("item")))
        elif kind in ("response.completed", "response.incomplete"):
            self._on_ending(response)

    def _on_item(self, item: Json) -> None:
        """Only a finished item has its whole arguments and its whole encrypted reasoning."""
        kind = item.get("type")
        parts = [] if self._is_streamed else list(map(as_object, as_list(item.get("summary") or item.get("content"))))
        self._is_streamed = False
        if kind == "function_call":
            self.call(item.get("call_id"), str(item.get("name")), str(item.get("arguments") or ""))
        elif kind == "message":
            for part in parts:
                self.is_refusal |= bool(part.get("refusal"))
                self.text(part.get("text") or part.get("refusal"))
            self.close_block()
        elif kind == "reasoning":
            if parts or item.get("encrypted_content"):
                self.thinking("\n\n".join(str(part.get("text", "")) for part in parts))
            if item.get("encrypted_content"):
                self.reasoning.payload = {"id": item.get("id"), "encrypted_content": item["encrypted_content"]}
            self.close_block()

    def _on_ending(self, response: Json) -> None:
        usage = as_object(response.get("usage"))
        details = as_object(usage.get("input_tokens_details"))
        self.usage = translate_usage(usage.get("input_tokens"), usage.get("output_tokens"), details)
        reason = as_object(response.get("incomplete_details")).get("reason")
        self.is_refusal |= reason == "content_filter"
        self.finish(truncated=reason not in (None, "content_filter"))
