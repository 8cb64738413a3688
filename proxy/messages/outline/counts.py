"""Refuses a request with too many messages or blocks, before an outline of them takes memory."""

import re

import msgspec
from msgspec import Raw, Struct

from proxy.messages.errors import ApiError

MOST_MESSAGES = 100_000  # the API's own limit
MOST_BLOCKS = 250_000
SMALLEST_BLOCK = len(b"{},")
_ARRAY, _OBJECT = re.compile(rb"\["), re.compile(rb"\{")


def check_counts(body: bytes) -> int:
    """Return an upper bound on the body's blocks. Only a body that could hold too many has them counted."""
    most = len(body) // SMALLEST_BLOCK
    if most > MOST_BLOCKS:
        # Each block has a comma before it, or is first in a list whose owner has a comma between its members.
        most = body.count(b",") + 2
    return most if most <= MOST_BLOCKS else _count_blocks(body)


def check_message_count(count: int) -> None:
    if count > MOST_MESSAGES:
        raise ApiError(400, f"messages: The request has more than {MOST_MESSAGES:,} messages, which is the limit.")


def _count_blocks(body: bytes) -> int:
    """Each item is counted as it is decoded, so the decoder stops at the limit and other threads get their turns.

    Raises `msgspec.ValidationError` only for a shape that the outline would not fit either.
    """
    messages = blocks = 0

    class Item(Struct, gc=False):
        def __post_init__(self) -> None:
            nonlocal blocks
            blocks += 1
            if blocks > MOST_BLOCKS:
                raise ApiError(
                    400,
                    f"messages: The request has more than {MOST_BLOCKS:,} blocks, which is Seamline's limit. "
                    "The parts of results, citations, system blocks and tools count too.",
                )

    class Search(Struct, gc=False):
        tool_references: list[Item] | None = None

    decode_items, decode_search = msgspec.json.Decoder(list[Item]).decode, msgspec.json.Decoder(Search).decode

    class Block(Item):
        type: str
        content: Raw = Raw()
        citations: Raw = Raw()

        def __post_init__(self) -> None:
            Item.__post_init__(self)
            if self.type == "text" and _ARRAY.match(self.citations):
                decode_items(self.citations)
            elif self.type == "tool_result" and _ARRAY.match(self.content):
                decode_items(self.content)
            elif self.type == "tool_search_tool_result" and _OBJECT.match(self.content):
                decode_search(self.content)
            self.content = self.citations = nothing

    class Message(Struct, gc=False):
        content: str | list[Block]

        def __post_init__(self) -> None:
            nonlocal messages
            messages += 1
            check_message_count(messages)
            self.content = ""

    class Request(Struct, gc=False):
        messages: list[Message]
        system: Raw = Raw()
        tools: list[Item] | None = None
        mcp_servers: list[Item] | None = None
        fallbacks: list[Item] | str | None = None

    nothing = Raw()
    system = msgspec.json.Decoder(Request).decode(body).system
    if _ARRAY.match(system):
        msgspec.json.Decoder(list[Block]).decode(system)
    return blocks
