"""How fast a queue is let out after a 429.

Other workers and strangers draw on the same limit, so the rate is found by probing, as TCP finds its own.
"""

import math

_FIRST_RATE, _SLOWEST_RATE, _UNPACED_RATE = 2.0, 0.5, 2000.0  # requests a second
# The rate grows by the clock and not by answers, since an unstreamed answer can take minutes.
_DOUBLING_SECONDS = 2.0
_TIMER_SLACK_SECONDS = 0.05


class Pace:
    def __init__(self) -> None:
        self.opens_at = -math.inf  # when the next request may go
        self._rate, self._grows_from = math.inf, -math.inf
        self._slowed_at = -math.inf
        self._recent, self._recent_at = 0.0, -math.inf  # requests a second, as a decaying count

    def rate(self, now: float) -> float:
        """Infinite once pacing has ended."""
        doublings = max(now - self._grows_from, 0) / _DOUBLING_SECONDS
        return self._rate * 2**doublings if doublings < math.log2(_UNPACED_RATE / _SLOWEST_RATE) else math.inf

    def note_sent(self, now: float) -> None:
        self._recent, self._recent_at = self._recent_rate(now) + 1, now
        if (rate := self.rate(now)) < _UNPACED_RATE:
            self.opens_at = max(self.opens_at, now - _TIMER_SLACK_SECONDS) + 1 / rate

    def slow_down(self, sent_at: float, now: float) -> None:
        """Halve the rate, unless the refused request was already under way at the last halving."""
        if sent_at <= self._slowed_at:
            return
        rate, recent = self.rate(now), self._recent_rate(now)
        if rate >= _UNPACED_RATE:
            self._rate = max(recent / 2, _FIRST_RATE)
        else:
            # While little is sent the rate grows untested, so it may be far above what met the limit.
            self._rate = max(min(rate / 2, max(recent, _FIRST_RATE)), _SLOWEST_RATE)
        self._slowed_at = self._grows_from = now

    def stop(self, until: float, now: float) -> None:
        """Let nothing out before `until`. The rate does not grow meanwhile."""
        if until > now:
            self._rate = self.rate(now) if self.rate(now) < _UNPACED_RATE else math.inf
            self._grows_from = max(self._grows_from, until)
            self.opens_at = max(self.opens_at, until)

    def _recent_rate(self, now: float) -> float:
        return self._recent * math.exp(self._recent_at - now)
