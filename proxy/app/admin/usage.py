"""What the ledger holds, over the management API."""

from collections.abc import Callable
from typing import Any

from proxy.app.admin.call import Call, Page
from proxy.messages.errors import ApiError
from proxy.messages.wire.splice import encode
from proxy.money.ledger import reports
from proxy.money.ledger.database import Database
from proxy.money.ledger.queries import Query
from proxy.money.ledger.sessions import sessions as list_sessions
from proxy.money.ledger.sheets import as_csv, for_excel

_CSV = [
    (b"content-type", b"text/csv; charset=utf-8"),
    (b"content-disposition", b'attachment; filename="usage.csv"'),
    (b"x-content-type-options", b"nosniff"),
]


async def usage(call: Call) -> Page:
    call.refuse_repeats()
    form = call.query.pop("format", "json")
    if form == "json":
        return await _json(call, lambda db, query: {"rows": reports.usage(db, query)})
    if form not in ("csv", "excel"):
        raise ApiError(400, "format: must be json, csv or excel.")
    columns = (*reports.grouping(call.query), *reports.figures(call.query))

    def sheet(db: Database) -> bytes:
        rows = reports.usage(db, call.query)
        if form == "csv":
            return as_csv(columns, rows).encode()
        if columns[-1] != "ownCostUsd":
            return for_excel(columns, rows)
        paid = [row | {"companyCostUsd": row["costUsd"] - row["ownCostUsd"]} for row in rows]
        return for_excel((*columns[:-1], "companyCostUsd", "ownCostUsd"), paid)

    return Page(await call.read_ledger(sheet), _CSV)


async def requests(call: Call) -> Page:
    return await _json(call, reports.requests)


async def sessions(call: Call) -> Page:
    call.refuse_repeats()
    return await _json(call, list_sessions)


async def events(call: Call) -> Page:
    call.refuse_repeats()
    return await _json(call, reports.events)


async def _json(call: Call, report: Callable[[Database, Query], Any]) -> Page:
    return Page(await call.read_ledger(lambda db: encode(report(db, call.query))))
