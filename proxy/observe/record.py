"""What is kept about one request. Metrics, log lines, spans and ledger rows are all made from it."""

from msgspec import Struct, field

from proxy.money.bills import Bill
from proxy.money.cache.fingerprint import Fingerprint
from proxy.money.cache.warmth import Note
from proxy.money.usage import Usage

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
ADVISOR_FAILURES = (*FAILOVER_CAUSES, "refused", "empty", "budget")
HEAL_OUTCOMES = ("healed", "failed")
PAUSE_OUTCOMES = ("continued", "relayed-limit", "relayed-failure", "relayed-budget")
FAULT_STAGES = ("advisor", "tool-search", "healing", "repair", "other")
LIMITS = ("budget", "session-budget", "reserved", "requests", "tokens", "streams")
TOKEN_KINDS = ("input", "output", "cache_read", "cache_write")


class Attempt(Struct, omit_defaults=True, rename="camel", gc=False):
    """One upstream request."""

    provider: str
    model: str
    purpose: str  # request, heal, continuation or advisor
    status: int = 0
    failure: str = ""
    request_id: str = ""
    ms: float = 0.0
    at_ms: float = 0.0  # when it began, from the client's request


class Record(Struct, gc=False):
    """What happened to one request. Its path and model are the client's own text, so `clean` them to store them."""

    id: str
    path: str
    started: float  # on the monotonic clock
    time: float
    method: str = "POST"
    owner: int = 0  # tells callers apart within this process, also where there are no keys
    session: str = ""
    agent: str = ""
    address: str = ""
    user_agent: str = ""
    traceparent: str = ""
    tracestate: str = ""
    key: str = ""
    key_label: str = ""  # what metrics call the key, if not by its name
    team: str = ""
    model: str = ""
    max_tokens: int | None = None
    streams: bool = False
    lane: str = "other"
    provider: str = ""
    outcome: str = "cancelled"  # This stands until another outcome is known.
    status: int = 0
    error: str = ""  # Seamline's own
    upstream_error: bytes = b""  # in the API's envelope, with keys masked. It may quote the request
    refused_body: bytes | None = None  # The client's, if an upstream refused it: to capture, and to find echoes.
    read_at: float = 0.0  # when the body's last byte came
    first_byte: float | None = None
    overhead: float | None = None
    queued: float = 0.0  # seconds spent waiting for a provider's limit
    seconds: float = 0.0
    is_renewal: bool = False  # It renews a cache entry, and no client asked for it.
    is_side_call: bool = False  # such as a hook, which shares a session with the conversation and is no turn of it
    reasons: list[str] = []
    attempts: list[Attempt] = []
    usages: dict[int, Usage] = {}  # by the attempt's index; one that was turned away has none
    bill: Bill = field(default_factory=Bill)
    counts: list[tuple[str, tuple[str, ...], int]] = []
    fingerprint: Fingerprint | None = None  # for the cache diagnosis
    note: Note | None = None  # for the account of cache savings

    def count(self, counter: str, *labels: str, amount: int = 1) -> None:
        self.counts.append((counter, labels, amount))


def milliseconds(seconds: float) -> float:
    return int(seconds * 1e5) / 100
