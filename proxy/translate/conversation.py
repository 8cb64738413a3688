"""A Messages request reduced to what the OpenAI-style formats can carry. Both request encoders start from it."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from proxy import marks
from proxy.config.schema import Provider
from proxy.stream.message import Json, as_object
from proxy.wire.splice import encode

_ATTRIBUTION = "x-anthropic-billing-header:"
_ILLEGAL = re.compile(r"[^a-zA-Z0-9_-]")
_LONGEST_NAME = 64
_LONGEST_ID = 40
_EFFORTS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
_CARRIED = frozenset(
    "model messages system tools tool_choice max_tokens stream temperature top_p stop_sequences thinking "  # noqa: SIM905
    "output_config output_format metadata cache_control".split()
)
_NAMED_WHEN_DROPPED = frozenset({"top_k", "context_management", "service_tier", "container", "fallbacks"})


class Image(NamedTuple):
    url: str


class Document(NamedTuple):
    filename: str
    url: str  # a `data:` URL unless the client gave a link


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


class Output(NamedTuple):
    id: str
    text: str


class Thought(NamedTuple):
    text: str
    reasoning: marks.Reasoning


Part = str | Image | Document | Call | Output | Thought


@dataclass(slots=True)
class Turn:
    role: str
    parts: list[Part] = field(default_factory=list)


def shorten(text: str, longest: int) -> str:
    """Legal and short enough, and distinct for distinct input."""
    if 0 < len(text) <= longest and not _ILLEGAL.search(text):
        return text
    return f"{_ILLEGAL.sub('_', text)[: longest - 11]}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def system_text(request: Json) -> str:
    """Without Claude Code's attribution line, which differs between conversations and would defeat a prefix cache."""
    system = request.get("system") or ""
    texts = [system] if isinstance(system, str) else [block.get("text", "") for block in system]
    texts = [text.partition("\n")[2] if text.startswith(_ATTRIBUTION) else text for text in texts]
    return "\n\n".join(filter(None, texts))


def fits_strict_mode(schema: Any) -> bool:
    """OpenAI's strict mode refuses a schema with an optional or open-ended property."""
    if isinstance(schema, list):
        return all(map(fits_strict_mode, schema))
    if not isinstance(schema, dict):
        return True
    if schema.get("type") == "object":
        is_all_required = set(as_object(schema.get("properties"))) == set(schema.get("required") or ())
        if schema.get("additionalProperties") is not False or not is_all_required:
            return False
    return all(map(fits_strict_mode, schema.values()))


