"""What the commands that report from the ledger share: finding it with no server running, and printing rows."""

import sys
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import tomlkit
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from proxy.app.cli.app import source_of
from proxy.config.problems import ConfigError
from proxy.messages.stream.message import Json, as_object
from proxy.money.ledger.database import Database, LedgerError
from proxy.money.ledger.rows import clean
from proxy.money.ledger.sheets import as_csv
from proxy.money.ledger.store import Store

T = TypeVar("T")
LedgerFlag = Annotated[
    str | None,
    typer.Option("--ledger", envvar="SEAMLINE_LEDGER", metavar="FILE|URL", help="Replaces the config's server.ledger."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]

_HEADINGS = {
    "inputTokens": "input",
    "outputTokens": "output",
    "cacheReadTokens": "cache read",
    "cacheWriteTokens": "cache write",
    "costUsd": "cost",
    "lostUsd": "lost to misses",
}


def one_format(as_json: bool, csv: bool) -> None:
    if as_json and csv:
        raise ConfigError("--json and --csv: choose one.")


def ask_ledger(config: Path | None, location: str | None, question: Callable[[Database], T]) -> T:
    location = location or _configured_ledger(config)
    if not location:
        raise ConfigError("No ledger is named. Give --ledger, or a --config that sets server.ledger.")
    try:
        with Store(location).reading() as db:
            return question(db)
    except LedgerError as error:
        raise ConfigError(f"ledger: {error}") from None


def _configured_ledger(config: Path | None) -> str | None:
    """Only this key is loaded: whoever reads the ledger need not hold the secrets that the rest of the file names."""
    source = source_of(config, None, False)
    try:
        server = as_object(tomllib.loads(source.read()).get("server"))
    except tomllib.TOMLDecodeError:
        return source.load().server.ledger  # raises, and says where
    return (
        source.load(tomlkit.dumps({"server": {"ledger": server["ledger"]}})).server.ledger
        if "ledger" in server
        else None
    )


def print_table(columns: Sequence[str], rows: Sequence[Json], totals: Sequence[str]) -> None:
    table = Table(box=None, pad_edge=False, show_footer=bool(totals))
    for name in columns:
        footer = cell(name, sum(row[name] for row in rows)) if name in totals else "total" * (name == columns[0])
        is_number = isinstance(rows[0].get(name), int | float)
        table.add_column(_HEADINGS.get(name, name), footer, justify="right" if is_number else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(cell(name, row.get(name))) for name in columns))
    # A narrow terminal wraps lines; it must not cost a figure its digits.
    Console(highlight=False, width=10_000).print(table)


def cell(name: str, value: object) -> str:
    if name.endswith("Usd"):
        return f"${value:,.4f}"
    return f"{value:,}" if isinstance(value, int) else clean(str(value or "-"))


def print_json(value: Json) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_csv(columns: Sequence[str], rows: Sequence[Json]) -> None:
    sys.stdout.buffer.write(as_csv(columns, rows).encode())
