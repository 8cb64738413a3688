"""Bytes as Unicode: file encodings, invalid UTF-8, and unpaired surrogate escapes."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

# A whole run of backslashes is matched, because only an odd one starts an escape.
_SURROGATE = re.compile(rb"\\(?<!\\\\)(?:\\\\)*+u[dD](?:([89abAB])|[c-fC-F])[0-9a-fA-F]{2}")
_LOW_SURROGATE = re.compile(rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_ESCAPE_LENGTH = 6
# Decoding in slices keeps the discarded text small: one emoji would make a whole body's four times its size.
_SLICE = 1 << 14
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def lone_surrogates(source: bytes) -> Iterator[int]:
    """Where each unpaired escape starts."""
    position = 0
    while found := _SURROGATE.search(source, position):
        position = found.end()
        if found[1] and _LOW_SURROGATE.match(source, position):
            position += _ESCAPE_LENGTH
        else:
            yield position - _ESCAPE_LENGTH


def replace_lone_surrogates(source: bytes) -> tuple[bytes, int]:
    """The text with U+FFFD's escape, which has the same length, for each unpaired one; and how many there were."""
    mended, count = bytearray(), 0
    for position in lone_surrogates(source):
        mended = mended or bytearray(source)
        mended[position : position + _ESCAPE_LENGTH] = rb"\ufffd"
        count += 1
    return bytes(mended) if count else source, count


def check_utf8(source: bytes) -> None:
    """Raise `UnicodeDecodeError` unless the bytes are UTF-8. msgspec does not look at the strings that it skips."""
    if source.isascii():
        return
    view = memoryview(source)
    position = 0
    while position < len(source):
        end = position + _SLICE
        position += codecs.utf_8_decode(view[position:end], "strict", end >= len(source))[1]


def read_object(source: bytes) -> dict[str, Any] | None:
    """An upstream's JSON object, read leniently; `None` if it is anything else."""
    try:
        try:
            return _decode_object(source)
        except ValueError:
            return _decode_object(replace_lone_surrogates(source)[0].decode(errors="replace"))
    except (ValueError, RecursionError):
        return None


def decode_file(data: bytes) -> str:
    """A text file as editors and shells save it: UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    return data.decode(json.detect_encoding(data))