class Conversation:
    def __init__(self, request: Json, provider: str, settings: Provider) -> None:
        self.request = request
        self.settings = settings
        self._provider = provider
        self.long_names: dict[str, str] = {}  # by their short forms
        self.dropped: dict[str, None] = {}
        for key in request:
            if key not in _CARRIED and request[key] is not None:
                self.drop(key.replace("_", "-") if key in _NAMED_WHEN_DROPPED else "field")

    def drop(self, what: str) -> None:
        self.dropped[f"dropped-{what}"] = None

    def name(self, name: str) -> str:
        short = shorten(name, _LONGEST_NAME)
        if short != name:
            self.long_names[short] = name
        return short

    def functions(self) -> list[Json]:
        return [
            {
                "name": self.name(tool["name"]),
                "description": tool.get("description") or "",
                "parameters": {"type": "object", "properties": {}} | tool.get("input_schema", {}),
                "strict": bool(tool.get("strict")) and fits_strict_mode(tool.get("input_schema")),
            }
            for tool in self.request.get("tools") or ()
        ]

    def tool_settings(self, forced: Any) -> Json:
        """`forced` gives the format's way to name one function."""
        choice = self.request.get("tool_choice") or {}
        settings: Json = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
        if choice.get("type") == "tool":
            return settings | {"tool_choice": forced(self.name(choice["name"]))}
        mode = {"auto": "auto", "any": "required", "none": "none"}.get(choice.get("type", ""))
        return settings | ({"tool_choice": mode} if mode else {})

    def sampling(self) -> Json:
        return {key: self.request[key] for key in ("temperature", "top_p") if self.request.get(key) is not None}

    def max_tokens(self) -> int | None:
        return min(filter(None, (self.request.get("max_tokens"), self.settings.max_tokens_limit)), default=None)

    def effort(self) -> str | None:
        effort = _EFFORTS.get((self.request.get("output_config") or {}).get("effort") or "")
        if effort is None and (budget := (self.request.get("thinking") or {}).get("budget_tokens")):
            effort = "low" if budget < 4096 else "medium" if budget < 16384 else "high"
        for message in self.request["messages"]:
            if "output_config" in message:
                effort = _EFFORTS.get((message["output_config"] or {}).get("effort") or "", effort)
        if effort and self.settings.send_effort is False:
            self.drop("effort")
            return None
        return effort

    def output_schema(self) -> Json | None:
        wanted = (self.request.get("output_config") or {}).get("format") or self.request.get("output_format")
        if not wanted:
            return None
        return {"name": "output", "schema": wanted["schema"], "strict": fits_strict_mode(wanted["schema"])}

    def turns(self) -> list[Turn]:
        """Neighbours of one role are merged, as the Messages API does."""
        turns: list[Turn] = []
        waiting: set[str] = set()
        for message in self.request["messages"]:
            if parts := list(self._parts(message["content"], waiting)):
                if not turns or turns[-1].role != message["role"]:
                    turns.append(Turn(message["role"]))
                turns[-1].parts += parts
        return turns

    def _parts(self, content: Any, waiting: set[str]) -> Iterator[Part]:
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content or ():
            kind = block["type"]
            if kind == "text":
                if block["text"]:
                    yield str(block["text"])
            elif kind == "tool_use":
                waiting.add(block["id"])
                arguments = encode(block.get("input", {})).decode()
                yield Call(shorten(block["id"], _LONGEST_ID), self.name(block["name"]), arguments)
            elif kind == "tool_result":
                yield from self._result(block, waiting)
            elif kind in ("thinking", "redacted_thinking"):
                reasoning = marks.read_signature(block.get("signature"))
                if reasoning and reasoning.provider == self._provider and self.settings.reasoning_field != "none":
                    yield Thought(block.get("thinking") or "", reasoning)
                else:
                    self.drop("thinking")
            elif kind in ("image", "document"):
                yield from self._media(block, waiting)
            elif kind == "search_result":
                yield f"{block.get('title', '')} ({block.get('source', '')})"
                yield from self._parts(block.get("content"), waiting)
            elif kind == "compaction" and isinstance(block.get("content"), str):
                yield block["content"]
            else:
                self.drop("server-tool-history" if kind.endswith(("_tool_use", "_tool_result")) else "block")

    def _result(self, block: Json, waiting: set[str]) -> Iterator[Part]:
        """A function's output is text alone, so its images and documents follow it as user content."""
        parts = list(self._parts(block.get("content"), waiting))
        text = "\n\n".join(part for part in parts if isinstance(part, str))
        text = f"Error: {text}" if block.get("is_error") else text
        if block["tool_use_id"] in waiting:
            waiting.remove(block["tool_use_id"])
            yield Output(shorten(block["tool_use_id"], _LONGEST_ID), text or "(no text output)")
        else:
            yield f"Further output of a tool call:\n{text}"
        yield from (part for part in parts if not isinstance(part, str))

    def _media(self, block: Json, waiting: set[str]) -> Iterator[Part]:
        source = block["source"]
        if source["type"] in ("base64", "url"):
            url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
            yield Image(url) if block["type"] == "image" else Document(block.get("title") or "document.pdf", url)
        elif source["type"] in ("text", "content"):
            yield from self._parts(source.get("data") or source.get("content"), waiting)
        else:
            self.drop("file")
            yield f"[An uploaded {block['type']} that this model cannot read.]"
