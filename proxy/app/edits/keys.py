"""Client keys as the management API and `seamline key` make, show and change them."""

import json
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import tomlkit

from proxy.app.edits.tables import camel, delete_table, read_fields, write_table
from proxy.config.schema import Config, Key
from proxy.messages.errors import ApiError

_SECRET = ("key", "key_sha256")
_SETTINGS = tuple(name for name in Key.__struct_fields__ if name not in _SECRET)
_READ_ONLY = ("name", "spentUsd", "resetsAt")


def new_secret() -> str:
    return f"sk-seamline-{secrets.token_urlsafe(32)}"


def with_hash(secret: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A new key's table. The secret itself is never stored."""
    return {"key_sha256": Key(key=secret).digest, **settings}


def check_name(name: str) -> None:
    if not name.strip() or not name.isprintable():
        raise ApiError(400, "NAME: give the key a printable name, such as ci.")


def show_key(name: str, key: Key) -> dict[str, Any]:
    values = {camel(setting): getattr(key, setting) for setting in _SETTINGS}
    return {"name": name, **{field: msgspec.to_builtins(value) for field, value in values.items() if value is not None}}


def stated_settings(key: Key, apart_from: Collection[str]) -> list[str]:
    """The key's settings that differ from the default, written as in the file."""
    usual, values = Key(), {name: getattr(key, name) for name in _SETTINGS if name not in apart_from}
    return [f"{name}={json.dumps(value)}" for name, value in values.items() if value != getattr(usual, name)]


def read_changes(body: Mapping[str, Any]) -> dict[str, Any]:
    for field in map(camel, _SECRET):
        if field in body:
            raise ApiError(400, f"{field}: cannot be written. Seamline makes the secret when it creates the key.")
    return read_fields(body, Key, (*_READ_ONLY, *map(camel, _SECRET)))


def add_key(document: tomlkit.TOMLDocument, config: Config, name: str, secret: str, settings: Mapping[str, Any]) -> str:
    check_name(name)
    if name in config.keys:
        raise ApiError(412, f'A key is already named "{name}". Change that one, or revoke it first.')
    return write_table(document, "keys", name, with_hash(secret, settings), lambda _: False)


def change_key(
    document: tomlkit.TOMLDocument, config: Config, name: str, changes: Mapping[str, Any], *, replacing: bool
) -> str:
    """Change a key's settings as `PUT` does if `replacing`, else as `PATCH` does. The secret stays."""
    old = find_key(config, name)
    values = dict.fromkeys(_SETTINGS if replacing else ()) | dict(changes)
    return write_table(document, "keys", name, values, lambda setting: getattr(old, setting) == values[setting])


def delete_key(document: tomlkit.TOMLDocument, config: Config, name: str) -> str:
    find_key(config, name)
    return delete_table(document, "keys", name)


def find_key(config: Config, name: str) -> Key:
    if name not in config.keys:
        raise ApiError(404, f'No key is named "{name[:100]}".')
    return config.keys[name]
