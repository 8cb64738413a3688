"""A request as the API reads it, and how the API says no."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

THINKING = ("thinking", "redacted_thinking")


class RefusalError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def need(condition: object, message: str) -> None:
    if not condition:
        raise RefusalError(message)


@dataclass
class Turn:
    """Neighbouring messages of one role. Errors give `number`, under which a system turn counts with the one before."""

    role: str
    number: int
    blocks: list[Json] = field(default_factory=list)

    def located(self) -> Iterator[tuple[str, Json]]:
        return ((f"messages.{self.number}.content.{index}", block) for index, block in enumerate(self.blocks))


def content_blocks(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return list(content or ())


def is_server_result(block: Json) -> bool:
    return bool(block["type"].endswith("_tool_result")) and block["type"] != "mcp_tool_result"


def has_type(tool: Json, prefix: str) -> bool:
    return (tool.get("type") or "").startswith(prefix)


class Transcript:
    def __init__(self, request: Json) -> None:
        self.request = request
        self.model: str = request["model"]
        self.system = content_blocks(request.get("system"))
        self.tools: list[Json] = request.get("tools") or []
        self.is_partial = (request.get("thread") or {}).get("type") == "continue"
        self.turns: list[Turn] = []
        for message in request["messages"]:
            role, blocks = message["role"], content_blocks(message["content"])
            if role == "system" and not blocks:
                continue
            if not self.turns or self.turns[-1].role != role:
                self.turns.append(Turn(role, self.turns[-1].number + (role != "system") if self.turns else 0))
            self.turns[-1].blocks += blocks

    def located(self) -> Iterator[tuple[str, Json]]:
        return (item for turn in self.turns for item in turn.located())

    def all_tools(self) -> list[Json]:
        changes = (block["tool"] for _, block in self.located() if block["type"] == "tool_addition")
        return self.tools + [change["definition"] for change in changes if change["type"] == "tool_definition"]

    def tool(self, type_prefix: str) -> Json | None:
        return next((tool for tool in self.all_tools() if has_type(tool, type_prefix)), None)

    def preamble(self) -> list[Json]:
        """What precedes the messages in the prompt. Deferred tools and the attribution line are no part of it."""
        system = self.system
        if system and system[0]["text"].startswith("x-anthropic-billing-header:"):
            system = system[1:]
        return [tool for tool in self.tools if not tool.get("defer_loading")] + system
