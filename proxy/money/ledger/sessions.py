"""The list of sessions. A session is counted within its key."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.json import decode

from proxy.messages.errors import ApiError
from proxy.messages.stream.message import Json
from proxy.money.ledger import entries
from proxy.money.ledger.database import Database
from proxy.money.ledger.entries import IS_SIDE_CALL, IS_TURN
from proxy.money.ledger.queries import NEVER, SPAN, Query, Where, allow, flag, page_size, span
from proxy.money.ledger.reports import find_request, shown_names, shown_totals
from proxy.money.ledger.schema import AMOUNTS
from proxy.money.units import clean, dollars, micros, moment

_MOST_NAMES = 200
_LONGEST_REQUEST = micros(3600)
_ABOUT_MISSES = frozenset(("cause", "where", "missed"))
_ITS_ROWS = "FROM requests WHERE session = s.session AND session <> '' AND key = s.key"
_LATEST = "ORDER BY at DESC, id DESC LIMIT 1"


def _last_turn(test: str) -> str:
    return f"(SELECT outcome || ' ' || entry {_ITS_ROWS} AND {test} AND {IS_TURN} {_LATEST})"


# The main conversation decides how a session ended. If every call looks like a side call, the side calls decide.
# A request that was refused unread has no provider, and could be of either kind.
_MAIN = f"agent = '' AND NOT {IS_SIDE_CALL}"
_HAS_MAIN = f"EXISTS (SELECT 1 {_ITS_ROWS} AND provider <> '' AND {_MAIN} AND {IS_TURN})"
_ENDING = f"""COALESCE(CASE WHEN {_HAS_MAIN} THEN {_last_turn(_MAIN)} END, {_last_turn("agent = ''")},
    {_last_turn("TRUE")})"""
# A request that was refused unread names no model, so the one before it tells.
_MODEL = f"COALESCE(NULLIF(s.model, ''), (SELECT model {_ITS_ROWS} AND requests = 1 AND model <> '' {_LATEST}))"
_COLUMNS = f"""s.session, s.key, s.team, {_MODEL}, s.outcome, s.status, first_at, last_at, {_ENDING},
    (SELECT COUNT(*) {_ITS_ROWS} AND requests = 1 AND output = 0 AND NOT ({IS_TURN})),
    (SELECT COUNT(*) {_ITS_ROWS} AND agent <> '' AND errors > 0), {", ".join(f"s.{name}" for name in AMOUNTS)},
    (SELECT COALESCE(SUM(unpriced), 0) FROM unpriced_requests u WHERE u.session = s.session AND u.key = s.key),
    own_cost"""


class _Moment(NamedTuple):
    """What the ledger held at some time. A row bears its request's start and is written at its end, which is later."""

    settled: int  # All requests that began by this time were in.
    written: int  # Of those that began later, these were, by `Database.write_order`.


class _Place(NamedTuple):
    """Where a page ended. All pages are in the order of the moment `as_of`, so that a new turn moves no session."""

    rank: int
    session: str
    key: str
    as_of: _Moment

    def __str__(self) -> str:
        return ".".join(str(part).encode().hex() for part in (*self[:3], *self.as_of))

    @classmethod
    def read(cls, cursor: str) -> "_Place":
        try:
            rank, session, key, settled, written = (clean(bytes.fromhex(part).decode()) for part in cursor.split("."))
            numbers = [min(abs(int(text)), NEVER) for text in (rank, settled, written)]
            return cls(numbers[0], session, key, _Moment(*numbers[1:]))
        except ValueError:
            raise ApiError(400, "before: must be the last page's next.") from None


def sessions(db: Database, query: Query) -> Json:
    """List sessions by latest activity, or by what their matching requests cost."""
    allow(
        query, "prefix", "session", "key", "name", "team", "failed", "sort", "limit", "before", *SPAN, *entries.FILTERS
    )
    if query.get("sort", "time") not in ("time", "cost"):
        raise ApiError(400, "sort: must be time or cost.")
    limit, by_cost = page_size(query), query.get("sort") == "cost"
    after = _Place.read(query["before"]) if "before" in query else None
    matching, where = _matching(query, by_cost=by_cost), _chosen(db, query, by_cost=by_cost)
    as_of = after.as_of if after else _present(db, query)
    worth = "cost" if _ABOUT_MISSES.isdisjoint(query) else "lost"
    was_written = f"(at <= ? OR {db.write_order} <= ?)"
    if by_cost:
        ranked, values = _by_cost(matching, worth, was_written, as_of)
    else:
        ranked, values = _by_time(query, matching, was_written, as_of)
    if after:
        where.add("(rank, session, key) < (?, ?, ?)", *after[:3])
    order = "ORDER BY rank DESC, s.session DESC, s.key DESC"
    rows = db.query(
        f"SELECT rank, {_COLUMNS} FROM (SELECT * FROM ({ranked}) AS s WHERE {where} {order} LIMIT ?) AS s {order}",
        (*values, *where.values, limit + 1),
    )
    found = [_session(row[1:]) for row in rows[:limit]]
    if by_cost or any(name in query for name in entries.FILTERS):
        for one in found:
            one["matched"] = _matched(db, one, matching, worth)
    last = rows[limit - 1] if 0 < limit < len(rows) else None
    return {"sessions": found, "next": last and str(_Place(last[0], last[1], last[2], as_of))}


