"""The management API under `/api/`, and the console's files."""

import hmac
from functools import partial
from typing import Any
from urllib.parse import unquote

from proxy.app.admin import keys, providers, usage
from proxy.app.admin.call import Call, EditConfig, Handler, Page
from proxy.app.admin.console import console_file
from proxy.messages.errors import ApiError
from proxy.messages.wire.splice import encode
from proxy.routing.policy.explain import explain
from proxy.serve.body import read_body
from proxy.serve.exchange import Exchange
from proxy.simulator.messages import refusal_of

_READ, _WRITE = ("GET",), ("GET", "PUT", "PATCH", "DELETE")


async def _explain(call: Call) -> Any:
    exchange = call.exchange
    betas = exchange.caller.betas if "anthropic-beta" in call.headers else None
    job = partial(explain, await read_body(exchange), exchange.table, betas, judge=refusal_of)
    return (await call.runtime.off_loop(0, job)).report()


# A route that ends in a slash takes a name.
_ROUTES: dict[str, tuple[tuple[str, ...], Handler]] = {
    "providers": (_READ, providers.listing),
    "providers/": (_WRITE, providers.one),
    "targets": (_READ, providers.targets),
    "keys": (_READ, keys.listing),
    "keys/": (_WRITE, keys.one),
    "usage": (_READ, usage.usage),
    "requests": (_READ, usage.requests),
    "sessions": (_READ, usage.sessions),
    "events": (_READ, usage.events),
    "explain": (("POST",), _explain),
}


def bears_token(exchange: Exchange) -> bool:
    """Whether the request may see what each key spends. This is the only place that compares a token."""
    token = exchange.table.server.admin_token
    scheme, _, given = exchange.request.headers.get("authorization", "").partition(" ")
    if token is None or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())


async def serve_api(edit_config: EditConfig, exchange: Exchange) -> None:
    _check_is_on(exchange)
    if not bears_token(exchange):
        raise ApiError(401, "The management API needs Authorization: Bearer with the admin token.")
    folder, slash, name = exchange.record.path.removeprefix("/api/").rstrip("/").partition("/")
    if folder + slash not in _ROUTES or "/" in name:
        raise ApiError(404, f"The management API has no {exchange.record.path[:100]}.")
    methods, handler = _ROUTES[folder + slash]
    if exchange.request.method not in methods:
        raise ApiError(405, f"Use {' or '.join(methods)} here.")
    answer = await handler(Call(exchange, unquote(name), edit_config))
    page = answer if isinstance(answer, Page) else Page(encode(answer))
    exchange.client.send(page.status, [*page.headers, (b"cache-control", b"no-store")], page.body)


async def serve_console(exchange: Exchange) -> None:
    """Serve the console's files. They hold no data, so they need no token."""
    _check_is_on(exchange)
    if exchange.record.path == "/console":
        exchange.client.send(308, [(b"location", b"console/")], b"")
        return
    found = console_file(exchange.record.path) if exchange.request.method in ("GET", "HEAD") else None
    if found is None:
        raise ApiError(404, f"The console has no {exchange.record.path[:100]}.")
    content_type, body, headers = found
    named = {"content-type": content_type, **headers}
    exchange.client.send(200, [(name.lower().encode(), value.encode()) for name, value in named.items()], body)


def _check_is_on(exchange: Exchange) -> None:
    if exchange.table.server.admin_token is None:
        raise ApiError(404, "The management API and the console are off. Set server.admin_token, or use --console.")
