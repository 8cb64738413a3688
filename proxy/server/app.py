"""Picks what serves each HTTP request."""

import asyncio
from urllib.parse import urlsplit

from aiohttp import web

from proxy.config.urls import is_loopback
from proxy.errors import ApiError
from proxy.observe.metrics import CONTENT_TYPE
from proxy.server.admin import Admin
from proxy.server.dispatch import COUNT_TOKENS, MESSAGES
from proxy.server.exchange import Exchange
from proxy.server.models import ModelList
from proxy.server.passthrough import Passthrough
from proxy.server.reply import Reply
from proxy.server.runtime import Runtime
from proxy.server.turn import Turn

_OWN_PAGES = ("/healthz", "/readyz", "/metrics")


class _WrongMethod(Exchange):
    async def serve(self) -> None:
        raise ApiError(405, f"Use POST for {self.record.path}.")


class _NotLocal(Exchange):
    """A web page can make a browser send requests to loopback, and would be spending the provider's key."""

    def admit(self) -> None:
        raise ApiError(
            403,
            "This proxy holds a provider's key and has no client keys, so it refuses requests with an Origin header "
            "or a Host other than loopback. Add a client key with `seamline key NAME`.",
        )


class App:
    def __init__(self, runtime: Runtime, *, serves_metrics: bool) -> None:
        self._runtime = runtime
        self._serves_metrics = serves_metrics

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        reply = Reply(request)
        target = request.raw_path
        path = target.partition("?")[0] if target.startswith("/") else request.rel_url.raw_path
        table = self._runtime.current_table()
        kind: type[Exchange]
        if path in _OWN_PAGES:
            await self._own_page(path, reply, self._serves_metrics)
            return reply.written
        if table.is_local_only and not _is_local(request):
            kind = _NotLocal
        elif path in (MESSAGES, COUNT_TOKENS):
            kind = Turn if request.method == "POST" else _WrongMethod
        elif path == "/v1/models" and request.method == "GET":
            kind = ModelList
        else:
            kind = Admin if path.startswith("/api/") else Passthrough
        await kind(self._runtime, table, request, reply, path).run()
        return reply.written

    async def handle_metrics_port(self, request: web.BaseRequest) -> web.StreamResponse:
        reply = Reply(request)
        await self._own_page(request.path, reply, serves_metrics=True)
        return reply.written

    async def _own_page(self, path: str, reply: Reply, serves_metrics: bool) -> None:
        runtime = self._runtime
        if path == "/metrics" and serves_metrics:
            runtime.recorder.flush()
            runtime.update_gauges()
            reply.send(200, await asyncio.to_thread(runtime.metrics.render), [(b"content-type", CONTENT_TYPE)])
        elif path == "/readyz" and runtime.is_draining:
            reply.send(503, b'{"status":"draining"}')
        elif path in ("/healthz", "/readyz"):
            reply.send(200, b'{"status":"ok"}')
        else:
            reply.refuse(ApiError(404, f"{path[:100]} is not served on this port."))


def _is_local(request: web.BaseRequest) -> bool:
    try:
        host = urlsplit("//" + request.headers.get("host", "localhost")).hostname
    except ValueError:
        return False
    return "origin" not in request.headers and is_loopback(host or "")
