"""What is kept of an answered request, to explain a later miss. This is all that runs on the request's path.

These structs are stored. A field may be added at the end, with a default. Raise `FORMAT` with any other change to them
or to a digest: it is part of every thread's name, so turns of two formats never meet.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_digest as digest

from proxy.messages.caching import REQUEST_CLASS, USUAL_LIFETIME, CacheRules, Sending
from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Message, Outline, Tool
from proxy.messages.wire.headers import Caller
from proxy.money.cache import pieces

FORMAT = 1
_SIDE_CALLS = (b"compaction", b"auxiliary")
_SMALLEST_CACHED_BODY = 2048  # no model caches under 512 tokens
_LARGE_BODY, _MOST_BLOCKS = 1 << 20, 40_000  # a smaller body has no room for so many
_LONGEST_NAME, _MOST_TOOL_NAMES, _MOST_BETAS = 100, 512, 32
# Each setting's member, the part of it that counts, and the values that equal leaving it out on every model.
_SETTINGS: tuple[tuple[str, str, tuple[Any, ...]], ...] = (
    ("speed", "", ("standard",)),
    ("tool_choice", "", ({"type": "auto"}, {"type": "auto", "disable_parallel_tool_use": False})),
    ("thinking", "type", ()),
    ("thinking", "budget_tokens", ()),
    ("output_config", "effort", ()),
    ("output_config", "format", ()),
    ("output_format", "", ()),
    ("context_management", "", ()),
)


class Tools(Struct, frozen=True, array_like=True, gc=False):
    packed: bytes
    names: tuple[str, ...]


class Head(Struct, frozen=True, array_like=True, gc=False):
    tools: Tools
    system: bytes
    settings: dict[str, bytes]
    marker: int  # the flags of a top-level marker
    is_complete: bool = False  # false in 0.2's, which leave out citations, `high` effort and `disabled` thinking


class Prompt(Struct, frozen=True, array_like=True, gc=False):
    model: str
    head: Head
    betas: tuple[str, ...]
    messages: bytes
    origins: tuple[int, ...] = ()  # each message's index in the client's array, if they were edited


class Fingerprint(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    thread: int
    provider: str
    lifetime: float  # of an entry whose marker names none, in seconds
    is_automatic: bool  # the provider caches without markers, and reports reads alone
    keeps_attribution: bool  # the attribution line may be part of the provider's key
    has_tools: bool
    reasons: tuple[str, ...]
    client: Prompt
    edited: Prompt | None  # what was sent, if that is not the client's
    is_lifetime_guessed: bool = False  # the config gives none, and the provider does not follow Anthropic's
    queued: float = 0.0  # seconds that the turn waited for its provider's limit

    @property
    def sent(self) -> Prompt:
        return self.edited or self.client

    @property
    def size(self) -> int:
        """Its rough size in bytes."""
        one = len(self.client.messages) + 8 * len(self.client.head.tools.packed) + 500
        return one if self.edited is None else 2 * one


class _Known(Struct, gc=False):
    """The digests that an envelope keeps for the turns that share it."""

    head: Head
    edited_tools: tuple[bytes, Tools] | None = None  # by a digest of the member
    packed: tuple[Sequence[Message], bytes] = ((), b"")  # the last turn's messages, and their pieces
    thread: tuple[object, int] = (None, 0)  # what named the last turn's thread, and that name


def fingerprint(sent: Sending, key: str, caller: Caller) -> Fingerprint | None:
    """The digests of a request, or `None` for one that can neither miss nor be continued."""
    if not _is_worth_keeping(sent.draft, sent.rules) or caller.named.get(REQUEST_CLASS) in _SIDE_CALLS:
        return None
    if not (session := caller.session):
        session = sent.draft.envelope.user_id.encode()
        if not key and caller.credentials:  # nothing else tells apart two accounts, which have a cache each
            session = b"\n".join((session, *caller.credentials))
    try:
        return describe(sent, key, session, caller.agent)
    except RecursionError:
        return None


def describe(sent: Sending, key: str = "", session: bytes = b"", agent: bytes = b"") -> Fingerprint:
    draft, rules, outline = sent.draft, sent.rules, sent.draft.outline
    envelope, is_spaced = outline.envelope, _is_spaced(outline)
    if envelope.digest is None:
        envelope.digest = _Known(_read_head(outline, envelope.tools, is_spaced))
    messages = _pack_new_messages(outline, envelope.digest, is_spaced)
    client = Prompt(envelope.model[:_LONGEST_NAME], envelope.digest.head, _capped(sent.client_betas), messages)
    betas = () if rules.is_automatic else client.betas if draft.betas is sent.client_betas else _capped(draft.betas)
    is_edited = draft.is_changed or betas != client.betas
    names = key, session, agent, outline.messages[0].digest if outline.messages else b""
    if (thread := envelope.digest.thread)[0] != names:
        thread = envelope.digest.thread = names, _thread(*names)
    return Fingerprint(
        thread[1],
        rules.provider,
        rules.lifetime or USUAL_LIFETIME,
        rules.is_automatic,
        rules.keeps_attribution,
        bool(envelope.tools),
        tuple(sent.reasons),
        client,
        _edited_prompt(client, draft, sent.model, betas, is_spaced) if is_edited else None,
        rules.is_automatic and not rules.lifetime,
    )


def _pack_new_messages(outline: Outline, known: _Known, is_spaced: bool) -> bytes:
    """Turns share the messages that they start with, so the last turn's pieces stand for those."""
    (old, packed), new = known.packed, outline.messages
    shared, size = len(old), len(packed)
    while shared > len(new) or (shared and old[shared - 1] is not new[shared - 1]):
        shared -= 1
        size -= len(old[shared].digest)
    packed = packed[:size] + pieces.pack_messages(new[shared:], outline.body, is_spaced=is_spaced)
    known.packed = new, packed
    return packed


