"""A Messages request's settings, system prompt and tools, as both request encoders need them."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from proxy.config.schema import Provider
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import MARKED
from proxy.messages.stream.message import Json
from proxy.messages.wire.splice import encode
from proxy.routing.translate import quirks as q
from proxy.routing.translate.history import History, TurnWriter, kept_bytes
from proxy.routing.translate.parts import function_name
from proxy.routing.translate.schemas import adapt_schema
from proxy.routing.translate.stops import LONGEST_STOP

_ATTRIBUTION = "x-anthropic-billing-header:"
_EFFORTS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
_SETTINGS = (
    *("model", "max_tokens", "stream", "temperature", "top_p", "stop_sequences"),
    *("tool_choice", "thinking", "output_config", "output_format"),
)
_CARRIED = frozenset((*_SETTINGS, "messages", "system", "tools", "metadata", "cache_control"))
_NAMED_WHEN_DROPPED = frozenset({"top_k", "context_management", "service_tier", "container", "fallbacks"})


class Preamble(Struct):
    """The translated `system` and `tools`. It is kept on the envelope, for the conversation's later turns."""

    dialect: q.Dialect
    edits: tuple[bytes | None, ...]  # the two members, where they were not the client's own
    system: bytes  # JSON, or nothing
    tools: bytes
    long_names: dict[str, str]
    weight: int = 0  # all the bytes that translation keeps for the conversation, those on its messages included


def system_text(request: Json) -> str:
    """The system prompt without Claude Code's attribution line, which varies and would defeat a prefix cache."""
    system = request.get("system") or ""
    texts = [system] if isinstance(system, str) else [block.get("text", "") for block in system]
    texts = [text.partition("\n")[2] if text.startswith(_ATTRIBUTION) else text for text in texts]
    return "\n\n".join(filter(None, texts))


