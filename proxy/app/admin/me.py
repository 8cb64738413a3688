"""`/api/me`: who the caller is, and for a client key its own settings and spend."""

from functools import partial
from typing import Any

from proxy.app.admin.call import Call
from proxy.app.edits.key_spending import show_own


async def me(call: Call) -> Any:
    call.refuse_query()
    table, scope = call.exchange.table, call.exchange.scope
    if call.role != "key":
        return {"role": call.role, "needsKey": bool(table.needs_key), "issuers": list(table.config.issuers)}
    issuer = {"issuer": scope.issuer} if scope.issuer else {}
    return {"role": "key", **await call.with_spend(partial(show_own, name=scope.name, key=scope.key)), **issuer}
