"""A batch of rows becomes a few statements: the rows themselves, and what they add to each total."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from operator import add, attrgetter
from typing import Any

import msgspec

from proxy.money.ledger.database import Database
from proxy.money.ledger.entries import ESTIMATED_COST
from proxy.money.ledger.rows import Miss, Row
from proxy.money.ledger.schema import AMOUNTS
from proxy.money.units import DAY, clean, dollars

EVENTS = {
    "repairs": ("rule", "applied"),
    "heals": ("cause", "outcome"),
    "failovers": ("provider", "cause"),
    "advisor_decisions": ("decision",),
}
_HEALTHY = ("ok", "cancelled")
_ROWS_IN_A_DELETION = 4000
Amounts = tuple[int, ...]  # in the order of `AMOUNTS`
_COST = AMOUNTS.index("cost")


def _adding(table: str, key: str, columns: Sequence[str]) -> str:
    return f"ON CONFLICT ({key}) DO UPDATE SET " + ", ".join(f"{c} = {table}.{c} + excluded.{c}" for c in columns)


def _later(column: str, comparison: str = "excluded.last_at >= sessions.last_at") -> str:
    return f", {column} = CASE WHEN {comparison} THEN excluded.{column} ELSE sessions.{column} END"


_ADD_TO_DAYS = _adding("days", "day, key, team, provider, model, cause, own", AMOUNTS)
_ADD_TO_UNPRICED = _adding("unpriced_days", "day, key, team, provider, model, cause, own", ["unpriced"])
_KEEP_ESTIMATES = f"""INSERT INTO estimated_days SELECT at / {DAY}, key, team, provider, model, cause,
    SUM({ESTIMATED_COST}) FROM requests WHERE at < ? AND {ESTIMATED_COST} <> 0 GROUP BY 1, 2, 3, 4, 5, 6
    {_adding("estimated_days", "day, key, team, provider, model, cause", ["estimated"])}"""
_ADD_TO_EARLIER = _adding("earlier_spend", "session, key", ["spent"])
_ADD_TO_EVENTS = _adding("events", "day, kind, name, detail", ["amount"])
_ADD_TO_SESSION_TOTALS = _adding("sessions", "session, key", ["own_cost", *AMOUNTS])
_ADD_TO_SESSIONS = (
    _ADD_TO_SESSION_TOTALS
    + "".join(map(_later, ("team", "model", "outcome", "status", "last_at")))
    + _later("first_at", "excluded.first_at < sessions.first_at")
)


def write_rows(db: Database, rows: Sequence[Row]) -> None:
    requests: list[tuple[Any, ...]] = []
    days: dict[tuple[Any, ...], list[Amounts]] = {}
    sessions: dict[tuple[str, str], list[tuple[Row, bool, Amounts]]] = {}
    renewals: list[tuple[Any, ...]] = []
    for row in rows:
        at, key, session, ids = row.at, row.key, row.session, row.upstream_ids
        cause = row.miss.cause if row.miss else ""
        entry = _with_miss(row.entry, row.miss) if row.miss else row.entry
        if row.is_side_call:
            entry = entry[:-1] + b',"sideCall":true}'
        details: tuple[str | None, ...] = (ids[-1] if ids else None, " ".join(ids[:-1]) or None, entry.decode())
        for (provider, model, is_own), amounts in _by_model(row).items():
            names = (key, row.team, provider, model, cause)
            requests.append((at, row.id, session, row.agent, row.outcome, *names, *amounts, *details))
            details = (None, None, None)
            days.setdefault((at // DAY, *names, int(is_own)), []).append(amounts)
            if row.is_renewal:  # it adds to a session's cost, and is not its last activity or outcome
                renewals.append((session, key, row.team, model, "ok", 200, at, at, 0, *amounts))
            elif session:
                sessions.setdefault((session, key), []).append((row, is_own, amounts))
    db.insert("requests", requests)
    db.insert("days", [(*names, *_sum(amounts)) for names, amounts in days.items()], _ADD_TO_DAYS)
    db.insert("sessions", list(map(_session, sessions.values())), _ADD_TO_SESSIONS)
    for renewal in renewals:  # They are written one at a time, since two may belong to one session.
        db.insert("sessions", [renewal], _ADD_TO_SESSION_TOTALS)
    db.insert("events", _events(rows), _ADD_TO_EVENTS)
    _write_unpriced(db, [row for row in rows if row.bill.unpriced])


def _write_unpriced(db: Database, rows: Sequence[Row]) -> None:
    requests = []
    days: Counter[tuple[Any, ...]] = Counter()
    for row in rows:
        for one in filter(attrgetter("unpriced"), row.bill.passes):
            names = row.key, row.team, one.provider, one.model, row.miss.cause if row.miss else "", int(one.is_own)
            requests.append((row.at, row.session, row.agent, *names, one.unpriced))
            days[row.at // DAY, *names] += one.unpriced
    db.insert("unpriced_requests", requests)
    db.insert("unpriced_days", [(*names, amount) for names, amount in days.items()], _ADD_TO_UNPRICED)


def _by_model(row: Row) -> dict[tuple[str, str, bool], Amounts]:
    """The model that answered comes first, and has what counts once a request. A renewal counts as none."""
    misses, lost = (1, row.miss.lost) if row.miss else (0, 0)
    answered = row.provider, row.model, row.is_own
    once = (0, 0, 0) if row.is_renewal else (1, int(row.outcome not in _HEALTHY), misses)
    if len(passes := row.bill.passes) == 1 and ((only := passes[0]).provider, only.model, only.is_own) == answered:
        return {answered: (*once, only.input, only.output, only.cache_read, only.cache_write, only.cost, lost)}
    parts: dict[tuple[str, str, bool], Amounts] = {answered: (*once, 0, 0, 0, 0, 0, lost)}
    for one in passes:
        amounts = (0, 0, 0, one.input, one.output, one.cache_read, one.cache_write, one.cost, 0)
        spender = one.provider, one.model, one.is_own
        parts[spender] = tuple(map(add, parts[spender], amounts)) if spender in parts else amounts
    return parts


def _sum(amounts: Sequence[Amounts]) -> Amounts:
    return amounts[0] if len(amounts) == 1 else tuple(map(sum, zip(*amounts, strict=True)))


def _session(parts: Sequence[tuple[Row, bool, Amounts]]) -> tuple[Any, ...]:
    last, is_own, amounts = parts[0]
    if len(parts) == 1:
        names = last.session, last.key, last.team, last.model, last.outcome
        return (*names, last.status, last.at, last.at, amounts[_COST] if is_own else 0, *amounts)
    first_at, own_cost = last.at, 0
    for row, is_own, amounts in parts:
        if row.at >= last.at:
            last = row
        elif row.at < first_at:
            first_at = row.at
        if is_own:
            own_cost += amounts[_COST]
    names = last.session, last.key, last.team, last.model, last.outcome
    return (*names, last.status, first_at, last.at, own_cost, *_sum([amounts for _, _, amounts in parts]))


def _events(rows: Sequence[Row]) -> list[tuple[Any, ...]]:
    # A healthy turn may have the Advisor's decision, so a row only adds its time. Days are worked out for the batch.
    times: defaultdict[tuple[str, tuple[str, ...], int], list[int]] = defaultdict(list)
    for row in rows:
        for event in row.events:
            if event[0] in EVENTS:
                times[event].append(row.at)
    sums: Counter[tuple[Any, ...]] = Counter()
    for (kind, labels, amount), moments in times.items():
        first, last = min(moments) // DAY, max(moments) // DAY
        days = {first: len(moments)} if first == last else Counter(at // DAY for at in moments)
        for day, count in days.items():
            sums[day, kind, *(*labels, "")[:2]] += amount * count
    return [(*names, amount) for names, amount in sums.items()]


def _with_miss(entry: bytes, miss: Miss) -> bytes:
    shown = {"cause": miss.cause, "by": miss.by, "where": clean(miss.where, 300), "lostTokens": miss.lost_tokens}
    return extended(entry, {"cacheMiss": shown | {"lostUsd": dollars(miss.lost)}})


def extended(entry: bytes, fields: dict[str, Any]) -> bytes:
    """An encoded entry with more fields."""
    return b"%b,%b" % (entry[:-1], msgspec.json.encode(fields)[1:])


def delete_oldest(db: Database, before: int, has_session_budget: Callable[[str], bool]) -> int:
    """Delete few enough rows that the lock is soon free again. Returns the time up to which all are now gone."""
    sql = "SELECT at FROM requests WHERE at < ? ORDER BY at LIMIT 1 OFFSET ?"
    if found := db.query(sql, (before, _ROWS_IN_A_DELETION)):
        before = found[0][0] + 1
    spent: Counter[tuple[str, str]] = Counter()
    for session, key, amount in db.query(
        "SELECT session, key, cost - own_cost FROM sessions WHERE last_at < ?"
        " UNION ALL SELECT session, key, unpriced FROM unpriced_requests WHERE at < ? AND own = 0",
        (before, before),
    ):
        if amount and has_session_budget(key):
            spent[session, key] += amount
    db.insert("earlier_spend", [(*names, amount) for names, amount in spent.items()], _ADD_TO_EARLIER)
    db.execute(_KEEP_ESTIMATES, (before,))
    if db.execute("DELETE FROM requests WHERE at < ?", (before,)):
        db.execute("DELETE FROM retention WHERE whole_from <= ?", (before,))
        db.execute("INSERT INTO retention SELECT ? WHERE NOT EXISTS (SELECT 1 FROM retention)", (before,))
    db.execute("DELETE FROM unpriced_requests WHERE at < ?", (before,))
    db.execute("DELETE FROM sessions WHERE last_at < ?", (before,))
    return before
