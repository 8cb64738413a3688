"""What every provider format supplies: `capabilities`, `encode`, `authorize`, and a decoder for the answer."""

import base64
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Literal

from msgspec import Struct

from proxy.config import schema
from proxy.config.urls import parse_url
from proxy.messages.caching import CacheRules
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs.healing import HEALS, Heal, Lessons
from proxy.messages.stream.message import Json
from proxy.messages.wire.headers import Caller, Headers, returned_headers
from proxy.messages.wire.splice import Buffer
from proxy.routing.providers.capabilities import Capabilities
from proxy.routing.providers.model_ids import without_context_suffix

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
_KEY_LINES = {"x-api-key": b"x-api-key: %b\r\n", "api-key": b"api-key: %b\r\n"}
_BEARER_LINE = b"authorization: Bearer %b\r\n"
# A shorter key is a placeholder for a server that needs none, and masking it would garble ordinary words.
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile("key|token|auth|secret|pass", re.IGNORECASE)


class CredentialError(Exception):
    """The message completes the words "The provider ...", and holds no secret."""


class Decoder:
    """Turns one upstream response into the Messages API's. This one is for those that already are."""

    reframes = False  # `feed` changes the bytes, so every read must go through it.
    refuses_in_stream = False  # A refusal can come as the first event of a 200.
    estimated = False  # The answer to `count_tokens` is a local estimate.
    model = ""  # This is the upstream's name for the model, if the events bear another.
    usage: Json | None = None  # This is the usage so far, if the events show it only at their end.
    billing: Json | None = None  # These fields of `usage` bear on the price, and the events lack them.

    @property
    def withheld(self) -> int:
        """Characters of output that have come and are in no event, such as a tool call that is not yet whole."""
        return 0

    @property
    def is_writing(self) -> bool:
        """Whether the model is at work on output that is in no event yet, such as reasoning with no summary."""
        return False

    def is_stream(self, content_type: bytes) -> bool:
        return content_type.startswith(b"text/event-stream")

    def headers(self, headers: Headers) -> Headers:
        """The headers that the client gets. If `reframes`, the content type is set afterwards."""
        return returned_headers(headers)

    def feed(self, data: bytes) -> bytes:
        """Events for the next read of a stream."""
        return data

    def decode_one_delta(self, data: bytes) -> bytes:
        """Return the event if this read is exactly one delta. Otherwise return `b""`, and change nothing."""
        return b""

    def end(self) -> bytes:
        """The events still owed once the upstream has stopped sending."""
        return b""

    def document(self, body: bytes) -> bytes:
        """A 200 that was not a stream, as the Messages API's JSON or as its events."""
        return body

    def error(self, status: int, headers: Headers, body: bytes) -> tuple[int, bytes]:
        """Any other status, and its body in the API's envelope. It may become a 200, such as an estimate."""
        return status, body


UNCHANGED = Decoder()


class Order(Struct, gc=False):
    """What a provider is to encode: a draft that has been through every policy and repair."""

    draft: Draft
    original: bytes | None  # the client's own bytes, if they may go when the draft is unchanged
    model: str  # the provider's id for it, which the draft already bears; the client's name is in its envelope
    counts_tokens: bool
    query: str  # the client's, with its question mark
    lessons: Lessons
    limit: int  # the most that a decoder may hold back
    user_profile: bytes = b""  # the client's `anthropic-user-profile-id` header


class Outbound(Struct, gc=False):
    """One upstream request."""

    path: str  # after the base URL's own, with any query
    body: list[Buffer]
    betas: tuple[str, ...] = ()  # for the header
    kind: Literal["identical", "spliced", "translated"] = "identical"
    decoder: Decoder = UNCHANGED
    reasons: Sequence[str] = ()
    answer: bytes | None = None  # JSON that stands for the response, if nothing need be sent
    method: str = "POST"
    framing: bytes | None = None  # header lines that describe a body which is not in `body`


