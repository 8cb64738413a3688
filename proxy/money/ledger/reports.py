"""Questions to the ledger, as the management API and the commands ask them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Raw
from msgspec.json import decode

from proxy.messages.errors import ApiError
from proxy.messages.stream.message import Json
from proxy.money.ledger import entries
from proxy.money.ledger.database import Database
from proxy.money.ledger.queries import NEVER, SPAN, Query, Where, allow, flag, grouped_by, page_size, span, start_of_day
from proxy.money.ledger.schema import AMOUNTS
from proxy.money.ledger.writing import EVENTS
from proxy.money.units import DAY, clean, dollars, moment, time_of

DIMENSIONS = ("key", "team", "provider", "model", "session", "agent", "day", "cause")
TOTALS = (
    "requests", "errors", "misses", "inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens", "costUsd",
    "lostUsd", "unpricedUsd", "ownCostUsd",
)  # fmt: skip
_SUMMED = (*AMOUNTS, "unpriced", "own_cost", "estimated")
_AS_STORED = {name: name for name in AMOUNTS}
_IN_ROWS_ONLY = frozenset(("session", "agent"))  # the daily totals have neither
_MOST_GROUPS = 100_000
_MOST_WITH_ONE_ID = 400  # each takes two values in a query, and SQLite before 3.32 allows 999
_Part = tuple[str, list[Any]]  # a query that sums, and its values


def grouping(query: Query) -> list[str]:
    return grouped_by(query, *DIMENSIONS, "where")


def figures(query: Query) -> tuple[str, ...]:
    """The figures in each row of `usage`."""
    if "where" in grouping(query):
        return "misses", "lostUsd"
    return (*TOTALS[:-1], "estimatedUsd", TOTALS[-1]) if flag(query, "estimates") else TOTALS


def usage(db: Database, query: Query) -> list[Json]:
    allow(query, "by", "estimates", *SPAN, *DIMENSIONS)
    by, wanted = grouping(query), figures(query)
    since, until = span(query)
    if "day" in query:
        start = start_of_day(query["day"], "day: must be a date, such as 2026-12-01.")
        since, until = max(since, start), min(until, start + DAY)
    if "where" in by:
        return _misses(db, by, query, since, until)
    found = _totals(db, by, query, since, until)
    rows = [
        shown_names(by, row) | shown_totals(row[len(by) : -1]) | {"estimatedUsd": dollars(row[-1])} for row in found
    ]
    return [{name: row[name] for name in (*by, *wanted)} for row in rows]


def _totals(db: Database, by: Sequence[str], query: Query, since: int, until: int) -> list[tuple[Any, ...]]:
    """Whole days come from the daily totals where they can, since those are few and outlive the rows."""
    first, last = -(-since // DAY), until // DAY
    whole_from = _whole_from(db)
    if first >= last:
        parts = []
    elif _IN_ROWS_ONLY.isdisjoint((*by, *query)):
        parts = [_sums("days", by, query, first, last)]
    else:
        parts = [_sums("requests", by, query, first * DAY, last * DAY)]
        parts += _deleted(by, query, first, min(last, whole_from // DAY + 1))
    edges = [(since, until)] if first > last else [(since, first * DAY), (last * DAY, until)]
    for start, end in edges:
        parts.append(_sums("requests", by, query, start, end))
        if start < min(end, whole_from):
            parts += _deleted_in_part_of_a_day(db, by, query, start, end, whole_from)
    found = _add_up(db, by, parts)
    if len(found) > _MOST_GROUPS:
        raise ApiError(400, f"That is more than {_MOST_GROUPS:,} rows. Ask for a shorter time, or group by less.")
    return found


def _misses(db: Database, by: Sequence[str], query: Query, since: int, until: int) -> list[Json]:
    """Misses by their place, which only the rows have. An expiry and a deleted request count under no place."""
    others = [name for name in by if name != "where"]
    counts: Counter[tuple[Any, ...]] = Counter()
    losses: Counter[tuple[Any, ...]] = Counter()

    def count(names: Sequence[Any], place: str, misses: int, lost: int) -> None:
        group = (*names[: by.index("where")], place, *names[by.index("where") :])
        counts[group] += misses
        losses[group] += lost

    where = Where("misses > 0", "cause <> 'expired'")
    where.add("at >= ? AND at < ?", since, until)
    where.match_in_requests(query, *(name for name in DIMENSIONS if name != "day"))
    columns = ", ".join(("entry", "lost", *(f"at / {DAY}" if name == "day" else name for name in others)))
    for entry, lost, *names in db.query(f"SELECT {columns} FROM requests WHERE {where}", where.values):
        count(names, decode(entry)["cacheMiss"]["where"], 1, lost)
        count(names, "", -1, -lost)
    for row in _totals(db, others, query, since, until):
        amounts = dict(zip(_SUMMED, row[len(others) :], strict=True))
        count(row[: len(others)], "", amounts["misses"], amounts["lost"])
    return [
        shown_names(by, names) | {"misses": counts[names], "lostUsd": dollars(lost)}
        for names, lost in losses.most_common(_MOST_GROUPS)
        if counts[names] > 0
    ]


def _whole_from(db: Database) -> int:
    """The time from which no request has been deleted. Release 0.2 noted none, but it deleted the oldest first."""
    ((oldest,),) = db.query("SELECT COALESCE((SELECT whole_from FROM retention), (SELECT MIN(at) FROM requests))")
    return NEVER if oldest is None else int(oldest)


def _deleted(by: Sequence[str], query: Query, first: int, last: int) -> list[_Part]:
    """The deleted requests of whole days: the daily totals less the rows that remain. They have no session or agent."""
    if any(query.get(name) for name in _IN_ROWS_ONLY):
        return []
    query = _without_sessions(query)
    return [_sums("days", by, query, first, last), _sums("requests", by, query, first * DAY, last * DAY, negated=True)]


def _deleted_in_part_of_a_day(
    db: Database, by: Sequence[str], query: Query, start: int, end: int, whole_from: int
) -> list[_Part]:
    """A day's deleted requests have lost their times, so a part of the day can count either all of them or none."""
    day = start // DAY
    if start == day * DAY and end >= whole_from:
        return _deleted(by, query, day, day + 1)
    if any(_add_up(db, (), _deleted((), _without_sessions(query), day, day + 1))[0]):
        raise ApiError(
            400,
            f"{'until' if start == day * DAY else 'since'}: requests of {moment(start).date()} are past ledger_days, "
            "so only the day's totals are left. Give a date without a time.",
        )
    return []


