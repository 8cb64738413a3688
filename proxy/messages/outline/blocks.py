"""Reads one message, block or tool into facts. Raises `msgspec.ValidationError` for a shape that does not fit."""

import re
import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from proxy.messages import signatures
from proxy.messages.outline import advisor_shape
from proxy.messages.outline import model as m
from proxy.messages.outline.image_shape import media_type_of
from proxy.messages.outline.model import Block, Message, Sources, Tool
from proxy.messages.wire.nesting import ALWAYS_SHALLOW, NEEDS_CHECK, check_nesting
from proxy.messages.wire.splice import decode_items, field, fields

LONGEST_CALL_NAME = 200
_ABSENT = Raw()
_EMPTY_STRING = Raw(b'""')
_CALL = m.CONTENT | m.CALL
_THOUGHT = m.CONTENT | m.THINKING
_DEFERRED = m.DEFERRED | m.SEARCHABLE
_PLAIN_RESULTS = m.RESULT, m.RESULT | m.MARKED
_SERVER_HALF = m.SERVER_CALL | m.SERVER_RESULT
_is_client_id = re.compile(r"[a-zA-Z0-9_-]+").fullmatch
_is_blank = re.compile(
    rb'"(?:[ ]|\\[ntrf]|\\u00(?:0[9a-dA-D]|20|[aA]0)|\xc2\xa0|\xe2\x80[\x80-\x8a]|\xe3\x80\x80)*+"'
).fullmatch
_NOTHING = rb'|null|""|\[\s*+\]'
_is_nothing = re.compile(_NOTHING).fullmatch
_is_empty_object = re.compile(rb"\{\s*+\}").fullmatch
_is_odd_seal = re.compile(rb'"%b|(?:%b)\Z' % (re.escape(signatures.SIGNATURE_PREFIX.encode()), _NOTHING)).match
_is_array, _is_object, _is_string = (re.compile(start).match for start in (rb"\[", rb"\{", b'"'))


class Marker(Struct, gc=False):
    ttl: str | None = None


# This takes any JSON but an object, so that a block that uses a field in another way can still be decoded.
_Other = str | float | bool | list[Raw] | None


class _Source(Struct, gc=False):
    type: Any = None
    media_type: Any = None
    data: Raw = _ABSENT


class Citation(Struct, gc=False):
    type: Any = None
    url: Any = None
    document_index: Any = None
    search_result_index: Any = None

    def needs(self) -> Sources:
        documents, results = (
            n + 1 if isinstance(n, int) else 0 for n in (self.document_index, self.search_result_index)
        )
        return Sources(self.type == "web_search_result_location", documents, results)


class _WireBlock(Struct, gc=False):
    type: str
    text: Raw = _ABSENT
    id: Any = None
    tool_use_id: Any = None
    name: Any = None
    input: Raw = _ABSENT
    content: Raw = _ABSENT
    signature: Raw = _ABSENT
    data: Raw = _ABSENT
    is_error: Any = None
    status: Any = None
    tool: Raw = _ABSENT
    cache_control: Marker | None = None
    tool_changes: Raw = _ABSENT
    citations: Raw = _ABSENT
    source: _Source | _Other = None
    toolset_name: Any = None


class _WireMessage(Struct, gc=False):
    role: str
    content: str | list[_WireBlock]
    output_config: Raw = _ABSENT
    clear_at: Any = None


class _Part(Struct, gc=False):
    """One item of a result's content."""

    type: str
    text: Raw = _ABSENT
    tool_name: str = ""
    cache_control: Marker | None = None
    source: _Source | _Other = None


class _SearchContent(Struct, gc=False):
    tool_references: list[_Part] | None = None


class _Schema(Struct, gc=False, rename="camel"):
    one_of: Raw = _ABSENT
    any_of: Raw = _ABSENT
    all_of: Raw = _ABSENT


class WireTool(Struct, gc=False):
    type: str | None = None
    name: str | None = None
    defer_loading: bool | None = None
    input_schema: _Schema | _Other = None
    cache_control: Marker | None = None
    model: Any = None
    max_uses: Any = None
    max_tokens: Any = None
    caching: Any = None


class _ToolChange(Struct, gc=False):
    type: str = ""
    name: str = ""
    definition: WireTool | None = None


