"""`seamline savings`."""

from typing import Annotated

import typer

from proxy.app.cli.app import ConfigFile, app
from proxy.app.cli.reports import AsCsv, AsJson, LedgerFlag, Only, ask_ledger, one_format, print_report, query_of
from proxy.money.ledger import savings_report
from proxy.money.ledger.database import Database
from proxy.money.ledger.savings_report import DIMENSIONS, KEEP_WARM, MARKERS, TOTALS
from proxy.money.units import clean

_SETTINGS = {KEEP_WARM: "keep_warm", MARKERS: "add_markers"}
_NOTHING = "Nothing yet: no long conversation has paused, and no tool loop came without cache markers."


@app.command()
def savings(
    config: ConfigFile = None,
    ledger: LedgerFlag = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="LIST", help=f"Any of {', '.join(DIMENSIONS)}, with commas.", show_default="lever"),
    ] = None,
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
    query = query_of(by or ["lever"], since=since, until=until, key=key, team=team)
    names = savings_report.grouping(query)
    rows, advice = ask_ledger(config, ledger, lambda db: (savings_report.savings(db, query), _advice(db, query)))
    if_empty = _NOTHING if list(query) == ["by"] else "No savings match."
    print_report(rows, names, TOTALS, as_json=as_json, csv=csv, if_empty=if_empty)
    for line in advice if rows and not (as_json or csv) else ():
        print(line)


def _advice(db: Database, query: dict[str, str]) -> list[str]:
    lines = [
        f'{_SETTINGS[row["lever"]]} = "on" under [cache] would have saved ${row["couldSaveUsd"]:,.2f} more.'
        for row in savings_report.savings(db, query | {"by": "lever"})
        if row["couldSaveUsd"] >= 0.01
    ]
    for name in sorted(savings_report.losing_keys(db, query.get("key"))):
        who = f'the key "{clean(name)}"' if name else "requests without a key"
        lines.append(f"Keeping warm does not pay for {who} this week, so new turns are only observed.")
    return lines
