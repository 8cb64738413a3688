"""Reads a stream's JSON chunks, and rejoins a character that a server has split between two of them."""

import json
import re
from typing import Any

import msgspec

from proxy.messages.stream.message import Json
from proxy.messages.wire.splice import encode
from proxy.messages.wire.sse import event_name, field_of
from proxy.messages.wire.text import lone_surrogates, replace_lone_surrogates

# These match the first bytes of a UTF-8 character at the end of a string, and its other bytes at the start of one.
_FIRST_BYTES = re.compile(rb'(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})(?=")')
_OTHER_BYTES = re.compile(rb'(?<=")(?=[\x80-\xbf])')
_HIGH_SURROGATE = re.compile(rb'\\u[dD][89abAB][0-9a-fA-F]{2}(?=")')
_LOW_SURROGATE = re.compile(rb'(?<=")(?=\\u[dD][c-fC-F])')
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def payload_of(event: bytes) -> bytes:
    """An event's chunk. Some servers frame an error so that a strict reader would skip it, and then say `[DONE]`."""
    data = field_of(event)
    if error := field_of(event, b"error:") or (data if event_name(event) == "error" else b""):
        chunk = read_chunk(error) or {"error": error.decode(errors="replace")}
        return encode(chunk | {"error": chunk.get("error") or chunk})
    return data or (event if event.lstrip().startswith(b"{") else b"")


def read_sound_chunk(payload: bytes) -> Json | None:
    """The chunk's object, if it is strict JSON with only whole characters."""
    try:
        return _decode(payload)
    except (ValueError, RecursionError):
        return None


def read_chunk(payload: bytes) -> Json | None:
    """The chunk's object, with U+FFFD for each broken character. `NaN` passes, since servers in Python write it."""
    if (chunk := read_sound_chunk(payload)) is not None:
        return chunk
    try:
        value = json.loads(replace_lone_surrogates(payload)[0].decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else {} if value is None else None


def ends_in_half(payload: bytes) -> bool:
    """Whether a string in this chunk ends in the middle of a character."""
    return bool(_high_surrogates(payload) or _FIRST_BYTES.search(payload))


def rejoin(earlier: bytes, later: bytes) -> tuple[bytes, bytes]:
    """Move the half character that ends `earlier` to its other half in `later`, if that is there.

    A chunk may hold the same text in two fields, so every such half moves.
    """
    halves, rest = _high_surrogates(earlier), _LOW_SURROGATE
    if not halves:
        halves, rest = list(_FIRST_BYTES.finditer(earlier)), _OTHER_BYTES
    later, moved = rest.subn(lambda _: halves[0][0], later)
    if not moved:
        return earlier, later
    starts, ends = [0, *(half.end() for half in halves)], [*(half.start() for half in halves), len(earlier)]
    return b"".join(earlier[start:end] for start, end in zip(starts, ends, strict=True)), later


def _high_surrogates(payload: bytes) -> list[re.Match[bytes]]:
    return [found for start in lone_surrogates(payload) if (found := _HIGH_SURROGATE.match(payload, start))]
