"""Builds a checked `Config` from a file's text, the environment and the flags. Flags win, then variables."""

import json
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from proxy.config.checks import check_config
from proxy.config.clouds import complete_provider
from proxy.config.people import SETTINGS, Override, issuer_of
from proxy.config.problems import ConfigError, check_shape, check_value, nearest
from proxy.config.schema import ANTHROPIC_URL, Config, Provider, Server
from proxy.config.simulation import simulated
from proxy.config.state_folder import default_ledger
from proxy.config.urls import looks_like_url, parse_url
from proxy.config.variables import expand, without_secrets

BUILT_IN_PROVIDER = "anthropic"
# The name "anthropic" would take the prefix off a gateway's model names, such as anthropic/claude-opus-4-8.
_FLAG_PROVIDER = "upstream"
_FILE_KEYS = ("ledger", "capture", "tls_cert", "tls_key")
_MORE_THAN_A_KEY = re.compile(r"""^["']|^(export )?\w*(KEY|TOKEN) *=|[\r\n]""")
_SHAPE = msgspec.inspect.type_info(Config)


@dataclass(frozen=True)
class Source:
    """Where a config comes from. It is kept, so that a reload applies the same flags."""

    path: Path | None = None
    environ: Mapping[str, str] = field(default_factory=dict)
    flags: Mapping[str, Any] = field(default_factory=dict)  # keys of [server]
    upstream: str | None = None
    first_party: bool = False
    simulator: str | None = None  # the URL of the simulator, if it answers for every provider
    needs_secrets: bool = True  # false for a command that only manages keys or reads the ledger

    def read(self) -> str:
        return "" if self.path is None else _read_text(self.path, str(self.path))

    def decode(self, data: bytes) -> str:
        return _decode(data, str(self.path))

    def load(self, text: str | None = None) -> Config:
        """Load `text`, or else the file. The result always names a ledger."""
        text = self.read() if text is None else text
        overrides = self._server_overrides()
        try:
            ignored = {*overrides, *(["state"] if self.simulator else [])}
            document = _without_settings(_parse(text), ignored)
            if not self.needs_secrets:
                document = without_secrets(document, self.environ)
            config = _with_files(_convert(expand(document, self.environ)), self.path.parent if self.path else Path())
            config = replace(config, server=replace(config.server, **overrides))
            config = _with_default_provider(config, self.upstream, self.first_party)
            providers = {
                name: complete_provider(f"providers.{name}", p, is_default=name == config.default_provider)
                for name, p in config.providers.items()
            }
            config = replace(config, providers=providers)
            config = simulated(config, self.simulator) if self.simulator else config
            check_config(config)
        except ConfigError as error:
            raise ConfigError(f"{self.path}: {error}" if self.path else str(error)) from None
        return replace(config, server=replace(config.server, ledger=config.server.ledger or default_ledger(self.path)))

    def _server_overrides(self) -> dict[str, Any]:
        overrides = {}
        for name in Server.__struct_fields__:
            variable = f"SEAMLINE_{name.upper()}"
            if self.flags.get(name) is not None:
                overrides[name] = check_value(self.flags[name], Server, name, "--" + name.replace("_", "-"))
            elif text := self.environ.get(variable, "").strip():
                value: Any = text
                if name in ("tool_search_core", "trusted_proxies"):
                    value = [part.strip() for part in text.split(",")]
                elif name == "tool_search":
                    value = {"off": False, "no": False, "on": True, "yes": True}.get(text.lower(), text)
                overrides[name] = check_value(value, Server, name, variable)
        return overrides


@lru_cache(maxsize=1)
def _parse(text: str) -> dict[str, Any]:
    """Parse a config. The result is cached, since a write loads one text several times, so it must not be changed."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = ' Use straight quotes ("), not curly ones.' if re.search("=\\s*[\u201c\u2018]", text) else ""
        hint += " Type a plain space for each no-break space." if "\xa0" in text else ""
        raise ConfigError(f"is not valid TOML: {error}.{hint}") from None


def _without_settings(document: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Leave out overridden [server] settings, which need not be valid nor have their variables set."""
    server = document.get("server")
    if not isinstance(server, dict):
        return document
    return document | {"server": {name: value for name, value in server.items() if name not in names}}


def _convert(document: dict[str, Any]) -> Config:
    providers = document.get("providers")
    for name, provider in providers.items() if isinstance(providers, dict) else ():
        if isinstance(provider, dict) and "forwardAdvisorTool" in provider:
            value = provider.pop("forwardAdvisorTool")
            if provider.setdefault("forward_advisor_tool", value) != value:
                raise ConfigError(f"providers.{name}: forward_advisor_tool and forwardAdvisorTool disagree. Keep one.")
    check_shape(document, _SHAPE)
    config = msgspec.convert(document, Config, strict=False)
    for name, key in config.keys.items():
        if (issuer := issuer_of(config, name)) is not None:
            written = tuple(setting for setting in SETTINGS if setting in document["keys"][name])
            config.keys[name] = Override(**asdict(key), issuer=issuer, written=written)
    return config


def _read_text(path: Path, label: str) -> str:
    try:
        return _decode(path.read_bytes(), label)
    except OSError as error:
        raise ConfigError(f"{label}: cannot be read: {error.strerror}.") from None


def _decode(data: bytes, label: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise ConfigError(f"{label}: is not UTF-8 text. Save it as UTF-8.") from None


def _with_files(config: Config, folder: Path) -> Config:
    """Make paths start from the config's folder, and read the keys that are kept in files."""

    def beside(name: str) -> str:
        return name if looks_like_url(name) else str(folder.absolute() / os.path.expanduser(name))

    providers = dict(config.providers)
    for name, provider in config.providers.items():
        if provider.api_key_file is not None:
            label, path = f"providers.{name}.api_key_file", beside(provider.api_key_file)
            if provider.api_key is not None:
                raise ConfigError(f"{label}: give either api_key or api_key_file.")
            if not (key := _read_text(Path(path), f"{label}: {path}").strip()):
                raise ConfigError(f"{label}: {path}: is empty.")
            if _MORE_THAN_A_KEY.search(key):
                raise ConfigError(f"{label}: {path}: must hold only the key, with no name, quotes or second line.")
            providers[name] = replace(provider, api_key=key, api_key_file=path)
    paths = {key: beside(value) for key in _FILE_KEYS if (value := getattr(config.server, key))}
    return replace(config, providers=providers, server=replace(config.server, **paths))


def _with_default_provider(config: Config, upstream: str | None, first_party: bool) -> Config:
    providers = dict(config.providers)
    name = config.default_provider
    if name is None and len(providers) == 1:
        name = next(iter(providers))
    elif name is None and (BUILT_IN_PROVIDER in providers or not (providers or upstream)):
        name = BUILT_IN_PROVIDER
    if name == BUILT_IN_PROVIDER:
        providers.setdefault(name, Provider(ANTHROPIC_URL))
    if name is not None and name not in providers and not (upstream and name == _FLAG_PROVIDER):
        raise ConfigError(f'default_provider: no provider is named "{name}". {nearest(name, providers)}')
    if upstream is not None:
        try:
            parse_url(upstream)
        except ValueError as error:
            raise ConfigError(f"--upstream: {error}.") from None
        name = name or _FLAG_PROVIDER
        base = providers.get(name) or Provider(upstream)
        providers[name] = replace(base, base_url=upstream, first_party=first_party or None)
    return replace(config, default_provider=name, providers=providers)
