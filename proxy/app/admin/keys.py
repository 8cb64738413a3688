"""`/api/keys`."""

from functools import partial
from typing import Any

import tomlkit

from proxy.app.admin.call import Call, Page
from proxy.app.edits import keys
from proxy.app.edits.key_spending import list_all, list_keys
from proxy.app.edits.store import Edit
from proxy.config.people import issuer_of
from proxy.config.schema import Config, Key
from proxy.messages.errors import ApiError
from proxy.messages.wire.headers import JSON
from proxy.messages.wire.splice import encode


async def listing(call: Call) -> Any:
    with_etags = call.query.pop("etags", "false")
    call.refuse_query()
    if with_etags not in ("true", "false"):
        raise ApiError(400, "etags: must be true or false.")
    config = call.runtime.table.config
    found = await call.with_spend(partial(list_all, config=config))
    if with_etags == "true":
        found["etags"] = {name: _etag(call, key) for name, key in config.keys.items()}
    return found


async def one(call: Call) -> Any:
    call.refuse_query()
    if call.method == "GET":
        return await _shown(call)
    if call.method == "DELETE":
        return keys.deletion(await _write(call, partial(keys.delete_key, name=call.name)), call.name)
    changes, secret = keys.read_changes(await call.body()), keys.new_secret()

    def edit(document: tomlkit.TOMLDocument, config: Config) -> str:
        if call.method == "PUT" and (call.name not in config.keys or call.headers.get("if-none-match") == "*"):
            return keys.add_key(document, config, call.name, secret, changes)
        return keys.change_key(document, config, call.name, changes, replacing=call.method == "PUT")

    before = await _write(call, edit)
    if call.name in before.keys:
        return await _shown(call)
    return await _shown(call, None if issuer_of(before, call.name) else secret, 201)


async def rotate(call: Call) -> Page:
    call.refuse_query()
    secret = keys.new_secret()
    await _write(call, partial(keys.rotate_key, name=call.name, secret=secret))
    return await _shown(call, secret)


async def _write(call: Call, edit: Edit) -> Config:
    """Make the edit, and return the config as it was under the file's lock. The running one may be stale by then."""
    edited: list[Config] = []

    def checked(document: tomlkit.TOMLDocument, config: Config) -> str:
        _check_is_unchanged(call, config.keys.get(call.name))
        edited.append(config)
        return edit(document, config)

    await call.edit_config(checked, call.name)
    call.runtime.log.event("info", "Key written", method=call.method, key=call.name)
    return edited[-1]


def _check_is_unchanged(call: Call, key: Key | None) -> None:
    if lines := call.headers.getall("if-match", None):
        # A proxy that compresses answers marks their tags as weak.
        tags = {tag.strip().removeprefix("W/") for tag in ",".join(lines).split(",")}
        if key is None or tags.isdisjoint(("*", _etag(call, key))):
            raise ApiError(412, "This key has changed since it was read, so nothing was written. Read it again.")


def _etag(call: Call, key: Key) -> str:
    return keys.etag_of(key, call.exchange.table.server.admin_token or "")


async def _shown(call: Call, secret: str | None = None, status: int = 200) -> Page:
    config = call.runtime.table.config
    etag = _etag(call, keys.find_key(config, call.name))
    (shown,) = await call.with_spend(partial(list_keys, config=config, names=[call.name]))
    return Page(encode(shown | {"key": secret} if secret else shown), [*JSON, (b"etag", etag.encode())], status)
