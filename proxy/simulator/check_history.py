"""Refusals that concern the messages: single blocks, references, pairs and order."""

import re

from proxy.simulator.check_request import ADVISOR_BETA, unknown_tag
from proxy.simulator.models import Model
from proxy.simulator.transcript import THINKING, Json, RefusalError, Transcript, is_server_result, need

_ADVICE_FIELDS = {
    "advisor_result": "text",
    "advisor_redacted_result": "encrypted_content",
    "advisor_tool_result_error": "error_code",
}


def check_history(transcript: Transcript, betas: list[str], *, is_gateway: bool) -> None:
    for block in transcript.system:
        need(block["text"].strip(), "system: text content blocks must contain non-whitespace text")
    for path, block in transcript.located():
        _check_block(path, block, knows_advisor=ADVISOR_BETA in betas and not is_gateway)
    if not transcript.is_partial:
        _check_references(transcript)
        has_resumption = bool(transcript.request.get("resumption")) or any(b.startswith("resumption-") for b in betas)
        _check_client_pairs(transcript, has_resumption=has_resumption)
        _check_server_pairs(transcript, has_resumption=has_resumption)
    _check_order(transcript)


def _check_id(path: str, value: object, pattern: str) -> None:
    need(isinstance(value, str) and re.fullmatch(pattern, value), f"{path}: String should match pattern '^{pattern}$'")


def _check_block(path: str, block: Json, *, knows_advisor: bool) -> None:
    kind = block["type"]
    if kind == "text":
        need(
            block["text"] or not block.get("cache_control"),
            f"{path}.text: cache_control cannot be set for empty text blocks",
        )
        need(block["text"], "messages: text content blocks must be non-empty")
        need(block["text"].strip(), "messages: text content blocks must contain non-whitespace text")
    elif kind in THINKING:
        need("cache_control" not in block, f"{path}.{kind}.cache_control: Extra inputs are not permitted")
        is_blank = kind == "thinking" and not (block["thinking"] or block.get("signature"))
        need(not is_blank, f"{path}.thinking: each thinking block must contain thinking")
    elif kind == "tool_use":
        _check_id(f"{path}.tool_use.id", block["id"], "[a-zA-Z0-9_-]+")
        need(len(block["name"]) <= 200, f"{path}.tool_use.name: String should have at most 200 characters")
        need(isinstance(block["input"], dict), f"{path}.tool_use.input: Input should be an object")
    elif kind == "compaction":
        need(block.get("content") != "", f"{path}.compaction.content: content cannot be empty")
    elif kind == "tool_result" and block.get("is_error"):
        content = block.get("content")
        need(content, f"{path}.tool_result: content cannot be empty if `is_error` is true")
        need(
            isinstance(content, str) or all(part["type"] == "text" for part in content or ()),
            f"{path}.tool_result: all content must be type `text` if `is_error` is true",
        )
    elif kind == "server_tool_use":
        _check_id(f"{path}.server_tool_use.id", block["id"], "srvtoolu_[a-zA-Z0-9_]+")
        if block["name"] == "advisor":
            need(knows_advisor, f"{path}.server_tool_use.name: Input should be 'web_search', 'web_fetch', ...")
            need(block["input"] == {}, f"{path}.server_tool_use.input: Extra inputs are not permitted")
    elif kind == "advisor_tool_result":
        need(knows_advisor, unknown_tag(path, kind))
        variant = block["content"]["type"]
        need(variant in _ADVICE_FIELDS, unknown_tag(f"{path}.{kind}.content", variant))
        field = _ADVICE_FIELDS[variant]
        need(
            isinstance(block["content"].get(field), str),
            f"{path}.{kind}.content.{field}: Input should be a valid string",
        )


def _check_references(transcript: Transcript) -> None:
    if transcript.request.get("mcp_servers") or not all("name" in tool for tool in transcript.tools):
        return  # the request does not show the names of a server's or a toolset's tools
    can_search = transcript.tool("tool_search_")
    names = {tool.get("name") for tool in transcript.all_tools()}
    for path, block in transcript.located():
        references = []
        if block["type"] == "tool_search_tool_result":
            references = block["content"].get("tool_references", [])
        elif block["type"] == "tool_result" and isinstance(parts := block.get("content"), list):
            references = [part for part in parts if part["type"] == "tool_reference"]
            need(
                not references or references == parts,
                "Tool definitions/code execution functions cannot be mixed with other content",
            )
        elif block["type"] in ("tool_addition", "tool_removal") and block["tool"]["type"] == "tool_reference":
            name = block["tool"]["name"]
            need(name in names, f"{path}: tool_addition/tool_removal references unknown tool '{name}'")
        for reference in references:
            need(
                reference["tool_name"] in names,
                f"Tool reference '{reference['tool_name']}' not found in available tools",
            )
        if block["type"] == "tool_search_tool_result":
            need(
                can_search,
                f"{path}: `tool_search_tool_result` needs a tool search tool in `tools`",
            )


