"""Requests and their parts, briefly."""

import base64
import json
import struct
import zlib

from proxy.messages.outline.advisor_shape import BETA

SONNET = "claude-sonnet-4-6"
OPUS = "claude-opus-4-8"
ADVISOR_TOOL = {"type": "advisor_20260301", "name": "advisor", "model": OPUS}
SEARCH_TOOL = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
WEB_TOOL = {"type": "web_search_20250305", "name": "web_search"}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A page."}}
FALLBACK = {"type": "fallback", "from": {"model": "claude-fable-5"}, "to": {"model": OPUS}}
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


def browsed(call_id="srvtoolu_web", *urls):
    hits = [{"type": "web_search_result", "url": url} for url in urls]
    result = {"type": "web_search_tool_result", "tool_use_id": call_id, "content": hits}
    return [server_use("web_search", call_id, {"query": "x"}), result]


def citing(text, *sources):
    """Each source is an address, or a document's number."""
    web, page = {"type": "web_search_result_location"}, {"type": "char_location"}
    return say(text) | {
        "citations": [web | {"url": at} if isinstance(at, str) else page | {"document_index": at} for at in sources]
    }


def png(width=1, height=1, comment=b""):
    def chunk(kind, data):
        return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(kind + data))

    chunks = chunk(b"IHDR", struct.pack(">II5B", width, height, 8, 0, 0, 0, 0)) + chunk(b"tEXt", comment)
    return (
        b"\x89PNG\r\n\x1a\n" + chunks + chunk(b"IDAT", zlib.compress(bytes(width + 1) * height)) + chunk(b"IEND", b"")
    )


def picture(data, kind="png"):
    source = {"type": "base64", "media_type": f"image/{kind}", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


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
