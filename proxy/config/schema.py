"""The shape of the config file. docs/configuration.md describes each key."""

import hashlib
from datetime import UTC, datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

MB = 1024 * 1024
ANTHROPIC_URL = "https://api.anthropic.com"
POSTGRES_SCHEMES = ("postgresql://", "postgres://")
CLOUD_AUTHS = ("aws", "google", "azure")

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Filled = Annotated[str, Meta(min_length=1)]
Dollars = Annotated[float, Meta(ge=0, le=1e9)]
# Claude Code hangs up on a response that has not begun after about 305 seconds.
QueueSeconds = Annotated[float, Meta(ge=0, le=280, description="a number of seconds from 0 to 280")]
Period = Literal["day", "week", "month"]
Claims = Annotated[
    dict[str, Filled | bool], Meta(description='a table of strings or booleans, such as { groups = "x" }')
]
Lever = Literal["observe", "on", "off"]
Sha256 = Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$", description="64 hexadecimal digits")]
Moment = Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\d", description="a date, such as 2027-03-01")]

CORE_TOOLS = (
    "Agent",
    "AskUserQuestion",
    "Bash",
    "Edit",
    "Glob",
    "Grep",
    "MultiEdit",
    "Read",
    "Skill",
    "Task",
    "TodoWrite",
    "ToolSearch",
    "Write",
)


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Server(Section, frozen=True):
    host: Filled = "127.0.0.1"
    port: Port = 8790
    workers: Count = 1
    metrics_port: Port | None = None
    admin_token: Filled | None = None
    viewer_token: Filled | None = None
    trusted_proxies: tuple[Filled, ...] = ()
    # If this is unset, it is true once the ledger holds a request made with a client key.
    require_key: bool | None = None
    tls_cert: Filled | None = None
    tls_key: Filled | None = None
    state: Filled | None = None
    ledger: Filled | None = None
    ledger_days: Count = 90
    capture: Filled | None = None
    repair: Literal["on", "observe", "off"] = "on"
    pause_turn: Literal["auto", "continue", "relay"] = "auto"
    tool_search: bool = True
    tool_search_threshold: Count = 12
    tool_search_core: tuple[str, ...] = CORE_TOOLS
    max_body_mb: Count = 128
    max_event_mb: Count = 32
    max_inflight_mb: Count = 512
    max_streams: Count = 16384
    kept_bodies_mb: Amount = 512
    outline_cache_mb: Amount = 512
    connect_timeout_seconds: Seconds = 10
    # This is a minute past the SDKs' own limit, so that a ten-minute unstreamed answer is never cut here.
    upstream_timeout_seconds: Seconds = 660
    client_timeout_seconds: Seconds = 300
    # This is longer than a load balancer's usual 60, so that the balancer is the one to close an idle connection.
    idle_timeout_seconds: Seconds = 120
    ping_seconds: Seconds = 15
    drain_seconds: Annotated[float, Meta(ge=0)] = 60
    cooldown_seconds: Seconds = 30
    log_format: Literal["auto", "json", "text", "off"] = "auto"

    @property
    def has_api(self) -> bool:
        return self.admin_token is not None or self.viewer_token is not None


class Overrides(Section, frozen=True, omit_defaults=True):
    """A provider's `capabilities` table. Each key left out keeps its destination's default."""

    advisor: bool | None = None
    tool_search: bool | None = None
    web_search: bool | None = None
    web_fetch: bool | None = None
    count_tokens: bool | None = None
    renew: bool | None = None


