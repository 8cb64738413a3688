"""Reads a request body into an outline, from scratch or by extending the outline of the turn before."""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from proxy.messages.errors import ApiError
from proxy.messages.outline.blocks import Marker, read_message, read_system, read_tools, ttl_of
from proxy.messages.outline.counts import MOST_BLOCKS, SMALLEST_BLOCK, check_counts, check_message_count
from proxy.messages.outline.model import (
    MARKED,
    REFERENCES,
    UNPAIRED,
    Block,
    Envelope,
    Message,
    Outline,
    Tool,
    traits_of,
)
from proxy.messages.wire import nesting
from proxy.messages.wire.splice import Member, decode_items, item_spans, scan_members, value_end
from proxy.messages.wire.text import check_utf8, replace_lone_surrogates

_ARRAY_START = re.compile(rb"\[")
_ARRAY_END = re.compile(rb"\s*+\]")
_MOST_FIELDS = 1000
_NULL = Raw(b"null")
_COUNTED_MARKERS = 5  # one more than the API takes
_MOST_DIGITS = 10
_HAS_PARTS = MARKED | REFERENCES  # A rule may have to edit the parts of such a block one by one.
_COMMA = re.compile(rb"\s*+,")


class MisfitError(Exception):
    """Valid JSON that is not shaped like a Messages request."""


class _Setting(Struct, gc=False):
    """What is read of any small object in the envelope. The rest is skipped, however much there is."""

    type: Any = None
    name: Any = None
    model: Any = None
    user_id: Any = None
    block_binding: Any = None
    token: Raw = Raw()
    format: Raw = Raw()


class _WireRequest(Struct, gc=False):
    model: str
    messages: list[Raw]
    stream: bool | None = None
    max_tokens: Raw = Raw()
    system: Raw = Raw()
    tools: Raw = Raw()
    cache_control: Marker | None = None
    tool_choice: _Setting | None = None
    thread: _Setting | None = None
    thinking: _Setting | None = None
    metadata: _Setting | None = None
    resumption: _Setting | None = None
    output_config: _Setting | None = None
    output_format: Raw = Raw()
    mcp_servers: list[Raw] | None = None
    fallbacks: list[_Setting] | str | None = None


class _ModelOnly(Struct):
    model: str


_decode_request = msgspec.json.Decoder(_WireRequest).decode
_decode_any = msgspec.json.Decoder(Raw).decode


def read_request(body: bytes, previous: Outline | None = None) -> tuple[Outline, int]:
    """The outline, and how many lone surrogates had to be replaced in its body to read it.

    Raises `ApiError` for invalid JSON or a limit passed, and `MisfitError` for another shape.
    """
    try:
        try:
            return _read(body, previous), 0
        except (ValueError, MisfitError):
            mended, count = replace_lone_surrogates(body)
            # A decoder stops at the first wrong shape, so only this shows whether the rest is JSON.
            check_utf8(mended)
            _decode_any(mended)
            if nesting.NEEDS_CHECK:
                nesting.check_nesting(mended)
            if not count:
                raise
            return _read(mended, previous), count
    except msgspec.ValidationError as error:
        raise MisfitError(str(error)) from None
    except RecursionError:
        raise ApiError(
            400, f"The request body is nested too deeply: the limit is {nesting.DEEPEST:,} levels."
        ) from None
    except UnicodeDecodeError:
        raise ApiError(400, "The request body is not valid JSON: it is not UTF-8.") from None
    except msgspec.DecodeError as error:
        raise ApiError(400, f"The request body is not valid JSON: {error if body else 'it is empty'}.") from None


def read_model(body: bytes) -> str:
    """The model that a misfit body names, if it names one."""
    try:
        return msgspec.json.decode(replace_lone_surrogates(body)[0], type=_ModelOnly).model
    except ValueError:
        return ""


def _read(body: bytes, previous: Outline | None) -> Outline:
    return (previous and _extend(previous, body)) or _read_whole(body)


def _read_whole(body: bytes) -> Outline:
    block_count_bound = check_counts(body)
    wire = _decode_request(body)
    check_message_count(len(wire.messages))
    check_utf8(body)
    messages: list[Message] = []
    likely = {"system": wire.system, "tools": wire.tools}

    def find_end(key: str, start: int) -> int:
        if key != "messages" or not wire.messages or messages:
            return value_end(body, start, likely.get(key))
        try:
            spans = item_spans(body, start, wire.messages)
        except ValueError:
            return value_end(body, start)
        _read_messages(wire.messages, spans, messages)
        close = _ARRAY_END.match(body, spans[-1][1])
        return close.end() if close else value_end(body, start)

    found = scan_members(body, find_end, _MOST_FIELDS)
    members = {member.key: member for member in found}
    if len(members) < len(found):
        # Parsers disagree on which of two equal keys wins, so neither a check nor an edit could be trusted.
        repeated = next(member.key for member in found if members[member.key] is not member)
        raise MisfitError(f"the key `{repeated[:50]}` appears twice")
    for member in found if nesting.NEEDS_CHECK else ():
        if member.end - member.start > nesting.ALWAYS_SHALLOW and member.key != "messages":
            nesting.check_nesting(body[member.start : member.end], 1)
    if len(members) > _MOST_FIELDS:
        raise ApiError(400, f"The request has more than {_MOST_FIELDS:,} top-level fields, which is Seamline's limit.")
    return Outline(body, _read_envelope(wire), messages, members, block_count_bound)


