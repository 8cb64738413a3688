"""Damage to a transcript: one case for each rule, and for each heal that Anthropic's own API calls for."""

from collections.abc import Callable
from typing import Any

from proxy.app.cli.team.agent import MARKER, Agent, Json, text, tool
from proxy.app.cli.team.mishaps import HAIKU, Mishap, changes, meets
from proxy.app.cli.team.provider import refuses


def _adds(*messages: list[Json]) -> Callable[[Agent], object]:
    return lambda agent: agent.replay(*messages)


def _replays(*messages: list[Json]) -> Mishap:
    return changes(_adds(*messages))


def _call(call_id: str) -> Json:
    return {"type": "tool_use", "id": call_id, "name": "Bash", "input": {}}


def _result(call_id: str, content: Any = "Done.") -> Json:
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


def _server_call(call_id: str, name: str = "advisor", **arguments: str) -> Json:
    return {"type": "server_tool_use", "id": f"srvtoolu_{call_id}", "name": name, "input": arguments}


def _server_result(call_id: str, name: str = "advisor", **content: Any) -> Json:
    content = content or {"type": "advisor_result", "text": "Measure first."}
    return {"type": f"{name}_tool_result", "tool_use_id": f"srvtoolu_{call_id}", "content": content}


def _thought(signature: str) -> Json:
    return {"type": "thinking", "thinking": "Let me see.", "signature": signature}


def _image(media_type: str) -> Json:
    one_pixel = "R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": one_pixel}}


def _citing(document: int) -> Json:
    place = {"document_index": document, "start_char_index": 0, "end_char_index": 1}
    return text("It says so.") | {"citations": [{"type": "char_location", "cited_text": "A", **place}]}


def _declares(*tools: Json) -> Callable[[Agent], object]:
    return lambda agent: agent.request["tools"].extend(tools)


def _lose_a_search_call(agent: Agent) -> None:
    _declares(_SEARCH_TOOL, tool("WebFetch") | {"defer_loading": True})(agent)
    agent.replay([_FOUND, _OK])


async def _stops_in_mid_thought(agent: Agent) -> None:
    last = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": [_thought("c2lnbmVk")]}]
    await agent.turn(messages=[*agent.messages[:-1], _marked(agent.messages[-1]), *last])


def _marked(message: Json) -> Json:
    return message | {"content": [block | MARKER for block in message["content"]]}


def _refer_to_the_search_tool(agent: Agent) -> None:
    _declares(_SEARCH_TOOL)(agent)
    reference = {"type": "tool_reference", "tool_name": _SEARCH_TOOL["name"]}
    agent.replay([_call("search")], [_result("search", [reference])], [_OK])


def _forget_the_beta(agent: Agent) -> None:
    del agent.headers["anthropic-beta"]
    agent.replay([_server_call("beta"), _server_result("beta"), _OK])


_OK = text("Right.")
_SEARCH_TOOL = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
_DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A note."}}
_EITHER = {"anyOf": [{"type": "object", "properties": {name: {"type": "string"}}} for name in ("url", "path")]}
_GONE = [{"type": "tool_reference", "tool_name": "WebFetch"}]
_FOUND = _server_result("search", "tool_search", type="tool_search_tool_search_result", tool_references=_GONE)
STALE_SEARCH = _replays([_server_call("search", "tool_search_tool_regex", pattern="fetch"), _FOUND, _OK])
INTERRUPTED = _replays([_call("interrupted")])
REPAIRS: list[Mishap] = [
    STALE_SEARCH,
    INTERRUPTED,
    _replays([_call("load")], [_result("load", _GONE)], [_OK]),
    _replays([_server_call("asked", question="How?"), _server_result("asked"), _OK]),
    _replays([_server_call("split")], [text("A hook's output.")], [_server_result("split"), _OK]),
    _replays([_server_result("orphan"), _OK]),
    _replays([_OK, _server_call("abandoned", "web_search", query="changelog")]),
    _replays([_OK], [_result("compacted")], [_OK]),
    _replays([_call("functions.Bash:0")], [_result("functions.Bash:0")], [_OK]),
    _replays([text(""), _OK]),
    _replays([_thought(""), _OK]),
    _replays([text(f"Note {number}.") | MARKER for number in range(4)]),
    _replays([text("Cut in mid-emoji: \ud83d")]),
    _replays([_OK], [_image("image/png")], [_OK]),
    _replays([_call("string") | {"input": "ls"}], [_result("string")], [_OK]),
    _replays([_call("long") | {"name": "Bash" * 60}], [_result("long")], [_OK]),
    _replays([_call("browser") | {"toolset_name": "browser"}], [_result("browser")], [_OK]),
    _replays([_call("failed")], [_result("failed", [_image("image/gif")]) | {"is_error": True}], [_OK]),
    _replays([_citing(7)]),
    changes(_declares(tool("Bash"))),
    changes(_declares(tool("Open") | {"input_schema": _EITHER})),
    changes(_lose_a_search_call),
    _stops_in_mid_thought,
    changes(_forget_the_beta),
]


def _refused(message: str, edit: Callable[[Agent], object]) -> Mishap:
    """Script a refusal of something that only some hosts refuse, and that the simulator accepts."""

    async def mishap(agent: Agent) -> None:
        edit(agent)
        await meets(refuses(400, "invalid_request_error", message))(agent)

    return mishap


_SEALED = _server_result("sealed", type="advisor_redacted_result", encrypted_content="Sim1ForAnotherAccount")
_BROKEN_PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": "bm90IGEgUERG"},
}
_TWICE = [[_call("twice")], [_result("twice")]] * 2
FORGED_THINKING = _replays([_thought("not a signature"), _OK])
HEALS: list[Mishap] = [
    FORGED_THINKING,
    _replays([_server_call("sealed"), _SEALED, _OK]),
    changes(_declares({"type": "advisor_20260301", "name": "advisor", "model": HAIKU})),
    _refused("`tool_use` ids must be unique", _adds(*_TWICE, [_OK])),
    _refused("text content blocks must contain non-whitespace text", _adds([text(" "), _OK])),
    _refused("tools: this tool type is not enabled", _declares(*(tool(f"mcp__wiki__page_{n}") for n in range(12)))),
    _refused("The final block in an assistant message cannot be `thinking`", _adds([_OK, _thought("c2lnbmVk")])),
    _refused("Could not process image", _adds([_OK], [_image("image/gif")], [_OK])),
    _refused("The PDF specified was not valid.", _adds([_OK], [_BROKEN_PDF], [_OK])),
    _refused("Invalid document index in document citation", _adds([_OK], [_DOCUMENT], [_citing(0)])),
    _refused(
        "cache_control may not be specified within `tool_result.content`",
        _adds([_call("inner")], [_result("inner", [_OK | MARKER])], [_OK]),
    ),
    _refused("Tool reference 'tool_search_tool_regex' not found in available tools", _refer_to_the_search_tool),
]
