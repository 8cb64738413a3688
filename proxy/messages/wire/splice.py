"""Edits to JSON text that copy every byte they do not change.

All input has already passed a JSON decoder, so these scanners only locate; they do not validate.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec import Raw

Buffer = bytes | memoryview

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_SCALAR = re.compile(_STRING + rb'|[^\s,\]}\[{"]++')
_TOKEN = re.compile(_STRING + rb"|([\[{])|([\]}])")
# This matches a key, and also its value if that is short and plain, as most are.
_MEMBER = re.compile(rb"\s*+[{,]\s*+(" + _STRING + rb')\s*+:\s*+("[^"\\]{0,80}+"|[-+.\w]*+)')
_ITEM_LEAD = re.compile(rb"\s*+[\[,]\s*+")

_BACKSLASH = ord("\\")  # `in` finds a number several times faster than one byte
_COMMA = ord(",")

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
decode_items = msgspec.json.Decoder(list[Raw]).decode
encode = msgspec.json.encode


class Member(msgspec.Struct, frozen=True, gc=False):
    """Where one `"key": value` of an object lies."""

    key: str
    key_start: int
    start: int
    end: int


def value_end(source: bytes, start: int, likely: Raw | None = None) -> int:
    """Where the value at `start` ends. A decoder's view of it, if given and right, saves the slow scan."""
    if likely and source[start] in b'"[{' and source.startswith(likely, start):
        return start + len(likely)
    if scalar := _SCALAR.match(source, start):
        return scalar.end()
    depth = 0
    for token in _TOKEN.finditer(source, start):
        if token.lastindex:
            depth += 1 if token.lastindex == 1 else -1
            if not depth:
                return token.end()
    raise ValueError("unterminated JSON value")


def scan_members(source: bytes, find_end: Callable[[str, int], int], most: float = math.inf) -> list[Member]:
    """An object's members in order, repeats included. `find_end` is given a key and its value's start."""
    members: list[Member] = []
    position = 0
    while len(members) <= most and (found := _MEMBER.match(source, position)):
        quoted = found[1]
        key = msgspec.json.decode(quoted) if _BACKSLASH in quoted else quoted[1:-1].decode()
        start, position = found.span(2)
        if start == position:
            position = find_end(key, start)
        members.append(Member(key, found.start(1), start, position))
    return members


def item_spans(source: bytes, position: int, items: Sequence[Raw]) -> list[tuple[int, int]]:
    """Where each item lies, given the position of the `[` or `,` before the first."""
    spans = []
    for item in items:
        if source[position] != _COMMA or not source.startswith(item, start := position + 1):
            lead = _ITEM_LEAD.match(source, position)
            if lead is None or not source.startswith(item, start := lead.end()):
                raise ValueError("the items are not at this position")
        position = start + len(item)
        spans.append((start, position))
    return spans


def splice_members(
    source: bytes, members: Sequence[Member], changes: Mapping[str, Sequence[Buffer] | None]
) -> list[Buffer]:
    """The object with members replaced, added at the end, or removed (`None`), as views of the source."""
    view = memoryview(source)
    pieces: list[Buffer] = []
    copied = 0
    any_kept = False
    for number, member in enumerate(members):
        value = changes.get(member.key, ())
        if value is not None:
            any_kept = True
            if value:
                pieces += (view[copied : member.start], *value)
                copied = member.end
        elif any_kept:
            pieces.append(view[copied : members[number - 1].end])
            copied = member.end
        else:
            pieces.append(view[copied : member.key_start])
            copied = members[number + 1].key_start if number + 1 < len(members) else member.end
    tail = members[-1].end if members else source.index(b"{") + 1
    pieces.append(view[copied:tail])
    present = {member.key for member in members}
    for key, value in changes.items():
        if value is not None and key not in present:
            pieces += (b"%b%b:" % (b"," if any_kept else b"", encode(key)), *value)
            any_kept = True
    pieces.append(view[tail:])
    return [piece for piece in pieces if piece]


def fields(source: Buffer | Raw) -> dict[str, Raw]:
    return _decode_fields(source)


def field(source: bytes | Raw, key: str) -> bytes:
    """One member's JSON, or nothing if the object lacks it."""
    return bytes(_decode_fields(source).get(key, b""))


def edit_object(source: bytes, /, **changes: bytes | None) -> bytes:
    """The object with members set to new JSON, or removed (`None`)."""
    values = _decode_fields(source)
    members = scan_members(source, lambda key, start: value_end(source, start, values[key]))
    wrapped = {key: None if value is None else (value,) for key, value in changes.items()}
    return b"".join(splice_members(source, members, wrapped))


def items(source: Buffer) -> list[bytes]:
    return [bytes(item) for item in decode_items(source)]


def edit_array(source: bytes, new_items: Sequence[bytes]) -> bytes:
    """The array with these items. One that was there before keeps the spacing around it."""
    spans = item_spans(source, 0, decode_items(source))
    if not spans or not new_items:
        return b"[%b]" % b",".join(new_items)
    numbers: dict[bytes, list[int]] = {}  # last first, so that equal items take their places in order
    for place, (start, end) in reversed(list(enumerate(spans))):
        numbers.setdefault(source[start:end], []).append(place)
    pieces = [source[: spans[0][0]]]
    previous: int | None = None
    for position, item in enumerate(new_items):
        number = numbers[item].pop() if numbers.get(item) else None
        if position:
            gap = number or (previous + 1 if previous is not None and previous + 1 < len(spans) else 0)
            pieces.append(source[spans[gap - 1][1] : spans[gap][0]] if gap else b",")
        pieces.append(item)
        previous = number
    pieces.append(source[spans[-1][1] :])
    return b"".join(pieces)
