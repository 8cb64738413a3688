"""The ledger's units: billionths of a dollar, microseconds and days since 1970, periods, ids and names."""

import random
import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

LONGEST_NAME = 200
LONGEST_MODEL = 100
DAY = 86_400_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ID = re.compile(r"sl_([0-9a-f]{14})[0-9a-f]{10}")


def nanos(usd: float) -> int:
    return round(usd * 1e9)


def dollars(amount: int) -> float:
    return amount / 1e9


def micros(seconds: float) -> int:
    return round(seconds * 1e6)


def moment(at: int) -> datetime:
    return _EPOCH + timedelta(microseconds=at)


def new_id(seconds: float) -> str:
    """An id begins with its request's time, so that the index on time finds it and ids sort by age."""
    return "sl_" + (micros(seconds) << 40 | random.getrandbits(40)).to_bytes(12).hex()


def time_of(request_id: str) -> int | None:
    """`None` if the id is not one of ours."""
    found = _ID.fullmatch(request_id)
    return int(found[1], 16) if found else None


class Period(NamedTuple):
    first_day: int  # as the ledger counts days
    end: datetime


def period_at(seconds: float, length: str) -> Period:
    """The day, week (from Monday) or month that holds this time, in UTC."""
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


def clean(text: str, longest: int = LONGEST_NAME) -> str:
    """Text from outside, cut short, and without what a database, an encoder or a terminal would trip on."""
    text = text[:longest]
    return text if text.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in text)
