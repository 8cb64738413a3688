"""The content blocks of a message in flight: the Advisor pairing check, and the indexes that the client sees."""

from msgspec import Struct

from proxy.messages.outline import advisor_shape
from proxy.messages.reasons import EDITS_IN_FLIGHT
from proxy.messages.stream.message import Json, as_object, assemble, block_events
from proxy.messages.wire.sse import EventTooLargeError, encode_event

EXCHANGE_OUTCOMES = ("advised", "error", "withheld", "closed", "proxy-advised", "proxy-error")
_DROPPED, _HELD, _DEFERRED = -1, -2, -3
_NO_TEXT = {"type": "text", "text": ""}


class Watch(Struct, frozen=True, gc=False):
    """What to expect of one upstream response."""

    checks: bool = False
    has_advisor: bool = False  # the upstream was sent the declaration
    pending: frozenset[str] = frozenset()  # Advisor calls in the history that await a result
    intercepts: bool = False  # calls to a function named `advisor` are the proxy's to answer
    only_documented: bool = False  # a result of another variant would be dropped when it is replayed


UNCHECKED = Watch()


class Pairing:
    """Each method takes an event, decoded and as it came, and returns what the client gets for it."""

    __slots__ = (
        "_deferred", "_held", "_limit", "_next_index", "_routes", "_unanswered", "_waiting", "_watch", "_withheld",
        "asked", "calls_client", "is_changed", "is_plain", "outcomes",
    )  # fmt: skip

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._next_index = 0
        self._unanswered: dict[str, None] = {}  # calls that went out in this message, in order
        self._withheld: set[str] = set()
        self.outcomes: list[str] = []
        self.is_changed = False

    def begin_leg(self, watch: Watch) -> None:
        self._watch = watch
        self._waiting = set(watch.pending)
        self._routes: dict[object, int] = {}  # the upstream's index to the client's, or to a fate
        self._held: list[tuple[Json, bytes]] = []
        self._deferred = bytearray()
        self.is_plain = not self.is_changed  # the open block's deltas can leave unread
        self.asked = 0  # intercepted calls
        self.calls_client = False

    def start(self, event: Json, raw: bytes) -> bytes:
        self._drop_held()
        block = as_object(event.get("content_block"))
        kind, is_named = block.get("type"), block.get("name") == advisor_shape.NAME
        if self._watch.checks and kind == "server_tool_use" and is_named:
            self._held.append((event, raw))
            return self._divert(event, _HELD)
        if self._watch.checks and kind == advisor_shape.RESULT_TYPE:
            return self._result(event, raw, block)
        if kind == "tool_use":
            if is_named and self._watch.intercepts:
                self.asked += 1
                return self._divert(event, _DROPPED)
            self.calls_client = True
        if self.asked:
            # What follows a call waits for its result, so that the client gets the pair side by side.
            self._deferred += raw
            return self._divert(event, _DEFERRED)
        return self._open(event, raw)

    def start_text(self, index: int, raw: bytes) -> bytes:
        """Do what `start` does, for an empty text block whose event has not been decoded."""
        if self.is_changed or self._held:
            return self.start({"type": "content_block_start", "index": index, "content_block": _NO_TEXT}, raw)
        self._routes[index], self._next_index = index, index + 1
        return raw

    def inside(self, event: Json, raw: bytes) -> bytes:
        """Take a block's delta or its stop."""
        index = _index(event)
        route = self._routes.get(index)
        if route is None:
            return b"" if self.is_changed else raw
        if route >= 0:
            if event.get("incomplete"):
                self._next_index = route  # the client discards the block, and the next one takes its index
            return raw if route == index else _renumbered(event, route)
        if route == _DEFERRED:
            self._deferred += raw
            if len(self._deferred) > self._limit:
                raise EventTooLargeError
        elif route == _HELD:
            self._held.append((event, raw))
            if event["type"] == "content_block_stop":
                return self._release_call()
            if len(self._held) > 64:  # A sound call has an empty input, which takes far fewer events.
                self._drop_held()
        return b""

    @property
    def reasons(self) -> list[str]:
        """The reason codes of what the check has edited."""
        return [reason for outcome, reason in EDITS_IN_FLIGHT.items() if outcome in self.outcomes]

    @property
    def is_open_ended(self) -> bool:
        return bool(self._held or self._unanswered)

    def end(self, *, goes_on: bool) -> bytes:
        """Close the unanswered calls, unless `goes_on` says that a later request can still bring their results."""
        self._drop_held()
        if not self._unanswered or goes_on:
            return b""
        return b"".join(map(self._close_call, list(self._unanswered)))

    def insert(self, block: Json) -> bytes:
        self.is_changed = True
        self._next_index += 1
        return block_events(self._next_index - 1, block)

    def release_deferred(self) -> bytes:
        blocks = assemble(bytes(self._deferred))["content"]
        self._deferred.clear()
        return b"".join(map(self.insert, blocks))

    def _open(self, event: Json, raw: bytes) -> bytes:
        index = _index(event)
        route = self._next_index if self.is_changed or index is None or index < 0 else index
        self._routes[index] = route
        self._next_index = route + 1
        self.is_plain = route == index
        return raw if self.is_plain else _renumbered(event, route)

    def _divert(self, event: Json, fate: int) -> bytes:
        self._routes[_index(event)] = fate
        self.is_plain = False
        self.is_changed |= fate != _HELD
        return b""

    def _release_call(self) -> bytes:
        (start, start_raw), *rest = self._held
        call = assemble(b"".join(raw for _, raw in self._held))["content"] or [{}]
        call_id = call[0].get("id")
        is_sound = call[0].get("input") == {} == start["content_block"].get("input") and advisor_shape.is_server_id(
            call_id
        )
        if not (self._watch.has_advisor and is_sound) or call_id in self._waiting:
            self._drop_held()
            return b""
        self._held.clear()
        self._waiting.add(call_id)
        self._unanswered[call_id] = None
        return self._open(start, start_raw) + b"".join(self.inside(event, raw) for event, raw in rest)

    def _drop_held(self) -> None:
        if self._held:
            start = self._held[0][0]
            self._held.clear()
            self._withheld.add(str(start["content_block"].get("id")))
            self.outcomes.append("withheld")
            self._divert(start, _DROPPED)

    def _result(self, event: Json, raw: bytes, block: Json) -> bytes:
        call_id = str(block.get("tool_use_id"))
        if call_id not in self._waiting:
            if call_id not in self._withheld:
                self.outcomes.append("withheld")
            return self._divert(event, _DROPPED)
        content = as_object(block.get("content"))
        variant = content.get("type")
        required = advisor_shape.VARIANT_FIELDS.get(variant, "type") if isinstance(variant, str) else "type"
        if not isinstance(content.get(required), str) or (required == "type" and self._watch.only_documented):
            return self._divert(event, _DROPPED) + self._close_call(call_id)
        self._answered(call_id, "error" if variant == "advisor_tool_result_error" else "advised")
        return self._open(event, raw)

    def _close_call(self, call_id: str) -> bytes:
        self._answered(call_id, "closed")
        return self.insert(advisor_shape.result_block(call_id, advisor_shape.error_content("unavailable")))

    def _answered(self, call_id: str, outcome: str) -> None:
        self._waiting.discard(call_id)
        self._unanswered.pop(call_id, None)
        self.outcomes.append(outcome)


def _index(event: Json) -> int | None:
    index = event.get("index")
    return index if isinstance(index, int) else None


def _renumbered(event: Json, index: int) -> bytes:
    return encode_event(event["type"], **event | {"index": index})