class Provider(Section, frozen=True):
    base_url: str = ""  # a cloud's follows from its region
    format: Literal["anthropic", "openai-chat", "openai-responses", "bedrock", "vertex"] = "anthropic"
    api_key: Filled | None = None
    api_key_file: Filled | None = None  # read into `api_key` when the config is loaded
    auth: Literal["x-api-key", "bearer", "api-key", "aws", "google", "azure"] | None = None
    headers: dict[str, str] | None = None
    models: dict[str, Filled] | None = None
    region: Filled | None = None
    geography: Literal["global", "us", "us-gov", "eu", "jp", "au", "apac"] | None = None
    project: Filled | None = None
    aws_service: Filled | None = None
    capabilities: Overrides | None = None
    cache_ttl_seconds: Seconds | None = None
    queue_seconds: QueueSeconds | None = None
    price_factor: Annotated[float, Meta(ge=0, le=1000)] | None = None
    first_party: bool | None = None
    forward_advisor_tool: bool | None = None
    tool_search: Literal["inject", "keep", "expand"] | None = None
    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] | None = None
    max_tokens_limit: Count | None = None
    reasoning_field: Literal["auto", "reasoning_content", "reasoning", "none"] | None = None
    send_effort: bool | None = None

    @property
    def has_credential(self) -> bool:
        return self.api_key is not None or self.auth in CLOUD_AUTHS


class Price(Section, frozen=True):
    """Dollars for a million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None
    cache_write_1h: Dollars | None = None


class Combo(Section, frozen=True):
    targets: Annotated[tuple[str, ...], Meta(min_length=1)]
    strategy: Literal["failover", "balance"] = "failover"
    weights: tuple[Annotated[float, Meta(gt=0)], ...] | None = None


class Settings(Section, frozen=True):
    """What a key may do. An issuer has them too, for each of its people."""

    models: tuple[str, ...] | None = None
    providers: tuple[str, ...] | None = None
    paths: tuple[Filled, ...] | None = None
    team: Filled | None = None
    budget_usd: Dollars | None = None
    budget_period: Period = "month"
    session_budget_usd: Dollars | None = None
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    max_streams: Count | None = None
    expires: Moment | None = None
    own_credential: bool = False
    priority: Literal["normal", "low"] = "normal"
    keep_warm: Lever | None = None
    add_markers: Lever | None = None
    tool_search: bool = True
    disabled: bool = False

    @property
    def has_budget(self) -> bool:
        return self.budget_usd is not None or self.session_budget_usd is not None

    @property
    def expires_at(self) -> float:
        """A date means its start, and a time with no zone is UTC. Raises `ValueError` for one that does not exist."""
        if self.expires is None:
            return float("inf")
        moment = datetime.fromisoformat(self.expires)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class Key(Settings, frozen=True):
    key: Filled | None = None
    key_sha256: Sha256 | None = None

    @property
    def digest(self) -> str:
        return (self.key_sha256 or hashlib.sha256((self.key or "").encode()).hexdigest()).lower()


class Issuer(Settings, frozen=True, kw_only=True):
    issuer: Filled
    audience: Filled
    require: Claims | None = None  # leaving it out is a mistake, which has its own advice
    jwks_url: Filled | None = None
    name_claim: Filled = "sub"
    team_claim: Filled | None = None


class Team(Section, frozen=True):
    budget_usd: Dollars | None = None
    budget_period: Period = "month"


class Advisor(Section, frozen=True):
    mode: Literal["off", "fallback", "always"] = "off"
    model: Filled | None = None
    max_uses: Count = 3
    max_tokens: Count = 8192
    undeclared: bool = False


class Cache(Section, frozen=True):
    keep_warm: Lever = "observe"
    add_markers: Lever = "observe"
    warm_mb: Amount = 256


class Config(Section, frozen=True):
    default_provider: Filled | None = None
    server: Server = field(default_factory=Server)
    providers: dict[str, Provider] = {}
    combos: dict[str, Combo] = {}
    keys: dict[str, Key] = {}
    issuers: dict[str, Issuer] = {}
    teams: dict[str, Team] = {}
    prices: dict[str, Price] = {}
    cache: Cache = field(default_factory=Cache)
    advisor: Advisor = field(default_factory=Advisor)

    @property
    def names_callers(self) -> bool:
        return bool(self.keys or self.issuers)
