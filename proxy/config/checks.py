"""Mistakes in a config that its shape does not show."""

import re
from fnmatch import fnmatchcase

from proxy.config.problems import ConfigError, nearest
from proxy.config.schema import POSTGRES_SCHEMES, Combo, Config, Key, Provider, Server
from proxy.config.urls import is_loopback, looks_like_url, parse_url

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_BATCHES = "/v1/messages/batches"


def holds_unguarded_keys(config: Config) -> bool:
    """Whether anyone who reaches the port could spend a provider's key."""
    if config.keys or config.server.require_key:
        return False
    return any(p.has_credential or p.headers or parse_url(p.base_url).userinfo for p in config.providers.values())


def check_exposure(config: Config, host: str) -> None:
    if holds_unguarded_keys(config) and not is_loopback(host):
        raise ConfigError(
            f"server.host: refusing to listen on {host} with a provider's api_key and no client keys, since anyone "
            "who reaches the port could spend it. Add one with `seamline key NAME`, or listen on 127.0.0.1."
        )


def check_config(config: Config) -> None:
    for name, provider in config.providers.items():
        _check_provider(f"providers.{name}", name, provider)
    for name, combo in config.combos.items():
        _check_combo(f"combos.{name}", name, combo, config)
    secrets: dict[str, str] = {}
    for name, key in config.keys.items():
        _check_key(f"keys.{name}", key, config)
        if (twin := secrets.setdefault(key.digest, name)) != name:
            raise ConfigError(f"keys.{name}: is the same key as keys.{twin}. Make another with `seamline key {name}`.")
    default = config.providers.get(config.default_provider or "")
    if default is not None and not default.has_credential and not all(k.own_credential for k in config.keys.values()):
        raise ConfigError(
            f"providers.{config.default_provider}.api_key: missing. Client keys never go upstream, so with [keys] "
            "the default provider needs its own, unless every key has own_credential."
        )
    if config.advisor.mode != "off":
        model = config.advisor.model
        if model is None:
            raise ConfigError(
                'advisor.model: missing. Name the model that advises, such as "anthropic/claude-opus-4-8".'
            )
        if "*" in model:
            raise ConfigError("advisor.model: must name one model or combo, with no *.")
        if model not in config.combos and ("/" in model or default is None):
            _check_target("advisor.model", model, config)
    _check_server(config.server)


def check_expiry(label: str, key: Key) -> None:
    try:
        key.expires_at  # noqa: B018
    except ValueError:
        raise ConfigError(f"{label}: is not a date that exists. Write one such as 2027-03-01.") from None


def _check_server(server: Server) -> None:
    state = server.state
    if state is not None and not state.startswith(("redis://", "rediss://", "unix://")):
        raise ConfigError("server.state: must be a redis://, rediss:// or unix:// URL.")
    if server.metrics_port and server.metrics_port == server.port:
        raise ConfigError("server.metrics_port: must differ from server.port. Leave it out to use one port.")
    if server.ledger and looks_like_url(server.ledger) and not server.ledger.startswith(POSTGRES_SCHEMES):
        raise ConfigError('server.ledger: must be a file, such as "seamline.db", or a postgresql:// URL.')
    if (server.tls_cert is None) != (server.tls_key is None):
        raise ConfigError(f"server.{'tls_key' if server.tls_cert else 'tls_cert'}: missing. TLS needs both files.")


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


def _check_combo(path: str, name: str, combo: Combo, config: Config) -> None:
    for target in combo.targets:
        _check_target(f"{path}.targets", target, config)
        if "*" in target and "*" not in name:
            raise ConfigError(
                f'{path}.targets: the * in "{target}" stands for the model that was asked for, so the combo\'s name '
                'needs one too, such as "claude-*".'
            )
        if target.count("*") > 1:
            raise ConfigError(f'{path}.targets: "{target}" may have one *, for the whole name that was asked for.')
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
    check_expiry(f"{path}.expires", key)
    if key.has_budget and config.server.ledger is None and config.server.state is not None:
        name = "budget_usd" if key.budget_usd is not None else "session_budget_usd"
        raise ConfigError(
            f"{path}.{name}: server.state suggests replicas, and each would count this budget alone. "
            "Set server.ledger to a postgresql:// URL, or to a file if there is one machine."
        )
    for glob in key.paths or ():
        if not glob.startswith("/"):
            raise ConfigError(f'{path}.paths: each starts with a slash, such as "/v1/files*".')
        reaches_batches = glob.startswith(_BATCHES) or fnmatchcase(_BATCHES, glob)
        if reaches_batches and (key.has_budget or key.models is not None):
            raise ConfigError(
                f"{path}.paths: reaches {_BATCHES}, whose requests pass no budget and no `models`. Use a second key."
            )