_decode_message = msgspec.json.Decoder(_WireMessage).decode
_decode_block = msgspec.json.Decoder(_WireBlock).decode
_decode_blocks = msgspec.json.Decoder(list[_WireBlock]).decode
_decode_parts = msgspec.json.Decoder(list[_Part]).decode
_decode_citations = msgspec.json.Decoder(list[Citation]).decode
read_citation = msgspec.json.Decoder(Citation).decode
_decode_search = msgspec.json.Decoder(_SearchContent).decode
_decode_change = msgspec.json.Decoder(_ToolChange).decode
_decode_tool = msgspec.json.Decoder(WireTool).decode
_decode_tools = msgspec.json.Decoder(list[WireTool] | None).decode

# Every message with such a block shares these objects, which keeps cached outlines small.
_PLAIN_TEXT = Block("text", m.CONTENT)
_BLANK_TEXT = Block("text", m.CONTENT | m.BLANK)
_SOURCES = {
    "web_search_tool_result": Sources(searches=1),
    "code_execution_tool_result": Sources(searches=1),  # code can search without the blocks being shown
    "web_fetch_tool_result": Sources(documents=1),
    "document": Sources(documents=1),
    "search_result": Sources(results=1),
}


def ttl_of(marker: Marker | None) -> str:
    return "" if marker is None else marker.ttl or "5m"


def read_message(source: bytes | Raw) -> Message:
    wire = _decode_message(source)
    content = wire.content
    if NEEDS_CHECK and len(source) > ALWAYS_SHALLOW and len(source) - _flat_bytes(content) > ALWAYS_SHALLOW:
        check_nesting(source, 2)
    blocks: tuple[Block, ...]
    if isinstance(content, str):
        blocks = (_BLANK_TEXT if content.isspace() else _PLAIN_TEXT,) if content else ()
    elif len(content) != 1:
        blocks = tuple([_digest(block) for block in content])
    else:
        blocks = (block := _digest(content[0]),)
        # Half of an agent's messages are one plain result, of which there is nothing more to find out.
        if block.traits in _PLAIN_RESULTS and wire.role == "user" and not (wire.output_config or wire.clear_at):
            return Message("user", blocks, block.traits, (), (block.id,), False, False)
    traits = 0
    calls, answers = [], []
    for block in blocks:
        if block.traits & m.RESULT:
            answers.append(block.id)
            if traits & m.CONTENT or wire.role != "user":
                traits |= m.UNPAIRED
        elif block.traits & m.CALL and wire.role == "assistant":
            calls.append(block.id)
        traits |= block.traits
    if len(calls) > 1 or len(answers) > 1:
        calls.sort()
        answers.sort()
        if len(set(calls)) < len(calls):
            traits |= m.UNPAIRED
    if not blocks or (traits & m.BLANK and all(block.traits & m.BLANK for block in blocks)):
        traits |= m.EMPTY
    if traits & _SERVER_HALF:
        traits |= _server_traits(wire.role, blocks, source, traits)
    configures = not _is_nothing(wire.output_config) if wire.output_config else False
    return Message(wire.role, blocks, traits, tuple(calls), tuple(answers), configures, bool(wire.clear_at))


def _flat_bytes(content: str | list[_WireBlock]) -> int:
    """The size of a message's longest strings, in which nothing nests."""
    if isinstance(content, str):
        return len(content)
    size = 0
    for block in content:
        if _is_string(value := block.content or block.text):
            size += len(value)
    return size


def read_block(raw: bytes) -> Block:
    return msgspec.structs.replace(_digest(_decode_block(raw)), raw=raw)


def read_system(source: bytes | Raw) -> tuple[Block, ...]:
    return tuple(map(_digest, _decode_blocks(source))) if _is_array(source) else ()


def read_tools(source: bytes | Raw) -> tuple[Tool, ...]:
    tools: list[Tool] = []
    names: set[str | None] = set()
    for wire in (_decode_tools(source) if source else None) or ():
        tool = _digest_tool(wire)
        if wire.name in names and wire.name:
            tool = msgspec.structs.replace(tool, traits=tool.traits | m.DUPLICATE)
        names.add(wire.name)
        tools.append(tool)
    return tuple(tools)


def read_tool(raw: bytes) -> Tool:
    return _digest_tool(_decode_tool(raw))


