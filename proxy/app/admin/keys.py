"""`/api/keys`."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

import tomlkit

from proxy.app.admin.call import Call, Page
from proxy.app.edits.key_spending import list_keys
from proxy.app.edits.keys import add_key, change_key, delete_key, find_key, new_secret, read_changes
from proxy.config.schema import Config, Key
from proxy.money.ledger.database import LedgerError

_LEDGER_SECONDS = 3


async def listing(call: Call) -> Any:
    call.refuse_query()
    return {"keys": await _shown(call, call.runtime.table.config.keys)}


async def one(call: Call) -> Any:
    call.refuse_query()
    name, secret = call.name, None
    if call.method != "GET":
        if call.method == "DELETE":
            await call.edit_config(partial(delete_key, name=name), name)
        else:
            secret = await _save(call)
        call.runtime.log.event("info", "Key written", method=call.method, key=name)
    if call.method == "DELETE":
        return {"name": name, "deleted": True}
    (shown,) = await _shown(call, {name: find_key(call.runtime.table.config, name)})
    return Page.created(shown | {"key": secret}) if secret else shown


async def _save(call: Call) -> str | None:
    """Write the key. Return its secret if it is new. That is decided under the file's lock, as two calls may race."""
    changes, secret = read_changes(await call.body()), None

    def edit(document: tomlkit.TOMLDocument, config: Config) -> str:
        nonlocal secret
        secret = None
        if call.method == "PUT" and (call.name not in config.keys or call.headers.get("if-none-match") == "*"):
            secret = new_secret()
            return add_key(document, config, call.name, secret, changes)
        return change_key(document, config, call.name, changes, replacing=call.method == "PUT")

    await call.edit_config(edit, call.name)
    return secret


async def _shown(call: Call, keys: Mapping[str, Key]) -> list[dict[str, Any]]:
    """The keys with their spend, or without it if the ledger is down, so that they can still be managed."""
    recorder = call.runtime.recorder
    recorder.flush()
    try:
        async with asyncio.timeout(_LEDGER_SECONDS):
            return await recorder.ledger.read(lambda db: list_keys(db, keys))
    except (LedgerError, TimeoutError):
        return list_keys(None, keys)
