"""What is kept about one request. It holds no prompt text and no credential."""

from datetime import UTC, datetime

from msgspec import Struct

from proxy.stream.usage import ADVISOR_ITERATION, Spend

OUTCOMES = ("ok", "upstream-error", "rejected", "overloaded", "unreachable", "timeout", "cut", "cancelled", "fault")
LANES = ("native", "translated", "other")
BODIES = ("identical", "spliced", "translated")
FAILOVER_CAUSES = (
    "connect",
    "timeout",
    "cut",
    "error-event",
    "auth",
    "not-found",
    "rate-limit",
    "overloaded",
    "server-error",
)
HEAL_OUTCOMES = ("healed", "failed")
PAUSE_OUTCOMES = ("continued", "relayed-limit", "relayed-failure", "relayed-budget")
FAULT_STAGES = ("advisor", "tool-search", "healing", "repair", "other")
TOKEN_KINDS = {
    "input_tokens": "input",
    "output_tokens": "output",
    "cache_read_input_tokens": "cache_read",
    "cache_creation_input_tokens": "cache_write",
}
_LONGEST_MODEL = 100


class Attempt(Struct, omit_defaults=True, rename="camel", gc=False):
    """One upstream request."""

    provider: str
    model: str
    purpose: str  # request, heal, continuation or advisor
    status: int = 0
    failure: str = ""
    request_id: str = ""
    ms: float = 0.0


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


class Record:
    __slots__ = (
        "attempts", "counts", "error", "first_byte", "key", "lane", "model", "outcome", "overhead", "path", "provider",
        "reasons", "seconds", "spends", "started", "status", "time",
    )  # fmt: skip

    def __init__(self, path: str, started: float, time: float) -> None:
        self.path, self.started, self.time = path, started, time
        self.key = self.model = self.provider = self.error = ""
        self.lane = "other"
        self.outcome = "cancelled"  # until something else is known
        self.status = 0
        self.first_byte: float | None = None
        self.overhead: float | None = None
        self.seconds = 0.0
        self.reasons: list[str] = []
        self.attempts: list[Attempt] = []
        self.spends: list[Spend] = []
        self.counts: list[tuple[str, tuple[str, ...], int]] = []

    def count(self, counter: str, *labels: str, amount: int = 1) -> None:
        self.counts.append((counter, labels, amount))

    def tokens(self) -> list[Tokens]:
        tokens = []
        for spend in self.spends:
            for entry in spend.iterations() if "iterations" in spend.usage else (spend.usage,):
                model = str(entry.get("model") or spend.model)[:_LONGEST_MODEL]
                role = "advisor" if spend.is_advisor or entry.get("type") == ADVISOR_ITERATION else "executor"
                counts = {kind: n for name, kind in TOKEN_KINDS.items() if type(n := entry.get(name)) is int and n > 0}
                tokens.append(Tokens(spend.provider, model, role, counts))
        return tokens

    def entry(self, tokens: list[Tokens]) -> Entry:
        return Entry(
            datetime.fromtimestamp(self.time, UTC),
            self.path[:200],
            self.key or None,
            self.model[:_LONGEST_MODEL] or None,
            self.lane,
            self.provider or None,
            self.status,
            self.outcome,
            self.reasons and list(dict.fromkeys(self.reasons)),
            self.attempts,
            self.overhead and milliseconds(self.overhead),
            self.first_byte and milliseconds(self.first_byte),
            milliseconds(self.seconds),
            tokens,
            self.error,
        )


def milliseconds(seconds: float) -> float:
    return int(seconds * 1e5) / 100
