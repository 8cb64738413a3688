"""The working copy of a request for one attempt.

An edit makes new bytes for one message or member and reads its facts again, so facts and bytes cannot drift apart.
Lists are replaced, never changed in place: they are shared with the outline, and through it with other requests.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_block, read_message, read_system, read_tools
from proxy.messages.outline.model import Block, Message, Outline, Place, Tool
from proxy.messages.wire.splice import Buffer, edit_array, edit_object, encode, field, items, splice_members

Preamble = tuple[dict[str, bytes | None], tuple[str, ...], tuple[Tool, ...], int]
"""A draft's edits outside its messages and system prompt."""


class Draft:
    __slots__ = (
        "_changes", "betas", "envelope", "is_translated", "messages", "outline", "preamble_traits", "resumes",
        "system", "tools", "traits",
    )  # fmt: skip

    def __init__(self, outline: Outline, betas: tuple[str, ...] = ()) -> None:
        envelope, messages = outline.envelope, outline.messages
        self.outline, self.envelope, self.betas = outline, envelope, betas
        self.is_translated = False
        self.resumes = envelope.resumes  # If the request resumes a turn, its last message must stay as it was returned.
        self._changes: dict[str, bytes | None] = {}
        self.system, self.tools, self.preamble_traits = envelope.system, envelope.tools, envelope.traits
        self.messages, self.traits = messages, messages[-1].traits_so_far if messages else 0

    def copy(self) -> "Draft":
        twin = Draft.__new__(Draft)
        twin.outline, twin.envelope, twin.betas, twin.system = self.outline, self.envelope, self.betas, self.system
        twin.messages, twin.traits = self.messages, self.traits
        twin.tools, twin.preamble_traits, twin._changes = self.tools, self.preamble_traits, self._changes
        twin.is_translated, twin.resumes = self.is_translated, self.resumes
        return twin

    @property
    def preamble(self) -> Preamble:
        return self._changes, self.betas, self.tools, self.preamble_traits

    @preamble.setter
    def preamble(self, edits: Preamble) -> None:
        self._changes, self.betas, tools, traits = edits
        if "tools" in self._changes:
            self.tools, self.preamble_traits = tools, traits

    @property
    def is_changed(self) -> bool:
        return bool(self._changes) or self.messages is not self.outline.messages

    @property
    def keeps_fallen_calls(self) -> bool:
        """Whether calls made before a `fallback` block go back as they are, with no result, as resumption requires."""
        has_resumption = self.envelope.has_resumption or any(beta.startswith("resumption-") for beta in self.betas)
        return has_resumption and not self.is_translated

    def set_messages(self, messages: list[Message]) -> None:
        traits = 0
        waiting: tuple[str, ...] = ()
        for message in messages:
            traits |= message.traits
            if message.answers != waiting:
                traits |= m.UNPAIRED
            waiting = message.calls
        self.messages = messages
        self.traits = traits

    def find(self, traits: int) -> Iterator[tuple[Place, Block]]:
        """Every block in the messages that has any of these traits."""
        if self.traits & traits:
            messages, first = self.messages, 0
            if messages is self.outline.messages:  # most often it is a marker near the end
                first = bisect_right(messages, 0, key=lambda message: message.traits_so_far & traits)
            for index, message in [pair for pair in enumerate(messages[first:], first) if pair[1].traits & traits]:
                for number, block in enumerate(message.blocks):
                    if block.traits & traits:
                        yield (index, number), block

    def raw(self, message: Message) -> bytes:
        return message.raw or self.outline.body[message.start : message.end]

    def open(self, message: Message) -> list[Block]:
        """The message's blocks with their bytes. Content that is a string becomes a text block."""
        if not message.blocks:
            return []
        content = field(self.raw(message), "content")
        raws = items(content) if content.startswith(b"[") else [b'{"type":"text","text":%b}' % content]
        return [replace(block, raw=raw) for block, raw in zip(message.blocks, raws, strict=True)]

    def open_places(self, places: Collection[Place]) -> dict[Place, Block]:
        opened = {index: self.open(self.messages[index]) for index in {index for index, _ in places}}
        return {(index, number): opened[index][number] for index, number in places}

    def open_found(self, traits: int) -> dict[Place, Block]:
        """What `find` gives, with each block's bytes."""
        return self.open_places([place for place, _ in self.find(traits)])

    def rebuild(self, message: Message, blocks: Sequence[Block]) -> Message:
        """The message with these opened blocks for content."""
        source = self.raw(message)
        content = field(source, "content")
        content = edit_array(content if content.startswith(b"[") else b"[]", [block.raw for block in blocks])
        raw = edit_object(source, content=content)
        place = {"origin": message.origin, "lead": message.lead, "start": message.start, "end": message.end}
        return replace(read_message(raw), raw=raw, **place)

    def member(self, key: str) -> bytes:
        """A top-level member other than `messages` as it stands, or nothing."""
        return (self._changes[key] or b"") if key in self._changes else self.outline.member(key)

    def set_member(self, key: str, value: bytes | None) -> None:
        self._changes = {**self._changes, key: value}
        if key == "tools":
            self.tools = read_tools(value or b"")
        elif key == "system":
            self.system = read_system(value or b"")
        else:
            return
        self.preamble_traits = m.traits_of(self.tools, self.system)

    def open_tools(self) -> list[tuple[Tool, bytes]]:
        return list(zip(self.tools, items(self.member("tools")), strict=True)) if self.tools else []

    def set_tools(self, raws: Sequence[bytes]) -> None:
        """Replace `tools`. With none left, `tool_choice` goes too, since the API refuses it alone."""
        self.set_member("tools", edit_array(self.member("tools") if self.tools else b"[]", raws))
        if not raws and self.member("tool_choice"):
            self.set_member("tool_choice", None)

    def reuse_tools(self, raw: bytes, tools: tuple[Tool, ...]) -> None:
        """Take the `tools` member, and its facts, from an earlier draft."""
        self._changes, self.tools = {**self._changes, "tools": raw}, tools
        self.preamble_traits = m.traits_of(self.tools, self.system)

    def declared_tools(self) -> list[Tool]:
        """`tools` and the inline definitions."""
        return [*self.tools, *(block.definition for _, block in self.find(m.DEFINITION) if block.definition)]

    def render(self) -> list[Buffer]:
        """The body in pieces. With no edit, the one piece is the very object that came in."""
        if not self.is_changed:
            return [self.outline.body]
        changes: dict[str, Sequence[Buffer] | None] = {
            key: None if value is None else (value,) for key, value in self._changes.items()
        }
        if self.messages is not self.outline.messages:
            changes["messages"] = self._render_messages()
        return splice_members(self.outline.body, list(self.outline.members.values()), changes)

    def _render_messages(self) -> list[Buffer]:
        view = memoryview(self.outline.body)
        array, original = self.outline.members["messages"], self.outline.messages
        pieces: list[Buffer] = []
        # Neighbours that are still neighbours leave as one view, `view[start:end]`.
        start, end = array.start, original[0].start if original else array.start + 1
        for index, message in enumerate(self.messages):
            if message.raw is None and message.lead == end and index:
                end = message.end
                continue
            pieces.append(view[start:end])
            if index:
                pieces.append(view[message.lead : message.start] if message.origin > 0 else b",")
            if message.raw is None:
                start, end = message.start, message.end
            else:
                pieces.append(message.raw)
                start = end = max(message.end, 0)
        return [*pieces, view[start:end], view[original[-1].end if original else array.start + 1 : array.end]]


def new_block(value: dict[str, Any]) -> Block:
    return read_block(encode(value))


def text_block(text: str) -> Block:
    return new_block({"type": "text", "text": text})


def edit_block(block: Block, /, **changes: bytes | None) -> Block:
    return read_block(edit_object(block.raw, **changes))


def marker_of(raw: bytes) -> bytes | None:
    marker = field(raw, "cache_control")
    return marker if marker.startswith(b"{") else None


def with_marker_of(source: Block, block: Block) -> Block:
    """`block`, carrying the cache marker of the block that it replaces."""
    return edit_block(block, cache_control=marker_of(source.raw)) if source.ttl else block


def new_message(role: str, blocks: Sequence[Block]) -> Message:
    raw = b'{"role":%b,"content":[%b]}' % (encode(role), b",".join(block.raw for block in blocks))
    return replace(read_message(raw), raw=raw)