def _matching(query: Query, *, by_cost: bool) -> Where:
    """The requests that the query is about."""
    where = Where("session <> ''")
    where.add("at >= ? AND at < ?", *span(query))
    where.match(query, "key", "session")
    entries.match_filters(where, query)
    if by_cost:
        where.match(query, "team")
    if flag(query, "failed") and by_cost:
        where.add("errors > 0")
    return where


def _chosen(db: Database, query: Query, *, by_cost: bool) -> Where:
    where = Where("rank IS NOT NULL")
    where.match(query, "key", "session", *(() if by_cost else ("team",)))
    if name := query.get("name", "").strip():
        names = _keys_named(db, name, query)
        where.add(f"key IN ({', '.join('?' * len(names)) or 'NULL'})", *names)
    if prefix := clean(query.get("prefix", "").strip()):
        quoted = next((session for _, _, session in find_request(db, prefix, query)), "")
        starts = [bound for start in (prefix, prefix.lower()) for bound in (start, start + "\U0010ffff")]
        where.add("(session >= ? AND session < ? OR session >= ? AND session < ? OR session = ?)", *starts, quoted)
    if "failed" in query:
        where.add("errors > 0" if flag(query, "failed") else "errors = 0")
    return where


def _keys_named(db: Database, name: str, query: Query) -> list[str]:
    """The keys with this name in any case, or else those whose name holds it. SQLite folds only ASCII letters."""
    where, wanted = Where("TRUE"), name.casefold()
    where.match(query, "key")
    known = db.query(f"SELECT DISTINCT key FROM days WHERE {where} ORDER BY key", where.values)
    holding = [key for (key,) in known if wanted in key.casefold()]
    return ([key for key in holding if key.casefold() == wanted] or holding)[:_MOST_NAMES]


def _present(db: Database, query: Query) -> _Moment:
    where = Where("TRUE")
    where.match(query, "key")
    latest = db.query(f"SELECT at FROM requests WHERE {where} ORDER BY at DESC LIMIT 1", where.values)
    settled = max(latest[0][0] - _LONGEST_REQUEST, 0) if latest else 0
    where.add("at > ?", settled)
    ((written,),) = db.query(f"SELECT MAX({db.write_order}) FROM requests WHERE {where}", where.values)
    return _Moment(settled, written or 0)


def _by_time(query: Query, matching: Where, was_written: str, as_of: _Moment) -> tuple[str, list[Any]]:
    where, (since, until) = Where("TRUE"), span(query)
    if since or until != NEVER or any(name in query for name in entries.FILTERS):
        has_one = f"EXISTS (SELECT 1 {_ITS_ROWS} AND {matching})"
        where.add(f"last_at >= ? AND first_at < ? AND {has_one}", since, until, *matching.values)
    still = f"SELECT last_at AS rank, s.* FROM sessions s WHERE last_at <= ? AND {where}"
    then = f"(SELECT at {_ITS_ROWS} AND requests = 1 AND {was_written} ORDER BY at DESC LIMIT 1)"
    recent = f"SELECT {then} AS rank, s.* FROM sessions s WHERE last_at > ? AND {where}"
    return f"{still} UNION ALL {recent}", [as_of.settled, *where.values, *as_of, as_of.settled, *where.values]


def _by_cost(matching: Where, worth: str, was_written: str, as_of: _Moment) -> tuple[str, list[Any]]:
    rows = f"FROM requests WHERE {matching} AND {was_written}"
    sums = f"SELECT session, key, SUM({worth}) AS rank {rows} GROUP BY session, key"
    joined = f"SELECT rank, s.* FROM ({sums}) AS sums JOIN sessions s ON s.session = sums.session AND s.key = sums.key"
    return joined, [*matching.values, *as_of]


def _matched(db: Database, session: Json, matching: Where, worth: str) -> Json:
    """What a session's matching requests add up to, and the id of the dearest."""
    rows = f"FROM requests WHERE session = ? AND key = ? AND {matching}"
    dearest = f"SELECT id {rows} ORDER BY {worth} DESC, at LIMIT 1"
    ((request_id, turns, cost, lost),) = db.query(
        f"SELECT ({dearest}), COUNT(CASE WHEN {IS_TURN} THEN 1 END), SUM(cost), SUM(lost) {rows}",
        (session["session"], session["key"] or "", *matching.values) * 2,
    )
    return {"id": request_id, "turns": turns, "costUsd": dollars(cost or 0), "lostUsd": dollars(lost or 0)}


def _session(row: Sequence[Any]) -> Json:
    shown = shown_names(("session", "key", "team", "lastModel", "lastOutcome", "lastStatus"), row[:6])
    first_at, last_at, ending, other_calls, subagent_errors = row[6:11]
    shown["lastId"] = None
    if ending:
        shown["lastOutcome"], _, text = ending.partition(" ")
        entry = decode(text)
        shown |= {"lastStatus": entry.get("status", shown["lastStatus"]) or None, "lastId": entry.get("id")}
    totals = shown_totals(row[11:])
    counts = {"turns": totals.pop("requests") - other_calls, "subagentErrors": subagent_errors}
    return shown | {"firstTime": moment(first_at), "lastTime": moment(last_at)} | counts | totals
