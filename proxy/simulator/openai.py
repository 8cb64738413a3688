"""The Chat Completions and Responses endpoints. Both are read into a transcript, so one script serves every format."""

import json
import re
import secrets
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from proxy.simulator.cache import PromptCache, count_tokens
from proxy.simulator.hosts import chat_usage, check_host, finish_call, gives_phases
from proxy.simulator.messages import event
from proxy.simulator.script import Reply, pieces, write_reply
from proxy.simulator.seals import encrypt
from proxy.simulator.transcript import Json, Transcript, need

_COMMON = {
    "model",
    "stream",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "store",
    "metadata",
}
_LIMITS = {"max_tokens", "max_completion_tokens"}
_CHAT = _COMMON | _LIMITS | {"messages", "stop", "stream_options", "reasoning_effort", "response_format"}
_RESPONSES = _COMMON | {"input", "instructions", "max_output_tokens", "reasoning", "include", "text"}
_PARTS = ("text", "image_url", "file", "input_text", "output_text", "input_image", "input_file")

Answer = tuple[Json, Iterator[bytes], Reply]


class _Reading:
    """Checks that each call is answered directly, while collecting the messages."""

    def __init__(self, request: Json, known: set[str], functions: list[Json]) -> None:
        for name in request:
            need(name in known, f"Unknown parameter: '{name}'.")
        for name, least in ("max_tokens", 1), ("max_completion_tokens", 1), ("max_output_tokens", 16):
            need(request.get(name, least) >= least, f"Invalid '{name}': integer below minimum value.")
        for function in functions:
            self._check_name(function["name"])
        self._model = request["model"]
        self._tools = [{"name": f["name"], "input_schema": f.get("parameters", {})} for f in functions]
        self._messages: list[Json] = []
        self._waiting: set[str] = set()

    def say(self, role: str, content: Any) -> None:
        need(role in ("system", "developer", "user", "assistant"), f"Invalid value for 'role': '{role}'.")
        if role != "assistant":
            self._check_answered()
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
        for part in parts:
            is_known = part["type"] in _PARTS and ("cache_control" not in part or "claude" in self._model)
            need(is_known, f"Invalid content part: '{part['type']}'.")
        blocks = [{"type": "text", "text": part.get("text", "")} for part in parts]
        self._messages.append({"role": role, "content": blocks})

    def call(self, call_id: str, name: str) -> None:
        self._check_name(name)
        need(len(call_id) <= 40, "Invalid 'id': string too long. Expected a string with maximum length 40.")
        self._waiting.add(call_id)
        self._messages.append({"role": "assistant", "content": [{"type": "tool_use"}]})

    def output(self, call_id: str, content: object) -> None:
        need(call_id in self._waiting, f"No tool call found for function call output with call_id {call_id}.")
        need(isinstance(content, str), "Invalid type for a tool's output: expected a string.")
        self._waiting.remove(call_id)
        self._messages.append({"role": "user", "content": [{"type": "tool_result"}]})

    def reply(self, account: str) -> Reply:
        self._check_answered()
        return write_reply(
            Transcript({"model": self._model, "messages": self._messages, "tools": self._tools}), account
        )

    def _check_answered(self) -> None:
        need(
            not self._waiting,
            "An assistant message with 'tool_calls' must be followed by tool messages "
            "responding to each 'tool_call_id'.",
        )

    def _check_name(self, name: str) -> None:
        need(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), "Invalid 'name': expected at most 64 of [a-zA-Z0-9_-].")


def _prompt_counts(request: Json, account: str, cache: PromptCache) -> dict[str, int]:
    """Claude caches up to a marker, and Kimi caches unasked. Other models report no cache here."""
    is_kimi = request["model"].startswith("kimi")
    if not is_kimi and "claude" not in request["model"]:
        return {"input_tokens": count_tokens(json.dumps(request))}
    messages = []
    for message in request["messages"]:
        parts = message["content"] if isinstance(message.get("content"), list) else ()
        marker = next((part["cache_control"] for part in parts if "cache_control" in part), None)
        block = {"type": "text", "text": json.dumps(message)} | ({"cache_control": marker} if marker else {})
        messages.append({"role": "assistant" if message["role"] == "assistant" else "user", "content": [block]})
    marker = {"type": "ephemeral"} if is_kimi else request.get("cache_control")
    return cache.charge(Transcript({"model": request["model"], "messages": messages, "cache_control": marker}), account)


def _cut_short(reply: Reply, request: Json) -> bool:
    """DeepSeek keeps to `max_tokens`, here at a word for each token, and ignores the newer name."""
    most, last = request.get("max_tokens") if request["model"].startswith("deepseek") else None, reply.content[-1]
    if most is None or len(words := pieces(last.get("text", ""))) <= most:
        return False
    last["text"] = "".join(words[:most])
    return True


