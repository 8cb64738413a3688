"""Anyone who reaches the port can be refused without end, and must not fill the ledger with it."""

from collections.abc import Sequence

from proxy.money.ledger.rows import Row
from proxy.money.units import micros

_AT_ONCE = 1000
_THEN_ONE_EVERY = micros(60)


class Strangers:
    """Rations the rows of callers who had no key. The log and the metrics still have every one."""

    def __init__(self) -> None:
        self._used_until = 0

    def ration(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if row.key or row.status != 401 or row.outcome != "rejected" or self._take(row.at)]

    def _take(self, at: int) -> bool:
        until = max(self._used_until, at) + _THEN_ONE_EVERY
        if until > at + _AT_ONCE * _THEN_ONE_EVERY:
            return False
        self._used_until = until
        return True
