"""The management API, under `/api/`."""

import asyncio
import hmac
from functools import partial
from typing import Any

from proxy.config.providers import delete_provider, read_changes, save_provider, show_provider
from proxy.config.store import Edit, edit_config
from proxy.errors import ApiError
from proxy.observe.history import MOST_ENTRIES
from proxy.policy.explain import explain
from proxy.server.exchange import Exchange
from proxy.wire.splice import encode
from proxy.wire.text import read_object

_PROVIDERS = "/api/providers"
_DEFAULT_LIMIT = 100


class Admin(Exchange):
    def admit(self) -> None:
        token = self.table.server.admin_token
        if token is None:
            raise ApiError(404, "The management API is off. Set server.admin_token to turn it on.")
        scheme, _, given = self.request.headers.get("authorization", "").partition(" ")
        if (
            not hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
            or scheme.lower() != "bearer"
        ):
            raise ApiError(401, "The management API needs Authorization: Bearer with the admin token.")
        self.runtime.open.add(self)

    def finish_record(self) -> None:
        """Management calls are not traffic: polling the request log must not fill it."""

    async def serve(self) -> None:
        path = self.request.path.rstrip("/")
        folder, _, name = path.rpartition("/")
        if folder == _PROVIDERS:
            self._allow("GET", "PUT", "PATCH", "DELETE")
            await self._provider(name)
        elif path == _PROVIDERS:
            self._allow("GET")
            self._send({"providers": [show_provider(*item) for item in self.table.config.providers.items()]})
        elif path == "/api/requests":
            self._allow("GET")
            limit = self.request.query.get("limit", str(_DEFAULT_LIMIT))
            if not (limit.isdecimal() and len(limit) < 10):
                raise ApiError(400, f"limit: must be a whole number. At most {MOST_ENTRIES} requests are kept.")
            self.runtime.recorder.flush()
            self._send({"requests": self.runtime.recorder.history.newest(min(int(limit), MOST_ENTRIES))})
        elif path == "/api/explain":
            self._allow("POST")
            betas = self.caller.betas if "anthropic-beta" in self.request.headers else None
            self._send((await asyncio.to_thread(explain, await self.read_body(), self.table, betas)).report())
        else:
            raise ApiError(404, f"The management API has no {path[:100]}.")

    async def _provider(self, name: str) -> None:
        method = self.request.method
        is_new = name not in self.table.config.providers
        if method == "DELETE":
            await self._write(name, partial(delete_provider, name=name))
            self._send({"name": name, "deleted": True})
            return
        if method != "GET":
            body = read_object(await self.read_body())
            if body is None:
                raise ApiError(400, "The body must be a JSON object.")
            await self._write(
                name, partial(save_provider, name=name, changes=read_changes(body), replacing=method == "PUT")
            )
        provider = self.runtime.table.config.providers.get(name)
        if provider is None:
            raise ApiError(404, f'No provider is named "{name[:100]}".')
        self._send(show_provider(name, provider), 201 if is_new else 200)

    async def _write(self, name: str, edit: Edit) -> None:
        runtime = self.runtime
        await asyncio.to_thread(edit_config, runtime.source, edit, runtime.check_config)
        runtime.log.event("info", "Provider written", method=self.request.method, provider=name)
        runtime.config_written()

    def _allow(self, *methods: str) -> None:
        if self.request.method not in methods:
            raise ApiError(405, f"Use {' or '.join(methods)} here.")

    def _send(self, value: Any, status: int = 200) -> None:
        self.reply.send(status, encode(value))
