"""`seamline check` and `seamline key`."""

import hashlib
import secrets

import tomlkit

from proxy.config.load import Source, check_exposure
from proxy.config.problems import ConfigError
from proxy.routing.table import Destination, RoutingTable


def print_routes(source: Source) -> None:
    config = source.load()
    check_exposure(config, config.server.host)
    table = RoutingTable(config)
    print(f"{source.path or 'The built-in config'} is valid. It listens on {config.server.host}:{config.server.port}.")
    _section("Providers", {name: _describe(destination) for name, destination in table.destinations.items()})
    routes = {}
    for name, route in table.combos.items():
        if route.balanced:
            routes[name] = "balance: " + ", ".join(
                f"{target.name} (weight {target.weight:g})" for target in route.targets
            )
        else:
            routes[name] = ", then ".join(target.name for target in route.targets)
    routes["PROVIDER/MODEL"] = "that provider"
    routes["any other name"] = table.default.name if table.default else "refused: there is no default_provider"
    _section("Routes", routes)
    keys = {
        name: f"models: {_listed(key.models)}; providers: {_listed(key.providers)}" for name, key in config.keys.items()
    }
    _section("Client keys", keys or {"none": "any caller is served"})
    advisor = config.advisor
    if advisor.mode != "off":
        _section("The proxy's Advisor", {advisor.mode: f"{advisor.model}, at most {advisor.max_uses} times a turn"})


def print_new_key(name: str) -> None:
    if not name.strip() or not name.isprintable():
        raise ConfigError("NAME: give the key a printable name, such as ci.")
    secret = f"sk-seamline-{secrets.token_urlsafe(32)}"
    stanza = tomlkit.dumps({"keys": {name: {"key_sha256": hashlib.sha256(secret.encode()).hexdigest()}}})
    print(f"The key, which is shown only now:\n\n{secret}\n\nAdd this to the config:\n\n{stanza}", end="")
    print('# models = ["claude-sonnet-*"]')


def _describe(destination: Destination) -> str:
    settings = destination.settings
    kind = (
        "first-party" if destination.is_first_party else "gateway" if destination.speaks_anthropic else settings.format
    )
    credential = (
        "its own key" if settings.api_key else "the caller's key" if destination.uses_caller_credential else "no key"
    )
    advisor = "forwarded" if destination.takes_advisor else "withheld"
    return f"{destination.url.shown}  {kind}, {credential}, Advisor {advisor}, tool search: {destination.tool_search}"


def _listed(values: tuple[str, ...] | None) -> str:
    return "all" if values is None else ", ".join(values) or "none"


def _section(title: str, rows: dict[str, str]) -> None:
    print(f"\n{title}")
    width = max(map(len, rows), default=0)
    for name, text in rows.items():
        print(f"  {name:{width}}  {text}")