class Conversation:
    def __init__(
        self, draft: Draft, dialect: q.Dialect, settings: Provider, write: TurnWriter, declare: Callable[[Json], Json]
    ) -> None:
        """`write` puts a turn into the provider's format, and `declare` a function."""
        self.settings, self.quirks, self._draft = settings, dialect.quirks, draft
        self.request = {key: msgspec.json.decode(raw) for key in _SETTINGS if (raw := draft.member(key))}
        self.preamble = preamble = _preamble(draft, dialect, declare)
        try:
            self.history = History(draft, preamble.dialect, write)
        finally:
            own = (preamble.system, preamble.tools, *filter(None, preamble.edits))
            preamble.weight = sum(map(len, own)) + kept_bytes(draft.outline.messages)
        self.long_names = self.history.long_names | preamble.long_names
        self.dropped = {
            key.replace("_", "-") if key in _NAMED_WHEN_DROPPED else "field": None
            for key in draft.outline.members
            if key not in _CARRIED and draft.member(key) not in (b"", b"null")
        } | self.history.dropped
        self.unsent_stops: list[str] = []
        self.marker_ttl = ""  # of the cache marker that is sent, if one is

    @property
    def wants_thinking(self) -> bool:
        return (self.request.get("thinking") or {}).get("type") in ("enabled", "adaptive")

    @property
    def wants_no_answer(self) -> bool:
        """A request with `max_tokens` of 0 only warms the cache."""
        return self.request.get("max_tokens") == 0

    def tool_settings(self, forced: Callable[[str], Json]) -> Json:
        """`forced` gives the format's way to name one function."""
        choice = self.request.get("tool_choice") or {}
        settings: Json = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use") else {}
        if choice.get("type") == "tool":
            return settings | {"tool_choice": forced(function_name(choice["name"], self.long_names))}
        mode = {"auto": "auto", "any": "required", "none": "none"}.get(choice.get("type", ""))
        return settings | ({"tool_choice": mode} if mode else {})

    def sampling(self) -> Json:
        wanted = {key: self.request[key] for key in ("temperature", "top_p") if self.request.get(key) is not None}
        if wanted and q.NO_SAMPLING in self.quirks:
            self.dropped["sampling"] = None
            return {}
        return wanted

    def max_tokens(self) -> int | None:
        learned = [int(quirk.removeprefix(q.MOST_TOKENS)) for quirk in self.quirks if quirk.startswith(q.MOST_TOKENS)]
        limits = self.request.get("max_tokens"), self.settings.max_tokens_limit, *learned
        return 1 if self.wants_no_answer else min(filter(None, limits), default=None)

    def last_marker(self) -> tuple[Json | None, bool]:
        """The last cache marker, for Claude alone, and whether it lies in the messages. Others cache unasked."""
        draft = self._draft
        if "claude" not in self.request["model"].lower():
            return None, False
        ttls = [ttl for _, block in draft.find(MARKED) for ttl in (*block.inner_ttls, block.ttl) if ttl]
        in_messages = draft.envelope.ttl or (ttls[-1] if ttls else "")
        earlier = [*(tool.ttl for tool in draft.tools), *(block.ttl for block in draft.system)]
        ttl = in_messages or next(filter(None, reversed(earlier)), "")
        if ttl and q.NO_MARKER in self.quirks:
            self.dropped["cache-control"], ttl = None, ""
        self.marker_ttl = ttl
        return {"type": "ephemeral"} | ({} if ttl == "5m" else {"ttl": ttl}) if ttl else None, bool(in_messages)

    def stops(self, most: int) -> list[str]:
        """The stop sequences to send. The others are left to be applied to the answer."""
        stops = list(self.request.get("stop_sequences") or ())
        most = 0 if q.NO_STOP in self.quirks else most
        self.unsent_stops = [stop for stop in stops[most:] if isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP]
        if len(self.unsent_stops) < len(stops[most:]):
            self.dropped["stop-sequences"] = None
        return stops[:most]

    def effort(self) -> str | None:
        wanted = self._wanted_effort()
        effort = None if self.settings.send_effort is False else wanted
        if q.NO_EFFORT_WITH_TOOLS in self.quirks and self.preamble.tools:
            effort = "none"
        effort = _nearest_effort(effort, self.quirks) if effort and q.NO_EFFORT not in self.quirks else None
        if wanted and effort in (None, "none"):
            self.dropped["effort"] = None
        return effort

    def output_schema(self) -> Json | None:
        wanted = (self.request.get("output_config") or {}).get("format") or self.request.get("output_format")
        if not wanted:
            return None
        schema, is_strict = adapt_schema(wanted["schema"], self.quirks, is_strict=True)
        return {"name": "output", "schema": schema, "strict": is_strict}

    def _wanted_effort(self) -> str | None:
        effort = _EFFORTS.get((self.request.get("output_config") or {}).get("effort") or "")
        if effort is None and (budget := (self.request.get("thinking") or {}).get("budget_tokens")):
            effort = "low" if budget < 4096 else "medium" if budget < 16384 else "high"
        for later in self.history.efforts:
            effort = _EFFORTS.get(later, effort)
        return effort


def _nearest_effort(effort: str, quirks: frozenset[str]) -> str | None:
    taken = [level for level in q.EFFORTS if q.TAKES_EFFORT + level in quirks]
    if not taken or effort in taken:
        return effort
    if effort == "none":  # any other level would be refused beside tools, and the model's default may not be
        return None
    return min(reversed(taken), key=lambda level: abs(q.EFFORTS.index(level) - q.EFFORTS.index(effort)))


def _preamble(draft: Draft, dialect: q.Dialect, declare: Callable[[Json], Json]) -> Preamble:
    members = {key: draft.member(key) for key in ("system", "tools")}
    edits = tuple(None if raw == draft.outline.member(key) else raw for key, raw in members.items())
    kept: Preamble | None = draft.envelope.memo
    if kept is not None and kept.dialect == dialect:
        if kept.edits == edits:
            return kept
        dialect = kept.dialect  # the messages' kept pieces are recognised by this very object
    request: dict[str, Any] = {key: msgspec.json.decode(raw) for key, raw in members.items() if raw}
    long_names: dict[str, str] = {}
    system = system_text(request)
    tools = [declare(_function(tool, dialect, long_names)) for tool in request.get("tools") or ()]
    made = Preamble(dialect, edits, encode(system) if system else b"", encode(tools) if tools else b"", long_names)
    draft.envelope.memo = made
    return made


def _function(tool: Json, dialect: q.Dialect, long_names: dict[str, str]) -> Json:
    schema, is_strict = adapt_schema(tool.get("input_schema", {}), dialect.quirks, is_strict=bool(tool.get("strict")))
    return {
        "name": function_name(tool["name"], long_names),
        "description": tool.get("description") or "",
        "parameters": {"type": "object", "properties": {}} | schema,
        "strict": is_strict,
    }
