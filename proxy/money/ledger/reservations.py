"""How processes share budgets through the ledger.

Each process keeps one row that says what it holds of each budget: what its running requests have *reserved*, and a
*spare* part that it may hand to new requests without asking. Both are taken under the ledger's write lock, and only
while some of the budget is neither spent nor held. So all that was taken, but for the last request, fits the budget.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from proxy.config.schema import Key, Team
from proxy.money.ledger.database import Database
from proxy.money.units import DAY, micros, period_at

TABLES = ("CREATE TABLE reservations (holder TEXT PRIMARY KEY, expires BIGINT NOT NULL, held TEXT NOT NULL)",)
LAPSE_SECONDS = 8.0  # how long a row outlives a process that was killed
_RENEW_SECONDS = 2.0
_SESSIONS_A_QUERY = 300  # each is bound three times, and an old SQLite takes 999 values
_LAST_DAY = 10**6
# Release 0.2 reads these rows during a handover and takes no fourth field, so a team's name is marked instead.
TEAM_MARK = "\0team:"


class BudgetScope(NamedTuple):
    """What one budget covers: a key's or a team's spend from a day on, or that of one of a key's sessions."""

    key: str
    since: int = 0
    session: str | None = None

    @property
    def team(self) -> str | None:
        return self.key.removeprefix(TEAM_MARK) if self.key.startswith(TEAM_MARK) else None


_decode_held = msgspec.json.Decoder(list[tuple[BudgetScope, int, int]]).decode


@dataclass(slots=True)
class Claim:
    """One process's part in one budget, in nanodollars. `Holder.reconcile` fills in the rest."""

    budget: int
    reserved: int
    spare: int
    sharers: int  # the fewest processes to leave room for
    spent: int = 0
    reserved_elsewhere: int = 0
    spare_elsewhere: list[int] = field(default_factory=list)

    @property
    def unreserved(self) -> int:
        return self.budget - self.spent - self.reserved - self.reserved_elsewhere

    @property
    def unheld(self) -> int:
        return self.unreserved - self.spare - sum(self.spare_elsewhere)

    @property
    def share(self) -> int:
        """The spare that is due. Half is left to nobody, so that a large request seldom waits for spares to return."""
        return max(self.unreserved, 0) // (2 * max(self.sharers, 1 + len(self.spare_elsewhere)))


class ReservationRequest(NamedTuple):
    scopes: tuple[BudgetScope, ...]
    amount: int
    must_fit: bool = False  # A client's request may be the one that passes a budget, but a renewal may not.


