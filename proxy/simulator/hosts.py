"""What particular OpenAI-style hosts refuse, in their own words. The start of a model's name picks the host."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from proxy.simulator.seals import ANY_ACCOUNT, encrypt
from proxy.simulator.transcript import Json, RefusalError, need

_GOOGLES_STAND_IN = "skip_thought_signature_validator"


def check_host(request: Json, account: str) -> None:
    for name, checks in _HOSTS.items():
        if request["model"].startswith(name):
            for check in checks:
                check(request, account)


def finish_call(call: Json, model: str, account: str) -> Json:
    """A Chat Completions call as this host makes it."""
    if model.startswith("gemini"):
        return call | {"extra_content": {"google": {"thought_signature": encrypt("thought", account)}}}
    return call | {"id": call["id"][-9:]} if model.startswith("mistral") else call


def chat_usage(model: str, prompt: dict[str, int], text: int, reasoning: int) -> Json:
    """Usage as this host reports it. `prompt` has the Messages API's three input counts."""
    read, written = prompt.get("cache_read_input_tokens", 0), prompt.get("cache_creation_input_tokens", 0)
    total = prompt["input_tokens"] + read + written
    usage: Json = {
        "prompt_tokens": total,
        "completion_tokens": text if model.startswith("grok") else text + reasoning,
        "total_tokens": total + text + reasoning,
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
    if model.startswith("kimi"):
        usage["cached_tokens"] = read
    elif read or written:
        usage["prompt_tokens_details"] = {"cached_tokens": read, "cache_write_tokens": written}
    if "/" in model:  # OpenRouter names a model's maker, and states its charge
        usage["cost"] = usage["total_tokens"] / 1e6
    return usage


def gives_phases(model: str) -> bool:
    return model.startswith("gpt-6")


def _messages(request: Json) -> list[Json]:
    messages = request.get("messages", request.get("input"))
    return messages if isinstance(messages, list) else []


def _objects(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(item)


def _signed_calls(request: Json, account: str) -> None:
    for message in reversed(_messages(request)):
        if message.get("role") == "user":
            return
        for call in message.get("tool_calls", ())[:1]:
            signature = call.get("extra_content", {}).get("google", {}).get("thought_signature")
            need(signature, "Function call is missing a thought_signature in functionCall parts.")
            is_sound = account == ANY_ACCOUNT or signature in (encrypt("thought", account), _GOOGLES_STAND_IN)
            need(is_sound, "Corrupted thought signature.")


def _system_first(request: Json, account: str) -> None:
    if any(message.get("role") == "system" for message in _messages(request)[1:]):
        raise RefusalError("Jinja Exception: System message must be at the beginning.", 500)


def _mistral_order(request: Json, account: str) -> None:
    roles = [message.get("role") for message in _messages(request)]
    need(
        roles[-1:] != ["system"],
        "Expected last role User or Tool (or Assistant with prefix True) for serving but got system",
    )
    for before, role in pairwise(roles):
        is_refused = (before, role) in (("tool", "user"), ("tool", "system"), ("assistant", "system"))
        need(not is_refused, f"Unexpected role '{role}' after role '{before}'")


def _mistral_ids(request: Json, account: str) -> None:
    for call in (call for message in _messages(request) for call in message.get("tool_calls", ())):
        words = f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."
        need(re.fullmatch("[a-zA-Z0-9]{9}", call["id"]), words)


def _text_only(request: Json, account: str) -> None:
    for kind in (part.get("type") for part in _objects(_messages(request))):
        words = f"Failed to deserialize the JSON body into the target type: unknown variant `{kind}`, expected `text`"
        need(kind not in ("image_url", "file"), words)


def _reasoned_calls(words: str) -> Callable[[Json, str], None]:
    def check(request: Json, account: str) -> None:
        for index, message in enumerate(_messages(request)):
            need(message.get("reasoning_content") or not message.get("tool_calls"), words.format(index))

    return check


def _schemas(request: Json, account: str) -> None:
    wanted = request.get("response_format", {}).get("json_schema") or request.get("text", {}).get("format")
    functions = [tool.get("function", tool) for tool in request.get("tools", ())]
    for owner in (*functions, *filter(None, [wanted])):
        invalid = f"Invalid schema for {'response_format' if owner is wanted else 'function'} '{owner['name']}':"
        root = owner.get("parameters") or owner.get("schema") or {}
        need(isinstance(root, dict), f"{invalid} schema must be a JSON Schema.")
        unions = root.keys() & {"oneOf", "anyOf", "allOf"}
        need(not unions, f"{invalid} schema must not have 'oneOf'/'anyOf'/'allOf' at the top level.")
        for schema in _objects(root):
            pattern = schema.get("pattern")
            is_unicode = isinstance(pattern, str) and re.search(r"\\[pP]\{", pattern)
            need(not is_unicode, f"{invalid} {pattern!r} is not a 'regex'.")
            need(schema.get("type") != "array" or "items" in schema, f"{invalid} array schema missing items.")
            if owner.get("strict"):
                need(schema.get("format") != "uri", f"{invalid} 'uri' is not a valid format.")
                for keyword in "allOf", "oneOf", "not":
                    need(keyword not in schema, f"{invalid} '{keyword}' is not permitted.")


def _newer_limit_name(request: Json, account: str) -> None:
    need(
        "max_tokens" not in request,
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
    )


def _short_answers(request: Json, account: str) -> None:
    words = "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]"
    need(request.get("max_tokens", 1) <= 8192, words)


def _no_effort(request: Json, account: str) -> None:
    need("reasoning_effort" not in request, "Unrecognized request argument supplied: reasoning_effort")
    for name in request.get("reasoning", ()):
        raise RefusalError(f"Unsupported parameter: 'reasoning.{name}' is not supported with this model.")


def _reasoning_model(request: Json, account: str) -> None:
    for name in "stop", "temperature", "top_p":
        need(name not in request, f"Unsupported parameter: '{name}' is not supported with this model.")
    model, effort = request["model"], request.get("reasoning_effort") or request.get("reasoning", {}).get("effort")
    if model.endswith("-pro"):
        words = (
            f"Unsupported value: '{effort}' is not supported with the '{model}' model. Supported values are: 'high'."
        )
        need(effort in (None, "high"), words)
    need(
        "messages" not in request or not request.get("tools") or effort == "none",
        f"Function tools with reasoning_effort are not supported for {model} in /v1/chat/completions. "
        "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
    )


_HOSTS = {
    "gemini": (_signed_calls,),
    "qwen": (_system_first,),
    "mistral": (_mistral_order, _mistral_ids),
    "deepseek": (
        _text_only,
        _reasoned_calls("The `reasoning_content` in the thinking mode must be passed back to the API."),
    ),
    "kimi": (
        _reasoned_calls(
            "thinking is enabled but reasoning_content is missing in assistant tool call message at index {}"
        ),
    ),
    "gpt-4": (_no_effort, _schemas),
    "gpt-6": (_newer_limit_name, _reasoning_model, _schemas),
    "deepseek-chat": (_short_answers,),
    "azure": (_newer_limit_name,),
}
