"""Refusals that concern the request's own fields, its tools and its cache markers."""

from itertools import pairwise

from proxy.simulator.models import Model
from proxy.simulator.transcript import Json, RefusalError, Transcript, has_type, need

ADVISOR_BETA = "advisor-tool-2026-03-01"
_MOST_MARKERS = 4


def check_fields(request: Json, *, generates: bool) -> None:
    for name, kind in ("model", str), ("messages", list), *([("max_tokens", int)] if generates else []):
        need(name in request, f"{name}: Field required")
        need(isinstance(request[name], kind), f"{name}: Input should be a valid {kind.__name__}")
    if generates and not request["max_tokens"]:
        _check_no_output(request)
    messages = request["messages"]
    need(messages, "messages: at least one message is required")
    if request.get("fallback_credit_token") and isinstance(tail := messages[-1]["content"], list):
        is_paused = tail and tail[-1]["type"] == "server_tool_use"
        need(not is_paused, "fallback_credit_token: the request does not match the one that was refused")
    for index, message in enumerate(messages):
        role, where = message["role"], f"messages.{index}"
        need(role in ("user", "assistant", "system"), f"{where}.role: Input should be 'user' or 'assistant'")
        need(isinstance(message["content"], str | list), f"{where}.content: Input should be a valid list")
        if message["content"]:
            continue
        if role == "system":
            need(message.get("output_config"), f"{where}: system content must contain at least one block")
        else:
            need(
                role == "assistant" and message is messages[-1],
                f"{where}: all messages must have non-empty content except for the optional final assistant message",
            )


def _check_no_output(request: Json) -> None:
    """A request for no tokens only fills or renews the cache, so nothing in it may call for output."""
    conflicts = {
        "stream": request.get("stream"),
        "thinking.type: enabled": (request.get("thinking") or {}).get("type") == "enabled",
        "output_config.format": (request.get("output_config") or {}).get("format"),
        "a forced tool_choice": (request.get("tool_choice") or {}).get("type") in ("tool", "any"),
        "compaction": request.get("compaction"),
    }
    for name, is_set in conflicts.items():
        need(not is_set, f"max_tokens: 0 cannot be used with {name}")


def unknown_tag(path: str, tag: str) -> str:
    return f"{path}: Input tag '{tag}' found using 'type' does not match any of the expected tags: 'custom', ..."


def check_tools(transcript: Transcript, betas: list[str], *, is_gateway: bool) -> None:
    tools, model = transcript.tools, Model(transcript.model)
    if not model.exists and not is_gateway:
        raise RefusalError(f"model: {transcript.model}", 404)
    names = [tool["name"] for tool in tools if "name" in tool]
    need(len(set(names)) == len(names), "tools: Tool names must be unique.")
    need(
        not tools or not all(tool.get("defer_loading") for tool in tools),
        "At least one tool must have defer_loading=false. All tools cannot be deferred.",
    )
    for index, tool in enumerate(transcript.all_tools()):
        path, kind = f"tools.{index}", tool.get("type") or "custom"
        need(kind != "tool_reference", f"Tool reference '{tool.get('tool_name')}' not found in available tools")
        need(not is_gateway or not kind.startswith(("advisor_", "tool_search_", "web_")), unknown_tag(path, kind))
        need(
            not (tool.get("defer_loading") and tool.get("cache_control")),
            f"Tool '{tool.get('name')}' cannot have both defer_loading=true and cache_control set. "
            "Tools with defer_loading cannot use prompt caching.",
        )
        if kind == "custom":
            need(len(tool["name"]) <= 128, f"{path}.custom.name: String should have at most 128 characters")
            need("input_schema" in tool, f"{path}.custom.input_schema: Field required")
            need(
                not tool["input_schema"].keys() & {"oneOf", "allOf", "anyOf"},
                f"{path}.custom.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level",
            )
        elif has_type(tool, "tool_search_"):
            need(model.has_tool_search, f"'{transcript.model}' does not support tool types: {kind}.")
        elif has_type(tool, "advisor_"):
            need(ADVISOR_BETA in betas, unknown_tag(path, kind))
            need("model" in tool, f"{path}.{kind}.model: Field required")
            need(tool.get("max_tokens", 1024) >= 1024, f"{path}.{kind}.max_tokens: Input should be at least 1024")
            need(
                Model(tool["model"]).can_advise(model),
                f"{path}.model: '{tool['model']}' cannot be used as an advisor when the request model is "
                f"'{transcript.model}'",
            )
    choice = transcript.request.get("tool_choice") or {}
    if choice.get("type") in ("tool", "any"):
        need(not model.refuses_forced_tools, 'tool_choice: type "tool" and "any" are not supported for this model.')
        need(tools, "tool_choice may only be specified while providing tools")
        need(
            choice["type"] == "any" or choice["name"] in names,
            f"Tool '{choice.get('name')}' not found in provided tools",
        )


def check_markers(transcript: Transcript) -> None:
    holders = [(f"tools.{index}", tool) for index, tool in enumerate(transcript.tools)]
    holders += [(f"system.{index}", block) for index, block in enumerate(transcript.system)]
    holders += [*transcript.located(), ("request", transcript.request)]
    marked = [(path, holder["cache_control"]) for path, holder in holders if holder.get("cache_control")]
    need(
        len(marked) <= _MOST_MARKERS,
        f"A maximum of {_MOST_MARKERS} blocks with cache_control may be provided. Found {len(marked)}.",
    )
    for (_, earlier), (path, later) in pairwise(marked):
        need(
            earlier.get("ttl") == "1h" or later.get("ttl") != "1h",
            f"{path}.cache_control.ttl: a ttl='1h' cache_control block must not come after a ttl='5m' cache_control "
            "block. Note that blocks are processed in the following order: `tools`, `system`, `messages`.",
        )
