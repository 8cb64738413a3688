"""`seamline check`."""

import contextlib
import json
import tomllib

from proxy.app.cli.app import ConfigFile, FirstParty, Upstream, app, source_of
from proxy.app.edits.keys import stated_settings
from proxy.app.process.certificate import load_certificate
from proxy.config.checks import check_exposure, check_extras
from proxy.config.clouds import BEDROCK, endpoint_of
from proxy.config.people import Override
from proxy.config.problems import ConfigError
from proxy.config.schema import CLOUD_AUTHS, Config, Issuer, Server, Settings
from proxy.money.ledger.database import LedgerError
from proxy.money.ledger.store import Store
from proxy.net.compiled import RELAY
from proxy.routing.providers.base import Provider
from proxy.routing.providers.credentials import credential_for
from proxy.routing.providers.identities import IDENTITIES, MissingCredentialError
from proxy.routing.providers.model_ids import geography
from proxy.routing.table import Route, RoutingTable


@app.command()
def check(file: ConfigFile = None, upstream: Upstream = None, first_party: FirstParty = False) -> None:
    """Validate a config and print its routes."""
    source = source_of(file, upstream, first_party)
    config = source.load()
    check_exposure(config, config.server.host)
    check_extras(config)
    load_certificate(config.server)
    table, credentials = RoutingTable(config), _cloud_credentials(config)
    if source.path and not tomllib.loads(source.read()):
        print(f"{source.path} is empty, but for any comments, so the defaults apply.")
    print(f"{source.path or 'The built-in config'} is valid. It listens on {config.server.host}:{config.server.port}.")
    slower = "" if RELAY == "compiled" else ". Install with a C compiler at hand, and a stream takes less CPU"
    print(f"The relay is {'compiled' if RELAY == 'compiled' else 'plain Python'}{slower}.")
    _section("Providers", {name: _describe(destination) for name, destination in table.providers.items()})
    if geographies := _geographies(config):
        _section("Bedrock geographies", geographies)
    if credentials:
        _section("Cloud credentials", credentials)
    routes = {name: _describe_combo(route, table) for name, route in table.combos.items()}
    routes["PROVIDER/MODEL"] = "that provider"
    routes["any other name"] = table.default.name if table.default else "refused: there is no default_provider"
    _section("Routes", routes)
    keys = {name: _describe_key(key) for name, key in config.keys.items()}
    if keys or not config.issuers:
        _section("Client keys", keys or {"none": _without_keys(config.server)})
    if config.issuers:
        _section("Issuers", {name: _describe_issuer(issuer) for name, issuer in config.issuers.items()})
    budgets = {
        n: f"${t.budget_usd:,.2f} a {t.budget_period}" for n, t in config.teams.items() if t.budget_usd is not None
    }
    if budgets:
        _section("Team budgets", budgets)
    advisor = config.advisor
    if advisor.mode != "off":
        _section(
            "Seamline's own Advisor", {advisor.mode: f"{advisor.model}, at most {advisor.max_uses} times a tool loop"}
        )


def _without_keys(server: Server) -> str:
    """Who is served when there is no key. Only a ledger in a file is asked, so that nothing is sent."""
    if server.require_key is not None:
        return "every caller gets 401" if server.require_key else "any caller is served"
    store = Store(str(server.ledger))
    with contextlib.suppress(LedgerError):
        if not store.is_postgres and store.has_keyed_request():
            return "every caller gets 401, since the ledger shows past keys. Make a key, or set require_key = false"
    return "any caller is served, unless the ledger shows that a client key was ever used"


def _describe(provider: Provider) -> str:
    settings = provider.settings
    if endpoint := endpoint_of(settings):
        kind = endpoint.title
        if endpoint is BEDROCK:
            kind += f" (geography: {geography(settings)})"
    elif settings.format == "anthropic":
        kind = "first-party" if provider.capabilities.is_strict else "gateway"
    else:
        kind = settings.format
    if settings.auth in CLOUD_AUTHS:
        credential = f"{IDENTITIES[settings.auth].title} credentials"
    else:
        credential = (
            "its own key" if settings.api_key else "the caller's key" if provider.uses_caller_credential else "no key"
        )
        if provider.uses_caller_credential and not provider.capabilities.runs_claude:
            credential += " unless it is Anthropic's"
    advisor = "forwarded" if provider.capabilities.advisor else "withheld"
    return f"{provider.url.shown}  {kind}, {credential}, Advisor {advisor}, tool search: {provider.tool_search}"


def _describe_combo(route: Route, table: RoutingTable) -> str:
    if "*" in route.name and table.without_prefix(route.name) != route.name:
        return "never used, since PROVIDER/MODEL comes before a glob. Take the provider out of the combo's name"
    if route.balanced:
        return "balance: " + ", ".join(f"{target.name} (weight {target.weight:g})" for target in route.targets)
    return ", then ".join(target.name for target in route.targets)


def _geographies(config: Config) -> dict[str, str]:
    advice = 'A model with no profile there gets a 404. geography = "global" lets requests run anywhere'
    return {
        name: "global. Requests may run anywhere. Set geography to keep them in one"
        if (prefix := geography(settings)) == "global"
        else f"{prefix}. {advice}"
        for name, settings in config.providers.items()
        if endpoint_of(settings) is BEDROCK
    }


def _describe_issuer(issuer: Issuer) -> str:
    admitted = " and ".join(f"{claim}={json.dumps(value)}" for claim, value in (issuer.require or {}).items())
    return f"{issuer.issuer}, not tried; admits {admitted or 'everyone whom it signs for'}; {_describe_key(issuer)}"


def _describe_key(key: Settings) -> str:
    if isinstance(key, Override):
        return "; ".join((f"as issuers.{key.issuer}", *stated_settings(key, apart_from=())))
    scope = f"models: {_listed(key.models)}", f"providers: {_listed(key.providers)}"
    return "; ".join((*scope, *stated_settings(key, apart_from=("models", "providers"))))


def _cloud_credentials(config: Config) -> dict[str, str]:
    """Where each credential would come from. Only files and variables are read, so that nothing is sent."""
    found, problems = {}, []
    for name, settings in config.providers.items():
        if settings.auth not in CLOUD_AUTHS:
            continue
        credential = credential_for(settings.auth)
        identity = credential.identity
        try:
            source = credential.find()
        except MissingCredentialError as error:
            problems.append(f"providers.{name}.auth: no {identity.title} credential: {error}.")
            continue
        found[name] = (
            f"from {source}, not tried"
            if source
            else (f"no {identity.title} credential found; the machine may have its own. {identity.advice}.")
        )
    if problems:
        raise ConfigError("\n".join(problems))
    return found


def _listed(values: tuple[str, ...] | None) -> str:
    return "all" if values is None else ", ".join(values) or "none"


def _section(title: str, rows: dict[str, str]) -> None:
    print(f"\n{title}")
    width = max(map(len, rows), default=0)
    for name, text in rows.items():
        print(f"  {name:{width}}  {text}")