def _read_messages(raws: list[Raw], spans: list[tuple[int, int]], messages: list[Message]) -> None:
    last = messages[-1] if messages else None
    lead, traits, blocks, waiting = (
        (last.end, last.traits_so_far, last.blocks_so_far, last.calls) if last else (spans[0][0], 0, 0, ())
    )
    ttls = last.ttls_so_far if last else ()
    for raw, (start, end) in zip(raws, spans, strict=True):
        try:
            message = read_message(raw)
        except msgspec.ValidationError as error:
            raise MisfitError(f"messages.{len(messages)}: {error}") from None
        message.origin, message.lead, message.start = len(messages), lead, start
        message.end = lead = end
        message.traits_so_far = traits = traits | message.traits | (0 if message.answers == waiting else UNPAIRED)
        message.blocks_so_far = blocks = blocks + len(message.blocks)
        if message.traits & _HAS_PARTS:
            message.blocks_so_far = blocks = blocks + sum(
                [len(b.inner_ttls) + len(b.references) for b in message.blocks]
            )
            if len(ttls) < _COUNTED_MARKERS:
                ttls += tuple([ttl for block in message.blocks for ttl in (*block.inner_ttls, block.ttl) if ttl])
        message.ttls_so_far, waiting = ttls, message.calls
        messages.append(message)


def _read_envelope(wire: _WireRequest) -> Envelope:
    forced = wire.tool_choice and wire.tool_choice.name
    user_id = wire.metadata and wire.metadata.user_id
    tools, system = read_tools(wire.tools) if wire.tools else (), read_system(wire.system) if wire.system else ()
    limit = bytes(wire.max_tokens) if len(wire.max_tokens) < _MOST_DIGITS else b""
    envelope = Envelope(
        wire.model,  # These go by position, since Python passes a longer list of keywords through a dict.
        bool(wire.stream),
        tools,
        system,
        ttl_of(wire.cache_control),
        forced_tool=forced if isinstance(forced, str) else None,
        is_extraction=_is_extraction(wire),
        has_resumption=wire.resumption is not None and wire.resumption.type != "disabled",
        resumes=wire.resumption is not None and _is_given(wire.resumption.token),
        has_thread=wire.thread is not None,
        continues_thread=wire.thread is not None and wire.thread.type == "continue",
        sets_block_binding=wire.thinking is not None and wire.thinking.block_binding is not None,
        has_mcp_servers=bool(wire.mcp_servers),
        user_id=user_id if isinstance(user_id, str) else "",
        fallback_models=_fallback_models(wire.fallbacks) if wire.fallbacks else (),
        max_tokens=int(limit) if limit.isdigit() else None,
        traits=traits_of(tools, system) if tools or system else 0,
    )
    if envelope.ttl or envelope.traits & MARKED:
        parts: tuple[Tool | Block | Envelope, ...] = (*tools, *system, envelope)
        envelope.marker_ttls = tuple([part.ttl for part in parts if part.ttl])
    return envelope


def _is_extraction(wire: _WireRequest) -> bool:
    if wire.tool_choice is not None and wire.tool_choice.type in ("tool", "any"):
        return True
    return _is_given(wire.output_format) or (wire.output_config is not None and _is_given(wire.output_config.format))


def _is_given(value: Raw) -> bool:
    return bool(value) and value != _NULL


def _fallback_models(fallbacks: list[_Setting] | str) -> tuple[str | None, ...]:
    if isinstance(fallbacks, str):
        return (None,)
    return tuple(fallback.model if isinstance(fallback.model, str) else None for fallback in fallbacks)


def _extend(previous: Outline, body: bytes) -> Outline | None:
    """The outline of a body that differs from the previous one only towards the end of `messages`, or `None`.

    It equals what `_read_whole` gives. The bytes up to the array's `[`, or to the end of some message, are the same, so
    a parser is in the same state there. The bytes from the array's `]` on are the same. If what lies between is a run
    of whole values, the parser reaches that `]` in the same state too.
    """
    old = memoryview(previous.body)
    array = previous.members["messages"]
    growth = len(body) - len(old)
    close = array.end - 1 + growth
    if close <= array.start or not body.endswith(old[array.end - 1 :]):
        return None
    messages = previous.messages[: _shared_messages(previous.messages, old, body, close)]
    if not messages and not body.startswith(old[: array.start + 1]):
        return None
    cut = messages[-1].end if messages else array.start
    block_count_bound = previous.block_count_bound + (close - cut) // SMALLEST_BLOCK
    if block_count_bound > MOST_BLOCKS:
        block_count_bound = check_counts(body)
    if lead := (_COMMA if messages else _ARRAY_START).match(body, cut, close):
        fresh = b"".join((b"[", memoryview(body)[lead.end() : close + 1]))
        try:
            raws = decode_items(fresh)
        except ValueError:
            return None
        if not raws:
            return None
        check_message_count(len(messages) + len(raws))
        check_utf8(fresh)
        _read_messages(raws, item_spans(body, cut, raws), messages)
    elif body[cut:close].strip(b" \t\r\n"):
        return None
    members = {
        key: at if at.end < array.end else Member(key, at.key_start + growth, at.start + growth, at.end + growth)
        for key, at in previous.members.items()
    }
    members["messages"] = Member("messages", array.key_start, array.start, close + 1)
    return Outline(body, previous.envelope, messages, members, block_count_bound)


def _shared_messages(messages: list[Message], old: memoryview, body: bytes, limit: int) -> int:
    """How many messages end inside the bytes that both bodies start with. No byte is compared more than twice."""
    same, same_end, differs = 0, 0, len(messages) + 1
    # A client moves its cache marker, so the last message or two usually differ: try just before them first.
    count = len(messages) - 2 if len(messages) > 2 else 1
    while same + 1 < differs:
        end = messages[count - 1].end
        if end <= limit and body.startswith(old[same_end:end], same_end):
            same, same_end = count, end
        else:
            differs = count
        count = (same + differs) // 2
    return same
