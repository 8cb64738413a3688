"""`seamline check`."""

from proxy.cli.app import ConfigFile, FirstParty, Upstream, app, source_of
from proxy.config.checks import check_exposure
from proxy.providers.base import Provider
from proxy.routing.table import RoutingTable


@app.command()
def check(file: ConfigFile = None, upstream: Upstream = None, first_party: FirstParty = False) -> None:
    """Validate a config and print its routes."""
    source = source_of(file, upstream, first_party)
    config = source.load()
    check_exposure(config, config.server.host)
    table = RoutingTable(config)
    print(f"{source.path or 'The built-in config'} is valid. It listens on {config.server.host}:{config.server.port}.")
    _section("Providers", {name: _describe(destination) for name, destination in table.providers.items()})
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


def _describe(destination: Provider) -> str:
    settings = destination.settings
    kind = (
        "first-party"
        if destination.capabilities.is_strict
        else "gateway"
        if settings.format == "anthropic"
        else settings.format
    )
    credential = (
        "its own key" if settings.api_key else "the caller's key" if destination.uses_caller_credential else "no key"
    )
    advisor = "forwarded" if destination.capabilities.advisor else "withheld"
    return f"{destination.url.shown}  {kind}, {credential}, Advisor {advisor}, tool search: {destination.tool_search}"


def _listed(values: tuple[str, ...] | None) -> str:
    return "all" if values is None else ", ".join(values) or "none"


def _section(title: str, rows: dict[str, str]) -> None:
    print(f"\n{title}")
    width = max(map(len, rows), default=0)
    for name, text in rows.items():
        print(f"  {name:{width}}  {text}")
