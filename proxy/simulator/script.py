"""What the simulated model says. A prompt directs it with `[sim: step step ...]`; see docs/simulator.md.

It keeps no state: the calls already in the turn show how far the steps have got.
"""

import json
import re
import secrets
from dataclasses import dataclass, field
from typing import Any

from proxy.simulator.models import Model
from proxy.simulator.seals import encrypt
from proxy.simulator.transcript import Json, RefusalError, Transcript, has_type, is_server_result

ADVICE = "Read the failing test first, then make the smallest change that fixes it."
EMOJI = "\N{SPOOL OF THREAD}"
_DIRECTIVE = re.compile(r"\[sim:([^\]]*)\]")
_WORDS = ("The", "simulator", "heard", "you,", "and", "this", "is", "its", "answer.")
_STEPS = ("tool", "advisor", "pause", "search", "web")
_MODIFIERS = (
    "think",
    "stray",  # The answer has an Advisor result with no call.
    "words",
    "fail",
    "cut",
    "error",
    "picky",  # It refuses what only some providers do, such as a cache marker inside a result.
    "throttle",
    "zeros",  # The stream closes with zeros for the input counts, as some gateways' do.
    "late",  # Cache counts come only in `message_stop`; in Responses, all items finish at the end.
    "final",  # In Responses, the output comes only in `response.completed`.
    "halves",  # The text ends with an emoji, which the OpenAI formats split between two chunks.
    "garble",
    "tier",  # In the OpenAI formats, `tier=NAME` is reported as the `service_tier`.
)


@dataclass
class Reply:
    content: list[Json] = field(default_factory=list)
    stop_reason: str = "end_turn"
    advisor_models: list[str] = field(default_factory=list)  # one for each consultation
    modifiers: dict[str, str] = field(default_factory=dict)


def write_reply(transcript: Transcript, account: str) -> Reply:
    """Thinking blocks come back unsigned."""
    prompt, so_far = _current_turn(transcript)
    words = [word.partition("=")[::2] for word in directives(transcript)]
    for name, _ in words:
        if name not in (*_STEPS, *_MODIFIERS):
            raise RefusalError(f"[sim: {name}] is not a step. Choose from: {', '.join((*_STEPS, *_MODIFIERS))}.")
    reply = Reply(modifiers={name: value for name, value in words if name in _MODIFIERS})
    if "fail" in reply.modifiers:
        raise RefusalError("The prompt asked for this failure.", int(reply.modifiers["fail"] or 529))
    answered = {block["tool_use_id"] for block in so_far if is_server_result(block)}
    for block in so_far:
        if block["type"] == "server_tool_use" and block["id"] not in answered:
            _answer(reply, block, transcript, account, "")
    if "think" in reply.modifiers or (transcript.request.get("thinking") or {}).get("type") in ("enabled", "adaptive"):
        reply.content.append({"type": "thinking", "thinking": f"Step {len(so_far)}: let me think.", "signature": ""})
    calls = [(name, value, call) for name, value in words if (call := _call(name, value, transcript))]
    done = sum(block["type"] in ("tool_use", "server_tool_use") for block in so_far)
    for name, value, call in calls[done:]:
        reply.content.append(call)
        if call["type"] == "tool_use" or name == "pause":
            reply.stop_reason = "tool_use" if call["type"] == "tool_use" else "pause_turn"
            return reply
        _answer(reply, call, transcript, account, value)
    if "stray" in reply.modifiers:
        reply.content.append(_result("advisor", _new_id("srvtoolu"), {"type": "advisor_result", "text": ADVICE}))
    text = _text(transcript, prompt, int(reply.modifiers.get("words") or 9))
    reply.content.append({"type": "text", "text": f"{text} {EMOJI}" if "halves" in reply.modifiers else text})
    return reply


def directives(transcript: Transcript) -> list[str]:
    return list(("", *_DIRECTIVE.findall(_current_turn(transcript)[0]))[-1].split())


