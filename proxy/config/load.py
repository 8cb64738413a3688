"""Builds a checked `Config` from a file's text, the environment and the flags. Flags win, then variables."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from proxy.config.problems import ConfigError, check_shape, check_value, nearest
from proxy.config.schema import ANTHROPIC_URL, Combo, Config, Key, Provider, Server
from proxy.config.urls import is_loopback, parse_url
from proxy.wire.text import decode_file

BUILT_IN_PROVIDER = "anthropic"
# Not "anthropic": that would take the prefix off a gateway's model names, such as anthropic/claude-opus-4-8.
_FLAG_PROVIDER = "upstream"
_VARIABLE = re.compile(r"\$\{([^}]*)\}?")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_SHAPE = msgspec.inspect.type_info(Config)


@dataclass(frozen=True)
class Source:
    """Where a config comes from. It is kept, so that a reload applies the same flags."""

    path: Path | None = None
    environ: Mapping[str, str] = field(default_factory=dict)
    flags: Mapping[str, Any] = field(default_factory=dict)  # keys of [server]
    upstream: str | None = None
    first_party: bool = False

    def read(self) -> str:
        if self.path is None:
            return ""
        try:
            return decode_file(self.path.read_bytes())
        except OSError as error:
            raise ConfigError(f"{self.path}: cannot be read: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{self.path}: is not UTF-8 text. Save it as UTF-8.") from None

    def load(self, text: str | None = None) -> Config:
        text = self.read() if text is None else text
        overrides = self._server_overrides()
        try:
            config = _parse(text, self.environ, overrides)
            config = _with_default_provider(config, self.upstream, self.first_party)
            _check(config)
        except ConfigError as error:
            raise ConfigError(f"{self.path}: {error}" if self.path else str(error)) from None
        return config

    def _server_overrides(self) -> dict[str, Any]:
        overrides = {}
        for name in Server.__struct_fields__:
            variable = f"SEAMLINE_{name.upper()}"
            if self.flags.get(name) is not None:
                overrides[name] = check_value(self.flags[name], Server, name, "--" + name.replace("_", "-"))
            elif text := self.environ.get(variable, "").strip():
                value: Any = text
                if name == "tool_search_core":
                    value = [part.strip() for part in text.split(",")]
                elif name == "tool_search":
                    value = {"off": False, "no": False, "on": True, "yes": True}.get(text.lower(), text)
                overrides[name] = check_value(value, Server, name, variable)
        return overrides


def holds_unguarded_keys(config: Config) -> bool:
    """Whoever can reach the port can spend a provider's key."""
    return not config.keys and any(p.api_key or parse_url(p.base_url).userinfo for p in config.providers.values())


def check_exposure(config: Config, host: str) -> None:
    if holds_unguarded_keys(config) and not is_loopback(host):
        raise ConfigError(
            f"server.host: refusing to listen on {host} with a provider's api_key and no client keys, since anyone "
            "who reaches the port could spend it. Add one with `seamline key NAME`, or listen on 127.0.0.1."
        )


def _parse(text: str, environ: Mapping[str, str], overrides: Mapping[str, Any]) -> Config:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        hint = ' Use straight quotes ("), not curly ones.' if re.search("=\\s*[\u201c\u2018]", text) else ""
        raise ConfigError(f"is not valid TOML: {error}.{hint}") from None
    server = document.setdefault("server", {})
    if isinstance(server, dict):
        document["server"] = {name: value for name, value in server.items() if name not in overrides}
    document = _expand(document, environ, "")
    providers = document.get("providers")
    for name, provider in providers.items() if isinstance(providers, dict) else ():
        if isinstance(provider, dict) and "forwardAdvisorTool" in provider:
            value = provider.pop("forwardAdvisorTool")
            if provider.setdefault("forward_advisor_tool", value) != value:
                raise ConfigError(f"providers.{name}: forward_advisor_tool and forwardAdvisorTool disagree. Keep one.")
    check_shape(document, _SHAPE)
    config = msgspec.convert(document, Config, strict=False)
    return replace(config, server=replace(config.server, **overrides))