def _without_sessions(query: Query) -> Query:
    return {name: value for name, value in query.items() if name not in _IN_ROWS_ONLY}


def _sums(table: str, by: Sequence[str], query: Query, start: int, end: int, *, negated: bool = False) -> _Part:
    """`start` and `end` are days for the table `days`, and times for `requests`."""
    own_cost = "own * cost" if table == "days" else entries.OWN_COST
    sources = [(table, _AS_STORED | {"own_cost": own_cost}), (f"unpriced_{table}", {"unpriced": "unpriced"})]
    if flag(query, "estimates"):  # This is done only on request, since it reads every entry.
        sources.append(("requests", {"estimated": entries.ESTIMATED_COST}))
        sources += [("estimated_days", {"estimated": "estimated"})] * (table == "days")
    blank = dict.fromkeys(_IN_ROWS_ONLY, "''") if table == "days" or negated else {}
    selects, values = [], []
    for source, held in sources:
        where, has_days = Where(), source.endswith("days")
        unit = DAY if table == "days" and not has_days else 1
        where.add("day >= ? AND day < ?" if has_days else "at >= ? AND at < ?", start * unit, end * unit)
        where.match_in_requests(query, *(name for name in DIMENSIONS if name != "day"))
        named = blank | ({} if has_days else {"day": f"at / {DAY}"})
        columns = [f"{named.get(name, name)} AS {name}" for name in by]
        sums = [f"{'-' * negated}SUM({held.get(name, 0)}) AS {name}" for name in _SUMMED]
        selects.append(f"SELECT {', '.join((*columns, *sums))} FROM {source} WHERE {where} {_group(by)}")
        values += where.values
    return " UNION ALL ".join(selects), values


def _add_up(db: Database, by: Sequence[str], parts: Sequence[_Part]) -> list[tuple[Any, ...]]:
    sums = [f"COALESCE(SUM({name}), 0) AS {name}" for name in _SUMMED]
    # Where nothing was deleted, the totals and the rows cancel out, and must not show as an empty group.
    having = f"HAVING {' OR '.join(f'SUM({name}) <> 0' for name in _SUMMED)}" if by else ""
    order = ", ".join((*(["day"] if "day" in by else []), "cost DESC", *by))
    return db.query(
        f"SELECT {', '.join((*by, *sums))} FROM ({' UNION ALL '.join(sql for sql, _ in parts)}) AS parts"
        f" {_group(by)} {having} ORDER BY {order} LIMIT {_MOST_GROUPS + 1}",
        [value for _, values in parts for value in values],
    )


