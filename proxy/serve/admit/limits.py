"""Whether a key may go on: its rates before the body is read, and its budgets before each upstream request."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping
from functools import partial

from msgspec import Struct

from proxy.config.people import Override, issuer_of, settings_of
from proxy.config.schema import Config, Key
from proxy.messages.errors import Limited
from proxy.money.bills import Bill
from proxy.money.budgets import Account, Budgets, Reservation, teams_as_keys
from proxy.money.ledger.database import LedgerError
from proxy.money.ledger.ledger import Ledger
from proxy.money.ledger.reservations import TEAM_MARK, Holder, spent_by
from proxy.money.units import dollars
from proxy.observe.log import Log
from proxy.observe.metrics import Metrics
from proxy.observe.record import Record
from proxy.routing.table import Scope
from proxy.serve.admit.issuers import Issuers
from proxy.serve.admit.rates import Rates, Tally, has_rates

_SURVEY_SECONDS = 60.0
_MOST_DROPPED = 10_000
# A person's rates are shared with other replicas for this long after their last request, which outlasts any stream.
_ACTIVE_SECONDS = 3600.0
_MOST_ACTIVE = 2000
# A request that has just ended elsewhere may still count as open: replicas hear of it within two rounds through Redis.
_SECOND_LOOKS = (0.01, 0.04, 0.1, 0.2)


class Limits:
    def __init__(self, tally: Tally, worker: int, ledger: Ledger, metrics: Metrics, log: Log) -> None:
        self.metrics, self._ledger, self._log = metrics, ledger, log
        self.rates = Rates(tally, worker)
        # A restarted worker takes over its predecessor's name, which ends that one's reservations at once.
        self.budgets = Budgets(ledger, Holder(f"{tally.instance}.{worker}"), tally.workers, self._report)
        self._instance, self._worker = tally.instance, worker
        self.issuers = Issuers(log)
        self.dropped: dict[bytes, Scope] = {}  # keys that were revoked or rotated here, by digest, oldest first
        self._keys: Mapping[str, Key] = {}  # those with a secret
        self._gauged: Mapping[str, Key] = {}  # the keys with a secret and the teams that have a budget
        self._rated: dict[str, Key] = {}
        self._active: dict[str, tuple[Key, float]] = {}  # people with rates, and when each last came, oldest first
        self._state_url: str | None = None
        self._shown: dict[str, tuple[float, float]] = {}
        self._is_reconfigured = asyncio.Event()

    def configure(self, config: Config) -> None:
        keys = {name: key for name, key in config.keys.items() if not isinstance(key, Override)}
        self._note_dropped(keys)
        self._keys = keys
        self.issuers.configure(config)
        owners = keys | teams_as_keys(config.teams)
        self._gauged = {name: key for name, key in owners.items() if key.budget_usd is not None}
        for name in self._shown.keys() - self._gauged:
            self._show(name, math.nan, math.nan)  # a series that workers share cannot be removed
            del self._shown[name]
        self._state_url = config.server.state
        self._rated = {name: key for name, key in keys.items() if has_rates(key)}
        self._active = {
            name: (key, seen_at)
            for name, (_, seen_at) in self._active.items()
            if issuer_of(config, name) and (key := settings_of(config, name)) and has_rates(key)
        }
        settings = partial(settings_of, config)
        self._ledger.has_session_budget = lambda name: (settings(name) or Key()).session_budget_usd is not None
        self.budgets.configure(settings, config.teams)
        self._is_reconfigured.set()

    def admit(self, scope: Scope) -> "Ticket | None":
        """A request's ticket, or `None` if its key has no limits."""
        is_rated, has_budget = scope.name in self._rated, scope.key.has_budget
        if scope.issuer is not None and (is_rated := has_rates(scope.key)) and self._state_url:
            self._active.pop(scope.name, None)
            self._active[scope.name] = scope.key, time.monotonic()
            if len(self._active) > _MOST_ACTIVE:
                del self._active[next(iter(self._active))]
        return Ticket(self, scope.name, scope.key, is_rated, has_budget) if is_rated or has_budget else None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.budgets.run())
            group.create_task(self.issuers.run())
            if self._worker == 0:
                group.create_task(self._survey())
            if self._state_url:
                from proxy.serve.admit.shared_rates import share_rates

                group.create_task(
                    share_rates(self._state_url, self._instance, self.rates, self._shared_keys, self._note_refusal)
                )

    async def close(self) -> None:
        """Release what is held of budgets. Call it after the last request and before the ledger closes."""
        await self.budgets.close()

    def _shared_keys(self) -> Mapping[str, Key]:
        """Whose rates this worker shares. The first has the config's keys, but each alone knows which people came."""
        since = time.monotonic() - _ACTIVE_SECONDS
        people = {name: key for name, (key, seen_at) in self._active.items() if seen_at > since}
        return self._rated | people if self._worker == 0 else people

    def _note_dropped(self, keys: Mapping[str, Key]) -> None:
        for name, old in self._keys.items():
            new = keys.get(name)
            if new is None or (new.key, new.key_sha256) != (old.key, old.key_sha256):
                self.dropped[bytes.fromhex(old.digest)] = Scope(name, Key(team=old.team))
        for digest in list(self.dropped)[:-_MOST_DROPPED]:
            del self.dropped[digest]

    async def _survey(self) -> None:
        """Keep the gauges of idle budgets true. Those in use are set at each round."""
        while True:
            self._is_reconfigured.clear()
            if keys := self._gauged:
                with contextlib.suppress(LedgerError):
                    spent = await self._ledger.read(partial(spent_by, owners=keys, now=time.time()))
                    for number, (name, key) in enumerate(keys.items()):
                        if self._gauged is keys and key.budget_usd is not None:
                            self._show(name, key.budget_usd, max(key.budget_usd - dollars(spent[name]), 0))
                        if number % 100 == 99:
                            await asyncio.sleep(0)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_reconfigured.wait(), _SURVEY_SECONDS)

    def _note_refusal(self, problem: str) -> None:
        self.metrics.note_sharing("rates", is_failing=bool(problem))
        if problem:
            needs = "It needs a user with @scripting, and neither Cluster nor Sentinel"
            self._log.event(
                "warning", f"Redis refuses to share rates; using this instance's own. {needs}", problem=problem
            )
        else:
            self._log.event("info", "Rates are shared again")

    def _report(self, account: Account) -> None:
        is_gauged = account.scope.session is None and account.scope.key in self._gauged
        if is_gauged and account.usd is not None and account.ends_at > time.time():
            self._show(account.scope.key, account.usd, dollars(max(account.budget - account.spent, 0)))

    def _show(self, name: str, budget: float, remaining: float) -> None:
        if self._shown.get(name) != (budget, remaining):
            with contextlib.suppress(OSError):  # workers keep metrics in the temporary directory, which may be gone
                label = name.replace(TEAM_MARK, "team:")
                self.metrics.budget.labels(label).set(budget)
                self.metrics.budget_remaining.labels(label).set(remaining)
                self._shown[name] = budget, remaining


