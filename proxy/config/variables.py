"""`${NAME}` in a config's values, and what stands in for a secret that a command does not need."""

import re
from collections.abc import Mapping
from datetime import date
from typing import Any

from proxy.config.problems import ConfigError

_VARIABLE = re.compile(r"\$\{([^}]*)\}?")
_UNREAD = "unread"
_CREDENTIAL_SETTINGS = ("api_key", "api_key_file", "auth", "region")


def expand(value: Any, environ: Mapping[str, str], path: str = "") -> Any:
    """A copy with each variable replaced, and each date as text."""
    if isinstance(value, dict):
        return {name: expand(item, environ, f"{path}.{name}" if path else name) for name, item in value.items()}
    if isinstance(value, list):
        return [expand(item, environ, path) for item in value]
    if not isinstance(value, str):
        return value.isoformat() if isinstance(value, date) else value
    if "${" in value:
        value = _VARIABLE.sub(lambda found: _look_up(found, environ, path), value)
    return value.strip()  # secrets that come from files often end in a newline


def _look_up(found: re.Match[str], environ: Mapping[str, str], path: str) -> str:
    if not found[0].endswith("}") or not found[1].isidentifier():
        raise ConfigError(f"{path}: a variable is written ${{NAME}}, with letters, digits and underscores.")
    if not environ.get(found[1]):
        raise ConfigError(f"{path}: the variable {found[1]} is not set, or is empty. Set it, or remove the key.")
    return environ[found[1]]


def without_secrets(document: dict[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
    """A copy that needs no key file, and no variable but those in `server.ledger` and in the keys' limits."""

    def is_unset(value: Any) -> bool:
        return any(name.isidentifier() and not environ.get(name) for name in _VARIABLE.findall(str(value)))

    def provider(table: dict[str, Any]) -> dict[str, Any]:
        if "api_key_file" not in table and not is_unset(table):
            return table
        credential = {"api_key": _UNREAD} if any(name in table for name in _CREDENTIAL_SETTINGS) else {}
        return {"base_url": f"https://{_UNREAD}.invalid", **credential}

    def key(table: dict[str, Any]) -> dict[str, Any]:
        secret = table.get("key") or table.get("key_sha256")
        if not is_unset(secret):
            return table
        return {name: item for name, item in table.items() if name != "key_sha256"} | {
            "key": str(secret).replace("$", _UNREAD)
        }

    def issuer(table: dict[str, Any]) -> dict[str, Any]:
        stand_ins = {"issuer": f"https://{_UNREAD}.invalid", "audience": _UNREAD, "require": {}}
        stand_ins["jwks_url"] = stand_ins["issuer"]
        return table | {name: item for name, item in stand_ins.items() if is_unset(table.get(name))}

    def server(table: dict[str, Any]) -> dict[str, Any]:
        lacking = {name for name, item in table.items() if name != "ledger" and is_unset(item)}
        if lacking & {"tls_cert", "tls_key"}:
            lacking |= {"tls_cert", "tls_key"}
        return {name: item for name, item in table.items() if name not in lacking}

    kept = {}
    for section, value in document.items():
        if section in ("providers", "keys", "issuers") and isinstance(value, dict):
            stand_in = {"providers": provider, "keys": key, "issuers": issuer}[section]
            kept[section] = {name: stand_in(item) if isinstance(item, dict) else item for name, item in value.items()}
        elif section == "server" and isinstance(value, dict):
            kept[section] = server(value)
        elif not is_unset(value):
            kept[section] = value
    return kept
