"""The account of cache savings, over the management API."""

from proxy.app.admin.call import Call
from proxy.messages.stream.message import Json
from proxy.money.ledger import savings_report
from proxy.money.ledger.database import Database


async def savings(call: Call) -> Json:
    call.refuse_repeats()

    def report(db: Database) -> Json:
        losing = savings_report.losing_keys(db, call.query.get("key"))
        return {"rows": savings_report.savings(db, call.query), "losingKeys": sorted(losing)}

    return await call.read_ledger(report)
