"""A record as a line of the request log, which is also its row in the ledger."""

from datetime import UTC, datetime

from msgspec import Struct

from proxy.money.bills import Bill
from proxy.money.ledger.rows import LONGEST_MODEL, Charge, clean
from proxy.money.units import dollars
from proxy.observe.record import Attempt, Record, milliseconds


class Tokens(Struct, gc=False):
    provider: str
    model: str
    role: str
    counts: dict[str, int]


class Entry(Struct, omit_defaults=True, rename="camel", gc=False):
    """A line of the request log."""

    time: datetime
    path: str
    key: str | None
    model: str | None
    lane: str
    provider: str | None
    status: int
    outcome: str
    reasons: list[str]
    attempts: list[Attempt]
    overhead_ms: float | None
    first_byte_ms: float | None
    total_ms: float
    usage: list[Tokens]
    error: str = ""
    id: str = ""
    session: str = ""
    agent: str = ""
    team: str = ""
    client_address: str = ""
    user_agent: str = ""
    cost_usd: float | None = None
    estimated: bool = False
    own_credential: bool = False
    capture: str = ""


def _tokens(charge: Charge) -> Tokens:
    counts = {"input": charge.input} if charge.input else {}
    if charge.output:
        counts["output"] = charge.output
    if charge.cache_read:
        counts["cache_read"] = charge.cache_read
    if charge.cache_write:
        counts["cache_write"] = charge.cache_write
    return Tokens(charge.provider, charge.model, charge.role, counts)


def entry_of(record: Record, bill: Bill, capture: str) -> Entry:
    for attempt in record.attempts:
        attempt.model = clean(attempt.model, LONGEST_MODEL)
    return Entry(
        datetime.fromtimestamp(record.time, UTC),
        clean(record.path),
        record.key or None,
        clean(record.model, LONGEST_MODEL) or None,
        record.lane,
        record.provider or None,
        record.status,
        record.outcome,
        record.reasons and list(dict.fromkeys(record.reasons)),
        record.attempts,
        record.overhead and milliseconds(record.overhead),
        record.first_byte and milliseconds(record.first_byte),
        milliseconds(record.seconds),
        list(map(_tokens, bill.charges)),
        record.error and clean(record.error, 1000),
        record.id,
        clean(record.session),
        record.agent and clean(record.agent),
        record.team,
        clean(record.address),
        clean(record.user_agent),
        dollars(bill.cost),
        bill.is_estimated,
        bool(bill.charges) and bill.charges[-1].is_own,
        capture,
    )
