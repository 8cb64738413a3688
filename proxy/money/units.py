"""The ledger's whole numbers: billionths of a dollar, microseconds and days since 1970, and request ids."""

import random
import re
from datetime import UTC, datetime, timedelta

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
    return f"sl_{micros(seconds):014x}{random.getrandbits(40):010x}"


def time_of(request_id: str) -> int | None:
    """`None` if the id is not one of ours."""
    found = _ID.fullmatch(request_id)
    return int(found[1], 16) if found else None
