"""Mistakes in a config that its shape does not show."""

import importlib.util
import re
import unicodedata
from fnmatch import fnmatchcase
from ipaddress import ip_network

from proxy.config.people import Override, settings_of
from proxy.config.problems import ConfigError, nearest
from proxy.config.schema import POSTGRES_SCHEMES, Combo, Config, Issuer, Key, Provider, Server, Settings
from proxy.config.urls import is_loopback, looks_like_url, parse_url, private_url

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_BATCHES = "/v1/messages/batches"


def holds_unguarded_keys(config: Config) -> bool:
    """Whether anyone who reaches the port could spend a provider's key."""
    if config.names_callers or config.server.require_key:
        return False
    return any(p.has_credential or p.headers or parse_url(p.base_url).userinfo for p in config.providers.values())


def combo_pattern(name: str) -> str:
    """For `fnmatch`. Only * is special in a combo's name, since a model's may end in [1m]."""
    return name.replace("[", "[[]").replace("?", "[?]")


def check_exposure(config: Config, host: str) -> None:
    if holds_unguarded_keys(config) and not is_loopback(host):
        raise ConfigError(
            f"server.host: refusing to listen on {host} with a provider's api_key and no client keys, since anyone "
            "who reaches the port could spend it. Add one with `seamline key NAME`, or listen on 127.0.0.1."
        )


def check_extras(config: Config) -> None:
    if config.issuers and not all(map(importlib.util.find_spec, ("jwt", "cryptography"))):
        name = next(iter(config.issuers))
        raise ConfigError(f"issuers.{name}: needs the oidc extra. In the checkout, run: pip install '.[oidc]'")


def check_config(config: Config) -> None:
    for name, provider in config.providers.items():
        _check_provider(f"providers.{name}", name, provider)
    for name, combo in config.combos.items():
        _check_combo(f"combos.{name}", name, combo, config)
    for name, issuer in config.issuers.items():
        _check_issuer(f"issuers.{name}", name, issuer)
    for name, team in config.teams.items():
        if team.budget_usd is not None:
            _check_is_counted_once(f"teams.{name}.budget_usd", config.server)
    _check_secrets(config)
    names = {f"issuers.{name}": f"{name}:" for name in config.issuers} | {f"keys.{name}": name for name in config.keys}
    callers = {path: key for path, name in names.items() if (key := settings_of(config, name)) is not None}
    teams = {_folded(name): name for name in config.teams}
    for path, key in callers.items():
        _check_settings(path, key, config)
        if key.team and key.team not in config.teams and (meant := teams.get(_folded(key.team))):
            raise ConfigError(
                f"{path}.team: differs from [teams.{meant}] only in case or in how a letter is encoded, so that "
                "budget would not apply. Copy the name from there."
            )
    default = config.providers.get(config.default_provider or "")
    if default is not None and not default.has_credential and not all(k.own_credential for k in callers.values()):
        raise ConfigError(
            f"providers.{config.default_provider}.api_key: missing. Client keys never go upstream, so with [keys] or "
            "[issuers] the default provider needs its own, unless each of them has own_credential."
        )
    if config.advisor.mode != "off":
        model = config.advisor.model
        if model is None:
            raise ConfigError(
                'advisor.model: missing. Name the model that advises, such as "anthropic/claude-opus-4-8".'
            )
        if "*" in model:
            raise ConfigError("advisor.model: must name one model or combo, with no *.")
        is_combo = any(fnmatchcase(model, combo_pattern(name)) for name in config.combos)
        if not is_combo and ("/" in model or default is None):
            _check_target("advisor.model", model, config)
    _check_server(config.server)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def check_expiry(label: str, key: Settings) -> None:
    try:
        key.expires_at  # noqa: B018
    except ValueError:
        raise ConfigError(f"{label}: is not a date that exists. Write one such as 2027-03-01.") from None


