"""The shape of the config file. docs/configuration.md describes each key."""

import hashlib
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

MB = 1024 * 1024
ANTHROPIC_URL = "https://api.anthropic.com"

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Filled = Annotated[str, Meta(min_length=1)]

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
    state: Filled | None = None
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
    outline_cache_mb: Amount = 64
    connect_timeout_seconds: Seconds = 10
    # A minute past the SDKs' own limit, so that a ten-minute unstreamed answer is never cut here.
    upstream_timeout_seconds: Seconds = 660
    client_timeout_seconds: Seconds = 300
    ping_seconds: Seconds = 15
    drain_seconds: Annotated[float, Meta(ge=0)] = 60
    cooldown_seconds: Seconds = 30
    log_format: Literal["auto", "json", "text", "off"] = "auto"


class Provider(Section, frozen=True):
    base_url: Filled
    format: Literal["anthropic", "openai-chat", "openai-responses"] = "anthropic"
    api_key: Filled | None = None
    auth: Literal["x-api-key", "bearer"] | None = None
    first_party: bool | None = None
    forward_advisor_tool: bool | None = None
    tool_search: Literal["inject", "keep", "expand"] | None = None
    max_tokens_field: Literal["max_completion_tokens", "max_tokens"] | None = None
    max_tokens_limit: Count | None = None
    reasoning_field: Literal["auto", "reasoning_content", "reasoning", "none"] | None = None
    send_effort: bool | None = None


class Combo(Section, frozen=True):
    targets: Annotated[tuple[str, ...], Meta(min_length=1)]
    strategy: Literal["failover", "balance"] = "failover"
    weights: tuple[Annotated[float, Meta(gt=0)], ...] | None = None


class Key(Section, frozen=True):
    key: Filled | None = None
    key_sha256: Annotated[str, Meta(pattern="^[0-9a-fA-F]{64}$")] | None = None
    models: tuple[str, ...] | None = None
    providers: tuple[str, ...] | None = None

    @property
    def digest(self) -> str:
        return (self.key_sha256 or hashlib.sha256((self.key or "").encode()).hexdigest()).lower()


class Advisor(Section, frozen=True):
    mode: Literal["off", "fallback", "always"] = "off"
    model: Filled | None = None
    max_uses: Count = 3
    max_tokens: Count = 8192


class Config(Section, frozen=True):
    default_provider: Filled | None = None
    server: Server = field(default_factory=Server)
    providers: dict[str, Provider] = {}
    combos: dict[str, Combo] = {}
    keys: dict[str, Key] = {}
    advisor: Advisor = field(default_factory=Advisor)
