"""`/api/providers` and `/api/targets`."""

from functools import partial
from typing import Any

from proxy.app.admin.call import Call, Page
from proxy.app.edits.providers import delete_provider, read_changes, save_provider, show_provider
from proxy.messages.errors import ApiError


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
    return Page.created(show_provider(name, provider)) if is_new else show_provider(name, provider)


async def targets(call: Call) -> Any:
    """The combos' targets. A cooldown shows if it holds for everyone who is served with the provider's credential."""
    call.refuse_query()
    found: dict[str, dict[str, Any]] = {}
    for combo, route in call.runtime.table.combos.items():
        for target in route.targets:
            seconds = call.runtime.memory.cooling_seconds(target.name)
            shown = {"name": target.name, "provider": target.provider.name, "model": target.model, "combos": []}
            found.setdefault(target.name, shown | {"coolingSeconds": round(seconds, 1)})["combos"].append(combo)
    return {"targets": list(found.values())}
