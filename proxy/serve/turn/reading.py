"""A body becomes what was asked, reading again as little as it can of the conversation's last request."""

import time
from functools import partial

from proxy.messages.caching import REQUEST_CLASS, is_side_call
from proxy.messages.outline.cache import SMALLEST_BODY
from proxy.messages.outline.read import read_request
from proxy.messages.wire.headers import USER_PROFILE
from proxy.routing.policy import markers
from proxy.routing.policy.plan import Ask, Plan
from proxy.routing.providers.base import COUNT_TOKENS
from proxy.routing.table import Route
from proxy.serve.exchange import Exchange

# A body this large is read in a thread, which gives the loop its turn between messages.
_LARGE_BODY = 768 * 1024


async def read_ask(exchange: Exchange, body: bytes) -> tuple[Ask, Route]:
    """Outline a body and find its route. Raises `MisfitError` for JSON of another shape."""
    record, who, outlines = exchange.record, exchange.identity, exchange.runtime.outlines
    record.read_at = time.monotonic()
    if len(body) < SMALLEST_BODY and outlines.capacity:
        # This saves a small request up to a tenth of its CPU, when it repeats much of the one before.
        outline, lone_surrogates = read_request(body, who.small_outline)
        who.small_outline = outline
    else:
        key = exchange.outline_key = outlines.key((who.owner, who.session, who.agent), body)
        previous = outlines.get(key)
        if len(body) < _LARGE_BODY:
            outline, lone_surrogates = read_request(body, previous)
        else:
            outline, lone_surrogates = await exchange.runtime.off_loop(who.owner, partial(read_request, body, previous))
        is_hit = previous is not None and outline.envelope is previous.envelope
        record.count("outline_cache", "hit" if is_hit else "miss")
    envelope = outline.envelope
    record.model, record.streams, record.max_tokens = envelope.model, envelope.stream, envelope.max_tokens
    if who.caller.session or REQUEST_CLASS in who.caller.named:
        record.is_side_call = is_side_call(envelope, who.caller)
    route = exchange.table.resolve(envelope.model)
    record.lane = route.lane
    ask = Ask(
        body,
        outline,
        lone_surrogates,
        who.caller.betas,
        exchange.scope,
        route.lane,
        record.path == COUNT_TOKENS,
        query_of(exchange),
        who.may_inject,
        who.caller.named.get(b"user-agent", b""),
        who.caller.named.get(USER_PROFILE, b""),
        envelope.precedent if envelope.tools else who.toolless_precedent,
    )
    may_mark = (exchange.scope.key.add_markers or exchange.table.config.cache.add_markers) == "on"
    if may_mark and markers.is_unmarked(outline) and not ask.counts_tokens:
        ask.repeats = markers.note_sighting(exchange.runtime.sightings, who.owner, outline)
    return ask, route


def query_of(exchange: Exchange) -> str:
    """The request's query as the client wrote it, with its question mark."""
    query = exchange.request.raw_path.partition("?")[2]
    return query and f"?{query}"


def remember(exchange: Exchange, plan: Plan, *, is_kept: bool) -> None:
    """Keep what the next turn can reuse. `is_kept` says that the body stays in memory for this turn anyway."""
    outline = plan.draft.outline
    if outline.envelope.tools:
        outline.envelope.precedent = plan.precedent
    else:
        exchange.identity.toolless_precedent = plan.precedent
    if exchange.outline_key is not None:
        exchange.runtime.outlines.put(exchange.outline_key, outline, exchange.record.read_at, is_kept=is_kept)
