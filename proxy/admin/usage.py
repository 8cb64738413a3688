"""What the ledger holds, over the management API."""

from typing import Any

from proxy.admin.call import Call
from proxy.ledger import reports


async def requests(call: Call) -> Any:
    call.runtime.recorder.flush()
    return await call.runtime.recorder.ledger.read(lambda database: reports.requests(database, call.query))
