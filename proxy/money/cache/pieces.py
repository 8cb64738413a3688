"""A prompt as a run of digests that two requests share wherever the API's cache sees no difference.

A piece is one tool, one block of `system`, a whole assistant message, or one block of any other message, so that a
prompt merged into the message before it is no change. It is stored as its flags, the number of look-back positions
that it takes, and a digest.

The digest is of the piece's plain form: compact JSON without markers, a block inside a message of its own, and a
result's only text block as a string. Most messages arrive in that form, and are hashed where they lie.
"""

import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_digest as digest

from proxy.messages.outline import model as m
from proxy.messages.outline.model import Message, Tool
from proxy.messages.wire.splice import Buffer, decode_items, encode, fields

OPENS = 1 << 0  # the first piece of a message, or an item of `tools` or `system`
IGNORED = 1 << 1  # not part of the prompt; it is kept so that later pieces keep their numbers
RESULT = 1 << 2
IMAGE = 1 << 3
ASSISTANT = 1 << 4
USER = 1 << 5
ROLE = ASSISTANT | USER
MARKER = 3 << 6
UNTIMED, FIVE_MINUTES, ONE_HOUR = 1 << 6, 2 << 6, 3 << 6
REMINDER = 1 << 8  # one of Claude Code's notes, beside a prompt
CITABLE = 1 << 9  # a document or search result with citations switched on, or a result that holds one

_TAG, _LAYOUT = struct.Struct("<HB"), struct.Struct("<HB8s")
_NOTHING = _LAYOUT.pack(OPENS | IGNORED, 0, b"")
_ROLES = {"assistant": ASSISTANT, "user": USER}
_MOST_POSITIONS = 255
_ARRAY, _STRING, _ATTRIBUTION = map(re.compile, (rb"\[", b'"', b'"x-anthropic-billing-header:'))
_REMINDER = re.compile(b'"<system-reminder>')
_Fields = dict[str, Raw]
_TEXT, _TOOL_RESULT, _IMAGE = Raw(b'"text"'), Raw(b'"tool_result"'), Raw(b'"image"')

_PLAIN_REPLY = b'{"role":"assistant","content":[{"type":"'
_PLAIN_PROMPT = re.compile(
    rb'\{"role":"user","content":\[\{"(?:type":"text",'
    rb'|(?:type":"tool_result","tool_use_id":"[^"]*+"|tool_use_id":"[^"]*+","type":"tool_result"),"content":")'
)
_MARKED_ENDINGS = [
    (b',"cache_control":{"type":"ephemeral"%b}}]}' % ttl, marker)
    for ttl, marker in ((b"", UNTIMED), (b',"ttl":"1h"', ONE_HOUR))
]
_REPLY_TAGS = [_TAG.pack(OPENS | ASSISTANT, positions) for positions in range(_MOST_POSITIONS + 1)]
_TEXT_TAG, _RESULT_TAG, _TOOL_TAG = (_TAG.pack(OPENS | flags, 1) for flags in (USER, USER | RESULT, 0))


class Piece(Struct, gc=False):
    flags: int
    positions: int
    digest: bytes
    index: int  # of its message, tool or system block


class _WireMessage(Struct, gc=False):
    content: Raw


_decode_message = msgspec.json.Decoder(_WireMessage).decode
_decode_blocks = msgspec.json.Decoder(list[_Fields]).decode
# Fractions stay as they were written, because some are too large for a float.
decode_value = msgspec.json.Decoder(float_hook=Raw).decode


def unpack(packed: bytes) -> Iterator[Piece]:
    index = -1
    for flags, positions, value in _LAYOUT.iter_unpack(packed):
        index += flags & OPENS
        yield Piece(flags, positions, value, index)


def identity(message: bytes) -> bytes:
    """The digests that identify a first message, less the reminders that Claude Code moves when the model changes."""
    found = list(_LAYOUT.iter_unpack(message))
    return b"".join([value for flags, _, value in found if not flags & REMINDER] or [value for _, _, value in found])


def pack_messages(messages: Sequence[Message], body: bytes, *, is_spaced: bool) -> bytes:
    """Pack the messages' pieces. Each message keeps its own and turns share messages, so only new ones are hashed."""
    view = memoryview(body)
    for message in [message for message in messages if not message.digest]:
        start, blocks, tag = message.start, message.blocks, b""
        is_marked = message.traits & m.MARKED
        if is_marked and message.raw is None and (pieces := _pack_marked_prompt(message, body)):
            message.digest = pieces
            continue
        if message.raw is None and not is_marked:
            if message.role == "assistant":
                if len(blocks) <= _MOST_POSITIONS and body.startswith(_PLAIN_REPLY, start):
                    tag = _REPLY_TAGS[_reply_positions(message)]
            elif len(blocks) == 1 and _PLAIN_PROMPT.match(body, start):
                tag = _RESULT_TAG if message.answers else _TEXT_TAG
        if tag:
            message.digest = tag + digest(view[start : message.end])
        else:
            message.digest = _pack_message(message, message.raw or view[start : message.end], is_spaced)
    return b"".join([message.digest for message in messages])