def _current_turn(transcript: Transcript) -> tuple[str, list[Json]]:
    """The last prompt's text, and the assistant's blocks since."""
    so_far: list[Json] = []
    for turn in reversed(transcript.turns):
        if turn.role == "assistant":
            so_far[:0] = turn.blocks
        elif turn.role == "user":
            text = "\n".join(block["text"] for block in turn.blocks if block["type"] == "text")
            if _DIRECTIVE.search(text) or not any(block["type"] == "tool_result" for block in turn.blocks):
                return text, so_far
    return "", so_far


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _call(step: str, value: str, transcript: Transcript) -> Json | None:
    """The call that a step makes; `None` if the request offers no tool for it."""
    functions = {tool["name"]: tool for tool in transcript.all_tools() if "input_schema" in tool}
    name, _, argument = value.partition(":")
    if step in ("advisor", "pause") and "advisor" in functions:
        step, name = "tool", "advisor"
    if step == "tool":
        tool = functions.get(name or next(iter(functions), ""))
        if tool is None:
            return None
        arguments = _example(tool["input_schema"], argument or "example")
        return {"type": "tool_use", "id": _new_id("toolu"), "name": tool["name"], "input": arguments}
    prefix = {"advisor": "advisor_", "pause": "advisor_", "search": "tool_search_", "web": "web_search_"}.get(step)
    server_tool = prefix and transcript.tool(prefix)
    if not server_tool:
        return None
    arguments = (
        {} if prefix == "advisor_" else {"pattern" if "regex" in server_tool["name"] else "query": name or "example"}
    )
    return {"type": "server_tool_use", "id": _new_id("srvtoolu"), "name": server_tool["name"], "input": arguments}


def _answer(reply: Reply, call: Json, transcript: Transcript, account: str, wanted: str) -> None:
    content: Any
    if call["name"] == "advisor":
        declaration = transcript.tool("advisor_") or {}
        reply.advisor_models.append(declaration["model"])
        content = {"type": "advisor_result", "text": ADVICE}
        if Model(declaration["model"]).encrypts_advice:
            content = {"type": "advisor_redacted_result", "encrypted_content": encrypt(ADVICE, account)}
        if "max_tokens" in declaration:
            content["stop_reason"] = "end_turn"
        reply.content.append(_result("advisor", call["id"], content))
    elif call["name"].startswith("tool_search_"):
        names = [t["name"] for t in transcript.tools if t.get("defer_loading") and not has_type(t, "advisor_")]
        references = [{"type": "tool_reference", "tool_name": name} for name in names if wanted in name][:5]
        content = {"type": "tool_search_tool_search_result", "tool_references": references}
        reply.content.append(_result("tool_search", call["id"], content))
    else:
        reply.content.append(_result(call["name"], call["id"], []))


def _result(tool: str, call_id: str, content: Any) -> Json:
    return {"type": f"{tool}_tool_result", "tool_use_id": call_id, "content": content}


def _text(transcript: Transcript, prompt: str, count: int) -> str:
    if wanted := (transcript.request.get("output_config") or {}).get("format"):
        return json.dumps(_example(wanted["schema"], "example"))
    text = " ".join(_WORDS[number % len(_WORDS)] for number in range(min(count, 100_000)))
    return f"<summary>{text}</summary>" if "<summary>" in prompt else text


def _example(schema: Json, text: str) -> Any:
    """The smallest value that fits a JSON schema."""
    if schema.get("enum"):
        return schema["enum"][0]
    if schema.get("type") == "object":
        return {name: _example(schema.get("properties", {}).get(name, {}), text) for name in schema.get("required", ())}
    examples: Json = {"array": [], "boolean": True, "integer": 1, "number": 1}
    return examples.get(str(schema.get("type")), text)


def pieces(text: str) -> list[str]:
    """Text as a model would stream it."""
    found: list[str] = re.findall(r"\s*\S+|\s+", text)
    if text.endswith(f" {EMOJI}"):  # a server that counts in UTF-16 can cut between a character's two halves
        found[-1:] = " \ud83e", "\uddf5"
    return found
