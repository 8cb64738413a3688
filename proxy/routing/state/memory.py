"""The tables of soft state, and the form of what they hold. docs/formats.md describes them."""

import msgspec

from proxy.messages.repairs.healing import NO_LESSONS, Lessons
from proxy.routing.state.table import Table

ON_ITS_CREDENTIAL = " credential"  # follows a target's name in a cooldown that spares callers with their own
_decode_lessons = msgspec.json.Decoder(dict[str, frozenset[str]]).decode


class Memory:
    def __init__(self) -> None:
        self.cooldowns = Table("cooldown")
        self.pins = Table("pin")
        self.warmth = Table("warm")
        self.lessons = Table("lessons")
        self.tables = {table.name: table for table in (self.cooldowns, self.pins, self.warmth, self.lessons)}

    def cooling_seconds(self, target: str) -> float:
        return max(map(self.cooldowns.seconds_left, (target, target + ON_ITS_CREDENTIAL)))

    def expire(self) -> None:
        for table in self.tables.values():
            table.expire()


def read_lessons(stored: bytes) -> Lessons:
    try:
        return _decode_lessons(stored) if stored else NO_LESSONS
    except ValueError:
        return NO_LESSONS
