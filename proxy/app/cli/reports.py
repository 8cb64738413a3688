"""What the commands that report from the ledger share: finding it with no server running, and printing rows."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from proxy.app.cli.app import source_without_secrets
from proxy.config.problems import ConfigError
from proxy.config.state_folder import default_ledger
from proxy.messages.stream.message import Json
from proxy.money.ledger.database import Database, LedgerError
from proxy.money.ledger.sheets import as_csv
from proxy.money.ledger.store import Store
from proxy.money.units import clean

T = TypeVar("T")
LedgerFlag = Annotated[
    str | None,
    typer.Option("--ledger", envvar="SEAMLINE_LEDGER", metavar="FILE|URL", help="Replaces the config's server.ledger."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Only = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Count only requests with this value.")]

_HEADINGS = {
    "inputTokens": "input",
    "outputTokens": "output",
    "cacheReadTokens": "cache read",
    "cacheWriteTokens": "cache write",
    "costUsd": "cost",
    "lostUsd": "lost to misses",
    "unpricedUsd": "unpriced",
    "estimatedUsd": "estimated",
    "ownCostUsd": "on own credentials",
    "savedUsd": "saved",
    "couldSaveUsd": "could save",
}


def one_format(as_json: bool, csv: bool) -> None:
    if as_json and csv:
        raise ConfigError("--json and --csv: choose one.")


def ask_ledger(config: Path | None, location: str | None, question: Callable[[Database], T]) -> T:
    if not location:
        location = str(source_without_secrets(config).load().server.ledger)
        if location == default_ledger(config) and not os.path.exists(location):
            served = config or "with no config"
            raise ConfigError(
                f"ledger: {location}: does not exist, so this user has not served {served} yet. "
                "Give the server's --config, or the --ledger that it logs, as after --simulate."
            )
    try:
        with Store(location).reading() as db:
            return question(db)
    except LedgerError as error:
        raise ConfigError(f"ledger: {error}") from None


def query_of(by: Sequence[str], **given: str | list[str] | None) -> dict[str, str]:
    """A filter that is given twice is refused, since using one of the two would give a wrong figure."""
    query = {"by": ",".join(by)}
    for name, value in given.items():
        if isinstance(value, list) and len(value) > 1:
            raise ConfigError(f"--{name}: is given {len(value)} times. Give it once, or see them all with --by {name}.")
        if value is not None:
            query[name] = "".join(value)
    return query


def print_report(
    rows: Sequence[Json], names: Sequence[str], figures: Sequence[str], *, as_json: bool, csv: bool, if_empty: str
) -> None:
    """The rows are grouped by `names`. A table of groups ends with the totals of its `figures`."""
    if as_json:
        print_json({"rows": rows})
    elif csv:
        print_csv((*names, *figures), rows)
    elif rows:
        print_table((*names, *figures), rows, figures if names else ())
    else:
        print(if_empty)


def print_table(columns: Sequence[str], rows: Sequence[Json], totals: Sequence[str]) -> None:
    table = Table(box=None, pad_edge=False, show_footer=bool(totals))
    for name in columns:
        footer = cell(name, sum(row[name] for row in rows)) if name in totals else "total" * (name == columns[0])
        is_number = any(isinstance(row.get(name), int | float) for row in rows)
        table.add_column(_HEADINGS.get(name, name), footer, justify="right" if is_number else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(cell(name, row.get(name))) for name in columns))
    # The width is huge because rich would cut figures short to fit a narrow terminal.
    Console(highlight=False, width=10_000).print(table)


def cell(name: str, value: object) -> str:
    if name.endswith("Usd"):
        return f"${value:,.4f}".replace("$-", "-$")
    return f"{value:,}" if isinstance(value, int) else clean(str(value or "-"))


def print_json(value: Json) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_csv(columns: Sequence[str], rows: Sequence[Json]) -> None:
    sys.stdout.buffer.write(as_csv(columns, rows).encode())
