"""What a turn's usage says about the cache: what it found there, and what it left."""

from collections.abc import Sequence

from msgspec import Struct

from proxy.messages.stream.message import Json, as_list, as_object
from proxy.messages.stream.usage import Spend

_FEWEST_LOST, _SMALLEST_SHARE = 1024, 0.05
_MOST_TOKENS = 1 << 40  # an upstream may send any number


class Pass(Struct, frozen=True, gc=False):
    """The input of one pass of the model over a prompt."""

    read: int = 0
    written: int = 0
    uncached: int = 0
    written_1h: int = 0

    @property
    def total(self) -> int:
        return self.read + self.written + self.uncached

    @property
    def may_have_missed(self) -> bool:
        return self.written + self.uncached > _FEWEST_LOST

    def lost(self, left: int) -> int:
        """How many of the tokens that the predecessor left it paid for again; 0 if too few to be a miss."""
        lost = min(left, self.total) - self.read
        return lost if lost > _FEWEST_LOST and lost > _SMALLEST_SHARE * left else 0


def first_and_last_pass(spends: Sequence[Spend]) -> tuple[Pass, Pass]:
    """Of a turn's legs. A pass that cannot be told is empty, so that neither this turn nor the next is a miss."""
    passes = [one for spend in spends for one in _passes(spend)]
    return passes[0], passes[-1]


def _passes(spend: Spend) -> list[Pass]:
    usage = spend.usage
    if iterations := usage.get("iterations"):
        # After a compaction or a fallback, the API has read another prompt, or read it with another model.
        own = [entry for entry in map(as_object, as_list(iterations)) if entry.get("type") != "advisor_message"]
        passes = [_read(entry, usage) if entry.get("type") == "message" else Pass() for entry in own]
        return passes or [Pass()]
    final, opening = _read(usage, usage), _read(spend.opening, spend.opening)
    has_looped = isinstance(usage.get("server_tool_use"), dict)
    is_sum = 0 < opening.total < final.total and "cache_read_input_tokens" in spend.opening
    if is_sum and (has_looped or opening.read or opening.written):
        return [opening]
    return [Pass() if has_looped else final]


def _read(entry: Json, usage: Json) -> Pass:
    written = _count(entry, "cache_creation_input_tokens")
    split = entry.get("cache_creation") or usage.get("cache_creation")
    written_1h = written and min(_count(as_object(split), "ephemeral_1h_input_tokens"), written)
    return Pass(_count(entry, "cache_read_input_tokens"), written, _count(entry, "input_tokens"), written_1h)


def _count(entry: Json, name: str) -> int:
    count = entry.get(name)
    return count if type(count) is int and 0 < count < _MOST_TOKENS else 0