def _is_worth_keeping(draft: Draft, rules: CacheRules) -> bool:
    outline = draft.outline
    messages, envelope = outline.messages, outline.envelope
    if not messages or envelope.continues_thread:
        return False
    if len(messages) == 1 and not (envelope.tools or envelope.ttl or (draft.traits | draft.preamble_traits) & m.MARKED):
        return rules.is_automatic and len(outline.body) >= _SMALLEST_CACHED_BODY
    if len(outline.body) > _LARGE_BODY:
        blocks = sum([len(message.blocks) or 1 for message in messages])
        if blocks + len(envelope.tools) + len(envelope.system) > _MOST_BLOCKS:
            return False
    return not _asks_for_a_summary(outline)


def _asks_for_a_summary(outline: Outline) -> bool:
    """Whether this is Claude Code's compaction call, whose last prompt it leaves unmarked since no turn follows."""
    for message in reversed(outline.messages[-2:]):
        if message.traits & m.MARKED or not message.traits_so_far & m.MARKED:
            break
        if message.role == "user":
            is_prompt = message.traits & m.CONTENT
            return bool(is_prompt) and outline.body.find(b"<summary>", message.start, message.end) >= 0
    return False


def _is_spaced(outline: Outline) -> bool:
    """Whether the JSON has spaces. A client writes a whole body in one style, so one place is enough to check."""
    return not outline.body.startswith(b'"messages":[{"', outline.members["messages"].key_start)


def _thread(key: str, session: bytes, agent: bytes, first_message: bytes) -> int:
    first = pieces.identity(first_message)
    name = hashlib.blake2b(msgspec.msgpack.encode((FORMAT, key, session, agent, first)), digest_size=8)
    return int.from_bytes(name.digest(), signed=True)


def _capped(betas: tuple[str, ...]) -> tuple[str, ...]:
    return tuple([beta[:_LONGEST_NAME] for beta in betas[:_MOST_BETAS]])


def _read_head(outline: Outline, tools: Sequence[Tool], is_spaced: bool) -> Head:
    system = pieces.pack_system(outline.member("system"), is_spaced=is_spaced)
    return Head(_read_tools(tools, outline.member("tools"), is_spaced), system, *_read_settings(outline), True)


def _read_tools(tools: Sequence[Tool], source: bytes, is_spaced: bool) -> Tools:
    names = [(tool.name or tool.type)[:_LONGEST_NAME] for tool in tools if not tool.traits & m.DEFERRED]
    return Tools(pieces.pack_tools(tools, source, is_spaced=is_spaced), tuple(names[:_MOST_TOOL_NAMES]))


def setting_digest(value: Any) -> bytes:
    return digest(msgspec.json.encode(value, order="sorted"))


def _read_settings(request: Outline | Draft) -> tuple[dict[str, bytes], int]:
    settings = {}
    for key, part, defaults in _SETTINGS:
        if source := request.member(key):
            value = pieces.decode_value(source)
            if part:
                value = value.get(part) if isinstance(value, dict) else None
            if value is not None and value not in defaults:
                settings[f"{key}.{part}" if part else key] = setting_digest(value)
    marker = request.member("cache_control")
    return settings, pieces.marker_flags(pieces.decode_value(marker)) if marker else 0


def _edited_prompt(client: Prompt, draft: Draft, model: str, betas: tuple[str, ...], is_spaced: bool) -> Prompt:
    envelope, outline = draft.envelope, draft.outline
    tools, system, messages = client.head.tools, client.head.system, client.messages
    origins: tuple[int, ...] = ()
    if draft.tools is not envelope.tools:
        known, source = envelope.digest, draft.member("tools")
        if known.edited_tools is None or known.edited_tools[0] != digest(source):
            known.edited_tools = digest(source), _read_tools(draft.tools, source, is_spaced)
        tools = known.edited_tools[1]
    if draft.system is not envelope.system:
        system = pieces.pack_system(draft.member("system"), is_spaced=is_spaced)
    if draft.messages is not outline.messages:
        messages = pieces.pack_messages(draft.messages, outline.body, is_spaced=is_spaced)
        origins = tuple([message.origin for message in draft.messages])
    return Prompt(model[:_LONGEST_NAME], Head(tools, system, *_read_settings(draft), True), betas, messages, origins)
