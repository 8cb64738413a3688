"""Requests and their parts, briefly."""

import json

from proxy.outline.advisor_shape import BETA

SONNET = "claude-sonnet-4-6"
OPUS = "claude-opus-4-8"
ADVISOR_TOOL = {"type": "advisor_20260301", "name": "advisor", "model": OPUS}
SEARCH_TOOL = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
WEB_TOOL = {"type": "web_search_20250305", "name": "web_search"}
HEADERS = {"x-api-key": "caller-secret", "anthropic-version": "2023-06-01", "anthropic-beta": BETA}


def dump(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def marked(item, ttl=None):
    return {**item, "cache_control": {"type": "ephemeral", **({"ttl": ttl} if ttl else {})}}


def function(name, **more):
    return {"name": name, "input_schema": {"type": "object"}, **more}


def say(text):
    return {"type": "text", "text": text}


def thought(signature="c2ln", text="Hm."):
    return {"type": "thinking", "thinking": text, "signature": signature}


def tool_use(call_id="t1", name="Bash", arguments=None):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments or {}}


def tool_result(call_id="t1", content="output", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def server_use(name, call_id, arguments=None):
    return {"type": "server_tool_use", "id": call_id, "name": name, "input": arguments or {}}


def asks(call_id="srvtoolu_1", arguments=None):
    return server_use("advisor", call_id, arguments)


def advises(call_id="srvtoolu_1", text="Measure first.", *, content=None):
    content = {"type": "advisor_result", "text": text} if content is None else content
    return {"type": "advisor_tool_result", "tool_use_id": call_id, "content": content}


def advisor_error(code, call_id="srvtoolu_1"):
    return advises(call_id, content={"type": "advisor_tool_result_error", "error_code": code})


def refers(name):
    return {"type": "tool_reference", "tool_name": name}


def searched(*names, call_id="srvtoolu_search"):
    found = {"type": "tool_search_tool_search_result", "tool_references": list(map(refers, names))}
    result = {"type": "tool_search_tool_result", "tool_use_id": call_id, "content": found}
    return [server_use(SEARCH_TOOL["name"], call_id, {"query": "x"}), result]


def browsed(call_id="srvtoolu_web"):
    result = {"type": "web_search_tool_result", "tool_use_id": call_id, "content": []}
    return [server_use("web_search", call_id, {"query": "x"}), result]


def change(kind, name):
    return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}


def defines(tool):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}


def turn(role, blocks):
    return {"role": role, "content": [say(block) if isinstance(block, str) else block for block in blocks]}


def human(*blocks):
    return turn("user", blocks)


def model(*blocks):
    return turn("assistant", blocks)


def notice(*blocks):
    return turn("system", blocks)


def ask(*messages, tools=(), **fields):
    messages = list(messages) or [human("Hi")]
    return {"model": OPUS, "max_tokens": 64, "messages": messages, "tools": [function("Bash"), *tools], **fields}


def kinds(content):
    return [block["type"] for block in content]
