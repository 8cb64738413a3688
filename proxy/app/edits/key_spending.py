"""Each key's settings beside what it has spent, for `/api/keys` and `seamline keys`."""

import time
from collections.abc import Mapping
from typing import Any

from proxy.app.edits.keys import show_key
from proxy.config.schema import Key
from proxy.money.ledger.database import Database
from proxy.money.ledger.reservations import spent_by_keys
from proxy.money.units import dollars, period_at


def list_keys(db: Database | None, keys: Mapping[str, Key]) -> list[dict[str, Any]]:
    """`spentUsd` is for the key's present period, and `None` without a ledger to ask."""
    now = time.time()
    periods = {name: period_at(now, key.budget_period) for name, key in keys.items()}
    spent = {name: dollars(cost) for name, cost in spent_by_keys(db, keys, now).items()} if db else {}
    return [
        show_key(name, key) | {"spentUsd": spent.get(name), "resetsAt": f"{periods[name].end:%Y-%m-%dT%H:%M:%SZ}"}
        for name, key in keys.items()
    ]