def _check_client_pairs(transcript: Transcript, *, has_resumption: bool) -> None:
    calls: dict[str, None] = {}
    toolsets: dict[str, str | None] = {}
    running = set()
    caller = 0
    for turn in transcript.turns:
        leading = set()
        for block in turn.blocks if turn.role == "user" else ():
            if block["type"] != "tool_result":
                break
            leading.add(block["tool_use_id"])
        unanswered = [call for call in calls if call not in leading]
        need(
            not unanswered,
            f"messages.{caller}: `tool_use` ids were found without `tool_result` blocks immediately after: "
            f"{', '.join(unanswered)}. Each `tool_use` block must have a corresponding `tool_result` block in the "
            "next message.",
        )
        answered: set[str] = set()
        new_calls: dict[str, None] = {}
        for index, (path, block) in enumerate(turn.located()):
            if block["type"] == "tool_use":
                need(block["id"] not in new_calls, f"{path}: `tool_use` ids must be unique")
                new_calls[block["id"]], toolsets[block["id"]] = None, block.get("toolset_name")
            elif block["type"] == "fallback" and has_resumption:
                new_calls.clear()
            elif block["type"] == "tool_result":
                call = block["tool_use_id"]
                need(
                    call not in answered,
                    f"{path}: each tool_use must have a single result. Found multiple `tool_result` blocks "
                    f"with id: {call}",
                )
                need(
                    index < len(leading) and (call in calls or call in running),
                    f"{path}: unexpected `tool_use_id` found in `tool_result` blocks: {call}. Each `tool_result` "
                    "block must have a corresponding `tool_use` block in the previous message.",
                )
                need(
                    block.get("toolset_name") == toolsets[call],
                    f"{path}: a tool_result answering a member tool_use must carry the paired tool_use's toolset_name",
                )
                answered.add(call)
                if block.get("status") == "running":
                    running.add(call)
        calls, caller = new_calls, turn.number


def _check_server_pairs(transcript: Transcript, *, has_resumption: bool) -> None:
    waiting: dict[str, tuple[int, str]] = {}
    abandoned: dict[str, tuple[int, str]] = {}
    for turn in transcript.turns:
        if turn.role == "user" and any(block["type"] != "tool_result" for block in turn.blocks):
            abandoned |= waiting
            waiting.clear()
        ids = set()
        for path, block in turn.located():
            if block["type"] == "server_tool_use":
                need(block["id"] not in ids, f"{path}: `server_tool_use` ids must be unique per assistant turn")
                ids.add(block["id"])
                waiting[block["id"]] = turn.number, block["name"]
            elif block["type"] == "fallback":
                abandoned |= {} if has_resumption else waiting
                waiting.clear()
            elif is_server_result(block):
                kind, call = block["type"], block["tool_use_id"]
                need(
                    waiting.pop(call, None),
                    f"{path}: unexpected `tool_use_id` found in `{kind}` blocks: {call}. Each `{kind}` block must "
                    "have a corresponding `server_tool_use` block before it.",
                )
    for call, (number, name) in abandoned.items():
        raise RefusalError(
            f"messages.{number}: `{name}` tool use with id `{call}` was found without a corresponding "
            f"`{name}_tool_result` block"
        )
    for number, name in waiting.values():
        is_declared = name != "advisor" or transcript.tool("advisor_")
        need(is_declared, f"messages.{number}: a call is pending but no `advisor` tool was provided")


def _check_order(transcript: Transcript) -> None:
    model, turns = Model(transcript.model), transcript.turns
    resumes = bool((transcript.request.get("resumption") or {}).get("token"))
    for before, turn, after in zip([None, *turns], turns, [*turns[1:], None], strict=False):
        where = f"messages.{turn.number}"
        if turn.role == "assistant" and turn.blocks and not (resumes and after is None):
            need(
                turn.blocks[-1]["type"] not in THINKING,
                f"{where}: The final block in an assistant message cannot be `thinking`.",
            )
        elif turn.role == "system":
            need(model.takes_system_messages, f"{where}: role 'system' is not supported on this model")
            need(
                before and (before.role == "user" or is_server_result(before.blocks[-1])),
                f"{where}: role 'system' must follow a 'user' message or an 'assistant' message ending in "
                "a server tool result",
            )
            need(
                after is None or after.role == "assistant",
                f"{where}: role 'system' must precede an 'assistant' message or end the array",
            )
    need(turns, "messages: at least one message is required")
    last = turns[-1].blocks if turns[-1].role == "assistant" and not resumes else []
    if last and not any(block["type"] == "server_tool_use" or is_server_result(block) for block in last):
        need(
            not model.refuses_prefill,
            "This model does not support assistant message prefill. The conversation must end with a user message.",
        )
        text = last[-1].get("text", "")
        need(text == text.rstrip(), "messages: final assistant content cannot end with trailing whitespace")
