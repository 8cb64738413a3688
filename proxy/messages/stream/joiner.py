"""Joins one or more upstream legs into the one message that the client sees.

A single healthy leg leaves byte for byte. Every answer passes through here as Anthropic events, whether it came as
such, as JSON, or from a translator, so there is one pairing check and one way to continue a turn.
"""

import re
from collections.abc import Callable

from proxy.messages.stream.message import MESSAGE_STOP, Json, as_object, merge_usage
from proxy.messages.stream.pairing import Pairing, Watch
from proxy.messages.stream.usage import DELTA_FRAMING, LegUsage, total_usage
from proxy.messages.wire.sse import CR, EventBuffer, encode_event, event_name, next_event
from proxy.messages.wire.text import read_object

# This matches what needs no decoding while the open block is plain: a run of its deltas, its usual stop and pings,
# or the start of a text block. Failing that, it matches the data of one event that is laid out as usual.
_NEXT = re.compile(
    rb"((?:event: ?(?:(?:content_block_delta|ping)\ndata:.*+"
    rb'|content_block_stop\ndata: \{"type":"content_block_stop","index":\d++ *+\} *+)\n\n)++)'
    rb'|event: content_block_start\ndata: \{"type":"content_block_start","index":(\d{1,9}),'
    rb'"content_block":\{"type":"text","text":""\} *+\} *+\n\n'
    rb"|event:.*+\ndata: ?(.*+)\n\n"
)
_QUIET_RUN, _TEXT_START, _USUAL_EVENT = 1, 2, 3


class Joiner:
    __slots__ = (
        "_buffer",
        "_container",
        "_ending",
        "_ending_raw",
        "_is_first_leg",
        "_limit",
        "blocks",
        "error",
        "has_content",
        "is_ended",
        "is_held",
        "may_pause",
        "spend",
        "spends",
        "stop_reason",
    )  # fmt: skip

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ending: Json = {}
        self._ending_raw = b""
        self.blocks = Pairing(limit)
        self._container: object = None
        self.spends: list[LegUsage] = []  # of the legs that the client has seen

    def begin_leg(self, provider: str, watch: Watch, *, may_pause: bool) -> None:
        """With `may_pause`, an ending of `pause_turn` is held back, as is one that follows an intercepted call."""
        self._is_first_leg = not self._ending
        self.blocks.is_changed |= not self._is_first_leg
        self.blocks.begin_leg(watch)
        self._buffer = EventBuffer(self._limit)
        self.spend, self.may_pause = LegUsage(provider, "", {}), may_pause
        self.has_content = False
        self.is_ended = False  # by `message_stop` or `error`
        self.is_held = False
        self.stop_reason: object = None
        self.error: bytes | None = None  # an `error` event, which is left to the caller to send

    @property
    def passes_deltas(self) -> bool:
        """A read of whole delta events would come out as it went in, so it need not be fed."""
        return self.blocks.is_plain and not (self._buffer.torn or self.is_ended or self.is_held)

    @property
    def held(self) -> int:
        return len(self._buffer.torn)

    @property
    def held_ending(self) -> Json:
        """What a later leg must carry on from the ending that is held back."""
        return {"container": self._container, "stop_details": self.spend.ending.get("stop_details")}

    def feed(self, data: bytes, skip_deltas: Callable[[bytes, int], int] | None = None) -> bytes:
        """`skip_deltas` finds the end of a run of deltas, if there is a quicker way than the pattern."""
        events = self._buffer.feed(data)
        blocks, out, runs = self.blocks, [], []
        start, size, is_usual = 0, len(events), CR not in events
        while start < size and self.error is None:
            is_plain = is_usual and blocks.is_plain and not (self.is_held or self.is_ended)
            if is_plain and skip_deltas is not None and (end := skip_deltas(events, start)) > start:
                runs.append(raw := events[start:end])
                out.append(raw)
            elif not (is_plain and (found := _NEXT.match(events, start))):
                raw, data = next_event(events, start)
                out.append(self._on_event(raw, data))
            elif (kind := found.lastindex) == _USUAL_EVENT:
                out.append(self._on_event(raw := found[0], found[_USUAL_EVENT]))
            elif kind == _QUIET_RUN:
                runs.append(raw := found[0])
                out.append(raw)
            else:
                self.has_content = self.spend.has_output = True
                out.append(blocks.start_text(int(found[_TEXT_START]), raw := found[0]))
            start += len(raw)
        # The size of the output matters only to an answer that ends without its count.
        if runs and not (self.spend.is_final and self.spend.usage.get("output_tokens")):
            for run in runs:
                if deltas := run.count(b"_block_delta\n"):
                    self.spend.output_characters += len(run) - deltas * DELTA_FRAMING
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
            self.spend.output_characters += max(len(raw) - DELTA_FRAMING, 0)
            return self.blocks.inside(event, raw)
        if kind == "content_block_start":
            self.has_content = True
            self.spend.note_block(as_object(event.get("content_block")))
            return self.blocks.start(event, raw)
        if kind == "message_start":
            message = as_object(event.get("message"))
            spend = self.spend
            spend.model, spend.opening = str(message.get("model") or spend.model), as_object(message.get("usage"))
            spend.message_id = str(message.get("id") or "")
            merge_usage(spend.usage, spend.opening)
            self._container = message.get("container") or self._container
            self.spends.append(spend)
            return raw if self._is_first_leg else b""
        if kind == "message_delta":
            return self._on_message_delta(event, raw)
        if kind == "message_stop":
            if len(event) > 1:
                self.spend.note_stop(event)
            return self._on_message_stop(raw)
        if kind == "error" or (kind is None and event_name(raw) == "error"):
            self.is_ended, self.is_held = True, False
            self.error = raw
        return b"" if self.error else raw

    def _on_message_delta(self, event: Json, raw: bytes) -> bytes:
        self.has_content = True
        spend, delta = self.spend, as_object(event.get("delta"))
        spend.note_closing(as_object(event.get("usage")))
        stop_reason, self._container = delta.get("stop_reason"), delta.get("container") or self._container
        if stop_reason is not None:
            spend.ending, spend.is_final = delta, bool(event.get("usage"))
        if self.is_held:
            self._ending_raw += raw
            return b""
        self.stop_reason = stop_reason or self.stop_reason
        closing = b"" if stop_reason is None else self._end_blocks()
        if self.blocks.asked or (self.may_pause and stop_reason == "pause_turn"):
            self._ending, self._ending_raw, self.is_held = event, raw, True
            return closing
        return closing + (raw if self._is_first_leg else self._with_total_usage(event))

    def _on_message_stop(self, raw: bytes) -> bytes:
        if self.blocks.asked and not self.is_held:
            ending = {"type": "message_delta", "delta": {"stop_reason": "tool_use", "stop_sequence": None}, "usage": {}}
            closing = self._on_message_delta(ending, encode_event("message_delta", **ending))
        else:
            closing = self._end_blocks()
        self.has_content = self.is_ended = True
        if self.is_held:
            self._ending_raw += raw
            return closing
        return closing + raw

    def _end_blocks(self) -> bytes:
        if not self.blocks.is_open_ended:
            return b""
        resumption = as_object(as_object(self.spend.ending.get("stop_details")).get("resumption"))
        return self.blocks.end(goes_on=self.stop_reason in ("pause_turn", "tool_use") or "token" in resumption)

    def _with_total_usage(self, event: Json) -> bytes:
        if self._container:  # the client needs it, whichever leg named it
            event = event | {"delta": as_object(event.get("delta")) | {"container": self._container}}
        return encode_event("message_delta", **event | {"usage": total_usage(self.spends)})
