"""Requests in OpenAI's Responses format, used statelessly: nothing is stored there, and reasoning travels encrypted."""

from proxy.messages.stream.message import Json
from proxy.routing.translate import quirks as q
from proxy.routing.translate.conversation import Conversation
from proxy.routing.translate.parts import Call, Content, Image, Output, Thought, Turn
from proxy.routing.translate.rendering import Encoded, array

FINAL_ANSWER = "final_answer"
_FEWEST_OUTPUT_TOKENS = 16


def responses_request(conversation: Conversation) -> Json:
    request, preamble, quirks = conversation.request, conversation.preamble, conversation.quirks
    body: Json = {"model": request["model"], "store": False, **conversation.sampling()}
    if preamble.system:
        body["instructions"] = Encoded([preamble.system])
    body["input"] = array(conversation.history.data)
    if preamble.tools:
        body["tools"] = Encoded([preamble.tools])
        body |= conversation.tool_settings(lambda name: {"type": "function", "name": name})
    if limit := conversation.max_tokens():
        body["max_output_tokens"] = max(limit, _FEWEST_OUTPUT_TOKENS)
    conversation.stops(0)
    reasoning = {"effort": effort} if (effort := conversation.effort()) else {}
    if conversation.settings.reasoning_field != "none":
        if q.NO_SEALED_REASONING not in quirks:
            body["include"] = ["reasoning.encrypted_content"]
        if conversation.wants_thinking and q.NO_SUMMARY not in quirks:
            reasoning["summary"] = "auto"
    if reasoning:
        body["reasoning"] = reasoning
    if schema := conversation.output_schema():
        body["text"] = {"format": {"type": "json_schema", **schema}}
    return body | ({"stream": True} if request.get("stream") else {})


def responses_function(function: Json) -> Json:
    return {"type": "function", **function}


def responses_turn(turn: Turn) -> list[Json]:
    """A turn's items. `turn.carried` says that some message has had a phase, after which every message gets one."""
    items: list[Json] = []
    content: list[Json] = []
    thoughts: list[Json] = []  # the API refuses a reasoning item that nothing follows
    phase = ""
    calls = [index for index, part in enumerate(turn.parts) if isinstance(part, Call)]
    for index, part in enumerate(turn.parts):
        if isinstance(part, Thought):
            phase = part.reasoning.phase
            turn.carried |= bool(phase)
            if isinstance(part.reasoning.payload, dict):
                summary = [{"type": "summary_text", "text": part.text}] if part.text else []
                thoughts.append({"type": "reasoning", "summary": summary, **part.reasoning.payload})
            continue
        items += thoughts
        if isinstance(part, Call):
            items.append({"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments})
        elif isinstance(part, Output):
            items.append({"type": "function_call_output", "call_id": part.id, "output": part.text})
        elif turn.role != "assistant":
            content.append(_input_part(part))
        elif isinstance(part, str):
            items.append({"type": "message", "role": "assistant", "content": part})
            if turn.carried:
                items[-1]["phase"] = phase or ("commentary" if calls and index < calls[-1] else FINAL_ANSWER)
        else:
            turn.drop("block")
        thoughts, phase = [], ""
    return [*items, {"type": "message", "role": turn.role, "content": content}] if content else items


def _input_part(part: Content) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if part.url.startswith("data:"):
        return {"type": "input_file", "filename": part.filename, "file_data": part.url}
    return {"type": "input_file", "file_url": part.url}
