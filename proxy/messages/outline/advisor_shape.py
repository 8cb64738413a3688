"""What a well-formed Advisor exchange looks like, for requests and responses alike."""

import re
from typing import Any

NAME = "advisor"
BETA = "advisor-tool-2026-03-01"
RESULT_TYPE = "advisor_tool_result"
VARIANT_FIELDS = {
    "advisor_result": "text",
    "advisor_redacted_result": "encrypted_content",
    "advisor_tool_result_error": "error_code",
}
CALL_FIELDS = frozenset({"type", "id", "name", "input", "caller", "cache_control"})
RESULT_FIELDS = frozenset({"type", "tool_use_id", "content", "cache_control"})

_SERVER_ID = re.compile(r"srvtoolu_[a-zA-Z0-9_]+")
_DECLARATION_TYPE = re.compile(r"advisor_\d{8}")


def is_server_id(value: object) -> bool:
    return isinstance(value, str) and _SERVER_ID.fullmatch(value) is not None


def is_declaration_type(kind: str) -> bool:
    return _DECLARATION_TYPE.fullmatch(kind) is not None


def is_beta(beta: str) -> bool:
    return beta.startswith("advisor-tool-")


def content_fields(variant: str) -> set[str]:
    extra = set() if variant == "advisor_tool_result_error" else {"stop_reason"}
    return {"type", VARIANT_FIELDS[variant], *extra}


def call_block(call_id: str) -> dict[str, Any]:
    return {"type": "server_tool_use", "id": call_id, "name": NAME, "input": {}}


def result_block(call_id: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"type": RESULT_TYPE, "tool_use_id": call_id, "content": content}


def error_content(code: str) -> dict[str, Any]:
    return {"type": "advisor_tool_result_error", "error_code": code}
