"""`seamline savings`."""

from functools import partial
from typing import Annotated

import typer

from proxy.app.cli.app import ConfigFile, app
from proxy.app.cli.reports import (
    AsCsv,
    AsJson,
    LedgerFlag,
    Only,
    ask_ledger,
    one_format,
    print_csv,
    print_json,
    print_table,
)
from proxy.messages.stream.message import Json
from proxy.money.ledger import savings_report
from proxy.money.ledger.savings_report import DIMENSIONS, KEEP_WARM, MARKERS, TOTALS
from proxy.money.units import clean

_SETTINGS = {KEEP_WARM: "keep_warm", MARKERS: "add_markers"}


@app.command()
def savings(
    config: ConfigFile = None,
    ledger: LedgerFlag = None,
    by: Annotated[str, typer.Option(metavar="LIST", help=f"Any of {', '.join(DIMENSIONS)}, with commas.")] = "lever",
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="The first day, in UTC, such as 2026-12-01.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last day.")] = None,
    key: Only = None,
    team: Only = None,
    as_json: AsJson = False,
    csv: AsCsv = False,
) -> None:
    """Show what warm caches and added markers saved, and what more they could."""
    one_format(as_json, csv)
    given = {"by": by, "since": since, "until": until, "key": key, "team": team}
    query = {name: value for name, value in given.items() if value is not None}
    names = savings_report.grouping(query)
    ask = partial(ask_ledger, config, ledger)
    rows = ask(partial(savings_report.savings, query=query))
    if as_json:
        print_json({"rows": rows})
    elif csv:
        print_csv((*names, *TOTALS), rows)
    elif not rows:
        print("Nothing yet: no long conversation has paused, and no tool loop came without cache markers.")
    else:
        print_table((*names, *TOTALS), rows, TOTALS if names else ())
        levers = ask(partial(savings_report.savings, query=query | {"by": "lever"}))
        _advise(levers, [name for name in ask(savings_report.losing_keys) if key in (None, name)])


def _advise(levers: list[Json], losing: list[str]) -> None:
    for row in levers:
        if row["couldSaveUsd"] >= 0.01:
            print(f'{_SETTINGS[row["lever"]]} = "on" under [cache] would have saved ${row["couldSaveUsd"]:,.2f} more.')
    for name in sorted(losing):
        who = f'the key "{clean(name)}"' if name else "requests without a key"
        print(f"Keeping warm does not pay for {who} this week, so new turns are only observed.")
