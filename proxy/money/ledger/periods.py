"""The calendar periods of budgets, in UTC."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

_EPOCH = datetime.fromtimestamp(0, UTC)


class Period(NamedTuple):
    first_day: int  # as the ledger counts days
    end: datetime


def period_at(seconds: float, length: str) -> Period:
    """The day, week (from Monday) or month that holds this time."""
    start = datetime.fromtimestamp(seconds, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if length == "month":
        start = start.replace(day=1)
        end = (start + timedelta(days=31)).replace(day=1)
    elif length == "week":
        start -= timedelta(days=start.weekday())
        end = start + timedelta(weeks=1)
    else:
        end = start + timedelta(days=1)
    return Period((start - _EPOCH).days, end)
