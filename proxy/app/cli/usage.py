"""`seamline usage`."""

from typing import Annotated

import typer

from proxy.app.cli.app import ConfigFile, app
from proxy.app.cli.reports import AsCsv, AsJson, LedgerFlag, Only, ask_ledger, one_format, print_report, query_of
from proxy.money.ledger import reports


@app.command()
def usage(
    config: ConfigFile = None,
    ledger: LedgerFlag = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LIST", help=f"Any of {', '.join(reports.DIMENSIONS)} and where, with commas.", show_default="key"
        ),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="The first day or time, in UTC, such as 2026-12-01.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The last day, or the time to stop at.")] = None,
    key: Only = None,
    team: Only = None,
    provider: Only = None,
    model: Only = None,
    session: Only = None,
    agent: Only = None,
    day: Only = None,
    cause: Only = None,
    estimates: Annotated[bool, typer.Option("--estimates", help="Show how much of the cost is estimated.")] = False,
    as_json: AsJson = False,
    csv: AsCsv = False,
) -> None:
    """Show who spent what."""
    one_format(as_json, csv)
    filters = dict(zip(reports.DIMENSIONS, (key, team, provider, model, session, agent, day, cause), strict=True))
    query = query_of(by or ["key"], **filters, since=since, until=until, estimates="true" if estimates else None)
    names, figures = reports.grouping(query), reports.figures(query)
    rows = ask_ledger(config, ledger, lambda db: reports.usage(db, query))
    print_report(rows, names, figures, as_json=as_json, csv=csv, if_empty="No requests match.")
