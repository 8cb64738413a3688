"""Providers as the management API shows and changes them."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import tomlkit

from proxy.app.edits.tables import camel, delete_table, read_fields, write_table
from proxy.config.clouds import complete_provider, names_credential
from proxy.config.problems import ConfigError
from proxy.config.schema import CLOUD_AUTHS, Config, Overrides, Provider
from proxy.config.urls import parse_url
from proxy.messages.errors import ApiError

_DESTINATION = ("base_url", "format", "region", "project")
_SECRETS = ("api_key", "api_key_file", "headers")
# What was said about one destination is not true of another, and its credentials must not go there.
_BOUND_TO_DESTINATION = (*_SECRETS, "first_party", "forward_advisor_tool", "tool_search")
_CLOUD_CREDENTIAL = ("auth", "aws_service")
_READ_ONLY = ("name", "hasApiKey")
_CAPABILITIES = {camel(name): name for name in Overrides.__struct_fields__}


def show_provider(name: str, provider: Provider) -> dict[str, Any]:
    values = msgspec.to_builtins(provider) | {"base_url": parse_url(provider.base_url).shown}
    settings = {camel(key): value for key, value in values.items() if value is not None and key not in _SECRETS}
    if "capabilities" in settings:
        settings["capabilities"] = {camel(key): value for key, value in settings["capabilities"].items()}
    return {"name": name, **settings, "hasApiKey": provider.has_credential or bool(provider.headers)}


def read_changes(body: Mapping[str, Any]) -> dict[str, Any]:
    """A request's fields under their config keys. `None` clears one."""
    if "apiKeyFile" in body:
        raise ApiError(400, "apiKeyFile: cannot be written, since it would read any file. Set it in the config file.")
    if isinstance(capabilities := body.get("capabilities"), dict):
        named = {_CAPABILITIES.get(key, key): value for key, value in capabilities.items()}
        body = {**body, "capabilities": named}
    changes: dict[str, Any] = msgspec.to_builtins(read_fields(body, Provider, _READ_ONLY))
    return changes


def save_provider(
    document: tomlkit.TOMLDocument, config: Config, name: str, changes: Mapping[str, Any], *, replacing: bool
) -> str:
    """`PUT` if `replacing`, else `PATCH`."""
    old = config.providers.get(name)
    if old is None and not replacing:
        raise ApiError(404, f'No provider is named "{name[:100]}".')
    table = document.get("providers", {}).get(name)
    values = dict(changes)
    if old is not None:
        if table is None:  # it comes from a flag, or is built in
            values = {"base_url": old.base_url} | values
        values = _changes_to(old, table or (), values, replacing=replacing)
    if table is not None and "forward_advisor_tool" in values:
        table.pop("forwardAdvisorTool", None)
    _pin_default(document, config)
    return write_table(document, "providers", name, values, _loaded(old, values))


def delete_provider(document: tomlkit.TOMLDocument, config: Config, name: str) -> str:
    if name not in config.providers:
        raise ApiError(404, f'No provider is named "{name}".')
    prefix = name + "/"
    users = [f"combo {n}" for n, combo in config.combos.items() if any(t.startswith(prefix) for t in combo.targets)]
    users += [f"key {n}" for n, key in config.keys.items() if name in (key.providers or ())]
    users += [f"issuer {n}" for n, issuer in config.issuers.items() if name in (issuer.providers or ())]
    users += ["the Advisor"] if (config.advisor.model or "").startswith(prefix) else []
    users += ["default_provider"] if name == config.default_provider else []
    if users:
        raise ApiError(409, f'Provider "{name}" is used by {", ".join(users)}.')
    _pin_default(document, config)
    return delete_table(document, "providers", name)


def _changes_to(
    old: Provider, written: Collection[str], given: Mapping[str, Any], *, replacing: bool
) -> dict[str, Any]:
    """What was given, and `None` for each key that must go. `written` are the keys that the file has for it."""
    bound = (*_BOUND_TO_DESTINATION, *(_CLOUD_CREDENTIAL if old.auth in CLOUD_AUTHS else ()))
    cleared = [key for key in Provider.__struct_fields__ if replacing and key not in bound]
    kept = {key: getattr(old, key) for key in _DESTINATION if key in written and not replacing}
    if _destination(kept | dict(given)) != _destination(msgspec.structs.asdict(old)):
        _check_new_credential(old, given)
        cleared += [*bound, "capabilities"]
    elif written and old.format != "anthropic":
        # A URL that follows from the region is not written down, or it would stay behind when the region changes.
        given = {key: value for key, value in given.items() if key != "base_url" or key in written}
    # One credential takes the place of another.
    if "api_key" in given or given.get("auth") in CLOUD_AUTHS:
        cleared += ["api_key", "api_key_file"]
    if old.auth in CLOUD_AUTHS and (given.get("api_key") or given.get("auth", old.auth) != old.auth):
        cleared += _CLOUD_CREDENTIAL
    return dict.fromkeys(cleared) | dict(given)


def _destination(values: Mapping[str, Any]) -> tuple[object, ...]:
    place = {key: values[key] for key in _DESTINATION if values.get(key) is not None}
    try:
        provider = complete_provider("", Provider(**place))
    except ConfigError as error:
        key, _, problem = str(error).removeprefix(".").partition(":")
        raise ApiError(400, f"{camel(key)}:{problem}") from None
    return parse_url(provider.base_url), provider.format, provider.region, provider.project


def _check_new_credential(old: Provider, given: Mapping[str, Any]) -> None:
    if given.get("api_key") or given.get("auth") in CLOUD_AUTHS or names_credential(given.get("headers")):
        return
    if old.auth in CLOUD_AUTHS:
        raise ApiError(400, "auth: this moves the provider, and its credentials stay behind. Send auth, or an apiKey.")
    if old.api_key:
        raise ApiError(400, "apiKey: this moves the provider, and its key stays behind. Send the new one.")
    if old.headers and not given.get("headers"):
        raise ApiError(400, "headers: this moves the provider, and they stay behind. Send the new ones, or an apiKey.")


def _pin_default(document: tomlkit.TOMLDocument, config: Config) -> None:
    """Write the default down. An implied one changes with the number of providers, and credentials would follow it."""
    if config.default_provider is not None and "default_provider" not in document:
        document["default_provider"] = config.default_provider


def _loaded(old: Provider | None, values: Mapping[str, Any]) -> dict[str, Any]:
    """What the provider's settings mean now. Another spelling of its URL is no change."""
    if old is None:
        return {}
    loaded: dict[str, Any] = msgspec.to_builtins(old)
    url = values.get("base_url")
    return loaded | {"base_url": url} if url and parse_url(url) == parse_url(old.base_url) else loaded