def _check_server(server: Server) -> None:
    for network in server.trusted_proxies:
        try:
            ip_network(network, strict=False)
        except ValueError:
            raise ConfigError(
                f'server.trusted_proxies: "{network}" is not an address, or a network such as "10.0.0.0/8".'
            ) from None
    if server.viewer_token is not None and server.viewer_token == server.admin_token:
        raise ConfigError("server.viewer_token: must differ from server.admin_token.")
    state = server.state
    if state is not None and not state.startswith(("redis://", "rediss://", "unix://")):
        raise ConfigError("server.state: must be a redis://, rediss:// or unix:// URL.")
    if server.metrics_port and server.metrics_port == server.port:
        raise ConfigError("server.metrics_port: must differ from server.port. Leave it out to use one port.")
    if server.ledger and looks_like_url(server.ledger) and not server.ledger.startswith(POSTGRES_SCHEMES):
        raise ConfigError('server.ledger: must be a file, such as "seamline.db", or a postgresql:// URL.')
    if (server.tls_cert is None) != (server.tls_key is None):
        raise ConfigError(f"server.{'tls_key' if server.tls_cert else 'tls_cert'}: missing. TLS needs both files.")


def _check_name(path: str, name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{path}: a name is up to 64 letters, digits, dots, hyphens and underscores.")


def _check_provider(path: str, name: str, provider: Provider) -> None:
    _check_name(path, name)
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


def _check_issuer(path: str, name: str, issuer: Issuer) -> None:
    _check_name(path, name)
    if issuer.require is None:
        raise ConfigError(
            f"{path}.require: missing. An issuer may sign for strangers too, so say whom it admits, such as "
            'require = { groups = "claude-users" }. To admit everyone whom it signs for, write require = {}.'
        )
    try:
        url = private_url(issuer.jwks_url or issuer.issuer)
    except ValueError as error:
        raise ConfigError(f"{path}.{'jwks_url' if issuer.jwks_url else 'issuer'}: {error}.") from None
    if issuer.jwks_url is None and (url.query or "/.well-known/" in url.path):
        raise ConfigError(f"{path}.issuer: must be the tokens' iss, which has no query and no /.well-known/.")


def _check_secrets(config: Config) -> None:
    owners = {Key(key=config.server.viewer_token).digest: "server.viewer_token"} if config.server.viewer_token else {}
    for name, key in config.keys.items():
        path = f"keys.{name}"
        if isinstance(key, Override):
            if key.key is not None or key.key_sha256 is not None:
                raise ConfigError(f"{path}: is a person who signs in with issuers.{key.issuer}, so takes no key.")
            if name == f"{key.issuer}:":
                raise ConfigError(f"{path}: needs the person's name after the colon.")
        elif (key.key is None) == (key.key_sha256 is None):
            issuer, colon, _ = name.partition(":")
            hint = f' No issuer is named "{issuer}". {nearest(issuer, config.issuers)}' if colon else ""
            raise ConfigError(f"{path}: give exactly one of key and key_sha256.{hint}")
        elif (twin := owners.setdefault(key.digest, path)) != path:
            raise ConfigError(f"{path}: is the same key as {twin}. Make another with `seamline key {name}`.")


def _check_is_counted_once(path: str, server: Server) -> None:
    if server.ledger is None and server.state is not None:
        raise ConfigError(
            f"{path}: server.state suggests replicas, and each would count this budget alone. "
            "Set server.ledger to a postgresql:// URL, or to a file if there is one machine."
        )


def _check_settings(path: str, key: Settings, config: Config) -> None:
    for provider in key.providers or ():
        if provider not in config.providers:
            raise ConfigError(
                f'{path}.providers: no provider is named "{provider}". {nearest(provider, config.providers)}'
            )
    check_expiry(f"{path}.expires", key)
    if key.has_budget:
        name = "budget_usd" if key.budget_usd is not None else "session_budget_usd"
        _check_is_counted_once(f"{path}.{name}", config.server)
    for glob in key.paths or ():
        if not glob.startswith("/"):
            raise ConfigError(f'{path}.paths: each starts with a slash, such as "/v1/files*".')
        reaches_batches = glob.startswith(_BATCHES) or fnmatchcase(_BATCHES, glob)
        if reaches_batches and (key.has_budget or key.models is not None):
            raise ConfigError(
                f"{path}.paths: reaches {_BATCHES}, whose requests pass no budget and no `models`. Use a second key."
            )
