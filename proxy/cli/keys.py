"""`seamline key` and `seamline keys`."""

import json
import os
import re
import stat
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from proxy.cli.app import ConfigFile, app, source_of
from proxy.config.keys import add_key, check_name, delete_key, new_secret, show_key, with_hash
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.config.schema import Config, Key
from proxy.config.store import edit_config
from proxy.config.tables import stanza, writable
from proxy.ledger.database import LedgerError
from proxy.ledger.keys import list_keys
from proxy.ledger.store import Store

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_SHOWN_ONCE = "The key, which is shown only now:\n\n{}\n"
_SECRET_VARIABLE = re.compile(r"""\b(?:api_key|key|admin_token)\s*=\s*["']\$\{(\w+)\}""")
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
    name: Annotated[str, typer.Argument(help="Who the key is for. It appears in the request log.")],
    # Not SEAMLINE_CONFIG: a script that only prints a key must not start to edit the file.
    config: Annotated[Path | None, typer.Option("--config", "-c", help="Add the key to this config file.")] = None,
    revoke: Annotated[bool, typer.Option("--revoke", help="Remove the key from the config file instead.")] = False,
    team: Annotated[str | None, typer.Option(help="The team that its spend is counted to.")] = None,
    budget: Annotated[float | None, typer.Option(metavar="USD", help="The most it may spend in a period.")] = None,
    period: Annotated[str | None, typer.Option(help="day, week or month.", show_default="month")] = None,
    session_budget: Annotated[float | None, typer.Option(metavar="USD", help="The most for one session.")] = None,
    expires: Annotated[str | None, typer.Option(metavar="DATE", help="The day on which it stops working.")] = None,
    own_credential: Annotated[
        bool, typer.Option("--own-credential", help="Its holder brings a Claude subscription or an API key.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a client key and print it once, or revoke one."""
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
    ledger: Annotated[str | None, typer.Option(help="The ledger, if the config does not name it.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the client keys, with their limits and what they have spent."""
    if config is None:
        raise ConfigError("--config: missing. Name the file that holds the keys.")
    listed = _listed(_source(config, ledger).load())
    if as_json:
        print(json.dumps({"keys": listed}, indent=2))
        return
    rows = [("Key", "Team", "Spent", "Budget", "Other settings"), *map(_row, listed)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    print(
        "\n".join(lines) if listed else f"{config} has no client keys. Make one with `seamline key NAME --config FILE`."
    )


def _source(path: Path, ledger: str | None = None) -> Source:
    """Whoever manages keys need not hold the secrets that the file names: each one's name stands in for it."""
    source = source_of(path, None, False, ledger=ledger)
    return replace(
        source, environ={name: name for name in _SECRET_VARIABLE.findall(source.read())} | {**source.environ}
    )


def _make(name: str, path: Path | None, settings: dict[str, Any], as_json: bool) -> None:
    check_name(name)
    try:
        Key(**settings).expires_at  # noqa: B018
    except ValueError:
        raise ConfigError("--expires: is not a date that exists. Write one such as 2027-03-01.") from None
    secret = new_secret()
    values = with_hash(secret, settings)
    table = stanza("keys", name, values)
    if path is not None:
        edit_config(_source(path), partial(add_key, name=name, secret=secret, settings=settings))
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
    left = edit_config(_source(path), partial(delete_key, name=name))
    print(json.dumps({"name": name, "deleted": True}) if as_json else f'The key "{name}" was removed from {path}.')
    if not left.keys and not left.server.require_key:
        print(
            "seamline: that was the last key. To stay closed after a restart, set server.require_key = true.",
            file=sys.stderr,
        )


def _listed(config: Config) -> list[dict[str, Any]]:
    if config.server.ledger is not None:
        try:
            with Store(config.server.ledger).reading() as db:
                return list_keys(db, config.keys)
        except LedgerError as error:
            print(f"seamline: spend is not shown: {error}", file=sys.stderr)
    return list_keys(None, config.keys)


def _row(listed: dict[str, Any]) -> list[str]:
    rest = {field: value for field, value in listed.items() if field != "resetsAt"}
    name, team, spent = rest.pop("name"), rest.pop("team", "-"), rest.pop("spentUsd")
    budget, period = rest.pop("budgetUsd", None), rest.pop("budgetPeriod")
    usual = show_key("", Key())
    cells = (
        name,
        team,
        "-" if spent is None else f"${spent:,.2f}",
        "-" if budget is None else f"${budget:,.2f} a {period}",
        " ".join(f"{field}={json.dumps(value)}" for field, value in rest.items() if value != usual.get(field)),
    )
    return ["".join(c if c.isprintable() else "?" for c in cell) for cell in cells]
