"""`GET /v1/models`: the combos that the caller may use, then the default provider's own models within its scope."""

import asyncio
from urllib.parse import quote, unquote

from proxy.messages.errors import ApiError
from proxy.messages.stream.message import Json, as_list, as_object
from proxy.messages.wire.headers import JSON
from proxy.messages.wire.splice import encode
from proxy.messages.wire.text import read_object
from proxy.routing.providers.base import UNCHANGED, Outbound, Provider
from proxy.routing.table import UNLIMITED, Route, Scope, Target
from proxy.serve.exchange import Exchange
from proxy.serve.relay.client import ClientStream
from proxy.serve.relay.leg import Leg
from proxy.serve.relay.results import COMPLETED, Result
from proxy.serve.relay.send import conclude, send
from proxy.serve.turn.passthrough import pass_through
from proxy.serve.turn.reading import query_of

MODELS = "/v1/models"
# Claude Code gives up on discovery after three seconds, and the combos alone are better than nothing.
_UPSTREAM_SECONDS = 2.0


async def serve_models(exchange: Exchange) -> None:
    table, scope, default = exchange.table, exchange.scope, exchange.table.default
    if not table.combos and scope is UNLIMITED and default and default.uses_caller_credential and default.relays_paths:
        await pass_through(exchange, default)
        return
    named = {name: route for name, route in table.combos.items() if "*" not in name}
    models = {name: entry for name, route in named.items() if (entry := _route_entry(route, scope))}
    if default is not None and scope.allows_provider(default.name):
        for listed in await _listed_by(exchange, default):
            name = listed.get("id")
            if isinstance(name, str) and name not in table.combos and _route_entry(table.resolve(name), scope):
                models[name] = _entry(name) | listed if default.relays_paths else _entry(name)
    ends = {"first_id": next(iter(models), None), "last_id": next(reversed(models), None)}
    _answer(exchange, {"data": list(models.values()), "has_more": False, **ends})


async def serve_model(exchange: Exchange) -> None:
    name = unquote(exchange.record.path.removeprefix(f"{MODELS}/"))
    route = exchange.table.resolve(name)
    entry, provider = _route_entry(route, exchange.scope), route.targets[0].provider
    if entry is None or name in ("", ".", ".."):
        raise ApiError(404, f'model: "{name[:100]}" is not one that this key may use.')
    if route.lane == "native":
        exchange.record.provider = provider.name
        path = f"{MODELS}/{quote(name, safe='')}{query_of(exchange)}"
        conclude(exchange, exchange.client, await _get(exchange, provider, path, exchange.client))
    else:
        _answer(exchange, entry)


async def _get(exchange: Exchange, provider: Provider, path: str, client: ClientStream) -> Result:
    request = Outbound(path, [], exchange.caller.betas, method="GET", framing=b"")
    leg = Leg(exchange, Target(provider, ""), client, UNCHANGED, None, delays_commit=True)
    return await send(leg, request, on_own_credential=exchange.is_on_own_credential(provider))


async def _listed_by(exchange: Exchange, provider: Provider) -> list[Json]:
    if provider.models_path is None:
        return [_entry(name) for name in provider.settings.models or ()]
    listener = ClientStream(None, 0)
    try:
        async with asyncio.timeout(_UPSTREAM_SECONDS):
            await _get(exchange, provider, provider.models_path, listener)
    except TimeoutError:
        return []
    return list(map(as_object, as_list(as_object(read_object(listener.whole or b"")).get("data"))))


def _route_entry(route: Route, scope: Scope) -> Json | None:
    allowed = [target.name for target in route.targets if scope.allows(target)]
    return _entry(route.name, description=f"Routes to {', '.join(allowed)}") if allowed else None


def _entry(name: str, **more: str) -> Json:
    since = "1970-01-01T00:00:00Z"
    return {"type": "model", "id": name, "display_name": name, "created_at": since, "lifecycle": "active", **more}


def _answer(exchange: Exchange, value: Json) -> None:
    exchange.client.send(200, JSON, encode(value))
    conclude(exchange, exchange.client, COMPLETED)