def _expand(value: Any, environ: Mapping[str, str], path: str) -> Any:
    if isinstance(value, dict):
        return {name: _expand(item, environ, f"{path}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, environ, path) for item in value]
    if not isinstance(value, str):
        return value

    def look_up(found: re.Match[str]) -> str:
        if not found[0].endswith("}") or not found[1].isidentifier():
            raise ConfigError(f"{path}: a variable is written ${{NAME}}, with letters, digits and underscores.")
        if not environ.get(found[1]):
            raise ConfigError(f"{path}: the variable {found[1]} is not set, or is empty. Set it, or remove the key.")
        return environ[found[1]]

    # Secrets that come from files often end in a newline.
    return _VARIABLE.sub(look_up, value).strip()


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


def _check(config: Config) -> None:
    for name, provider in config.providers.items():
        _check_provider(f"providers.{name}", name, provider)
    for name, combo in config.combos.items():
        _check_combo(f"combos.{name}", combo, config)
    secrets: dict[str, str] = {}
    for name, key in config.keys.items():
        _check_key(f"keys.{name}", key, config)
        if (twin := secrets.setdefault(key.digest, name)) != name:
            raise ConfigError(f"keys.{name}: is the same key as keys.{twin}. Make another with `seamline key {name}`.")
    default = config.providers.get(config.default_provider or "")
    if config.keys and default is not None and not default.api_key:
        raise ConfigError(
            f"providers.{config.default_provider}.api_key: missing. Client keys never go upstream, so with [keys] "
            "the default provider needs its own."
        )
    if config.advisor.mode != "off":
        model = config.advisor.model
        if model is None:
            raise ConfigError(
                'advisor.model: missing. Name the model that advises, such as "anthropic/claude-opus-4-8".'
            )
        if model not in config.combos and ("/" in model or default is None):
            _check_target("advisor.model", model, config)
    state = config.server.state
    if state is not None and not state.startswith(("redis://", "rediss://", "unix://")):
        raise ConfigError("server.state: must be a redis://, rediss:// or unix:// URL.")
    if config.server.metrics_port and config.server.metrics_port == config.server.port:
        raise ConfigError("server.metrics_port: must differ from server.port. Leave it out to use one port.")


def _check_provider(path: str, name: str, provider: Provider) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{path}: a name is up to 64 letters, digits, dots, hyphens and underscores.")
    try:
        parse_url(provider.base_url)
    except ValueError as error:
        raise ConfigError(f"{path}.base_url: {error}.") from None
    if provider.api_key and not (provider.api_key.isascii() and provider.api_key.isprintable()):
        raise ConfigError(f"{path}.api_key: may hold only printable ASCII. Paste it again.")
    if provider.format != "anthropic" and provider.first_party:
        raise ConfigError(f'{path}.first_party: only format = "anthropic" can be first-party. Remove it.')


def _check_combo(path: str, combo: Combo, config: Config) -> None:
    for target in combo.targets:
        _check_target(f"{path}.targets", target, config)
    if combo.weights is not None and combo.strategy != "balance":
        raise ConfigError(f'{path}.weights: needs strategy = "balance".')
    if combo.weights is not None and len(combo.weights) != len(combo.targets):
        raise ConfigError(f"{path}.weights: give one for each of the {len(combo.targets)} targets.")


def _check_target(path: str, target: str, config: Config) -> None:
    provider, _, model = target.partition("/")
    if not model:
        raise ConfigError(f'{path}: "{target}" must be written provider/model.')
    if provider not in config.providers:
        raise ConfigError(f'{path}: no provider is named "{provider}". {nearest(provider, config.providers)}')


def _check_key(path: str, key: Key, config: Config) -> None:
    if (key.key is None) == (key.key_sha256 is None):
        raise ConfigError(f"{path}: give exactly one of key and key_sha256.")
    for provider in key.providers or ():
        if provider not in config.providers:
            raise ConfigError(
                f'{path}.providers: no provider is named "{provider}". {nearest(provider, config.providers)}'
            )