def _digest(wire: _WireBlock) -> Block:
    kind = wire.type
    if kind == "text":
        if _is_blank(wire.text):
            block = Block("text", m.CONTENT | m.BLANK | (m.EMPTY if len(wire.text) == 2 else 0))
        elif wire.citations and _is_array(wire.citations):
            block = _digest_cited(wire.citations)
        elif wire.cache_control is None:
            return _PLAIN_TEXT
        else:
            block = Block("text", m.CONTENT)
    elif kind == "tool_use":
        # The checks are inlined, since they run for every call of a long history.
        call_id, name = wire.id if type(wire.id) is str else "", wire.name if type(wire.name) is str else ""
        block = Block("tool_use", _CALL if _is_client_id(call_id) else _CALL | m.ODD_ID, call_id, name)
        if not _is_object(wire.input):
            block.traits |= m.ODD_INPUT
        if len(name) > LONGEST_CALL_NAME:
            block.traits |= m.LONG_NAME
    elif kind == "tool_result":
        block = _digest_result(wire)
    elif kind in ("thinking", "redacted_thinking"):
        seal = wire.signature if kind == "thinking" else wire.data
        block = Block(kind, _THOUGHT, seal=zlib.crc32(seal))
        if _is_odd_seal(seal):
            block.traits |= m.UNSIGNED if _is_nothing(seal) else m.MINTED
    elif kind in ("tool_addition", "tool_removal"):
        block = _digest_tool_change(wire)
    elif kind.endswith("_tool_use") and kind != "mcp_tool_use":
        block = _digest_server_call(wire)
    elif kind.endswith("_tool_result") and kind != "mcp_tool_result":
        block = _digest_server_result(wire)
    else:
        block = _digest_other(wire)
    if wire.toolset_name is not None:
        block.toolset = _text(wire.toolset_name)
        block.traits |= m.TOOLSET
    if wire.cache_control is not None:
        block.ttl = ttl_of(wire.cache_control)
        block.traits |= m.MARKED
    return block


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _digest_cited(source: Raw) -> Block:
    needs = [Sources(), *(citation.needs() for citation in _decode_citations(source))]
    most = Sources(*map(max, zip(*map(msgspec.structs.astuple, needs), strict=True)))
    return Block("text", m.CONTENT | m.CITES, sources=most)


def _digest_other(wire: _WireBlock) -> Block:
    block = Block(wire.type, m.CONTENT | (0 if _is_nothing(wire.tool_changes) else m.HIDDEN_TOOLS))
    if wire.type == "image":
        block.traits |= _image_traits(wire.source)
    elif wire.type in _SOURCES:
        block.traits |= m.SOURCE
        block.sources = _SOURCES[wire.type]
    elif wire.type == "fallback":
        block.traits |= m.FALLBACK
    elif wire.type == "compaction" and wire.content == _EMPTY_STRING:  # null is a summary that failed, and is legal
        block.traits |= m.EMPTY
    return block


def _image_traits(source: _Source | _Other) -> int:
    if not isinstance(source, _Source) or source.type != "base64":
        return m.IMAGE
    is_odd = source.data == _EMPTY_STRING or media_type_of(source.data) not in (None, source.media_type)
    return m.IMAGE | (m.ODD_IMAGE if is_odd else 0)


def _digest_result(wire: _WireBlock) -> Block:
    call_id = wire.tool_use_id if type(wire.tool_use_id) is str else ""
    block = Block("tool_result", m.RESULT | m.RUNNING if wire.status == "running" else m.RESULT, call_id)
    if _is_array(wire.content):
        _digest_parts(block, _decode_parts(wire.content), is_error=bool(wire.is_error))
    elif wire.is_error and _is_nothing(wire.content):
        block.traits |= m.EMPTY
    return block


def _digest_parts(result: Block, parts: list[_Part], *, is_error: bool) -> None:
    traits = m.EMPTY if is_error and all(len(part.text) == 2 for part in parts) else 0
    is_plain = True
    for part in parts:
        if part.type != "text" or part.cache_control is not None:
            is_plain = False
        if _is_blank(part.text):
            traits |= m.BLANK
    result.traits |= traits
    if is_plain:
        return
    result.references = tuple(part.tool_name for part in parts if part.type == "tool_reference")
    result.inner_ttls = tuple(ttl_of(part.cache_control) for part in parts if part.cache_control is not None)
    kinds = [part.type for part in parts if part.type != "text"]
    if result.references:
        traits |= m.REFERENCES | (m.MIXED if len(result.references) < len(parts) else 0)
    if "document" in kinds or "search_result" in kinds:
        traits |= m.SOURCE
        result.sources = Sources(0, kinds.count("document"), kinds.count("search_result"))
    for part in parts:
        if part.type == "image":
            traits |= _image_traits(part.source)
    result.traits |= traits | (m.MARKED if result.inner_ttls else 0) | (m.ODD_ERROR if is_error and kinds else 0)


def _digest_tool_change(wire: _WireBlock) -> Block:
    change = _decode_change(wire.tool) if wire.tool else _ToolChange()
    if change.definition is not None:
        tool = _digest_tool(change.definition)
        traits = m.CONTENT | m.DEFINITION | tool.traits & (m.ADVISOR | m.UNION)
        return Block(wire.type, traits, name=tool.name, definition=tool)
    if change.type == "tool_reference":
        traits = m.CONTENT | m.REFERENCES
        return Block(wire.type, traits, name=change.name, references=(change.name,))
    return Block(wire.type, m.CONTENT)


