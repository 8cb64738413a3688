"""A record as a line of the request log."""

from datetime import UTC, datetime

from msgspec import Struct

from proxy.ledger.bills import Bill
from proxy.ledger.rows import LONGEST_MODEL, Charge, clean
from proxy.ledger.units import dollars
from proxy.observe.record import TOKEN_KINDS, Attempt, Record, milliseconds
from proxy.stream.usage import ADVISOR_ITERATION

_LONGEST_MODEL = 100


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


def tokens_of(record: Record) -> list[Tokens]:
    tokens = []
    for spend in record.spends:
        for entry in spend.iterations() if "iterations" in spend.usage else (spend.usage,):
            model = str(entry.get("model") or spend.model)[:_LONGEST_MODEL]
            role = "advisor" if spend.is_advisor or entry.get("type") == ADVISOR_ITERATION else "executor"
            counts = {kind: n for name, kind in TOKEN_KINDS.items() if type(n := entry.get(name)) is int and n > 0}
            tokens.append(Tokens(spend.provider, model, role, counts))
    return tokens


def entry_of(record: Record, tokens: list[Tokens]) -> Entry:
    return Entry(
        datetime.fromtimestamp(record.time, UTC),
        record.path[:200],
        record.key or None,
        record.model[:_LONGEST_MODEL] or None,
        record.lane,
        record.provider or None,
        record.status,
        record.outcome,
        record.reasons and list(dict.fromkeys(record.reasons)),
        record.attempts,
        record.overhead and milliseconds(record.overhead),
        record.first_byte and milliseconds(record.first_byte),
        milliseconds(record.seconds),
        tokens,
        record.error,
    )


def _tokens(charge: Charge) -> Tokens:
    counts = {"input": charge.input} if charge.input else {}
    if charge.output:
        counts["output"] = charge.output
    if charge.cache_read:
        counts["cache_read"] = charge.cache_read
    if charge.cache_write:
        counts["cache_write"] = charge.cache_write
    return Tokens(charge.provider, charge.model, charge.role, counts)


def billed_entry(record: Record, bill: Bill, capture: str) -> Entry:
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
