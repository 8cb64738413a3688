"""The account of cache savings, over the management API."""

from proxy.app.admin.call import Call
from proxy.messages.errors import ApiError
from proxy.messages.stream.message import Json
from proxy.money.ledger import savings_report
from proxy.money.ledger.database import Database, LedgerError


async def savings(call: Call) -> Json:
    call.refuse_repeats()

    def report(db: Database) -> Json:
        rows, losing = savings_report.savings(db, call.query), savings_report.losing_keys(db)
        return {"rows": rows, "losingKeys": sorted(key for key in losing if key == call.query.get("key", key))}

    try:
        return await call.runtime.recorder.ledger.read(report)
    except LedgerError as error:
        raise ApiError(503, f"The ledger cannot be read: {error}") from None
