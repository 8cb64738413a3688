"""`/api/providers` and `/api/targets`."""

from collections import Counter
from functools import partial
from typing import Any

from proxy.app.admin.call import Call, Page
from proxy.app.edits.providers import delete_provider, read_changes, save_provider, show_provider
from proxy.messages.errors import ApiError
from proxy.messages.wire.splice import encode
from proxy.routing.queue.line import Waiter
from proxy.serve.relay.queues import Name, priority_of
from proxy.serve.runtime import Runtime


async def listing(call: Call) -> Any:
    return {"providers": [show_provider(*item) for item in call.runtime.table.config.providers.items()]}


async def one(call: Call) -> Any:
    name, runtime = call.name, call.runtime
    is_new = name not in runtime.table.config.providers
    if call.method != "GET":
        if call.method == "DELETE":
            await call.edit_config(partial(delete_provider, name=name))
        else:
            changes = read_changes(await call.body())
            await call.edit_config(partial(save_provider, name=name, changes=changes, replacing=call.method == "PUT"))
        runtime.log.event("info", "Provider written", method=call.method, provider=name)
    if call.method == "DELETE":
        return {"name": name, "deleted": True}
    if (provider := runtime.table.config.providers.get(name)) is None:
        raise ApiError(404, f'No provider is named "{name[:100]}".')
    return Page(encode(show_provider(name, provider)), status=201 if is_new else 200)


async def targets(call: Call) -> Any:
    """List the combos' targets, and any other model whose rate limit this worker knows.

    A cooldown shows if it holds for everyone who is served with the provider's credential.
    """
    call.refuse_query()
    runtime, queues = call.runtime, call.runtime.queues
    queues.read_headroom()
    found: dict[str, dict[str, Any]] = {}
    limits, waiters = set(), queues.waiters()
    for combo, route in runtime.table.combos.items():
        for target in route.targets:
            limit = target.provider.name, target.provider.model_id(target.model)
            limits.add(limit)
            found.setdefault(target.name, _target(runtime, target.model, limit, waiters))["combos"].append(combo)
    for limit in {*queues.headroom, *waiters} - limits:
        if limit[0] in runtime.table.providers:
            found.setdefault("/".join(limit), _target(runtime, limit[1], limit, waiters))
    return {"targets": sorted(found.values(), key=lambda shown: "" if shown["combos"] else shown["name"])}


def _target(runtime: Runtime, model: str, limit: Name, waiters: dict[Name, list[Waiter]]) -> dict[str, Any]:
    name = f"{limit[0]}/{model}"
    waiting = Counter(
        (waiter.caller if isinstance(waiter.caller, str) else "", priority_of(waiter))
        for waiter in waiters.get(limit, ())
    )
    return {
        "name": name,
        "provider": limit[0],
        "model": model,
        "combos": [],
        "coolingSeconds": round(runtime.memory.cooling_seconds(name), 1),
        "headroom": runtime.queues.headroom.get(limit, {}),
        "waiting": [{"key": key, "priority": rank, "requests": count} for (key, rank), count in waiting.most_common()],
    }
