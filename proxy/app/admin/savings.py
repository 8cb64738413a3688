"""The account of cache savings, over the management API."""

from proxy.app.admin.call import Call
from proxy.messages.stream.message import Json
from proxy.money.ledger import savings_report
from proxy.money.ledger.database import Database


async def savings(call: Call) -> Json:
    call.refuse_repeats()

    def report(db: Database) -> Json:
        rows, losing = savings_report.savings(db, call.query), savings_report.losing_keys(db)
        return {"rows": rows, "losingKeys": sorted(key for key in losing if key == call.query.get("key", key))}

    return await call.read_ledger(report)
