"""`seamline key` and `seamline keys`."""

import json
import os
import stat
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import tomlkit
import typer

from proxy.app.cli.app import ConfigFile, app, source_without_secrets
from proxy.app.cli.reports import AsJson, LedgerFlag, print_json, print_table
from proxy.app.edits.key_spending import list_all
from proxy.app.edits.keys import (
    add_key,
    change_key,
    check_lists,
    check_name,
    delete_key,
    deletion,
    new_secret,
    rotate_key,
    stated_settings,
    with_hash,
)
from proxy.app.edits.store import Edit, edit_config
from proxy.app.edits.tables import stanza, writable
from proxy.config.checks import check_expiry
from proxy.config.people import SETTINGS, issuer_of, settings_of
from proxy.config.problems import ConfigError
from proxy.config.schema import Config, Key, Team
from proxy.messages.errors import ApiError
from proxy.money.ledger.database import LedgerError
from proxy.money.ledger.store import Store

_SHOWN_ONCE = "The key, which is shown only now:\n\n{}\n"
_FLAGS = {name: "--" + name.replace("_", "-") for name in SETTINGS} | {
    "budget_usd": "--budget",
    "budget_period": "--period",
    "session_budget_usd": "--session-budget",
}


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


@app.command()
def key(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", hidden=True)],
    # This ignores SEAMLINE_CONFIG, since a script that only prints a key must not start to edit the file.
    config: Annotated[Path | None, _option("FILE", "Add the key to this config file.", "--config", "-c")] = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="Remove the key from the config file instead.")] = False,
    rotate: Annotated[bool, typer.Option("--rotate", help="Give the key a new secret, and keep its settings.")] = False,
    team: Annotated[str | None, _option("NAME", "The team that its spend is counted to.")] = None,
    budget_usd: Annotated[float | None, _option("USD", "The most it may spend in a period.", "--budget")] = None,
    budget_period: Annotated[
        str | None, _option("day|week|month", "The budget's period. A month by default.", "--period")
    ] = None,
    session_budget_usd: Annotated[float | None, _option("USD", "The most for one session.", "--session-budget")] = None,
    models: Annotated[list[str] | None, _option("GLOB,...", "The only models that it may use.")] = None,
    providers: Annotated[list[str] | None, _option("NAME,...", "The only providers that it may use.")] = None,
    paths: Annotated[list[str] | None, _option("GLOB,...", "Other paths that it may reach.")] = None,
    requests_per_minute: Annotated[int | None, _option("COUNT", "The most requests in a minute.")] = None,
    tokens_per_minute: Annotated[int | None, _option("COUNT", "The most tokens in a minute.")] = None,
    max_streams: Annotated[int | None, _option("COUNT", "The most requests at once.")] = None,
    priority: Annotated[str | None, _option("normal|low", "Its place in a provider's queue.")] = None,
    keep_warm: Annotated[str | None, _option("observe|on|off", "Whether its cache entries are renewed.")] = None,
    add_markers: Annotated[str | None, _option("observe|on|off", "Whether cache markers are added for it.")] = None,
    expires: Annotated[str | None, _option("DATE", "The day on which it stops working.")] = None,
    own_credential: Annotated[
        bool | None, typer.Option(help="Its holder brings a Claude subscription or an API key.")
    ] = None,
    tool_search: Annotated[bool | None, typer.Option(help="Whether tool search may be added for it.")] = None,
    disabled: Annotated[bool | None, typer.Option("--disabled/--enabled", help="Refuse it, or stop doing so.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make a client key for NAME, or rotate, disable or revoke it. The key is printed once.

    A NAME of the form ISSUER:PERSON gets no secret. Its settings beat the issuer's for that person.
    """
    settings = _settings(context.params)
    if not (revoke or rotate):
        _make(name, config, settings, as_json)
        return
    action = "--revoke" if revoke else "--rotate"
    if revoke and rotate:
        raise ConfigError("--rotate: keeps the key, so it cannot go with --revoke.")
    if settings:
        raise ConfigError(f"{_FLAGS[next(iter(settings))]}: describes a new key, so it cannot go with {action}.")
    if config is None:
        raise ConfigError(f"{action}: needs --config, the file that holds the key.")
    if revoke:
        _revoke(name, config, as_json)
    else:
        secret = new_secret()
        _edit(config, name, partial(rotate_key, name=name, secret=secret))
        _show_secret(name, secret, {}, as_json, f"Its hash replaced the old one in {config}.")


@app.command()
def keys(
    config: ConfigFile = None,
    ledger: LedgerFlag = None,
    as_json: AsJson = False,
) -> None:
    """List the client keys, their limits and their spend."""
    if config is None:
        raise ConfigError("--config: missing. Name the file that holds the keys.")
    loaded = source_without_secrets(config, ledger).load()
    listed = _listed(loaded)
    if as_json:
        print_json(listed)
        return
    if rows := [_row(shown, settings_of(loaded, shown["name"]) or Key()) for shown in listed["keys"]]:
        print_table(list(rows[0]), rows, ())
    else:
        print(f"{config} has no client keys. Make one with `seamline key NAME --config FILE`.")
    if rows := [{"team": one["name"], **_spend(one, loaded.teams[one["name"]])} for one in listed.get("teams", ())]:
        print()
        print_table(list(rows[0]), rows, ())


def _settings(given: Mapping[str, Any]) -> dict[str, Any]:
    settings = {}
    for name, flag in _FLAGS.items():
        value = given[name]
        if isinstance(value, list | tuple):
            value = " ".join(value).replace(",", " ").split() if value else None
        if value is not None:
            settings[name] = writable(value, Key, name, flag)
    check_lists(settings, prefix="--")
    check_expiry("--expires", Key(**settings))
    return settings


def _edit(path: Path, name: str, edit: Edit) -> Config:
    """Make the edit, and return the config as it was before."""
    edited: list[Config] = []

    def noting(document: tomlkit.TOMLDocument, config: Config) -> str:
        edited.append(config)
        return edit(document, config)

    try:
        edit_config(source_without_secrets(path), noting, key=name)
    except ApiError as error:
        if error.status == 404 and (close := get_close_matches(name, edited[-1].keys, n=1)):
            raise ApiError(404, f'{error} Did you mean "{close[0]}"?') from None
        raise
    return edited[-1]


def _make(name: str, path: Path | None, settings: dict[str, Any], as_json: bool) -> None:
    secret = new_secret()
    if path is None:
        check_name(name)
        _show_secret(name, secret, settings, as_json, None)
        return

    def edit(document: tomlkit.TOMLDocument, config: Config) -> str:
        # A mistyped name must not become a new key while the one that was meant stays in use.
        if list(settings) == ["disabled"] and (name in config.keys or not issuer_of(config, name)):
            return change_key(document, config, name, settings, replacing=False)
        return add_key(document, config, name, secret, settings)

    before = _edit(path, name, edit)
    if name in before.keys:
        said = f'"{name}" is now {"disabled" if settings["disabled"] else "enabled"} in {path}.'
        print(json.dumps({"name": name, **settings}) if as_json else said)
    elif issuer := issuer_of(before, name):
        said = f'The settings of "{name}" were added to {path}. They sign in with "{issuer}", so there is no secret.'
        print(json.dumps({"name": name, "stanza": stanza("keys", name, settings)}) if as_json else said)
    else:
        _show_secret(name, secret, settings, as_json, f"Its hash was added to {path}.")


def _show_secret(name: str, secret: str, settings: dict[str, Any], as_json: bool, stored: str | None) -> None:
    """`stored` says where its hash went. Without that, the table is printed for the user to add."""
    values = with_hash(secret, settings)
    table = stanza("keys", name, values)
    # Output that goes to a file may be going to the config itself.
    is_saved = stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    shown = sys.stderr if is_saved else sys.stdout
    if is_saved or not as_json:
        print(_SHOWN_ONCE.format(secret), file=shown)
    if as_json:
        fields = {"name": name, "key": secret, "keySha256": values["key_sha256"], "stanza": table}
        print(json.dumps({field: value for field, value in fields.items() if not (is_saved and field == "key")}))
    elif stored is not None:
        print(stored, file=shown)
    else:
        # In a file, the empty line also ends a last line that had no line break.
        print("" if is_saved else "Add this to the config:\n")
        print(table.rstrip() if "models" in settings else f'{table}# models = ["claude-sonnet-*"]')


def _revoke(name: str, path: Path, as_json: bool) -> None:
    told = deletion(_edit(path, name, partial(delete_key, name=name)), name)
    print(json.dumps(told) if as_json else f'The key "{name}" was removed from {path}.')
    if "note" in told:
        print(f"seamline: {told['note']}", file=sys.stderr)


def _listed(config: Config) -> dict[str, Any]:
    try:
        with Store(str(config.server.ledger)).reading() as db:
            return list_all(db, config)
    except LedgerError as error:
        print(f"seamline: spend is not shown: {error}", file=sys.stderr)
    return list_all(None, config)


def _row(shown: dict[str, Any], key: Key) -> dict[str, str | None]:
    others = stated_settings(key, apart_from=("team", "budget_usd", "budget_period"))
    return {"key": shown["name"], "team": key.team, **_spend(shown, key), "other settings": " ".join(others)}


def _spend(shown: dict[str, Any], owner: Key | Team) -> dict[str, str | None]:
    return {
        "spent": None if shown["spentUsd"] is None else f"${shown['spentUsd']:,.2f}",
        "budget": None if owner.budget_usd is None else f"${owner.budget_usd:,.2f} a {owner.budget_period}",
    }
