"""How processes share budgets through the ledger.

Each process keeps one row that says what it holds of each budget: what its running requests have *reserved*, and a
*spare* part that it may hand to new requests without asking. Both are taken under the ledger's write lock, and only
while some of the budget is neither spent nor held. So all that was taken, but for the last request, fits the budget.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import msgspec

from proxy.ledger.database import Database
from proxy.ledger.units import micros

TABLES = ("CREATE TABLE reservations (holder TEXT PRIMARY KEY, expires BIGINT NOT NULL, held TEXT NOT NULL)",)
LAPSE_SECONDS = 8.0  # how long a row outlives a process that was killed
_RENEW_SECONDS = 2.0
_SESSIONS_A_QUERY = 500


class Scope(NamedTuple):
    """What one budget covers: a key's spend from a day on, or that of one of its sessions."""

    key: str
    since: int = 0
    session: str | None = None


_decode_held = msgspec.json.Decoder(list[tuple[Scope, int, int]]).decode


@dataclass(slots=True)
class Claim:
    """One process's part in one budget, in nanodollars. `reconcile` fills in the rest."""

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


class Ask(NamedTuple):
    scopes: tuple[Scope, ...]
    amount: int


def reconcile(
    db: Database, holder: str, before: Mapping[Scope, Claim], asks: Sequence[Ask], now: float
) -> tuple[dict[Scope, Claim], list[bool]]:
    """Grant the asks that there is room for, top up the spares, and store what is held. It may safely run twice."""
    claims = {scope: replace(claim, spare_elsewhere=[]) for scope, claim in before.items()}
    rows = db.query("SELECT holder, expires, held FROM reservations", ())
    for other, expires, held in rows:
        if other != holder and expires > micros(now):
            _count_held(claims, held)
    for scope, spent in read_spent(db, claims).items():
        claims[scope].spent = spent
    granted = [_grant([claims[scope] for scope in ask.scopes], ask.amount) for ask in asks]
    for claim in claims.values():
        claim.spare += max(min(claim.share - claim.spare, claim.unheld), 0)
    held = msgspec.json.encode([(scope, claim.reserved, claim.spare) for scope, claim in claims.items()]).decode()
    fresh = micros(now + LAPSE_SECONDS - _RENEW_SECONDS)
    if not any(row[0] == holder and row[1] > fresh and row[2] == held for row in rows):
        db.execute("DELETE FROM reservations WHERE holder = ? OR expires <= ?", (holder, micros(now)))
        db.execute("INSERT INTO reservations VALUES (?, ?, ?)", (holder, micros(now + LAPSE_SECONDS), held))
    return claims, granted


def release(db: Database, holder: str) -> None:
    db.execute("DELETE FROM reservations WHERE holder = ?", (holder,))


def read_spent(db: Database, scopes: Collection[Scope]) -> dict[Scope, int]:
    """What the stored rows have cost each scope, apart from calls on the caller's own credential."""
    found: dict[Scope, int] = defaultdict(int)
    for since in {scope.since for scope in scopes if scope.session is None}:
        for key, cost in db.query("SELECT key, SUM(cost) FROM days WHERE day >= ? AND own = 0 GROUP BY key", (since,)):
            found[Scope(key, since)] = cost
    sessions = [scope.session for scope in scopes if scope.session is not None]
    for start in range(0, len(sessions), _SESSIONS_A_QUERY):
        some = sessions[start : start + _SESSIONS_A_QUERY]
        query = f"SELECT key, session, cost - own_cost FROM sessions WHERE session IN ({', '.join('?' * len(some))})"
        for key, session, cost in db.query(query, some):
            found[Scope(key, 0, session)] = cost
    return {scope: found[scope] for scope in scopes}


def _count_held(claims: dict[Scope, Claim], held: str) -> None:
    for scope, reserved, spare in _decode_held(held):
        if (claim := claims.get(scope)) is not None:
            claim.reserved_elsewhere += reserved
            claim.spare_elsewhere.append(spare)


def _grant(claims: Sequence[Claim], amount: int) -> bool:
    if any(claim.unheld <= 0 for claim in claims):
        return False
    for claim in claims:
        claim.reserved += amount
    return True
