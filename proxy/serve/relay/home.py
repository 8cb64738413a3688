"""Where a conversation's cache is, so that it waits for that account instead of moving to another."""

import time

from proxy.messages.caching import USUAL_LIFETIME
from proxy.observe.record import Record
from proxy.routing.state.table import Table
from proxy.routing.table import Target

_LONG_CACHE_SECONDS = 3600.0


class Home:
    def __init__(self, warmth: Table, conversation: str) -> None:
        self._warmth, self._conversation = warmth, conversation

    def seconds_at(self, target: Target) -> float:
        """How much longer the conversation is warm there."""
        is_there = self._warmth.get(self._conversation) == target.name.encode()
        return self._warmth.seconds_left(self._conversation) if is_there else 0.0

    def note_answer(self, record: Record, target: Target) -> None:
        """Take in what a turn or a renewal, last sent to this target, did with the cache."""
        # A target that failed without an answer does not hold what an earlier one cached.
        if record.bill.cache is None or (used := record.bill.cache.last).provider != target.provider.name:
            return
        is_long = used.cache_write_1h and used.cache_write_1h == used.cache_write
        lifetime = _LONG_CACHE_SECONDS if is_long else target.provider.settings.cache_ttl_seconds or USUAL_LIFETIME
        seconds = lifetime - (time.monotonic() - record.started - record.attempts[-1].at_ms / 1000)
        if seconds > 0 and (used.cache_read or used.cache_write):
            self._warmth.put(self._conversation, target.name.encode(), max(seconds, self.seconds_at(target)))
        elif self.seconds_at(target):
            self._warmth.forget(self._conversation)