class Spending:
    """Reads what the stored rows have cost, apart from calls on the caller's own credential."""

    def __init__(self) -> None:
        # Summing a whole month twice a second is slow, and days before yesterday change only if rows come very late.
        self._earlier: dict[tuple[int, bool], dict[str, int]] = {}
        self._minute = 0

    def read(self, db: Database, scopes: Collection[BudgetScope], now: float) -> dict[BudgetScope, int]:
        if self._minute != now // 60:
            self._minute, self._earlier = int(now // 60), {}
        yesterday = micros(now) // DAY - 1
        found = _by_session(db, [scope.session for scope in scopes if scope.session is not None])
        for since, by_team in {(scope.since, scope.team is not None) for scope in scopes if scope.session is None}:
            if (since, by_team) not in self._earlier:
                self._earlier[since, by_team] = _by_name(db, by_team, since, yesterday)
            for part in self._earlier[since, by_team], _by_name(db, by_team, max(since, yesterday), _LAST_DAY):
                found.update({BudgetScope(key, since): cost for key, cost in part.items()})
        return {scope: found[scope] for scope in scopes}


def spent_by(db: Database, owners: Mapping[str, Key | Team], now: float) -> dict[str, int]:
    """What counts against each key's or team's budget in its present period."""
    days = {length: period_at(now, length).first_day for length in ("day", "week", "month")}
    scopes = {
        name: BudgetScope(TEAM_MARK + name if isinstance(owner, Team) else name, days[owner.budget_period])
        for name, owner in owners.items()
    }
    spent = Spending().read(db, scopes.values(), now)
    return {name: spent[scope] for name, scope in scopes.items()}


class Holder:
    """Keeps one process's row in the table of reservations."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._spending = Spending()

    def reconcile(
        self, db: Database, before: Mapping[BudgetScope, Claim], asks: Sequence[ReservationRequest], now: float
    ) -> tuple[dict[BudgetScope, Claim], list[bool]]:
        """Grant the asks that there is room for, top up the spares, and store what is held. It may run twice."""
        claims, rows = self._read(db, before, now, self._spending)
        granted = [_grant([claims[scope] for scope in ask.scopes], ask) for ask in asks]
        for claim in claims.values():
            claim.spare += max(min(claim.share - claim.spare, claim.unheld), 0)
        held = msgspec.json.encode([(scope, claim.reserved, claim.spare) for scope, claim in claims.items()]).decode()
        fresh = micros(now + LAPSE_SECONDS - _RENEW_SECONDS)
        if not any(row[0] == self._name and row[1] > fresh and row[2] == held for row in rows):
            db.execute("DELETE FROM reservations WHERE holder = ? OR expires <= ?", (self._name, micros(now)))
            db.execute("INSERT INTO reservations VALUES (?, ?, ?)", (self._name, micros(now + LAPSE_SECONDS), held))
        return claims, granted

    def look(self, db: Database, before: Mapping[BudgetScope, Claim], now: float) -> dict[BudgetScope, Claim]:
        """What is spent and held elsewhere. It only reads, so it works while the ledger is locked or full."""
        return self._read(db, before, now, Spending())[0]

    def _read(
        self, db: Database, before: Mapping[BudgetScope, Claim], now: float, spending: Spending
    ) -> tuple[dict[BudgetScope, Claim], list[tuple[Any, ...]]]:
        spent = spending.read(db, before, now)
        claims = {scope: Claim(c.budget, c.reserved, c.spare, c.sharers, spent[scope]) for scope, c in before.items()}
        rows = db.query("SELECT holder, expires, held FROM reservations")
        for holder, expires, held in rows:
            if holder != self._name and expires > micros(now):
                _count_held(claims, held)
        return claims, rows

    def release(self, db: Database) -> None:
        db.execute("DELETE FROM reservations WHERE holder = ?", (self._name,))


def _by_name(db: Database, by_team: bool, since: int, until: int) -> dict[str, int]:
    column, mark = ("team", TEAM_MARK) if by_team else ("key", "")
    days = "WHERE day >= ? AND day < ? AND own = 0"
    parts = f"SELECT {column}, cost FROM days {days} UNION ALL SELECT {column}, unpriced FROM unpriced_days {days}"
    rows = db.query(f"SELECT {column}, SUM(cost) FROM ({parts}) AS parts GROUP BY {column}", (since, until) * 2)
    return {mark + name: cost for name, cost in rows}


def _by_session(db: Database, sessions: Sequence[str]) -> Counter[BudgetScope]:
    found: Counter[BudgetScope] = Counter()
    for start in range(0, len(sessions), _SESSIONS_A_QUERY):
        some = sessions[start : start + _SESSIONS_A_QUERY]
        where = f"WHERE session IN ({', '.join('?' * len(some))})"
        for key, session, cost in db.query(
            f"SELECT key, session, cost - own_cost FROM sessions {where}"
            f" UNION ALL SELECT key, session, spent FROM earlier_spend {where}"
            f" UNION ALL SELECT key, session, SUM(unpriced) FROM unpriced_requests {where} AND own = 0"
            " GROUP BY key, session",
            [*some] * 3,
        ):
            found[BudgetScope(key, 0, session)] += cost
    return found


def _count_held(claims: dict[BudgetScope, Claim], held: str) -> None:
    for scope, reserved, spare in _decode_held(held):
        if (claim := claims.get(scope)) is not None:
            claim.reserved_elsewhere += reserved
            claim.spare_elsewhere.append(spare)


def _grant(claims: Sequence[Claim], ask: ReservationRequest) -> bool:
    """Reserve the amount if there is room. An ask with `must_fit` may also use this process's own spare."""
    if any(claim.unheld + claim.spare < ask.amount if ask.must_fit else claim.unheld <= 0 for claim in claims):
        return False
    for claim in claims:
        claim.reserved += ask.amount
        if ask.must_fit:
            claim.spare += min(claim.unheld, 0)
    return True
