"""Requests in OpenAI's Chat Completions format, for it and the servers that imitate it."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

from proxy.config.urls import parse_url
from proxy.messages.stream.message import Json
from proxy.messages.wire.splice import encode
from proxy.routing.translate import quirks as q
from proxy.routing.translate.conversation import Conversation
from proxy.routing.translate.parts import Call, Content, Image, Output, Thought, Turn
from proxy.routing.translate.rendering import Encoded, array

REASONING_FIELDS = ("reasoning_content", "reasoning")
_MOST_STOPS = 4
_OPENAIS_MODEL = re.compile(r"gpt(?!-oss)|o\d", re.IGNORECASE)
_OPENAIS_HOST = re.compile(
    r"(?:^|\.)(?:openai\.com|(?:openai|services\.ai|cognitiveservices)\.azure\.(?:com|us|cn)"
    r"|api\.cognitive\.microsoft\.com)$"
)
# These texts are part of users' cached prefixes, so they must not change.
_BRIDGE = {"role": "assistant", "content": "(continuing)"}
_NO_REASONING = "(omitted)"
_NO_SIGNATURE = "skip_thought_signature_validator"  # Google's stand-in, for calls that another model made


def chat_request(conversation: Conversation) -> Json:
    request, preamble, quirks = conversation.request, conversation.preamble, conversation.quirks
    marker, is_in_messages = conversation.last_marker()
    content = [preamble.system]
    if marker and preamble.system and not is_in_messages:
        # A marker on the whole request would cache the question too, and the next question would not match it.
        content, marker = [b'[{"type":"text","text":', *content, b',"cache_control":%b}]' % encode(marker)], None
    system = [b',{"role":"system","content":', *content, b"}"] if preamble.system else []
    messages = array([*system, *conversation.history.data])
    body: Json = {"model": request["model"], "messages": messages, **conversation.sampling()}
    if marker:
        body["cache_control"] = marker
    if preamble.tools:
        body["tools"] = Encoded([preamble.tools])
        body |= conversation.tool_settings(lambda name: {"type": "function", "function": {"name": name}})
    if limit := conversation.max_tokens():
        body[_limit_name(conversation)] = limit
    if stops := conversation.stops(_MOST_STOPS):
        body["stop"] = stops
    if effort := conversation.effort():
        body["reasoning_effort"] = effort
    if schema := conversation.output_schema():
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.get("stream"):
        body["stream"] = True
        if q.NO_STREAM_OPTIONS not in quirks:
            body["stream_options"] = {"include_usage": True}
    return body


def _limit_name(conversation: Conversation) -> str:
    """Many servers silently ignore the newer name, while those that need it refuse the older one."""
    settings, quirks = conversation.settings, conversation.quirks
    if q.OLDER_LIMIT_NAME in quirks:
        return "max_tokens"
    is_openai = _OPENAIS_MODEL.match(conversation.request["model"]) or _is_openais_host(settings.base_url)
    is_newer = is_openai or q.NEWER_LIMIT_NAME in quirks
    return settings.max_tokens_field or ("max_completion_tokens" if is_newer else "max_tokens")


@lru_cache(256)
def _is_openais_host(base_url: str) -> bool:
    return _OPENAIS_HOST.search(parse_url(base_url).origin.host) is not None


def chat_function(function: Json) -> Json:
    # Some compatible servers refuse `strict` even when it is false.
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not False}}


def chat_turn(turn: Turn) -> list[Json]:
    """A turn's messages. `turn.carried` tells the next turn whether a tool spoke last."""
    if turn.role == "assistant":
        turn.carried = False
        return [_assistant(turn)]
    messages: list[Json] = [
        {"role": "tool", "tool_call_id": part.id, "content": part.text}
        for part in turn.parts
        if isinstance(part, Output)
    ]
    turn.carried |= bool(messages)
    if parts := [_user_part(part, turn) for part in turn.parts if isinstance(part, Content)]:
        if turn.carried and q.BRIDGES in turn.dialect.quirks:
            messages.append(_BRIDGE)
        is_text = all(part["type"] == "text" for part in parts)
        messages.append({"role": turn.role, "content": "\n\n".join(p["text"] for p in parts) if is_text else parts})
        turn.carried = False
    return messages


def _assistant(turn: Turn) -> Json:
    quirks, chosen = turn.dialect.quirks, turn.dialect.reasoning_field
    texts: list[str] = []
    lists: dict[str, list[Any]] = defaultdict(list)
    signature = _NO_SIGNATURE if q.SIGNED_CALLS in quirks else ""
    for part in turn.parts:
        if isinstance(part, str):
            texts.append(part)
        elif isinstance(part, Call):
            call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}
            if signature:
                call["extra_content"] = {"google": {"thought_signature": signature}}
            lists["tool_calls"].append(call)
            signature = ""
        elif isinstance(part, Thought):
            reasoning = part.reasoning
            name = reasoning.field if chosen in (None, "auto") else chosen
            signature = reasoning.call_signature or signature
            if isinstance(reasoning.payload, list):
                lists["reasoning_details"] += reasoning.payload
            elif name in REASONING_FIELDS and (part.text or not reasoning.labels_next):
                lists[name].append(part.text)
        else:
            turn.drop("block")
    has_calls = "tool_calls" in lists
    message: Json = {"role": "assistant", "content": "\n\n".join(texts) or (None if has_calls else "")}
    for name, items in lists.items():
        message[name] = "".join(items) if name in REASONING_FIELDS else items
    if has_calls and q.REASONED_CALLS in quirks and not message.get("reasoning_content"):
        message["reasoning_content"] = _NO_REASONING
    if not has_calls and not texts and q.BRIDGES in quirks:  # such a host refuses an empty message too
        message |= _BRIDGE
    return message


def _user_part(part: Content, turn: Turn) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    if part.url.startswith("data:"):
        return {"type": "file", "file": {"filename": part.filename, "file_data": part.url}}
    turn.drop("document")
    return {"type": "text", "text": f"[A document that this model cannot fetch: {part.url}]"}
