"""Providers as the management API shows and changes them."""

from collections.abc import Mapping
from typing import Any

import msgspec
import tomlkit
from tomlkit.items import InlineTable

from proxy.config.problems import ConfigError, check_value, nearest
from proxy.config.schema import Config, Provider
from proxy.config.urls import parse_url
from proxy.errors import ApiError

# What was said about one destination is not true of another, and its key must not go there.
_BOUND_TO_DESTINATION = ("api_key", "first_party", "forward_advisor_tool", "tool_search")
_READ_ONLY = ("name", "hasApiKey")


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


_KEYS = {_camel(name): name for name in Provider.__struct_fields__}


def show_provider(name: str, provider: Provider) -> dict[str, Any]:
    values = msgspec.structs.asdict(provider) | {
        "base_url": parse_url(provider.base_url).shown,
        "api_key": None,
        "headers": None,
    }
    settings = {_camel(key): value for key, value in values.items() if value is not None}
    return {"name": name, **settings, "hasApiKey": provider.api_key is not None}


def read_changes(body: Mapping[str, Any]) -> dict[str, Any]:
    """A request's fields under their config keys. `None` clears one."""
    changes = {}
    for field, value in body.items():
        if field in _READ_ONLY:
            continue
        if field not in _KEYS:
            raise ApiError(400, f"{field}: unknown field. {nearest(field, _KEYS)}")
        if isinstance(value, str) and "${" in value:
            raise ApiError(400, f"{field}: a written value may not contain ${{, which would read the environment.")
        try:
            changes[_KEYS[field]] = (
                None if value is None else check_value(value, Provider, _KEYS[field], field, strict=True)
            )
        except ConfigError as error:
            raise ApiError(400, str(error)) from None
    return changes


def save_provider(
    document: tomlkit.TOMLDocument, config: Config, name: str, changes: Mapping[str, Any], *, replacing: bool
) -> str:
    """`PUT` if `replacing`, else `PATCH`."""
    old = config.providers.get(name)
    if old is None and not replacing:
        raise ApiError(404, f'No provider is named "{name}".')
    values = dict(changes)
    if replacing:
        values = {key: None for key in Provider.__struct_fields__ if key not in _BOUND_TO_DESTINATION} | values
    if values.get("base_url", "") is None:
        raise ApiError(400, "baseUrl: a provider needs one.")
    if old is not None and _moves(old, values):
        if old.api_key and not values.get("api_key"):
            raise ApiError(400, "apiKey: this moves the provider, and its key stays behind. Send the new one.")
        values = dict.fromkeys(_BOUND_TO_DESTINATION) | values
    _pin_default(document, config)
    providers = document.get("providers", {})
    if name in providers:
        _write(providers[name], old, values)
        return document.as_string()
    table = tomlkit.inline_table()
    _write(table, None, ({"base_url": old.base_url} if old else {}) | values)
    if isinstance(providers, InlineTable):
        providers[name] = table
        return document.as_string()
    # Added as text at the end: tomlkit would put the table right after a dotted key, where it swallows later keys.
    return f"{document.as_string().rstrip()}\n\n{tomlkit.dumps({'providers': {name: table.unwrap()}})}".lstrip()


def delete_provider(document: tomlkit.TOMLDocument, config: Config, name: str) -> str:
    if name not in config.providers:
        raise ApiError(404, f'No provider is named "{name}".')
    prefix = name + "/"
    users = [f"combo {n}" for n, combo in config.combos.items() if any(t.startswith(prefix) for t in combo.targets)]
    users += [f"key {n}" for n, key in config.keys.items() if name in (key.providers or ())]
    users += ["the Advisor"] if (config.advisor.model or "").startswith(prefix) else []
    users += ["default_provider"] if name == config.default_provider else []
    if users:
        raise ApiError(409, f'Provider "{name}" is used by {", ".join(users)}.')
    _pin_default(document, config)
    del document["providers"][name]
    return document.as_string()


def _moves(old: Provider, values: Mapping[str, Any]) -> bool:
    try:
        url = parse_url(values.get("base_url", old.base_url))
    except ValueError as error:
        raise ApiError(400, f"baseUrl: {error}.") from None
    return url != parse_url(old.base_url) or (values.get("format", old.format) or "anthropic") != old.format


def _pin_default(document: tomlkit.TOMLDocument, config: Config) -> None:
    """An implied default would change with the number of providers, and callers' credentials would follow it."""
    if config.default_provider is not None and "default_provider" not in document:
        document["default_provider"] = config.default_provider


def _write(table: Any, old: Provider | None, values: Mapping[str, Any]) -> None:
    if "forward_advisor_tool" in values:
        table.pop("forwardAdvisorTool", None)
    for key, value in values.items():
        if value is None:
            table.pop(key, None)
        elif key not in table or old is None or not _is_same(key, getattr(old, key), value):
            table[key] = value


def _is_same(key: str, old: Any, new: Any) -> bool:
    """An unchanged value is left as it is written, which may be a `${VAR}`."""
    return bool(parse_url(old) == parse_url(new) if key == "base_url" else old == new)
