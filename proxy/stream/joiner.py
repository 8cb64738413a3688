"""Joins one or more upstream legs into the one message that the client sees.

A single healthy leg leaves byte for byte. Every answer passes through here as Anthropic events, whether it came as
such, as JSON, or from a translator, so there is one pairing check and one way to continue a turn.
"""

import re

from proxy.stream.message import MESSAGE_STOP, Json, as_object, merge_usage
from proxy.stream.pairing import Pairing, Watch
from proxy.stream.usage import Spend, total_usage
from proxy.wire.sse import EventBuffer, encode_event, event_name, next_event
from proxy.wire.text import read_object

# A run of events that change nothing while the open block is plain: its deltas, its usual stop, and pings.
_QUIET_RUN = re.compile(
    rb"(?:event: ?(?:(?:content_block_delta|ping)\r?\ndata:.*+"
    rb'|content_block_stop\ndata: \{"type":"content_block_stop","index":\d++ *+\} *+)\n\r?\n)++'
)


class Joiner:
    __slots__ = (
        "_buffer",
        "_ending",
        "_ending_raw",
        "_is_first_leg",
        "_limit",
        "_provider",
        "_usage",
        "blocks",
        "error",
        "has_content",
        "is_ended",
        "is_held",
        "may_pause",
        "spends",
        "stop_reason",
    )  # fmt: skip

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ending: Json = {}
        self._ending_raw = b""
        self.blocks = Pairing(limit)
        self.spends: list[Spend] = []

    def begin_leg(self, provider: str, watch: Watch, *, may_pause: bool) -> None:
        """With `may_pause`, an ending of `pause_turn` is held back, as is one that follows an intercepted call."""
        self._is_first_leg = not self._ending
        self.blocks.is_changed |= not self._is_first_leg
        self.blocks.begin_leg(watch)
        self._buffer = EventBuffer(self._limit)
        self._provider, self.may_pause = provider, may_pause
        self._usage: Json = {}
        self.has_content = False
        self.is_ended = False  # by `message_stop` or `error`
        self.is_held = False
        self.stop_reason: object = None
        self.error: bytes | None = None  # an `error` event, which is left to the caller to send

    @property
    def passes_deltas(self) -> bool:
        """A read of whole delta events would come out as it went in, so it need not be fed."""
        return self.blocks.is_plain and not (self._buffer.torn or self.is_ended or self.is_held)

    def feed(self, data: bytes) -> bytes:
        events = self._buffer.feed(data)
        blocks, out = self.blocks, []
        start, size = 0, len(events)
        while start < size and self.error is None:
            if blocks.is_plain and not self.is_held and (quiet := _QUIET_RUN.match(events, start)):
                out.append(quiet[0])
                start = quiet.end()
                if start == size:
                    break
            raw, data = next_event(events, start)
            out.append(self._on_event(raw, data))
            start += len(raw)
        return b"".join(out)

    def leftover(self) -> bytes:
        """White space after the last event, which belongs to a stream that is passed on unchanged."""
        torn = self._buffer.torn
        return bytes(torn) if torn and self.is_ended and not self.is_held and torn.isspace() else b""

    def release(self, stop_reason: str | None = None) -> bytes:
        """The ending that was held back, with the usage of every leg."""
        self.is_held = False
        if len(self.spends) <= 1 and stop_reason is None:
            return self._ending_raw
        delta = as_object(self._ending.get("delta")) | ({"stop_reason": stop_reason} if stop_reason else {})
        return self._with_total_usage(self._ending | {"delta": delta}) + MESSAGE_STOP

    def _on_event(self, raw: bytes, data: bytes) -> bytes:
        if self.is_ended:
            return b"" if self.is_held else raw
        if raw == MESSAGE_STOP:
            return self._on_message_stop(raw)
        event = read_object(data) or {}
        kind = event.get("type")
        if kind in ("content_block_delta", "content_block_stop"):
            return self.blocks.inside(event, raw)
        if kind == "content_block_start":
            self.has_content = True
            return self.blocks.start(event, raw)
        if kind == "message_start":
            message = as_object(event.get("message"))
            merge_usage(self._usage, message.get("usage"))
            self.spends.append(Spend(self._provider, str(message.get("model") or ""), self._usage))
            return raw if self._is_first_leg else b""
        if kind == "message_delta":
            return self._on_message_delta(event, raw)
        if kind == "message_stop":
            return self._on_message_stop(raw)
        if kind == "error" or (kind is None and event_name(raw) == "error"):
            self.is_ended, self.is_held = True, False
            self.error = raw
        return b"" if self.error else raw

    def _on_message_delta(self, event: Json, raw: bytes) -> bytes:
        self.has_content = True
        merge_usage(self._usage, event.get("usage"))
        stop_reason = as_object(event.get("delta")).get("stop_reason")
        if self.is_held:
            self._ending_raw += raw
            return b""
        self.stop_reason = stop_reason or self.stop_reason
        closing = b"" if stop_reason is None else self.blocks.end(stop_reason)
        if self.blocks.asked or (self.may_pause and stop_reason == "pause_turn"):
            self._ending, self._ending_raw, self.is_held = event, raw, True
            return closing
        return closing + (raw if self._is_first_leg else self._with_total_usage(event))

    def _on_message_stop(self, raw: bytes) -> bytes:
        if self.blocks.asked and not self.is_held:
            ending = {"type": "message_delta", "delta": {"stop_reason": "tool_use", "stop_sequence": None}, "usage": {}}
            closing = self._on_message_delta(ending, encode_event("message_delta", **ending))
        else:
            closing = self.blocks.end(self.stop_reason)
        self.has_content = self.is_ended = True
        if self.is_held:
            self._ending_raw += raw
            return closing
        return closing + raw

    def _with_total_usage(self, event: Json) -> bytes:
        return encode_event("message_delta", **event | {"usage": total_usage(self.spends)})
