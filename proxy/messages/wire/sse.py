"""Server-sent events, on bytes. Lines end in LF, CRLF or a lone CR; a blank line ends an event."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from typing import Any

import msgspec

# These are ints, since `b"\r" in data` first tries its operand as an int, which costs more than the search.
CR, _LF = b"\r\n"
_TWO_LINE_ENDS = (b"\n\n", b"\n\r", b"\r\r")
_BLANK_LINE = re.compile(rb"\n\n|[\r\n]\r\n?")
# The bound keeps a run that has no LF from being scanned to its end for each event.
_SIMPLE_EVENT = re.compile(rb"event:.{0,100}+\ndata: ?(.*+)\n\n")

SOLE_EVENT = re.compile(rb"(?:event: ?[\w.]++\n)?data:(.++)\n\n")  # to match a whole read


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
        # A final CR after a CRLF is probably half of another CRLF, so it waits. Any other CR ends its line at once.
        stop = len(torn) - torn.endswith(b"\r\n\r")
        last = max(torn.rfind(ends, start, stop) for ends in _TWO_LINE_ENDS)
        end = last + 2 + torn.startswith(b"\r\n", last + 1) if last >= 0 else 0
        whole = bytes(memoryview(torn)[:end])
        del torn[:end]
        if len(torn) > self._limit:
            raise EventTooLargeError
        return whole


def next_event(events: bytes, start: int) -> tuple[bytes, bytes]:
    """The event at `start`, and its data."""
    if (simple := _SIMPLE_EVENT.match(events, start)) and CR not in (event := simple[0]):
        return event, simple[1]
    blank = _BLANK_LINE.search(events, start)
    event = events[start : blank.end() if blank else None]
    return event, field_of(event)


def field_of(event: bytes, field: bytes = b"data:") -> bytes:
    return b"\n".join(_values(event, field))


def each_data(events: bytes, read: Callable[[bytes], bytes] = field_of) -> list[bytes]:
    """The data of each event, for a reader that passes none of them on. `read` gets any that is not one data line."""
    if CR in events:
        events = events.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return [
        event[6:] if event.startswith(b"data: ") and _LF not in event else read(event)
        for event in events.split(b"\n\n")
        if event
    ]


def event_name(event: bytes) -> str:
    return b"".join(_values(event, b"event:")[:1]).decode(errors="replace")


def _values(event: bytes, field: bytes) -> list[bytes]:
    lines = event.removeprefix(BOM_UTF8).splitlines()
    return [line[len(field) :].removeprefix(b" ") for line in lines if line.startswith(field)]


def frame(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


def encode_event(name: str, /, **fields: Any) -> bytes:
    return frame(name, msgspec.json.encode({"type": name, **fields}))
