"""Picks what serves each HTTP request."""

import asyncio
from functools import partial
from typing import Protocol, cast
from urllib.parse import urlsplit

from aiohttp import web

from proxy.app.admin.api import FRONT_PAGES, serve_api, serve_console, token_role
from proxy.app.edits.store import Edit
from proxy.config.urls import is_loopback
from proxy.messages.errors import ApiError
from proxy.messages.wire.headers import JSON
from proxy.observe.metrics import CONTENT_TYPE
from proxy.routing.providers.base import COUNT_TOKENS, MESSAGES
from proxy.serve.exchange import Exchange, Handler
from proxy.serve.runtime import Runtime
from proxy.serve.turn.models import MODELS, serve_model, serve_models
from proxy.serve.turn.passthrough import serve_other_path
from proxy.serve.turn.story import serve_messages

_OWN_PAGES = ("/healthz", "/readyz", "/metrics")


class Settings(Protocol):
    @property
    def is_behind(self) -> bool:
        """Another worker has written the config."""

    @property
    def is_undecided(self) -> bool:
        """Whether callers need a key depends on a ledger that has not been read yet."""

    async def reload(self) -> None: ...

    async def edit(self, edit: Edit, key: str | None = None) -> None: ...


class Routes:
    def __init__(self, runtime: Runtime, settings: Settings, *, has_metrics_port: bool) -> None:
        self._runtime, self._settings, self._has_metrics_port = runtime, settings, has_metrics_port

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if self._settings.is_behind:
            await self._settings.reload()
        target = request.raw_path
        path = target.partition("?")[0] if target.startswith("/") else request.rel_url.raw_path
        exchange = Exchange(self._runtime, request, path)
        handler, is_traffic = self._pick(request, path)
        await exchange.run(handler, is_traffic=is_traffic)
        return cast(web.StreamResponse, exchange.reply)  # it has gone out, and aiohttp reads only `keep_alive`

    async def handle_metrics_port(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(self._runtime, request, request.path)
        await exchange.run(partial(_own_page, serves_metrics=True, is_trusted=True), is_traffic=False)
        return cast(web.StreamResponse, exchange.reply)

    def _pick(self, request: web.BaseRequest, path: str) -> tuple[Handler, bool]:
        """The handler, and whether this is API traffic."""
        if path in _OWN_PAGES:
            return partial(_own_page, serves_metrics=not self._has_metrics_port), False
        is_admin = path.startswith(("/api/", "/console/")) or path == "/console"
        if path in FRONT_PAGES and request.method == "GET":
            is_admin = self._runtime.table.server.has_api
        if self._runtime.table.is_local_only:
            if not _is_local(request, may_be_own_page=is_admin):
                return _not_local, True
            if not is_admin and self._settings.is_undecided:
                return _undecided, True
        if path in (MESSAGES, COUNT_TOKENS):
            return serve_messages if request.method == "POST" else _wrong_method, True
        if is_admin:
            return partial(serve_api, self._settings.edit) if path.startswith("/api/") else serve_console, False
        if request.method == "GET" and (path == MODELS or path.startswith(f"{MODELS}/")):
            return serve_models if path == MODELS else serve_model, True
        return serve_other_path, True


async def _own_page(exchange: Exchange, *, serves_metrics: bool, is_trusted: bool = False) -> None:
    runtime, path, send = exchange.runtime, exchange.record.path, exchange.client.send
    runtime.open.discard(exchange)  # a probe is neither counted nor waited for
    if path == "/metrics" and serves_metrics:
        runtime.recorder.flush()
        runtime.update_gauges()
        page = await asyncio.to_thread(runtime.metrics.render, by_key=is_trusted or bool(token_role(exchange)))
        send(200, [(b"content-type", CONTENT_TYPE)], page)
    elif path == "/readyz" and runtime.is_draining:
        send(503, JSON, b'{"status":"draining"}')
    elif path in ("/healthz", "/readyz"):
        send(200, JSON, b'{"status":"ok"}')
    else:
        raise ApiError(404, f"{path[:100]} is not served on this port.")


async def _wrong_method(exchange: Exchange) -> None:
    raise ApiError(405, f"Use POST for {exchange.record.path}.")


async def _not_local(exchange: Exchange) -> None:
    raise ApiError(
        403,
        "This proxy holds a provider's key and has no client keys, so it refuses requests with an Origin header "
        "or a Host other than loopback. Add a client key with `seamline key NAME`.",
    )


async def _undecided(exchange: Exchange) -> None:
    raise ApiError(
        503,
        "This proxy cannot read its ledger yet, which says whether callers need a client key. Try again, "
        "or set server.require_key.",
        headers=[(b"retry-after", b"1")],
    )


def _is_local(request: web.BaseRequest, *, may_be_own_page: bool) -> bool:
    """Whether a local program sent this. A web page can make a browser call loopback, and spend the provider's key."""
    host, origin = request.headers.get("host", "localhost"), request.headers.get("origin")
    try:
        is_near = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
    return is_near and (origin is None or (may_be_own_page and origin in (f"http://{host}", f"https://{host}")))
