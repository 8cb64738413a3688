"""`seamline usage` and `seamline session`: the ledger, read with no server running."""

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

from proxy.cli.app import ConfigFile, app, source_of
from proxy.config.problems import ConfigError
from proxy.errors import ApiError
from proxy.ledger import reports
from proxy.ledger.database import Database, LedgerError
from proxy.ledger.rows import clean
from proxy.ledger.sheets import as_csv
from proxy.ledger.store import Store
from proxy.stream.message import Json, as_object

T = TypeVar("T")
LedgerFlag = Annotated[
    str | None,
    typer.Option("--ledger", envvar="SEAMLINE_LEDGER", metavar="FILE|URL", help="Replaces the config's server.ledger."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, as the management API gives it.")]
AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
Only = Annotated[str | None, typer.Option(help="Count only this one.")]

_TOKENS = {
    "input": "inputTokens",
    "output": "outputTokens",
    "cache_read": "cacheReadTokens",
    "cache_write": "cacheWriteTokens",
}
_HEADINGS = {
    "inputTokens": "input",
    "outputTokens": "output",
    "cacheReadTokens": "cache read",
    "cacheWriteTokens": "cache write",
    "costUsd": "cost",
    "lostUsd": "lost to misses",
}
_TURN_COLUMNS = (
    "time", "id", "session", "agent", "key", "team", "model", "provider", "status", "outcome", *_TOKENS.values(),
    "costUsd", "estimated", "lostUsd", "cause", "reasons", "upstreamRequestId", "error",
)  # fmt: skip


@app.command()
def usage(
    config: ConfigFile = None,
    ledger: LedgerFlag = None,
    by: Annotated[str, typer.Option(help=f"Any of {', '.join(reports.DIMENSIONS)}, with commas.")] = "key",
    since: Annotated[str | None, typer.Option(help="The first day, or a time. UTC, such as 2026-12-01.")] = None,
    until: Annotated[str | None, typer.Option(help="The last day, or the time to stop at.")] = None,
    key: Only = None,
    team: Only = None,
    provider: Only = None,
    model: Only = None,
    session: Only = None,
    agent: Only = None,
    day: Only = None,
    cause: Only = None,
    as_json: AsJson = False,
    csv: AsCsv = False,
) -> None:
    """Show who spent what."""
    _one_format(as_json, csv)
    filters = dict(zip(reports.DIMENSIONS, (key, team, provider, model, session, agent, day, cause), strict=True))
    given = filters | {"by": by, "since": since, "until": until}
    query = {name: value for name, value in given.items() if value is not None}
    names = reports.grouping(query)
    rows = _ask(config, ledger, lambda db: reports.usage(db, query))
    if as_json:
        _print_json({"rows": rows})
    elif csv:
        _print_csv((*names, *reports.TOTALS), rows)
    elif not rows:
        print("No requests match.")
    else:
        _print_table((*names, *reports.TOTALS), rows, reports.TOTALS if names else ())


@app.command()
def session(
    name: Annotated[str, typer.Argument(metavar="ID", help="A session's id, or a request's: ours or the upstream's.")],
    config: ConfigFile = None,
    ledger: LedgerFlag = None,
    as_json: AsJson = False,
    csv: AsCsv = False,
) -> None:
    """Show one session, turn by turn, with what went wrong."""
    _one_format(as_json, csv)
    found = _ask(config, ledger, lambda db: reports.story(db, name.strip()))
    if not found:
        raise ApiError(404, f'No session or request has the id "{clean(name)}". Rows are kept for server.ledger_days.')
    if as_json:
        _print_json({"requests": found})
        return
    entries = [msgspec.json.decode(entry) for entry in found]
    turns = [_turn(entry) | {"turn": number} for number, entry in enumerate(entries, 1)]
    if csv:
        _print_csv(_TURN_COLUMNS, turns)
    else:
        _print_story(turns, entries)


def _one_format(as_json: bool, csv: bool) -> None:
    if as_json and csv:
        raise ConfigError("--json and --csv: choose one.")


def _ask(config: Path | None, location: str | None, question: Callable[[Database], T]) -> T:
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


def _turn(entry: Json) -> Json:
    """A row of `/api/requests`, flat."""
    miss, error = entry.get("cacheMiss", {}), entry.get("upstreamError", {})
    tokens = {name: sum(used["counts"].get(kind, 0) for used in entry["usage"]) for kind, name in _TOKENS.items()}
    return (
        entry
        | tokens
        | {
            "estimated": entry.get("estimated", False),
            "lostUsd": miss.get("lostUsd", 0.0),
            "cause": miss.get("cause"),
            "reasons": " ".join(entry["reasons"]),
            "upstreamRequestId": " ".join(filter(None, (attempt.get("requestId") for attempt in entry["attempts"]))),
            "error": ": ".join(filter(None, (error.get("type"), error.get("message")))) or entry.get("error"),
        }
    )


def _print_story(turns: Sequence[Json], entries: Sequence[Json]) -> None:
    last = turns[-1]
    print(", ".join(f"{name} {last[name]}" for name in ("session", "key", "team", "userAgent") if last.get(name)))
    agent = ["agent"] if any(turn.get("agent") for turn in turns) else []
    totals = (*_TOKENS.values(), "costUsd")
    shown = [turn | {"time (UTC)": turn["time"][:19].replace("T", " ")} for turn in turns]
    _print_table(("turn", "time (UTC)", *agent, "model", "status", "outcome", *totals), shown, totals)
    for turn, entry in zip(turns, entries, strict=True):
        if notes := _notes(turn, entry):
            print(f"\nTurn {turn['turn']}: {' '.join((turn['id'], turn['upstreamRequestId'])).strip()}")
            print("\n".join(f"  {note}" for note in notes))


def _notes(turn: Json, entry: Json) -> list[str]:
    notes = [f"Error: {turn['error']}"] if turn["error"] else []
    if len(entry["attempts"]) > 1:
        steps = (
            f"{a['purpose']} to {a['provider']}, {a.get('failure') or a.get('status', 'no answer')}"
            for a in entry["attempts"]
        )
        notes.append(f"Attempts: {'; '.join(steps)}")
    if miss := entry.get("cacheMiss"):
        where = f" at {miss['where']}" if miss["where"] else ""
        lost = f"{miss['lostTokens']:,} tokens, {_cell('lostUsd', miss['lostUsd'])}"
        notes.append(f"Cache miss: {miss['cause']}{where}, by {miss['by']}: {lost}")
    if turn["estimated"]:
        notes.append("The cost is an estimate.")
    if capture := entry.get("capture"):
        notes.append(f"Captured: {capture}")
    if notes and turn["reasons"]:
        notes.append(f"Reasons: {turn['reasons']}")
    return notes


def _print_table(columns: Sequence[str], rows: Sequence[Json], totals: Sequence[str]) -> None:
    table = Table(box=None, pad_edge=False, show_footer=bool(totals))
    for name in columns:
        footer = _cell(name, sum(row[name] for row in rows)) if name in totals else "total" * (name == columns[0])
        is_number = isinstance(rows[0].get(name), int | float)
        table.add_column(_HEADINGS.get(name, name), footer, justify="right" if is_number else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(_cell(name, row.get(name))) for name in columns))
    # A narrow terminal wraps lines; it must not cost a figure its digits.
    Console(highlight=False, width=10_000).print(table)


def _cell(name: str, value: object) -> str:
    if name.endswith("Usd"):
        return f"${value:,.4f}"
    return f"{value:,}" if isinstance(value, int) else clean(str(value or "-"))


def _print_json(value: Json) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _print_csv(columns: Sequence[str], rows: Sequence[Json]) -> None:
    sys.stdout.buffer.write(as_csv(columns, rows).encode())