def _group(by: Sequence[str]) -> str:
    return f"GROUP BY {', '.join(by)}" if by else ""


def shown_names(names: Sequence[str], values: Sequence[Any]) -> Json:
    pairs = zip(names, values[: len(names)], strict=True)
    return {name: moment(value * DAY).date().isoformat() if name == "day" else value or None for name, value in pairs}


def shown_totals(amounts: Sequence[int]) -> Json:
    return dict(zip(TOTALS, (*amounts[:-4], *map(dollars, amounts[-4:])), strict=True))


def requests(db: Database, query: Query) -> Json:
    """List requests, newest first. Unknown parameters are ignored."""
    limit = page_size(query)
    where = Where("entry IS NOT NULL")
    where.add("at >= ? AND at < ?", *span(query))
    where.match_in_requests(query, "session", "key", "team", "outcome")
    entries.match_filters(where, query)
    if "failed" in query:
        where.add("errors > 0" if flag(query, "failed") else "errors = 0")
    if "id" in query:
        found = find_request(db, query["id"], query) or [(0, "", "")]
        marks = ", ".join("?" * len(found))
        where.add(f"at IN ({marks}) AND id IN ({marks})", *(row[0] for row in found), *(row[1] for row in found))
    if "before" in query:
        if (at := time_of(query["before"])) is None:
            raise ApiError(400, "before: must be a request's id, such as the last page's next.")
        where.add("at <= ? AND id < ?", at, query["before"])
    rows = db.query(
        f"SELECT id, entry FROM requests WHERE {where} ORDER BY at DESC, id DESC LIMIT ?", (*where.values, limit + 1)
    )
    return {
        "requests": [Raw(entry) for _, entry in rows[:limit]],
        "next": rows[limit - 1][0] if 0 < limit < len(rows) else None,
    }


def find_request(db: Database, request_id: str, query: Query) -> list[tuple[Any, ...]]:
    """The time, id and session of the requests with this id: ours, or the upstream's for any attempt."""
    request_id = clean(request_id.strip())

    def having(test: str, *values: Any) -> list[tuple[Any, ...]]:
        where = Where()
        where.add(test, *values)
        where.match(query, "key")
        return db.query(f"SELECT at, id, session FROM requests WHERE {where} LIMIT {_MOST_WITH_ONE_ID}", where.values)

    if (at := time_of(request_id)) is not None:
        return having("at = ? AND id = ?", at, request_id)[:1]
    # The few requests of several attempts have an index to themselves, which is scanned.
    holds_it = "other_ids IS NOT NULL AND replace(' ' || other_ids || ' ', ?, '') <> ' ' || other_ids || ' '"
    return having("upstream_id = ?", request_id) or having(holds_it, f" {request_id} ")


def story(db: Database, name: str) -> list[Raw]:
    """A session's requests, oldest first, given its id or that of one of its requests."""
    select = "SELECT entry FROM requests WHERE entry IS NOT NULL AND"
    of_session = f"{select} session = ? AND session <> '' ORDER BY at, id"
    rows = db.query(of_session, (clean(name),))
    if not rows and (found := find_request(db, name, {})):
        at, request_id, session = max(found)
        rows = db.query(of_session, (session,)) or db.query(f"{select} at = ? AND id = ?", (at, request_id))
    return [Raw(entry) for (entry,) in rows]


def events(db: Database, query: Query) -> Json:
    """Repairs, heals, failovers and the Advisor's decisions, on the days that the span touches."""
    allow(query, *SPAN)
    since, until = span(query)
    found: Json = {kind: [] for kind in EVENTS}
    for kind, name, detail, amount in db.query(
        "SELECT kind, name, detail, SUM(amount) FROM events WHERE day >= ? AND day < ?"
        " GROUP BY kind, name, detail ORDER BY 4 DESC, name, detail",
        (since // DAY, -(-until // DAY)),
    ):
        values = name, detail == "true" if kind == "repairs" else detail
        found[kind].append(dict(zip(EVENTS[kind], values, strict=False)) | {"count": amount})
    found["advisorDecisions"] = found.pop("advisor_decisions")
    return found
