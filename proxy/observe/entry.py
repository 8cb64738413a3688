"""A record as a line of the request log."""

from datetime import UTC, datetime

from msgspec import Struct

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
