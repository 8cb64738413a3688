"""What a provider's headers say is left of its limits, and what is probably left by now."""

import contextlib
import math
from collections.abc import Mapping

from msgspec import Struct

_LIMITS = ("requests", "tokens", "input-tokens", "output-tokens")
_HEADERS = {
    name: tuple(f"anthropic-ratelimit-{name}-{part}".encode() for part in ("remaining", "limit")) for name in _LIMITS
}
LIMIT_HEADERS = tuple(limit for _, limit in _HEADERS.values())
_KEPT_FOR_NORMAL = 0.5
_WEIGHT_OF_AN_ANSWER = 0.05


def read_limits(headers: Mapping[bytes, bytes]) -> dict[str, tuple[float, float]]:
    """For each limit that the headers name, what remains and how much it allows in a minute."""
    found = {}
    for name, parts in _HEADERS.items():
        with contextlib.suppress(KeyError, ValueError):
            remaining, limit = (float(headers[part]) for part in parts)
            if 0 < limit < math.inf and math.isfinite(remaining):
                found[name] = max(remaining, 0), limit
    return found


class _Bucket(Struct):
    per_minute: float
    full: float = 0.0  # This is the most that has remained. It is not the limit, as a bucket may be only seconds deep.
    level: float = 0.0
    at: float = 0.0

    def fill(self, now: float) -> None:
        self.level, self.at = min(self.level + (now - self.at) * self.per_minute / 60, self.full), now


class Buckets:
    """Headers are stale by the time they come, so this adds the refill and takes off what has been sent since."""

    def __init__(self) -> None:
        self.sent = 0
        self._heard_of = self.answers = 0
        self._buckets: dict[str, _Bucket] = {}
        self._costs = dict.fromkeys(_LIMITS, 0.0) | {"requests": 1.0}  # The mean request takes this much.

    @property
    def roomy_at(self) -> float:
        """When each bucket will be half full, if nothing more is sent."""
        times = (
            bucket.at + lack * 60 / bucket.per_minute
            for bucket in self._buckets.values()
            if (lack := bucket.full * _KEPT_FOR_NORMAL - bucket.level) > 0
        )
        return max(times, default=-math.inf)

    def note_sent(self, now: float) -> None:
        self.sent += 1
        for name, bucket in self._buckets.items():
            bucket.fill(now)
            bucket.level -= self._costs[name]

    def note_usage(self, uncached_input: int, output: int) -> None:
        self.answers += 1
        weight = max(1 / self.answers, _WEIGHT_OF_AN_ANSWER)
        used = {"input-tokens": uncached_input, "output-tokens": output, "tokens": uncached_input + output}
        for name, tokens in used.items():
            self._costs[name] += (tokens - self._costs[name]) * weight

    def hear(self, limits: Mapping[str, tuple[float, float]], number: int, sent_at: float, now: float) -> None:
        """Take in the headers that answered a request. `number` was the count of `sent` once that had gone."""
        for name, (remaining, per_minute) in limits.items():
            bucket = self._buckets.get(name)
            if bucket is None or bucket.per_minute != per_minute:
                bucket = self._buckets[name] = _Bucket(per_minute, remaining, remaining, now)
            bucket.full = max(bucket.full, remaining)
            if number >= self._heard_of:
                bucket.level, bucket.at = remaining - (self.sent - number) * self._costs[name], sent_at
                bucket.fill(now)
        self._heard_of = max(self._heard_of, number)
