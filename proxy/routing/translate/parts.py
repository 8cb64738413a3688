"""One turn of a conversation, reduced to what the OpenAI-style formats can carry."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from proxy.messages import signatures
from proxy.messages.outline.model import Block
from proxy.messages.stream.message import Json
from proxy.messages.wire.splice import encode
from proxy.routing.translate import quirks as q

_ILLEGAL = re.compile(r"[^a-zA-Z0-9_-]")
_NINE_CHARACTERS = re.compile(r"[a-zA-Z0-9]{9}")
_ID_ALPHABET = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
_LONGEST_NAME = 64
_LONGEST_ID = 40


class Image(Struct, gc=False):
    url: str


class Document(Struct, gc=False):
    filename: str
    url: str  # a `data:` URL unless the client gave a link


class Call(Struct, gc=False):
    id: str
    name: str
    arguments: str


class Output(Struct, gc=False):
    id: str
    text: str


class Thought(Struct, gc=False):
    text: str
    reasoning: signatures.Reasoning


Content = str | Image | Document
Part = Content | Call | Output | Thought


def shorten(text: str, longest: int) -> str:
    """Return a legal name of at most that length. Distinct texts get distinct names."""
    if 0 < len(text) <= longest and not _ILLEGAL.search(text):
        return text
    return f"{_ILLEGAL.sub('_', text)[: longest - 11]}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"


def function_name(name: str, long_names: dict[str, str]) -> str:
    """Return the name to send. One that had to change is added to `long_names`, under its short form."""
    short = shorten(name, _LONGEST_NAME)
    if short != name:
        long_names[short] = name
    return short


class Turn:
    """Neighbours of one role are one turn, as in the Messages API."""

    __slots__ = ("carried", "dialect", "dropped", "long_names", "parts", "role", "summary", "waiting")

    def __init__(self, role: str, dialect: q.Dialect, carried: bool) -> None:
        self.role = "user" if role == "system" and q.NOTES_AS_USER in dialect.quirks else role
        self.dialect = dialect
        self.carried = carried  # the one fact that a format passes from each turn to the next
        self.parts: list[Part] = []
        self.summary = ""  # of a compaction, which stands for everything before it
        self.waiting: set[str] = set()  # calls that have no result yet
        self.long_names: dict[str, str] = {}
        self.dropped: dict[str, None] = {}

    def drop(self, what: str) -> None:
        self.dropped[what] = None

    def add(self, content: Any, facts: Iterable[Block]) -> None:
        for block, fact in zip(_blocks(content), facts, strict=False):
            kind = block["type"]
            if kind in ("thinking", "redacted_thinking"):
                self._add_thought(block, fact.seal)
            elif kind != "compaction":
                self.parts += self._parts(block)
            elif block.get("content") and isinstance(block["content"], str):
                self.summary = block["content"]
                self.parts, self.waiting, self.dropped = [], set(), {}

    def _inside(self, content: Any) -> list[Part]:
        return [part for block in _blocks(content) for part in self._parts(block)]

    def _parts(self, block: Json) -> list[Part]:
        kind = block["type"]
        if kind == "text":
            return [str(block["text"])] if block["text"] else []
        if kind == "tool_use":
            self.waiting.add(block["id"])
            arguments = encode(block.get("input", {})).decode()
            return [Call(self._call_id(block["id"]), function_name(block["name"], self.long_names), arguments)]
        if kind == "tool_result":
            return self._result(block)
        if kind in ("image", "document"):
            return self._media(kind, block)
        if kind == "search_result":
            return [f"{block.get('title', '')} ({block.get('source', '')})", *self._inside(block.get("content"))]
        self.drop("server-tool-history" if kind.endswith(("_tool_use", "_tool_result")) else "block")
        return []

    def _add_thought(self, block: Json, seal: int) -> None:
        reasoning, dialect = signatures.read_signature(block.get("signature")), self.dialect
        if reasoning is None or reasoning.provider != dialect.provider:
            self.drop("thinking")
        elif dialect.reasoning_field != "none" and f"{q.UNREADABLE}{seal}" not in dialect.quirks:
            self.parts.append(Thought(block.get("thinking") or "", reasoning))
        else:
            self.drop("thinking")
            if reasoning.labels_next:  # The label of the next block is not reasoning, so it is still sent back.
                reasoning.payload = None
                self.parts.append(Thought("", reasoning))

    def _call_id(self, call_id: str) -> str:
        if q.NINE_CHARACTER_IDS not in self.dialect.quirks or _NINE_CHARACTERS.fullmatch(call_id):
            return shorten(call_id, _LONGEST_ID)
        return "".join(_ID_ALPHABET[byte % 62] for byte in hashlib.sha256(call_id.encode()).digest()[:9])

    def _result(self, block: Json) -> list[Part]:
        """A function's output is text alone, so its images and documents follow it as user content."""
        text, others = block.get("content"), []
        if not isinstance(text, str):
            parts = self._inside(text)
            text = "\n\n".join([part for part in parts if isinstance(part, str)])
            others = [part for part in parts if not isinstance(part, str)]
        text = f"Error: {text}" if block.get("is_error") else text
        if block["tool_use_id"] not in self.waiting:
            return [f"Further output of a tool call:\n{text}", *others]
        self.waiting.remove(block["tool_use_id"])
        return [Output(self._call_id(block["tool_use_id"]), text or "(no text output)"), *others]

    def _media(self, kind: str, block: Json) -> list[Part]:
        source = block["source"]
        if source["type"] in ("text", "content"):
            return self._inside(source.get("data") or source.get("content"))
        if source["type"] not in ("base64", "url"):
            self.drop("file")
            return [f"[An uploaded {kind} that this model cannot read.]"]
        if (q.NO_IMAGES if kind == "image" else q.NO_FILES) in self.dialect.quirks:
            self.drop(kind)
            return [f"[An attached {kind} that this model cannot read.]"]
        url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
        return [Image(url) if kind == "image" else Document(block.get("title") or "document.pdf", url)]


def _blocks(content: Any) -> Iterable[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or ()
