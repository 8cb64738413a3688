"""Each key's settings beside what it has spent, for `/api/keys` and `seamline keys`."""

import time
from collections.abc import Mapping
from typing import Any

from proxy.app.edits.keys import show_key
from proxy.config.schema import Key
from proxy.money.ledger.database import Database
from proxy.money.ledger.periods import period_at
from proxy.money.ledger.reservations import BudgetScope, Spending
from proxy.money.units import dollars


def list_keys(db: Database | None, keys: Mapping[str, Key]) -> list[dict[str, Any]]:
    """`spentUsd` is for the key's present period, and `None` without a ledger to ask."""
    now = time.time()
    periods = {name: period_at(now, key.budget_period) for name, key in keys.items()}
    scopes = [BudgetScope(name, period.first_day) for name, period in periods.items()]
    spent = {scope.key: dollars(cost) for scope, cost in Spending().read(db, scopes, now).items()} if db else {}
    return [
        show_key(name, key) | {"spentUsd": spent.get(name), "resetsAt": f"{periods[name].end:%Y-%m-%dT%H:%M:%SZ}"}
        for name, key in keys.items()
    ]