def _digest_server_call(wire: _WireBlock) -> Block:
    block = Block(wire.type, m.CONTENT | m.SERVER_CALL, _text(wire.id), _text(wire.name))
    if wire.type != "server_tool_use":
        return block
    odd_id = not advisor_shape.is_server_id(wire.id)
    if block.name == advisor_shape.NAME:
        block.traits |= m.ADVISOR | (m.MALFORMED if odd_id or not _is_empty_object(wire.input) else 0)
    elif block.name.startswith("tool_search_tool_"):
        block.traits |= m.SEARCH
    if odd_id:
        block.traits |= m.ODD_ID
    return block


def _digest_server_result(wire: _WireBlock) -> Block:
    block = Block(wire.type, m.CONTENT | m.SERVER_RESULT, _text(wire.tool_use_id))
    if wire.type in _SOURCES:
        block.traits |= m.SOURCE
        block.sources = _SOURCES[wire.type]
    elif wire.type == "tool_search_tool_result":
        block.traits |= m.SEARCH
        if _is_object(wire.content):
            block.references = tuple(part.tool_name for part in _decode_search(wire.content).tool_references or ())
    elif wire.type == advisor_shape.RESULT_TYPE:
        content = fields(wire.content) if _is_object(wire.content) else {}
        block.name = msgspec.json.decode(content["type"]) if _is_string(content.get("type", b"")) else ""
        block.traits |= m.ADVISOR | _variant_traits(block.name, content)
        if not advisor_shape.is_server_id(block.id):
            block.traits |= m.MALFORMED
    return block


def _variant_traits(variant: str, content: dict[str, Raw]) -> int:
    if variant not in advisor_shape.VARIANT_FIELDS:
        return m.UNKNOWN_VARIANT if variant else m.MALFORMED
    if not _is_string(content.get(advisor_shape.VARIANT_FIELDS[variant], b"")):
        return m.MALFORMED
    padded = 0 if content.keys() <= advisor_shape.content_fields(variant) else m.PADDED
    return padded | (m.REDACTED if variant == "advisor_redacted_result" else 0)


def _server_traits(role: str, blocks: Sequence[Block], source: bytes | Raw, traits: int) -> int:
    """What only the whole message shows: halves of pairs, and undocumented fields on Advisor blocks."""
    found = 0 if role == "assistant" else m.LOOSE
    waiting: set[str] = set()
    for block in blocks:
        if block.traits & _SERVER_HALF:
            if (block.id in waiting) == bool(block.traits & m.SERVER_CALL):
                found |= m.LOOSE
            waiting ^= {block.id}
    if traits & m.ADVISOR:
        for block, raw in zip(blocks, decode_items(field(source, "content")), strict=True):
            documented = advisor_shape.CALL_FIELDS if block.traits & m.SERVER_CALL else advisor_shape.RESULT_FIELDS
            if block.traits & m.ADVISOR and not fields(raw).keys() <= documented:
                block.traits |= m.PADDED
                found |= m.PADDED
    return found | (m.LOOSE if waiting else 0)


def _digest_tool(wire: WireTool) -> Tool:
    kind, name, ttl = wire.type or "custom", wire.name or "", ttl_of(wire.cache_control)
    traits = (_DEFERRED if wire.defer_loading else 0) | (m.MARKED if ttl else 0)
    if kind == "custom":
        schema = wire.input_schema
        if isinstance(schema, _Schema) and (schema.one_of or schema.any_of or schema.all_of):
            traits |= m.UNION
        return Tool("custom", name, traits, ttl)
    if advisor_shape.is_declaration_type(kind):
        caching = _text(wire.caching.get("ttl", "5m")) if isinstance(wire.caching, dict) else ""
        max_uses, max_tokens = (n if isinstance(n, int) else None for n in (wire.max_uses, wire.max_tokens))
        traits = traits & ~m.SEARCHABLE | m.ADVISOR
        return Tool(kind, name, traits, ttl, _text(wire.model) or None, max_uses, max_tokens, caching)
    if kind.startswith("tool_search_tool_"):
        traits |= m.SEARCH
    elif kind == "tool_reference":
        traits |= m.REFERENCES
    elif wire.input_schema is None:
        traits |= m.TYPED | (m.HIDDEN_TOOLS if kind.endswith("toolset") or not name else 0)
    return Tool(kind, name, traits, ttl)
