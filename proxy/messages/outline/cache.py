"""The latest outline of each active conversation, so that its next turn decodes only what is new.

A miss costs about five times a hit. The key is only a guess at which entry will help: `read_request` compares the
bytes before it reuses anything.
"""

from collections import OrderedDict
from collections.abc import Hashable

from xxhash import xxh3_64_intdigest

from proxy.messages.outline.model import Outline

SMALLEST_BODY = 16 * 1024  # A smaller body's outline is kept on its connection, and not here.
_SAMPLE_BYTES = 4096
_MESSAGE_BYTES = 600  # what the facts about a typical message weigh
_PLACEHOLDER_BYTES = 400
_LIFETIME_SECONDS = 120.0
_SHARE_FOR_NEWCOMERS = 16


class OutlineCache:
    """A full cache turns newcomers away until an entry expires.

    If it evicted instead, agents that take turns would each lose their entry just before they needed it.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[Outline | None, int, float]] = OrderedDict()

    @staticmethod
    def key(caller: Hashable, body: bytes) -> Hashable:
        start = body.find(b'"messages"')
        return hash(caller), xxh3_64_intdigest(body[start : start + _SAMPLE_BYTES])

    def get(self, key: Hashable) -> Outline | None:
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: Hashable, outline: Outline, now: float, *, is_kept: bool) -> None:
        """Keep an outline. `is_kept` says that its body is held for a pause anyway, and so costs nothing more.

        Any other new body may never come again, so those share a small part of the room. Once that is full, only the
        key is noted, and the conversation's next turn is let in.
        """
        if replaced := self._entries.pop(key, None):
            self.size -= replaced[1]
        injection, memo = outline.envelope.injection, outline.envelope.memo
        weight = len(outline.body) + _MESSAGE_BYTES * len(outline.messages) + (len(injection[1]) if injection else 0)
        weight += memo.weight if memo is not None else 0
        if self.size + weight <= (self.capacity if is_kept or replaced else self.capacity // _SHARE_FOR_NEWCOMERS):
            self._entries[key] = outline, weight, now
            self.size += weight
        elif self.size + _PLACEHOLDER_BYTES <= self.capacity:
            self._entries[key] = None, _PLACEHOLDER_BYTES, now
            self.size += _PLACEHOLDER_BYTES

    def touch(self, key: Hashable, now: float) -> None:
        if entry := self._entries.pop(key, None):
            self._entries[key] = entry[0], entry[1], now

    def expire(self, now: float) -> None:
        """Let idle conversations go, and the oldest if a reload has lowered the capacity."""
        while self._entries:
            _, weight, used_at = next(iter(self._entries.values()))
            if now - used_at < _LIFETIME_SECONDS and self.size <= self.capacity:
                break
            self._entries.popitem(last=False)
            self.size -= weight
