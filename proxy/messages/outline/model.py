"""The facts about a request that decisions read. They hold no text and no view of the body, and never change.

Traits are bits, set while a message is read and gathered upwards, so that a rule with nothing to look at costs
one `&`. They are plain ints because `enum.IntFlag` operators run in Python.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from proxy.messages.wire.splice import Member

MARKED = 1 << 0  # carries `cache_control`
THINKING = 1 << 1
UNSIGNED = 1 << 2  # thinking with no signature
MINTED = 1 << 3  # thinking that this proxy signed
BLANK = 1 << 4  # text that is only white space
EMPTY = 1 << 5  # empty text, an empty error result, or a message with nothing in it
CALL = 1 << 6  # a client tool call
RESULT = 1 << 7  # its result
CONTENT = 1 << 8  # anything but a client tool's result; in a user message it ends the assistant's turn
RUNNING = 1 << 9  # a result that says its tool is still running, so more may follow
ODD_ID = 1 << 10  # an id outside the API's pattern
UNPAIRED = 1 << 11  # client calls and results that need a closer look
SERVER_CALL = 1 << 12
SERVER_RESULT = 1 << 13
LOOSE = 1 << 14  # a server call or result whose other half is not in the same message
SEARCH = 1 << 15  # a tool-search call, result or tool
REFERENCES = 1 << 16  # names tools: a result that lists them, or a tool change
MIXED = 1 << 17  # a result with references beside other content
DEFINITION = 1 << 18  # defines a tool inline
HIDDEN_TOOLS = 1 << 19  # brings in tools whose names the request does not show
ADVISOR = 1 << 20  # an Advisor call, result or declaration
MALFORMED = 1 << 21  # an Advisor block that the API would refuse
REDACTED = 1 << 22  # encrypted advice
UNKNOWN_VARIANT = 1 << 23  # an Advisor result of an undocumented type
PADDED = 1 << 24  # an Advisor block with undocumented fields
DEFERRED = 1 << 25
TYPED = 1 << 26  # a tool that Anthropic defines, with no schema of its own
IMAGE = 1 << 27  # an image, or a result that holds one
ODD_IMAGE = 1 << 28  # one that is empty, or not of the kind that it is labelled
ODD_ERROR = 1 << 29  # an error result that holds more than text
ODD_INPUT = 1 << 30  # a client call whose input is not an object
LONG_NAME = 1 << 31  # a client call whose name is over the API's limit
CITES = 1 << 32  # text with citations
SOURCE = 1 << 33  # something that text can cite, or a result that holds it
TOOLSET = 1 << 34  # a call to a member of a toolset, or a result that names one
FALLBACK = 1 << 35  # where another model took the turn over
UNION = 1 << 36  # a tool whose schema has `oneOf`, `anyOf` or `allOf` at its root
DUPLICATE = 1 << 37  # a tool with the name of an earlier one
SEARCHABLE = 1 << 38  # a deferred tool other than the Advisor, which clients defer without having a search


class Sources(Struct, frozen=True, gc=False):
    """How many things of each kind a block holds that can be cited, or how many its citations need."""

    searches: int = 0  # web searches
    documents: int = 0
    results: int = 0  # `search_result` blocks

    def exceeds(self, other: "Sources") -> bool:
        return self.searches > other.searches or self.documents > other.documents or self.results > other.results


class Tool(Struct, frozen=True, gc=False):
    type: str
    name: str
    traits: int
    ttl: str
    model: str | None = None
    max_uses: int | None = None
    max_tokens: int | None = None
    caching: str = ""


class Block(Struct, gc=False):
    type: str
    traits: int
    id: str = ""  # a call's own id, or the id that a result answers
    name: str = ""
    ttl: str = ""  # of its cache marker, if it has one
    references: tuple[str, ...] = ()
    inner_ttls: tuple[str, ...] = ()  # markers inside a result's content
    seal: int = 0  # a checksum of a thinking block's signature
    definition: Tool | None = None
    toolset: str = ""
    sources: Sources = Sources()
    raw: bytes = b""  # only once a draft has opened the block


class Message(Struct, gc=False):
    role: str
    blocks: tuple[Block, ...]
    traits: int
    calls: tuple[str, ...]  # sorted ids of client tool calls
    answers: tuple[str, ...]  # sorted ids that its results answer
    has_output_config: bool
    is_transient: bool  # it has `clear_at`, and so can carry no marker
    origin: int = -1  # its index in the client's array; -1 for a message that was added
    lead: int = -1  # where the comma and spacing before it start
    start: int = -1
    end: int = -1
    raw: bytes | None = None  # only if it differs from the client's bytes
    # These sum up the client's messages up to and including this one, so that a later turn need not read them again.
    traits_so_far: int = 0
    blocks_so_far: int = 0
    ttls_so_far: tuple[str, ...] = ()  # of their first few cache markers
    # These are filled in on first use, and so are kept for the conversation's later turns.
    digest: Any = None  # for the cache diagnosis
    memo: Any = None  # its translation
    files: tuple[int, int] | None = None  # its files' estimated tokens, and their bytes
    conversation: bytes = b""  # of a first message: the name that it gives its conversation

    @property
    def is_setting(self) -> bool:
        """An empty system message with `output_config`: valid anywhere, and part of no turn."""
        return self.role == "system" and self.has_output_config and not self.blocks


class Envelope(Struct):
    """Everything but the messages. The turns of one conversation share it."""

    model: str
    stream: bool
    tools: tuple[Tool, ...]
    system: tuple[Block, ...]
    ttl: str
    forced_tool: str | None
    is_extraction: bool  # It forces a tool or asks for structured output.
    has_resumption: bool
    resumes: bool  # it carries a resumption token
    has_thread: bool
    continues_thread: bool
    sets_block_binding: bool
    has_mcp_servers: bool
    user_id: str
    fallback_models: tuple[str | None, ...]  # `None` for one that the request leaves to the API
    max_tokens: int | None
    traits: int  # of `tools` and `system`
    marker_ttls: tuple[str, ...] = ()  # of the cache markers outside the messages
    preamble_digest: bytes = b""  # of `system` and `tools`, filled in on first use
    injection: tuple[tuple[str, ...], bytes, tuple[Tool, ...]] | None = None  # the core list, and `tools` under it
    is_renewable: bool | None = None  # by its settings, filled in on first use
    precedent: Any = None  # what the policies decided for the last turn
    digest: Any = None  # for the cache diagnosis
    memo: Any = None  # the translation of `system` and `tools`


class Outline(Struct):
    body: bytes
    envelope: Envelope
    messages: list[Message]
    members: dict[str, Member]
    block_count_bound: int  # an upper bound on the request's blocks

    @property
    def size(self) -> int:
        """How many messages, blocks and tools a plan may have to go through."""
        blocks = self.messages[-1].blocks_so_far if self.messages else 0
        return len(self.messages) + blocks + len(self.envelope.tools) + len(self.envelope.system)

    def member(self, key: str) -> bytes:
        found = self.members.get(key)
        return self.body[found.start : found.end] if found else b""


Place = tuple[int, int]
"""A block's position: the index of its message, and its index there."""


def traits_of(*groups: Iterable[Tool | Block]) -> int:
    traits = 0
    for group in groups:
        for item in group:
            traits |= item.traits
    return traits
