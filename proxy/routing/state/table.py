"""Values that expire, in bounded memory."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable

_TABLE_BYTES = 16 * 1024 * 1024
_ENTRY_BYTES = 300

Publisher = Callable[[str, str, bytes, float], None]


class Table:
    """A map whose entries expire. Its times are wall-clock, because other machines share them.

    A key may start with its owner and a colon. A full table drops the least recently used entry of whoever holds most.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.publish: Publisher | None = None
        self.entries: dict[str, tuple[bytes, float]] = {}
        self._sizes: dict[str, OrderedDict[str, int]] = defaultdict(OrderedDict)  # by owner, oldest first
        self._held: Counter[str] = Counter()
        self._size = 0

    def get(self, key: str) -> bytes:
        entry = self.entries.get(key)
        if entry is None:
            return b""
        if entry[1] <= time.time():
            self._drop(key)
            return b""
        self._sizes[_owner(key)].move_to_end(key)
        return entry[0]

    def seconds_left(self, key: str) -> float:
        return self.entries[key][1] - time.time() if self.get(key) else 0.0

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
            size = self._sizes[_owner(key)][key] = _ENTRY_BYTES + len(key) + len(value)
            self._held[_owner(key)] += size
            self._size += size
        while self._size > _TABLE_BYTES:
            self._drop(next(iter(self._sizes[self._held.most_common(1)[0][0]])))

    def expire(self) -> None:
        """Drop expired entries, since requests skip hashing their keys once a table is empty."""
        now = time.time()
        for key in [key for key, (_, expires) in self.entries.items() if expires <= now]:
            self._drop(key)

    def _drop(self, key: str) -> None:
        owner = _owner(key)
        size = self._sizes[owner].pop(key)
        self._held[owner] -= size
        self._size -= size
        del self.entries[key]
        if not self._sizes[owner]:
            del self._sizes[owner], self._held[owner]


def _owner(key: str) -> str:
    return key[:3] if key[3:4] == ":" else ""