class Ticket(Struct, gc=False):
    """One request's claim on its key's limits. It must be settled, however the request ends."""

    _limits: Limits
    _name: str
    _key: Key
    is_rated: bool
    has_budget: bool
    place: int | None = None  # among the key's open streams
    _is_open: bool = False  # it counts against the key's rates
    _reservation: Reservation | None = None

    async def enter(self) -> None:
        """Count the request against its key's rates, or raise `Limited`."""
        for wait in (*_SECOND_LOOKS, None):
            try:
                self.place, self._is_open = self._limits.rates.enter(self._name, self._key), True
                return
            except Limited as refusal:
                if wait is None or refusal.limit != "streams":
                    raise
            await asyncio.sleep(wait)

    def end_stream(self) -> None:
        """Free the stream's place now. A client that has its answer may ask again before this is recorded."""
        if self.place is not None:
            self._limits.rates.leave(self.place)
            self.place = None

    def covers(self, record: Record, amount: int, *, may_refuse: bool) -> bool:
        """Hold `amount` for the next attempt, beside what earlier ones cost. False if that needs `reserve`."""
        budgets, reservation = self._limits.budgets, self._reservation
        if reservation is None:
            if not amount:
                return True
            reservation = self._reservation = budgets.open(self._name, self._key, record.session, record.time)
        elif reservation.amount >= record.bill.budgeted + amount or not amount:
            budgets.resize(reservation, record.bill.budgeted + amount)
            return True
        else:
            budgets.resize(reservation, record.bill.budgeted)
        if may_refuse:
            return budgets.take_spare(reservation, amount)
        budgets.extend(reservation, amount)
        return True

    async def reserve(self, amount: int) -> None:
        """Ask the ledger for `amount`, or raise `Limited`."""
        assert self._reservation is not None
        await self._limits.budgets.reserve(self._reservation, amount)

    def settle(self, bill: Bill) -> None:
        """Count the bill against the key's limits. Its row must be queued in the same step of the loop."""
        if self._is_open:
            self.end_stream()
            self._limits.rates.add_tokens(self._name, self._key, bill.tokens)
        if self._reservation is not None:
            self._limits.budgets.settle(self._reservation, bill.budgeted)
