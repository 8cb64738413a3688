"""`seamline key` and `seamline keys`."""

import json
import os
import stat
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from proxy.app.cli.app import ConfigFile, app, source_without_secrets
from proxy.app.cli.reports import AsJson, LedgerFlag, print_json, print_table
from proxy.app.edits.key_spending import list_keys
from proxy.app.edits.keys import add_key, check_name, delete_key, new_secret, stated_settings, with_hash
from proxy.app.edits.store import edit_config
from proxy.app.edits.tables import stanza, writable
from proxy.config.checks import check_expiry
from proxy.config.problems import ConfigError
from proxy.config.schema import Config, Key
from proxy.money.ledger.database import LedgerError
from proxy.money.ledger.store import Store

_SHOWN_ONCE = "The key, which is shown only now:\n\n{}\n"
_FLAGS = {
    "team": "--team",
    "budget_usd": "--budget",
    "budget_period": "--period",
    "session_budget_usd": "--session-budget",
    "expires": "--expires",
    "own_credential": "--own-credential",
}


@app.command()
def key(
    name: Annotated[str, typer.Argument(metavar="NAME", hidden=True)],
    # Not SEAMLINE_CONFIG: a script that only prints a key must not start to edit the file.
    config: Annotated[
        Path | None, typer.Option("--config", "-c", metavar="FILE", help="Add the key to this config file.")
    ] = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="Remove the key from the config file instead.")] = False,
    team: Annotated[str | None, typer.Option(metavar="NAME", help="The team that its spend is counted to.")] = None,
    budget: Annotated[float | None, typer.Option(metavar="USD", help="The most it may spend in a period.")] = None,
    period: Annotated[
        str | None, typer.Option(metavar="day|week|month", help="The budget's period. A month by default.")
    ] = None,
    session_budget: Annotated[float | None, typer.Option(metavar="USD", help="The most for one session.")] = None,
    expires: Annotated[str | None, typer.Option(metavar="DATE", help="The day on which it stops working.")] = None,
    own_credential: Annotated[
        bool, typer.Option("--own-credential", help="Its holder brings a Claude subscription or an API key.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a client key for NAME, or revoke it. The key is printed once."""
    given = zip(_FLAGS, (team, budget, period, session_budget, expires, own_credential or None), strict=True)
    settings = {
        setting: writable(value, Key, setting, _FLAGS[setting]) for setting, value in given if value is not None
    }
    if not revoke:
        _make(name, config, settings, as_json)
    elif settings:
        raise ConfigError(f"{_FLAGS[next(iter(settings))]}: describes a new key, so it cannot go with --revoke.")
    elif config is None:
        raise ConfigError("--revoke: needs --config, the file that holds the key.")
    else:
        _revoke(name, config, as_json)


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
        print_json({"keys": listed})
    elif listed:
        rows = [_row(shown, loaded.keys[shown["name"]]) for shown in listed]
        print_table(list(rows[0]), rows, ())
    else:
        print(f"{config} has no client keys. Make one with `seamline key NAME --config FILE`.")


def _make(name: str, path: Path | None, settings: dict[str, Any], as_json: bool) -> None:
    check_name(name)
    check_expiry("--expires", Key(**settings))
    secret = new_secret()
    values = with_hash(secret, settings)
    table = stanza("keys", name, values)
    if path is not None:
        edit_config(
            source_without_secrets(path), partial(add_key, name=name, secret=secret, settings=settings), key=name
        )
    # Output that goes to a file may be going to the config itself.
    is_saved = stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    shown = sys.stderr if is_saved else sys.stdout
    if is_saved or not as_json:
        print(_SHOWN_ONCE.format(secret), file=shown)
    if as_json:
        fields = {"name": name, "key": secret, "keySha256": values["key_sha256"], "stanza": table}
        print(json.dumps({field: value for field, value in fields.items() if not (is_saved and field == "key")}))
    elif path is not None:
        print(f"Its hash was added to {path}.", file=shown)
    else:
        # In a file, the empty line also ends a last line that had no line break.
        print("" if is_saved else "Add this to the config:\n")
        print(f'{table}# models = ["claude-sonnet-*"]')


def _revoke(name: str, path: Path, as_json: bool) -> None:
    left = edit_config(source_without_secrets(path), partial(delete_key, name=name), key=name)
    print(json.dumps({"name": name, "deleted": True}) if as_json else f'The key "{name}" was removed from {path}.')
    if not left.keys and not left.server.require_key:
        print(
            "seamline: that was the last key. Every caller gets 401, and after a restart too if a key was ever used "
            "and server.require_key is not false.",
            file=sys.stderr,
        )


def _listed(config: Config) -> list[dict[str, Any]]:
    try:
        with Store(str(config.server.ledger)).reading() as db:
            return list_keys(db, config.keys)
    except LedgerError as error:
        print(f"seamline: spend is not shown: {error}", file=sys.stderr)
    return list_keys(None, config.keys)


def _row(shown: dict[str, Any], key: Key) -> dict[str, str | None]:
    return {
        "key": shown["name"],
        "team": key.team,
        "spent": None if shown["spentUsd"] is None else f"${shown['spentUsd']:,.2f}",
        "budget": None if key.budget_usd is None else f"${key.budget_usd:,.2f} a {key.budget_period}",
        "other settings": " ".join(stated_settings(key, apart_from=("team", "budget_usd", "budget_period"))),
    }
