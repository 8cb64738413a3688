"""What keeping caches warm and adding markers saved, or could have."""

import time

from proxy.messages.stream.message import Json
from proxy.money.ledger.database import Database
from proxy.money.ledger.queries import SPAN, Query, Where, allow, grouped_by, span
from proxy.money.ledger.reports import shown_names
from proxy.money.units import DAY, dollars, micros, nanos

KEEP_WARM, MARKERS = "keep-warm", "markers"
DIMENSIONS = ("lever", "key", "team", "day")
TOTALS = ("savedUsd", "couldSaveUsd")
_FILTERS = ("lever", "key", "team")
_WORST_LOSS, _DAYS_OF_LOSS = nanos(5), 7
# An observed conversation that has not come back owes its renewals from the moment that the last would have run out.
_ACCOUNT = f"""(SELECT day, lever, key, team, saved, could FROM savings UNION ALL
    SELECT due_at / {DAY}, '{KEEP_WARM}', key, team, 0, -owed FROM conversations WHERE owed <> 0 AND due_at <= ?)
    AS account"""


def grouping(query: Query) -> list[str]:
    return grouped_by(query, *DIMENSIONS)


def savings(db: Database, query: Query) -> list[Json]:
    """The net figures of the days that the span touches."""
    allow(query, "by", *SPAN, *_FILTERS)
    by, (since, until), where = grouping(query), span(query), Where()
    where.add("day >= ? AND day < ?", since // DAY, -(-until // DAY))
    where.match(query, *_FILTERS)
    columns = ", ".join((*by, "COALESCE(SUM(saved), 0)", "COALESCE(SUM(could), 0)"))
    order = ", ".join((*(["day"] if "day" in by else []), "SUM(saved + could) DESC", *by))
    grouped = f"GROUP BY {', '.join(by)} ORDER BY {order}" if by else ""
    found = db.query(f"SELECT {columns} FROM {_ACCOUNT} WHERE {where} {grouped}", (micros(time.time()), *where.values))
    return [shown_names(by, row) | dict(zip(TOTALS, map(dollars, row[len(by) :]), strict=True)) for row in found]


def losing_keys(db: Database, only: str | None = None) -> frozenset[str]:
    """The keys on which keeping warm has not paid this week, so that their new turns are only observed."""
    now = micros(time.time())
    sql = (
        f"SELECT key FROM {_ACCOUNT} WHERE lever = '{KEEP_WARM}' AND day > ? GROUP BY key HAVING SUM(saved + could) < ?"
    )
    found = db.query(sql, (now, now // DAY - _DAYS_OF_LOSS, -_WORST_LOSS))
    return frozenset(key for (key,) in found if only in (None, key))
