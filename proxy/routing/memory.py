"""Soft state: cooldowns, failover pins and what upstreams have refused. Losing any of it costs one retry."""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence

import msgspec

from proxy.repairs.healing import NO_LESSONS, Lessons
from proxy.routing.table import Target

_TABLE_BYTES = 16 * 1024 * 1024
_ENTRY_BYTES = 300
_LONGEST_COOLDOWN = 3600.0
_PIN_SECONDS = 3600.0
_REFUSAL_SECONDS = 24 * 3600.0
_decode_refusals = msgspec.json.Decoder(dict[str, frozenset[str]]).decode

Publisher = Callable[[str, str, bytes, float], None]


class Table:
    """Values that expire, in bounded memory. Times are wall-clock, because other machines share them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.publish: Publisher | None = None
        self.entries: OrderedDict[str, tuple[bytes, float]] = OrderedDict()
        self._size = 0

    def get(self, key: str) -> bytes:
        entry = self.entries.get(key)
        if entry is None:
            return b""
        if entry[1] <= time.time():
            self._drop(key)
            return b""
        self.entries.move_to_end(key)
        return entry[0]

    def put(self, key: str, value: bytes, seconds: float) -> None:
        expires = time.time() + seconds
        self.adopt(key, value, expires)
        if self.publish is not None:
            self.publish(self.name, key, value, expires)

    def forget(self, key: str) -> None:
        if key in self.entries:
            self.put(key, b"", 0)

    def adopt(self, key: str, value: bytes, expires: float) -> None:
        """Store an entry without publishing it. An empty value deletes."""
        if key in self.entries:
            self._drop(key)
        if value:
            self.entries[key] = value, expires
            self._size += _ENTRY_BYTES + len(key) + len(value)
        while self._size > _TABLE_BYTES:
            self._drop(next(iter(self.entries)))

    def _drop(self, key: str) -> None:
        self._size -= _ENTRY_BYTES + len(key) + len(self.entries.pop(key)[0])


class Memory:
    def __init__(self) -> None:
        self.cooldowns = Table("cooldown")
        self.pins = Table("pin")
        self.refusals = Table("lessons")
        self.tables = {table.name: table for table in (self.cooldowns, self.pins, self.refusals)}

    def cool(self, target: Target, seconds: float) -> None:
        if seconds > 0:
            self.cooldowns.put(target.name, b"1", min(seconds, _LONGEST_COOLDOWN))

    def order(self, targets: Sequence[Target], pinned: bytes) -> list[Target]:
        """The pinned target first and cooling ones last: they are still tried if nothing else works."""
        return sorted(targets, key=lambda t: (bool(self.cooldowns.get(t.name)), t.name.encode() != pinned))

    def pin(self, key: str, target: Target) -> None:
        self.pins.put(key, target.name.encode(), _PIN_SECONDS)

    def recall_refusals(self, key: str) -> Lessons:
        stored = self.refusals.get(key)
        try:
            return _decode_refusals(stored) if stored else NO_LESSONS
        except ValueError:
            return NO_LESSONS

    def remember_refusals(self, key: str, refusals: Lessons) -> None:
        self.refusals.put(key, msgspec.json.encode(refusals), _REFUSAL_SECONDS)
