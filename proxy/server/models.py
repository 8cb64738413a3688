"""`GET /v1/models`: the combos that the caller may use, then the default provider's own models within its scope."""

import asyncio
from typing import Any

from proxy.config.schema import MB
from proxy.providers.base import UNCHANGED, Outbound, Provider
from proxy.routing.table import Target
from proxy.server.leg import Leg
from proxy.server.output import Output
from proxy.server.passthrough import Passthrough
from proxy.stream.message import as_list, as_object
from proxy.wire.splice import encode
from proxy.wire.text import read_object

# Claude Code gives up on discovery after three seconds, and the combos alone are better than nothing.
_UPSTREAM_SECONDS = 2.0


class ModelList(Passthrough):
    async def serve(self) -> None:
        table, default = self.table, self.table.default
        if not table.combos and default is not None and default.uses_caller_credential and default.relays_paths:
            await super().serve()
            return
        models = {
            name: _entry(name, description="Routes to " + ", ".join(target.name for target in allowed))
            for name, route in table.combos.items()
            if (allowed := [target for target in route.targets if self.scope.allows(target)])
        }
        if default is not None and self.scope.allows_provider(default.name):
            for listed in await self._listed_by(default):
                name = listed.get("id")
                if isinstance(name, str) and name not in table.combos and self.scope.allows(Target(default, name)):
                    models[name] = listed if default.relays_paths else _entry(name)
        ends = {"first_id": next(iter(models), None), "last_id": next(reversed(models), None)}
        self.reply.send(200, encode({"data": list(models.values()), "has_more": False, **ends}))
        self.record.outcome = "ok"

    async def _listed_by(self, provider: Provider) -> list[dict[str, Any]]:
        path = provider.models_path or ""
        head = await self.head(provider, Outbound(path, [], self.caller.betas, method="GET", framing=b""))
        leg = Leg(self, provider, None, Output(None, 0), UNCHANGED, lambda *_: None, holds=True, limit=8 * MB)
        try:
            async with asyncio.timeout(_UPSTREAM_SECONDS):
                answer = await leg.run([head])
        except TimeoutError:
            return []
        listing = read_object(answer.body) if answer is not None and answer.status == 200 else None
        return list(map(as_object, as_list(as_object(listing).get("data"))))


def _entry(name: str, **more: str) -> dict[str, Any]:
    return {"type": "model", "id": name, "display_name": name, "created_at": "1970-01-01T00:00:00Z", **more}
