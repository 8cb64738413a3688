"""AWS's binary event stream. Numbers are big-endian, and a read may end anywhere.

frame:  length (4) | headers' length (4) | CRC32 of those (4) | headers | payload | CRC32 of all before (4)
header: name's length (1) | name | type (1) | value
"""

import struct
from zlib import crc32

Frame = tuple[dict[str, str], bytes]
"""The headers that are strings, and the payload. Frames with equal headers share the dict."""

_PRELUDE = 12
_read_prelude = struct.Struct(">III").unpack_from
_read_checksum = struct.Struct(">I").unpack_from
_LONGEST_HEADERS = 128 * 1024  # the format's own limit
_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_BYTES, _STRING = 6, 7


class FrameReader:
    """Turns reads into frames. At a damaged one it gives those before it, sets `damage`, and reads no more."""

    __slots__ = ("_headers", "_limit", "_raw_headers", "_torn", "_wanted", "damage")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._torn = bytearray()
        self._wanted = 0  # the size at which `_torn` is worth another look
        self._raw_headers = b""
        self._headers: dict[str, str] = {}
        self.damage = ""

    def feed(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        if self.damage:
            return frames
        if torn := self._torn:
            torn += data
            if len(torn) < self._wanted:
                return frames
            data = bytes(torn)
            torn.clear()
        try:
            if (used := self._read(data, frames)) < len(data):
                torn += memoryview(data)[used:]
        except ValueError as error:
            self.damage = str(error)
        return frames

    def peek(self, data: bytes) -> Frame | None:
        """The frame, if the read is exactly one, sound, and with the headers of the last. It changes nothing."""
        known = self._raw_headers
        middle = _PRELUDE + len(known)
        if self._torn or self.damage or not middle + 4 <= len(data) <= self._limit or data[_PRELUDE:middle] != known:
            return None
        if _read_prelude(data) != (len(data), len(known), crc32(data[:8])):
            return None
        return (self._headers, data[middle:-4]) if crc32(data[:-4]) == _read_checksum(data, -4)[0] else None

    def _read(self, data: bytes, frames: list[Frame]) -> int:
        start, size = 0, len(data)
        while size - start >= _PRELUDE:
            length, headers_length, checksum = _read_prelude(data, start)
            if crc32(data[start : start + 8]) != checksum:
                raise ValueError("a frame whose length fails its checksum")
            if length > self._limit:
                raise ValueError("a frame larger than Seamline will hold")
            if headers_length > _LONGEST_HEADERS or headers_length + _PRELUDE + 4 > length:
                raise ValueError("a frame whose headers do not fit in it")
            if size - start < length:
                self._wanted = length
                return start
            middle, end = start + _PRELUDE + headers_length, start + length - 4
            if crc32(data[start:end]) != _read_checksum(data, end)[0]:
                raise ValueError("a frame that fails its checksum")
            # Nearly every frame has the headers of the one before, and reading them costs more than all the rest.
            if (raw_headers := data[start + _PRELUDE : middle]) != self._raw_headers:
                self._headers, self._raw_headers = _read_headers(raw_headers), raw_headers
            frames.append((self._headers, data[middle:end]))
            start += length
        self._wanted = _PRELUDE
        return start


def _read_headers(raw: bytes) -> dict[str, str]:
    headers = {}
    position = 0
    while position < len(raw):
        name_end = position + 1 + raw[position]
        kind = raw[name_end] if name_end < len(raw) else -1
        if kind in (_BYTES, _STRING):
            end = name_end + 3 + int.from_bytes(raw[name_end + 1 : name_end + 3])
        else:
            end = name_end + 1 + _VALUE_SIZES.get(kind, len(raw))
        if end > len(raw):
            raise ValueError("a frame with a header that cannot be read")
        if kind == _STRING:
            name, value = raw[position + 1 : name_end], raw[name_end + 3 : end]
            headers[name.decode(errors="replace")] = value.decode(errors="replace")
        position = end
    return headers
