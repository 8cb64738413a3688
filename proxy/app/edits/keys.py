"""Client keys as the management API and `seamline key` make, show and change them."""

import hmac
import json
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import tomlkit

from proxy.app.edits.tables import camel, delete_table, read_fields, write_server, write_table
from proxy.config.people import SETTINGS, Override, issuer_of, values_of
from proxy.config.schema import Config, Key, Settings
from proxy.messages.errors import ApiError
from proxy.money.units import LONGEST_NAME

_SECRET = ("key", "key_sha256")
_READ_ONLY = ("name", "spentUsd", "resetsAt", "issuer", "inherited")


def new_secret() -> str:
    return f"sk-seamline-{secrets.token_urlsafe(32)}"


def with_hash(secret: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """A new key's table. The secret itself is never stored."""
    return {"key_sha256": Key(key=secret).digest, **settings}


def check_name(name: str) -> None:
    if not name.strip() or not name.isprintable():
        raise ApiError(400, "NAME: give the key a printable name, such as ci.")
    if name in (".", ".."):
        raise ApiError(400, f'NAME: "{name}" cannot be part of a URL. Choose another, such as ci.')
    if len(name) > LONGEST_NAME:
        raise ApiError(400, f"NAME: may have at most {LONGEST_NAME} characters.")


def check_lists(settings: Mapping[str, Any], old: Key | None = None, prefix: str = "") -> None:
    """Refuse a new list that would leave a key looking active, with nothing that it may use."""
    for name in "models", "providers":
        items = settings.get(name)
        if items is not None and items != getattr(old, name, None) and not (items and all(map(str.strip, items))):
            raise ApiError(
                400,
                f"{prefix}{name}: {'has a blank entry' if items else 'is empty, so the key could use nothing'}. "
                "Name some, or leave it out to allow all. To stop a key, disable it.",
            )


def show_settings(key: Settings) -> dict[str, Any]:
    return {camel(name): msgspec.to_builtins(value) for name, value in _own(key).items() if value is not None}


def _own(key: Settings) -> dict[str, Any]:
    """The key's settings. An override has only those that are written, so that writing them back changes nothing."""
    return {name: getattr(key, name) for name in (key.written if isinstance(key, Override) else SETTINGS)}


def stated_settings(key: Settings, apart_from: Collection[str]) -> list[str]:
    """The key's settings that differ from the default, written as in the file."""
    usual = {} if isinstance(key, Override) else values_of(Key())
    stated = {name: value for name, value in _own(key).items() if name not in apart_from and value != usual.get(name)}
    return [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in stated.items()]


def etag_of(key: Key, pepper: str) -> str:
    """A tag that changes with the key's settings or secret. `pepper` keeps a reader from guessing the secret by it."""
    return f'"{hmac.digest(pepper.encode(), msgspec.json.encode(key), "sha256")[:16].hex()}"'


def read_changes(body: Mapping[str, Any]) -> dict[str, Any]:
    for field in map(camel, _SECRET):
        if field in body:
            raise ApiError(400, f"{field}: cannot be written. Seamline makes the secret when it creates the key.")
    return read_fields(body, Key, (*_READ_ONLY, *map(camel, _SECRET)))


def add_key(document: tomlkit.TOMLDocument, config: Config, name: str, secret: str, settings: Mapping[str, Any]) -> str:
    """Add a key with this secret. A name of an issuer's person makes an override, which gets none."""
    check_name(name)
    check_lists(settings)
    if name in config.keys:
        raise ApiError(412, f'A key is already named "{name}". Edit or rotate that one, or revoke it first.')
    return write_table(document, "keys", name, settings if issuer_of(config, name) else with_hash(secret, settings), {})


def change_key(
    document: tomlkit.TOMLDocument, config: Config, name: str, changes: Mapping[str, Any], *, replacing: bool
) -> str:
    """Change a key's settings as `PUT` does if `replacing`, else as `PATCH` does. The secret stays."""
    old = find_key(config, name)
    check_lists(changes, old)
    values = dict.fromkeys(SETTINGS if replacing else ()) | dict(changes)
    return write_table(document, "keys", name, values, values_of(old))


def rotate_key(document: tomlkit.TOMLDocument, config: Config, name: str, secret: str) -> str:
    if issuer := issuer_of(config, name):
        raise ApiError(400, f'"{name[:LONGEST_NAME]}" signs in with "{issuer}", and has no secret to rotate.')
    find_key(config, name)
    return write_table(document, "keys", name, with_hash(secret, {"key": None}), {})


def delete_key(document: tomlkit.TOMLDocument, config: Config, name: str) -> str:
    find_key(config, name)
    text = delete_table(document, "keys", name)
    return write_server(text, {"require_key": True}) if _would_open(config) else text


def deletion(config: Config, name: str) -> dict[str, Any]:
    """What to tell someone who deletes this key from `config`."""
    told: dict[str, Any] = {"name": name, "deleted": True}
    if issuer := issuer_of(config, name):
        told["note"] = f'This person can still sign in with "{issuer}". To shut them out, set disabled instead.'
    elif _would_open(config):
        told["requireKey"] = True
        told["note"] = "That was the last key, so server.require_key is now true, and every caller gets 401."
    return told


def _would_open(config: Config) -> bool:
    return len(config.keys) == 1 and not config.issuers and not config.server.require_key


def find_key(config: Config, name: str) -> Key:
    if name not in config.keys:
        raise ApiError(404, f'No key is named "{name[:100]}".')
    return config.keys[name]