class Provider:
    """One destination. A format is a subclass, and a row in `formats.py`."""

    capabilities: Capabilities
    heals: Sequence[Heal] = HEALS
    key_style = "bearer"  # how `api_key` is sent, unless `auth` says
    adapts = False  # `adapt` has work to do even with no lessons
    relays_paths = False  # it has the API's other paths too, such as Files and the model list
    models_path: str | None = None  # where it lists its models

    def __init__(self, name: str, settings: schema.Provider, *, is_default: bool) -> None:
        self.name, self.settings, self.is_default = name, settings, is_default
        self.url = parse_url(settings.base_url)
        self.uses_caller_credential = is_default and not settings.has_credential
        self.takes_own_credentials = (
            settings.format not in ("bedrock", "vertex") and settings.auth not in schema.CLOUD_AUTHS
        )
        self.tool_search: str = settings.tool_search or "keep"
        self.own_headers = frozenset(name.lower().encode() for name in settings.headers or ())
        lines = {"host": self.url.origin.host_header, **(settings.headers or {})}
        self._fixed_lines = "".join(f"{name}: {value}\r\n" for name, value in lines.items()).encode()

    @cached_property
    def cache_rules(self) -> CacheRules:
        is_automatic = not self.capabilities.runs_claude
        is_first_party = self.capabilities.is_strict and self.settings.format == "anthropic"
        return CacheRules(
            self.name, self.settings.cache_ttl_seconds, is_automatic, not (is_automatic or is_first_party)
        )

    @cached_property
    def account(self) -> int:
        """This changes with any setting that may mean another account, which has its own cache and rate limits."""
        settings = self.settings
        place = settings.format, settings.base_url, settings.project
        return hash((place, settings.auth, settings.api_key, frozenset((settings.headers or {}).items())))

    @cached_property
    def key_lines(self) -> bytes | None:
        """What `authorize` gives for the provider's own credential, if that is the same for every request."""
        return (
            None
            if self.settings.auth in schema.CLOUD_AUTHS
            else self._lines_for((self.settings.api_key or "").encode())
        )

    def model_id(self, model: str) -> str:
        """What this provider calls the model."""
        models = self.settings.models
        return (models.get(model) or models.get(without_context_suffix(model), model)) if models else model

    def adapt(self, draft: Draft, lessons: Lessons) -> Iterable[str]:
        """Edit out what this destination does not take, before the repairs run. Returns the reason codes."""
        return ()

    def encode(self, order: Order) -> Outbound:
        """Build the upstream request. This does no I/O, and may run in a thread."""
        raise NotImplementedError

    def client_lines(self, caller: Caller, request: Outbound) -> bytes:
        """The header lines that stand for the client's."""
        return caller.forwarded(request.betas, self.own_headers)

    async def authorize(self, request: Outbound, own: Caller | None) -> bytes:
        """The credential's header lines. `own` is given if it is to be the caller's. Raises `CredentialError`."""
        return self._lines_for(self.relayed_key(own) if own is not None else (self.settings.api_key or "").encode())

    def _lines_for(self, key: bytes) -> bytes:
        return self.with_userinfo(key and _KEY_LINES.get(self.settings.auth or self.key_style, _BEARER_LINE) % key)

    def relayed_key(self, own: Caller) -> bytes:
        """The one of a caller's credentials that this provider is sent."""
        return b"".join(own.credentials[:1])

    def note_refusal(self, status: int, headers: Headers, body: bytes) -> None:
        """A decoder shows each error here, since some clouds refuse a dead credential with another status than 401."""

    def doubt_credential(self) -> None:
        """Have the provider's own credential renewed, because the upstream has refused it."""

    def with_userinfo(self, lines: bytes) -> bytes:
        if self.url.userinfo and b"authorization:" not in lines.lower():
            return lines + b"authorization: Basic %b\r\n" % base64.b64encode(self.url.userinfo.encode())
        return lines

    def target(self, request: Outbound) -> str:
        """The path and query as they are sent."""
        url = self.url
        return url.path + request.path + (("&" if "?" in request.path else "?") + url.query if url.query else "")

    def head(self, request: Outbound, caller: Caller, credential: bytes) -> bytes:
        framing = request.framing
        if framing is None:  # a compressed stream could not be passed on as it is
            framing = b"accept-encoding: identity\r\ncontent-length: %d\r\n" % sum(map(len, request.body))
        # The head is kept on the caller, since a connection's next request mostly needs the same one.
        case = self, request.method, request.path, request.betas, request.decoder is UNCHANGED
        if caller.last_head[0] != case:
            start = f"{request.method} {self.target(request)} HTTP/1.1\r\n".encode(errors="surrogateescape")
            caller.last_head = case, start + self._fixed_lines + self.client_lines(caller, request)
        return b"".join((caller.last_head[1], credential, framing, b"\r\n"))

    def secrets(self) -> Iterable[str]:
        """The texts to mask. An ordinary header's short value is left out, since it may be a word of the error."""
        headers = (self.settings.headers or {}).items()
        return self.settings.api_key or "", *(
            value for name, value in headers if len(value) >= 16 or _SECRET_NAME.search(name)
        )

    def mask(self, data: bytes) -> bytes:
        """Hide the provider's secrets in an answer, since some providers quote the key that they refuse."""
        for secret in self.secrets():
            if len(secret) >= _SHORTEST_SECRET:
                data = data.replace(secret.encode(), b"***").replace(secret.replace("/", r"\/").encode(), b"***")
        return data
