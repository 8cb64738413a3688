"""Whether a key may go on: its rates before the body is read, and its budgets before each upstream request."""

import asyncio
import contextlib
import math
import time

from proxy.config.schema import Config, Key
from proxy.messages.errors import Limited
from proxy.money.budgets import Account, Budgets, Reservation
from proxy.money.ledger.reservations import Holder
from proxy.money.units import dollars
from proxy.observe.metrics import Metrics
from proxy.observe.record import Record
from proxy.observe.recorder import Recorder
from proxy.serve.admit.rates import Rates, Tally, has_rates


class Limits:
    def __init__(self, tally: Tally, worker: int, recorder: Recorder, metrics: Metrics) -> None:
        self.recorder, self.metrics = recorder, metrics
        self.rates = Rates(tally, worker)
        # A restarted worker takes over its predecessor's name, which ends that one's reservations at once.
        self.budgets = Budgets(
            recorder.ledger, recorder.flush, Holder(f"{tally.instance}.{worker}"), tally.workers, self._report
        )
        self._instance, self._worker = tally.instance, worker
        self._limited: dict[str, Key] = {}
        self._rated: dict[str, Key] = {}
        self._state_url: str | None = None
        self._shown: dict[str, tuple[float, float]] = {}

    def configure(self, config: Config) -> None:
        for name, old in self._limited.items():
            if old.budget_usd is not None and config.keys.get(name, Key()).budget_usd is None:
                self._show(name, math.nan, math.nan)  # a series that workers share cannot be removed
        self._state_url = config.server.state
        self._rated = {name: key for name, key in config.keys.items() if has_rates(key)}
        self._limited = self._rated | {name: key for name, key in config.keys.items() if key.has_budget}
        self.budgets.configure(config.keys)

    def admit(self, name: str) -> "Ticket | None":
        """Raises `Limited` past a rate. A key without limits needs no ticket."""
        key = self._limited.get(name)
        if key is None:
            return None
        try:
            return Ticket(self, name, key, self.rates.enter(name, key) if name in self._rated else None)
        except Limited as refusal:
            self.metrics.count("limited", (name, refusal.limit))
            raise

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.budgets.run())
            if self._state_url and self._worker == 0:
                from proxy.serve.admit.shared_rates import share_rates

                group.create_task(share_rates(self._state_url, self._instance, self.rates, lambda: self._rated))

    async def close(self) -> None:
        """After the last request and before the ledger closes."""
        await self.budgets.close()

    def _report(self, account: Account) -> None:
        if account.scope.session is None and account.usd is not None:
            self._show(account.scope.key, account.usd, dollars(max(account.budget - account.spent, 0)))

    def _show(self, name: str, budget: float, remaining: float) -> None:
        if self._shown.get(name) != (budget, remaining):
            with contextlib.suppress(OSError):  # workers keep metrics in the temporary directory, which may be gone
                self.metrics.budget.labels(name).set(budget)
                self.metrics.budget_remaining.labels(name).set(remaining)
                self._shown[name] = budget, remaining


class Ticket:
    """One request's claim on its key's limits. It must be settled, however the request ends."""

    __slots__ = ("_at", "_hold", "_key", "_limits", "_name", "_place")

    def __init__(self, limits: Limits, name: str, key: Key, place: int | None) -> None:
        self._limits, self._name, self._key, self._place = limits, name, key, place
        self._at = time.time()
        self._hold: Reservation | None = None

    async def reserve(
        self, provider: str, model: str, session: str, body_bytes: int, max_tokens: int, *, may_refuse: bool
    ) -> None:
        """Before each upstream request that the operator pays for. Only the first that costs anything is refused."""
        if not self._key.has_budget:
            return
        limits = self._limits
        if limits.recorder.prices.of(provider, model).is_free:
            return
        amount = max(limits.recorder.prices.ceiling(provider, model, body_bytes, max_tokens), 1)
        self._hold = self._hold or limits.budgets.open(self._name, self._key, session, self._at)
        if self._hold.amount or not may_refuse:
            limits.budgets.extend(self._hold, amount)
            return
        try:
            await limits.budgets.reserve(self._hold, amount)
        except Limited as refusal:
            limits.metrics.count("limited", (self._name, refusal.limit))
            raise

    def settle(self, record: Record) -> None:
        """In the same step of the loop in which the record goes to the recorder."""
        bill = self._limits.recorder.bill(record)
        if self._place is not None:
            self._limits.rates.leave(self._place, self._name, self._key, bill.tokens)
        if self._hold is not None:
            self._limits.budgets.settle(self._hold, bill.budgeted)
