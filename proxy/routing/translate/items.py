"""Keeps track of a Responses stream's output items, so that each is said exactly once.

Servers differ in how they name an item. Some give no id or no index, and some give a new id in every event.
"""

import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from proxy.messages.stream.message import Json


@dataclass(slots=True, eq=False)
class Item:
    kind: str
    id: str | None = None
    index: int | None = None
    opening: Json = field(default_factory=dict)  # a call, as it was announced
    arguments: list[str] = field(default_factory=list)
    is_said: bool = False  # It has gone out, in deltas or whole.
    is_finished: bool = False
    parts: list[str] = field(default_factory=list)  # its content, as events of their own gave each part whole
    # A length and a checksum stand for the text that has gone out, so that no copy of it is kept.
    _length: int = 0
    _checksum: int = 0

    def note_text(self, text: str) -> None:
        self._length += len(text)
        self._checksum = zlib.crc32(text.encode(), self._checksum)

    def rest_of(self, text: str) -> str:
        """What a whole text adds to that which has gone out. One that starts differently adds nothing."""
        return text[self._length :] if zlib.crc32(text[: self._length].encode()) == self._checksum else ""


class Items:
    def __init__(self) -> None:
        self.all: list[Item] = []
        self._named: dict[tuple[str, str | int | None], Item] = {}
        self._unfinished: dict[str, deque[Item]] = defaultdict(deque)

    def add(self, kind: str, item_id: object, index: object) -> Item:
        item = Item(kind, *_names(item_id, index))
        self.all.append(item)
        self._unfinished[kind].append(item)
        self._named.update({(kind, name): item for name in (item.id, item.index) if name is not None})
        return item

    def has_any(self, kind: str) -> bool:
        return any(item.kind == kind for item in reversed(self.all))

    def find(self, kind: str, item_id: object, index: object, *, is_finishing: bool = False) -> Item | None:
        """The unfinished item that an event is about. With no names, deltas go to the newest, and the oldest ends."""
        given_id, given_index = _names(item_id, index)
        for name in given_id, given_index:
            if (item := self._named.get((kind, name))) is not None and not item.is_finished:
                return item
        waiting = self._unfinished[kind]
        while waiting and waiting[0].is_finished:
            waiting.popleft()
        item = waiting[0 if is_finishing else -1] if waiting else None
        if item is None or item.is_finished:
            return None
        is_another = (given_id and item.id) or (given_index is not None and item.index is not None)
        return None if is_another else item

    def pair(self, output: list[Json]) -> Iterator[tuple[Item, Json]]:
        """Each entry of a response's final `output` with its item: by id, else in order within its kind, else new."""
        names = [(str(entry.get("type")), _names(entry.get("id"), None)[0]) for entry in output]
        listed = set(names)
        known: dict[tuple[str, str | None], deque[Item]] = defaultdict(deque)
        for item in self.all:
            known[item.kind, item.id if (item.kind, item.id) in listed else None].append(item)
        for (kind, item_id), entry in zip(names, output, strict=True):
            candidates = known[kind, item_id] or known[kind, None]
            yield candidates.popleft() if candidates else Item(kind), entry


def _names(item_id: object, index: object) -> tuple[str | None, int | None]:
    return item_id if isinstance(item_id, str) and item_id else None, index if isinstance(index, int) else None
