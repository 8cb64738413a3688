"""Server-sent events, on bytes. Lines end in LF or CRLF; a blank line ends an event."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

_BLANK_LINE = re.compile(rb"\n\r?\n")
_SIMPLE_EVENT = re.compile(rb"(?:event:.*+\n)?data: ?(.*+)(?<!\r)\n\n")
_DATA_LINE = re.compile(rb"^data: ?([^\r\n]*+)", re.MULTILINE)
_NAME_LINE = re.compile(rb"^event: ?([^\r\n]*+)", re.MULTILINE)


class EventTooLargeError(Exception):
    """The upstream is sending one event, or one held-back block, without end."""


class EventBuffer:
    """Turns reads into runs of whole events. Only new bytes are searched, and a run that came whole is not copied."""

    __slots__ = ("_limit", "torn")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.torn = bytearray()

    def feed(self, data: bytes) -> bytes:
        torn = self.torn
        if not torn and data.endswith((b"\n\n", b"\n\r\n")):
            return data
        # A blank line's first two bytes may have come in the last read.
        start = max(len(torn) - 2, 0)
        torn += data
        plain, windows = torn.rfind(b"\n\n", start), torn.rfind(b"\n\r\n", start)
        end = max(plain + 2 if plain >= 0 else 0, windows + 3 if windows >= 0 else 0)
        whole = bytes(memoryview(torn)[:end])
        del torn[:end]
        if len(torn) > self._limit:
            raise EventTooLargeError
        return whole


def next_event(events: bytes, start: int) -> tuple[bytes, bytes]:
    """The event at `start`, and its data."""
    if simple := _SIMPLE_EVENT.match(events, start):
        return simple[0], simple[1]
    blank = _BLANK_LINE.search(events, start)
    event = events[start : blank.end() if blank else None]
    return event, b"\n".join(_DATA_LINE.findall(event))


def each_data(events: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(events):
        event, data = next_event(events, start)
        start += len(event)
        yield data


def event_name(event: bytes) -> str:
    name = _NAME_LINE.search(event)
    return name[1].decode(errors="replace") if name else ""


def frame(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


def encode_event(name: str, /, **fields: Any) -> bytes:
    return frame(name, msgspec.json.encode({"type": name, **fields}))