def pack_tools(tools: Sequence[Tool], source: bytes, *, is_spaced: bool) -> bytes:
    """Pack a piece for each tool that is not deferred."""
    packed = []
    for tool, raw in zip(tools, decode_items(_compact(source, is_spaced)) if tools else (), strict=True):
        if tool.traits & m.DEFERRED:
            continue
        if tool.ttl:
            members = fields(raw)
            packed.append(_LAYOUT.pack(OPENS | _take_marker(members), 1, digest(encode(members))))
        else:
            packed.append(_TOOL_TAG + digest(raw))
    return b"".join(packed)


def pack_system(source: bytes, *, is_spaced: bool) -> bytes:
    packed = []
    for index, block in enumerate(_blocks(_compact(source, is_spaced)) if source else ()):
        text = block.get("text", _TEXT)
        flags = IGNORED if index == 0 and _ATTRIBUTION.match(text) else 0
        packed.append(_LAYOUT.pack(OPENS | flags | _take_marker(block), 1, digest(text)))
    return b"".join(packed)


def marker_flags(marker: Any) -> int:
    if not isinstance(marker, dict):
        return 0
    ttl = marker.get("ttl")
    return ONE_HOUR if ttl == "1h" else FIVE_MINUTES if ttl else UNTIMED


def _reply_positions(message: Message) -> int:
    """Count a reply's look-back positions. Its calls stand together, and so take one position."""
    return len(message.blocks) - len(message.calls) + 1 if message.calls else len(message.blocks)


def _pack_marked_prompt(message: Message, body: bytes) -> bytes:
    """The piece of a turn's usual last message, whose one block is plain but for a marker at its end; else nothing."""
    if len(message.blocks) == 1 and message.blocks[0].ttl and _PLAIN_PROMPT.match(body, message.start):
        for ending, marker in _MARKED_ENDINGS:
            if body.endswith(ending, message.start, message.end):
                plain = body[message.start : message.end - len(ending)] + b"}]}"
                return _LAYOUT.pack(OPENS | USER | marker | (RESULT if message.answers else 0), 1, digest(plain))
    return b""


def _pack_message(message: Message, source: Buffer, is_spaced: bool) -> bytes:
    if not message.blocks:
        return _NOTHING
    role = _ROLES.get(message.role, 0)
    blocks = _blocks(_decode_message(_compact(source, is_spaced)).content)
    flags = [role | _make_plain(block) for block in blocks]
    if role == ASSISTANT:
        last_marked = next((flag for flag in reversed(flags) if flag & MARKER), role)
        positions = min(_reply_positions(message), _MOST_POSITIONS)
        return _LAYOUT.pack(OPENS | last_marked, positions, _message_digest(message.role, blocks))
    flags[0] |= OPENS
    return b"".join(
        [
            _LAYOUT.pack(flag, 1, _message_digest(message.role, [block]))
            for flag, block in zip(flags, blocks, strict=True)
        ]
    )


def _message_digest(role: str, blocks: list[_Fields]) -> bytes:
    if len(blocks) == 1 and blocks[0].get("type") == _TEXT:
        blocks = [{"type": _TEXT} | blocks[0]]  # the key order that string content gets
    return digest(encode({"role": role, "content": blocks}))


def _make_plain(block: _Fields) -> int:
    """Put a block into its plain form, and return its flags."""
    flags, kind = _take_marker(block), block.get("type")
    if kind == _TEXT:
        return flags | (REMINDER if _REMINDER.match(block.get("text", _TEXT)) else 0)
    if kind != _TOOL_RESULT:
        return flags | _attachment_flags(block)
    if _ARRAY.match(content := block.get("content", _TEXT)):
        parts = _decode_blocks(content)
        for part in parts:
            marker = _take_marker(part)
            flags |= (0 if flags & MARKER else marker) | _attachment_flags(part)
        is_one_text = len(parts) == 1 and parts[0].keys() == {"type", "text"}
        block["content"] = parts[0]["text"] if is_one_text else Raw(encode(parts))
    return flags | RESULT


def _attachment_flags(block: _Fields) -> int:
    if "citations" not in block:
        return IMAGE if block.get("type") == _IMAGE else 0
    citations = decode_value(block["citations"])
    return CITABLE if isinstance(citations, dict) and citations.get("enabled") is True else 0


def _take_marker(block: _Fields) -> int:
    marker = block.pop("cache_control", None)
    return 0 if marker is None else marker_flags(decode_value(marker))


def _blocks(content: Buffer | Raw) -> list[_Fields]:
    if _STRING.match(content):
        return [{"type": _TEXT, "text": Raw(content)}] if len(content) > len(b'""') else []
    return _decode_blocks(content) if _ARRAY.match(content) else []


def _compact(source: Buffer, is_spaced: bool) -> Buffer:
    return encode(decode_value(source)) if is_spaced else source