def chat(request: Json, account: str, cache: PromptCache) -> Answer:
    check_host(request, account)
    known = _CHAT | ({"cache_control"} if "claude" in request["model"] else set())
    reading = _Reading(request, known, [tool["function"] for tool in request.get("tools", ())])
    need(len(request.get("stop") or ()) <= 4, "Invalid 'stop': array too long. Expected at most 4.")
    for message in request["messages"]:
        if message["role"] == "tool":
            reading.output(message["tool_call_id"], message["content"])
            continue
        reading.say(message["role"], message.get("content"))
        for call in message.get("tool_calls", ()):
            reading.call(call["id"], call["function"]["name"])
    reply = reading.reply(account)
    is_cut = _cut_short(reply, request)
    said: Json = {"role": "assistant", "content": None}
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    for block in reply.content:
        if block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block["input"])}
            call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            call = finish_call(call, request["model"], account)
            said["tool_calls"] = [call]
            deltas.append({"tool_calls": [{**call, "index": 0, "function": function | {"arguments": ""}}]})
            deltas += [
                {"tool_calls": [{"index": 0, "function": {"arguments": p}}]} for p in pieces(function["arguments"])
            ]
        elif name := {"text": "content", "thinking": "reasoning_content"}.get(block["type"]):
            said[name] = block[block["type"]]
            deltas += [{name: piece} for piece in pieces(said[name])]
    finish = "tool_calls" if "tool_calls" in said else "length" if is_cut else "stop"
    thought = count_tokens(said["reasoning_content"]) if "reasoning_content" in said else 0
    prompt = _prompt_counts(request, account, cache)
    usage = chat_usage(request["model"], prompt, count_tokens(json.dumps(said)) - thought, thought)
    head = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": 0, "model": request["model"], **_tier(reply)}

    def chunks() -> Iterator[bytes]:
        bodies: list[Json] = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
        bodies.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
        if request["model"].startswith("kimi"):
            bodies[-1]["choices"][0]["usage"] = usage
        elif (request.get("stream_options") or {}).get("include_usage"):
            bodies.append({"choices": [], "usage": usage})
        for body in bodies:
            yield b"data: %b\n\n" % json.dumps({**head, "object": "chat.completion.chunk", **body}).encode()
        yield b"data: [DONE]\n\n"

    choices = [{"index": 0, "message": said, "finish_reason": finish}]
    return {**head, "object": "chat.completion", "choices": choices, "usage": usage}, chunks(), reply


def responses(request: Json, account: str) -> Answer:
    check_host(request, account)
    reading = _Reading(request, _RESPONSES, request.get("tools", []))
    items: list[Json] = (
        [{"role": "user", "content": request["input"]}] if isinstance(request["input"], str) else request["input"]
    )
    for item, following in pairwise([*items, {}]):
        kind = item.get("type", "message")
        if kind == "function_call":
            reading.call(item["call_id"], item["name"])
        elif kind == "function_call_output":
            reading.output(item["call_id"], item["output"])
        elif kind == "reasoning":
            need(
                item["encrypted_content"] == encrypt(item["id"], account),
                "The encrypted content could not be verified.",
            )
            is_followed = (
                following.get("type") in ("function_call", "reasoning") or following.get("role") == "assistant"
            )
            need(
                is_followed,
                f"Item '{item['id']}' of type 'reasoning' was provided without its required following item.",
            )
        else:
            reading.say(item["role"], item["content"])
    reply = reading.reply(account)
    output = list(filter(None, (_item(block, account) for block in reply.content)))
    if output[-1]["type"] == "message" and gives_phases(request["model"]):
        output[-1]["phase"] = "final_answer"
    read, written = count_tokens(json.dumps(request)), count_tokens(json.dumps(output))
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    response = {"id": f"resp_{secrets.token_hex(8)}", "object": "response", "created_at": 0, "model": request["model"]}
    whole = {**response, "status": "completed", "output": output, "usage": usage, **_tier(reply)}

    def stream() -> Iterator[bytes]:
        yield event("response.created", response={**response, "status": "in_progress", "output": []})
        endings = []
        for index, item in enumerate(() if "final" in reply.modifiers else output):
            kind, text, empty = _streamed(item)
            yield event("response.output_item.added", output_index=index, item=item | empty)
            for piece in pieces(text):
                yield event(f"response.{kind}.delta", output_index=index, item_id=item["id"], delta=piece)
            endings.append(event("response.output_item.done", output_index=index, item=item))
            if "late" not in reply.modifiers:
                yield endings.pop()
        yield from endings
        yield event("response.completed", response=whole)

    return whole, stream(), reply


def _tier(reply: Reply) -> Json:
    return {"service_tier": reply.modifiers["tier"]} if reply.modifiers.get("tier") else {}


def _item(block: Json, account: str) -> Json | None:
    item_id = secrets.token_hex(12)
    if block["type"] == "text":
        content = [{"type": "output_text", "text": block["text"], "annotations": []}]
        return {
            "type": "message",
            "id": f"msg_{item_id}",
            "role": "assistant",
            "status": "completed",
            "content": content,
        }
    if block["type"] == "thinking":
        summary = [{"type": "summary_text", "text": block["thinking"]}]
        sealed = encrypt(f"rs_{item_id}", account)
        return {"type": "reasoning", "id": f"rs_{item_id}", "summary": summary, "encrypted_content": sealed}
    if block["type"] == "tool_use":
        call = {"call_id": f"call_{item_id}", "name": block["name"], "arguments": json.dumps(block["input"])}
        return {"type": "function_call", "id": f"fc_{item_id}", **call}
    return None


def _streamed(item: Json) -> tuple[str, str, Json]:
    """The kind of an item's deltas, their text, and how the item looks before them."""
    if item["type"] == "message":
        return "output_text", item["content"][0]["text"], {"content": []}
    if item["type"] == "reasoning":
        return "reasoning_summary_text", item["summary"][0]["text"], {"summary": [], "encrypted_content": None}
    return "function_call_arguments", item["arguments"], {"arguments": ""}
