"""A record as a line of the request log, which is also its row in the ledger."""

from datetime import UTC, datetime

from msgspec import Struct

from proxy.money.bills import Bill
from proxy.money.units import LONGEST_MODEL, clean, dollars
from proxy.money.usage import Pass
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
    unpriced_usd: float | None = None
    queued_ms: float | None = None
    renewal: bool = False
    repaired_blocks: dict[str, int] | None = None
    advised_by: list[str] | None = None
    own_cost_usd: float | None = None  # given only if the cost was split between the caller and the company


def _tokens(one: Pass) -> Tokens:
    counts = {"input": one.input} if one.input else {}
    if one.output:
        counts["output"] = one.output
    if one.cache_read:
        counts["cache_read"] = one.cache_read
    if one.cache_write:
        counts["cache_write"] = one.cache_write
    return Tokens(one.provider, one.model, one.role, counts)


def _advisors(record: Record) -> list[str]:
    """Who gave advice: the provider's Advisor, or the model that Seamline consulted in its place."""
    answered = [usage for number, usage in record.usages.items() if not record.attempts[number].failure]
    passes = [one for usage in answered for one in usage.passes if one.role == "advisor"]
    return list(dict.fromkeys(f"{one.provider}/{one.model}" for one in passes))


def _own_part(bill: Bill) -> tuple[bool, float | None]:
    """Whether the answer ran on the caller's own credential, and what ran on it if not all or nothing did."""
    executors = [one for one in bill.passes if one.role == "executor"]
    own = [one.cost for one in bill.passes if one.is_own]
    return bool(executors) and executors[-1].is_own, dollars(sum(own)) if 0 < len(own) < len(bill.passes) else None


def entry_of(record: Record, capture: str) -> Entry:
    bill = record.bill
    is_own, own_cost = _own_part(bill) if len(bill.passes) > 1 else (bool(bill.passes) and bill.passes[0].is_own, None)
    model = clean(record.model, LONGEST_MODEL)
    for attempt in record.attempts:
        attempt.model = model if attempt.model == record.model else clean(attempt.model, LONGEST_MODEL)
    repaired: dict[str, int] | None = None
    advisors = None
    for counter, labels, amount in record.counts:
        if counter == "repaired_blocks":
            repaired = (repaired or {}) | {labels[0]: amount}  # after a failover, the last target's count stands
        elif counter == "advisor_exchanges" and labels[0] in ("advised", "proxy-advised"):
            advisors = advisors or _advisors(record) or None
    return Entry(
        datetime.fromtimestamp(record.time, UTC),
        clean(record.path),
        record.key or None,
        model or None,
        record.lane,
        record.provider or None,
        record.status,
        record.outcome,
        record.reasons and list(dict.fromkeys(record.reasons)),
        record.attempts,
        record.overhead and milliseconds(record.overhead),
        record.first_byte and milliseconds(record.first_byte),
        milliseconds(record.seconds),
        list(map(_tokens, bill.passes)),
        record.error and clean(record.error, 1000),
        record.id,
        record.session,
        record.agent,
        record.team,
        record.address,
        record.user_agent,
        dollars(bill.cost),
        bill.is_estimated,
        is_own,
        capture,
        dollars(bill.unpriced) if bill.unpriced else None,
        milliseconds(record.queued) if record.queued else None,
        record.is_renewal,
        repaired,
        advisors,
        own_cost,
    )
