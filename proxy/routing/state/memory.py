"""The tables of soft state, and the form of what they hold. docs/formats.md describes them."""

import msgspec

from proxy.messages.repairs import healing
from proxy.messages.repairs.healing import ALWAYS, NO_LESSONS, Lessons
from proxy.routing.state.table import Table

ON_ITS_CREDENTIAL = " credential"  # after a target's name: it is cooling only where the provider's own is used
_decode_lessons = msgspec.json.Decoder(dict[str, frozenset[str]]).decode


class Memory:
    def __init__(self) -> None:
        self.cooldowns = Table("cooldown")
        self.pins = Table("pin")
        self.lessons = Table("lessons")
        self.refusals = Table("refusals")  # the lessons of release 0.1, which are only read
        self.tables = {table.name: table for table in (self.cooldowns, self.pins, self.lessons, self.refusals)}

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


class _Refusals(msgspec.Struct):
    thinking: frozenset[int] = frozenset()
    advice: frozenset[str] = frozenset()
    advisor_for: frozenset[str] = frozenset()
    repeated_ids: bool = False
    blank_text: bool = False


def read_refusals(stored: bytes, model: str) -> Lessons:
    try:
        old = msgspec.json.decode(stored, type=_Refusals)
    except ValueError:
        return NO_LESSONS
    lessons = {
        healing.THINKING: tuple(map(str, old.thinking)),
        healing.ADVICE: tuple(old.advice),
        healing.ADVISOR: ALWAYS if model in old.advisor_for else (),
        healing.REPEATED_IDS: ALWAYS if old.repeated_ids else (),
        healing.BLANK_TEXT: ALWAYS if old.blank_text else (),
    }
    return {cause: frozenset(names) for cause, names in lessons.items() if names}
