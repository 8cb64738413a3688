"""The management API under `/api/`, and the console's files."""

import hmac
from functools import partial
from typing import Any
from urllib.parse import unquote

from proxy.app.admin import keys, me, providers, savings, usage
from proxy.app.admin.call import Call, EditConfig, Handler, Page, Role
from proxy.app.admin.console import console_file
from proxy.messages.errors import ApiError
from proxy.messages.wire.splice import encode
from proxy.money.units import clean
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


# A * stands for a name.
_ROUTES: dict[str, tuple[tuple[str, ...], Handler]] = {
    "providers": (_READ, providers.listing),
    "providers/*": (_WRITE, providers.one),
    "targets": (_READ, providers.targets),
    "keys": (_READ, keys.listing),
    "keys/*": (_WRITE, keys.one),
    "keys/*/rotate": (("POST",), keys.rotate),
    "me": (_READ, me.me),
    "usage": (_READ, usage.usage),
    "requests": (_READ, usage.requests),
    "sessions": (_READ, usage.sessions),
    "events": (_READ, usage.events),
    "savings": (_READ, savings.savings),
    "explain": (("POST",), _explain),
}
# A client key reaches these and no others. Each handler must filter all that it reads by `call.query["key"]`.
_OWN_ROUTES = {"me": "me"} | {f"me/{name}": name for name in ("usage", "requests", "sessions", "savings")}
FRONT_PAGES = frozenset(("/", "/favicon.ico", "/apple-touch-icon.png", "/apple-touch-icon-precomposed.png"))


def token_role(exchange: Exchange) -> Role | None:
    """The role of the request's token. Either may see what each key spends. No other place compares a token."""
    server = exchange.table.server
    scheme, _, given = exchange.request.headers.get("authorization", "").partition(" ")
    tokens: dict[Role, str | None] = {"admin": server.admin_token, "viewer": server.viewer_token}
    for role, token in tokens.items() if scheme.lower() == "bearer" else ():
        if token is not None and hmac.compare_digest(given.strip().encode(errors="replace"), token.encode()):
            return role
    return None


async def _role(exchange: Exchange, path: str) -> Role:
    role = token_role(exchange)
    if role == "viewer" and exchange.request.method != "GET":
        raise ApiError(403, "The viewer token only reads. This needs the admin token.")
    if role is not None:
        return role
    if path not in _OWN_ROUTES or not exchange.table.needs_key:
        raise ApiError(401, "The management API needs Authorization: Bearer with the admin token or the viewer token.")
    await exchange.admit_as_reader()
    if clean(exchange.scope.name) != exchange.scope.name:  # the ledger's filters would take it for another key's
        raise ApiError(403, "This key's name is too long, or not printable, so its requests cannot be looked up.")
    return "key"


async def serve_api(edit_config: EditConfig, exchange: Exchange) -> None:
    _check_is_on(exchange)
    path = exchange.record.path.removeprefix("/api/").rstrip("/")
    role = await _role(exchange, path)
    folder, *rest = _OWN_ROUTES.get(path, path).split("/")
    route = "/".join([folder, "*", *rest[1:]]) if rest else folder
    if route not in _ROUTES:
        raise ApiError(404, f"The management API has no {exchange.record.path[:100]}.")
    methods, handler = _ROUTES[route]
    if exchange.request.method not in methods:
        raise ApiError(405, f"Use {' or '.join(methods)} here.")
    answer = await handler(Call(exchange, unquote(rest[0]) if rest else "", edit_config, role))
    page = answer if isinstance(answer, Page) else Page(encode(answer))
    exchange.client.send(page.status, [*page.headers, (b"cache-control", b"no-store")], page.body)


async def serve_console(exchange: Exchange) -> None:
    _check_is_on(exchange)
    if exchange.record.path in FRONT_PAGES:
        is_root = exchange.record.path == "/"
        exchange.client.send(302 if is_root else 204, [(b"location", b"console/")] if is_root else [], b"")
        return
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
    if not exchange.table.server.has_api:
        raise ApiError(404, "The management API and the console are off. Set server.admin_token, or use --console.")
