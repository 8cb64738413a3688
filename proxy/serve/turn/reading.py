"""A body becomes what was asked, reading again as little as it can of the conversation's last request."""

import time
from functools import partial

from proxy.messages.outline.cache import SMALLEST_BODY
from proxy.messages.outline.model import Outline
from proxy.messages.outline.read import read_request
from proxy.routing.policy.plan import Ask
from proxy.routing.providers.base import COUNT_TOKENS
from proxy.routing.table import Route
from proxy.serve.exchange import Exchange

# A body this large is read in a thread, which gives the loop its turn between messages.
_LARGE_BODY = 768 * 1024


async def read_ask(exchange: Exchange, body: bytes) -> tuple[Ask, Route]:
    """Raises `MisfitError` for JSON of another shape."""
    record, caller, who = exchange.record, exchange.caller, exchange.identity
    record.read_at = time.monotonic()
    if len(body) < SMALLEST_BODY and exchange.runtime.outlines.capacity:
        # Saves a small request up to a tenth of its CPU, when it repeats much of the one before.
        outline, lone_surrogates = read_request(body, who.small_outline)
        who.small_outline = outline
    else:
        outline, lone_surrogates = await _large_outline(exchange, body)
    envelope = outline.envelope
    record.model, record.streams, record.max_tokens = envelope.model, envelope.stream, envelope.max_tokens
    route = exchange.table.resolve(envelope.model)
    record.lane = route.lane
    ask = Ask(body, outline, lone_surrogates, caller.betas, exchange.scope, route.lane, record.path == COUNT_TOKENS)
    ask.query, ask.user_agent = query_of(exchange), caller.named.get(b"user-agent", b"")
    ask.may_inject = exchange.scope.key.tool_search and caller.named.get(b"seamline-tool-search", b"").lower() != b"off"
    return ask, route


def query_of(exchange: Exchange) -> str:
    """As the client wrote it, with its question mark."""
    query = exchange.request.raw_path.partition("?")[2]
    return query and f"?{query}"


async def _large_outline(exchange: Exchange, body: bytes) -> tuple[Outline, int]:
    runtime, record = exchange.runtime, exchange.record
    key = exchange.outline_key = runtime.outlines.key((record.owner, hash(record.session), hash(record.agent)), body)
    read = partial(read_request, body, runtime.outlines.get(key))
    outline, lone_surrogates = read() if len(body) < _LARGE_BODY else await runtime.off_loop(record.owner, read)
    runtime.outlines.put(key, outline, record.read_at)
    return outline, lone_surrogates
