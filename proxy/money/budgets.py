"""One process's view of the budgets. `ledger/reservations.py` says how it is shared with the others."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from proxy.config.schema import Key
from proxy.messages.errors import Limited
from proxy.money import refusals
from proxy.money.ledger.database import LedgerError
from proxy.money.ledger.ledger import Ledger
from proxy.money.ledger.periods import period_at
from proxy.money.ledger.reservations import LAPSE_SECONDS, BudgetScope, Claim, Holder, ReservationRequest
from proxy.money.ledger.rows import clean
from proxy.money.units import nanos

_ROUND_SECONDS = 0.5
_GAP_SECONDS = 0.01  # between rounds, so that a rush shares them
_SECOND_LOOK_SECONDS = 0.1  # time for a request that has just ended elsewhere to reach the ledger
_PATIENCE_SECONDS = 2.0  # after which the ledger counts as down
_FIRST_LOOK_SECONDS = 0.25  # the same, for a budget's first request in this process
_IDLE_SECONDS = 600.0
_MOST_IDLE = 1000
_UNLIMITED = 2**62


@dataclass(slots=True, eq=False)
class Account:
    scope: BudgetScope
    settings: Key
    spent: int = 0  # never more than the truth, so that nobody is told "spent" who is not
    reserved: int = 0
    reserved_elsewhere: int = 0
    spare: int = 0
    share: int = 0
    tickets: int = 0
    used_at: float = 0.0
    is_new: bool = True

    @property
    def usd(self) -> float | None:
        return self.settings.budget_usd if self.scope.session is None else self.settings.session_budget_usd

    @property
    def budget(self) -> int:
        """A reload may lift a budget while requests still hold part of it."""
        return _UNLIMITED if self.usd is None else nanos(self.usd)


@dataclass(slots=True)
class Reservation:
    """What one request has reserved."""

    accounts: list[Account]
    amount: int = 0
    from_spare: int = 0


@dataclass(slots=True)
class _Waiter:
    hold: Reservation
    amount: int
    # The round's claims once it has answered; `None` if the ledger did not.
    answer: asyncio.Future[dict[BudgetScope, Claim] | None] = field(default_factory=asyncio.Future)


class Budgets:
    def __init__(
        self, ledger: Ledger, flush: Callable[[], None], holder: Holder, workers: int, report: Callable[[Account], None]
    ) -> None:
        self._flush = flush
        self._ledger, self._holder, self._workers, self._report = ledger, holder, workers, report
        self._keys: Mapping[str, Key] = {}
        self._accounts: dict[BudgetScope, Account] = {}
        self._waiters: list[_Waiter] = []
        self._wanted = asyncio.Event()
        self._has_row = False
        self._is_down = False
        self._round_began: float | None = None
        self._heard_at = 0.0

    def configure(self, keys: Mapping[str, Key]) -> None:
        self._keys = keys
        for account in self._accounts.values():
            if (settings := keys.get(account.scope.key)) and settings != account.settings:
                account.settings, account.spare, account.share = settings, 0, 0
        self._wanted.set()

    def open(self, name: str, settings: Key, session: str, at: float) -> Reservation:
        """An empty hold on each budget that covers a request. It must be settled."""
        settings = self._keys.get(name, settings)
        scopes = []
        if settings.budget_usd is not None:
            scopes.append(BudgetScope(name, period_at(at, settings.budget_period).first_day))
        if settings.session_budget_usd is not None and session:
            scopes.append(BudgetScope(name, 0, clean(session)))
        hold = Reservation([self._account(scope, settings) for scope in scopes])
        for account in hold.accounts:
            account.tickets += 1
        return hold

    async def reserve(self, hold: Reservation, amount: int) -> None:
        """Reserve `amount` if any of each budget is free, or else raise `Limited`."""
        _refuse_if_spent(hold)
        if all(account.spare >= amount for account in hold.accounts):
            self.extend(hold, amount)
            return
        began = time.monotonic()
        looks = 0
        while (claims := await self._ask(hold, amount)) is not None:
            if hold.amount:
                return
            _refuse_if_spent(hold)
            looks += 1
            tightest = min(hold.accounts, key=lambda account: claims[account.scope].unreserved)
            # If only spares are in the way, their holders give them back within a round.
            if (looks > 1 and claims[tightest.scope].unreserved <= 0) or time.monotonic() - began > _PATIENCE_SECONDS:
                raise _reserved(tightest)
            await asyncio.sleep(_SECOND_LOOK_SECONDS)
        self._reserve_alone(hold, amount)

    def extend(self, hold: Reservation, amount: int) -> None:
        """Reserve `amount` whatever is left, as a turn that has begun is never cut."""
        hold.amount += amount
        if all(account.spare >= amount for account in hold.accounts):
            hold.from_spare += amount
        for account in hold.accounts:
            account.reserved += amount
            account.spare -= amount
            if account.spare < account.share // 2:
                self._wanted.set()

    def settle(self, hold: Reservation, cost: int) -> None:
        """The request's row must be with the recorder before the next round, which no longer holds anything for it."""
        for account in hold.accounts:
            account.tickets -= 1
            account.used_at = time.monotonic()
            account.reserved -= hold.amount
            account.spent += cost
            if hold.from_spare == hold.amount or cost > hold.amount:
                account.spare = min(account.spare + hold.amount - cost, account.share)
            if hold.from_spare < max(hold.amount, cost) or account.spare < account.share // 2:
                self._wanted.set()

    async def run(self) -> None:
        while True:
            self._wanted.clear()
            self._tidy()
            if self._accounts or self._has_row:
                await self._round()
            await asyncio.sleep(_GAP_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_SECONDS if self._accounts or self._has_row else None):
                    await self._wanted.wait()

    async def close(self) -> None:
        if self._has_row:
            self._flush()
            with contextlib.suppress(LedgerError, TimeoutError):  # then the row lapses
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._ledger.write(self._holder.release)

    async def _ask(self, hold: Reservation, amount: int) -> dict[BudgetScope, Claim] | None:
        patience = _PATIENCE_SECONDS - (time.monotonic() - self._round_began if self._round_began else 0)
        # Each process may pass a budget by one request, so this one need not wait long to be sure.
        if all(account.is_new or account.spare >= amount for account in hold.accounts):
            patience = min(patience, _FIRST_LOOK_SECONDS)
        for account in hold.accounts:
            account.is_new = False
        if self._is_down or patience <= 0:
            return None
        waiter = _Waiter(hold, amount)
        self._waiters.append(waiter)
        self._wanted.set()
        try:
            # Not `timeout`, which could cancel this task after the round has granted its ask.
            await asyncio.wait([waiter.answer], timeout=patience)
            return waiter.answer.result() if waiter.answer.done() else None
        finally:
            waiter.answer.cancel()

    def _reserve_alone(self, hold: Reservation, amount: int) -> None:
        """Without the ledger, go by what this process knows. What others had reserved counts until it would lapse."""
        _refuse_if_spent(hold)
        is_recent = time.monotonic() - self._heard_at < LAPSE_SECONDS
        for account in hold.accounts:
            if account.spent + account.reserved + (account.reserved_elsewhere if is_recent else 0) >= account.budget:
                raise _reserved(account)
        self.extend(hold, amount)

    async def _round(self) -> None:
        waiters, self._waiters = [waiter for waiter in self._waiters if not waiter.answer.done()], []
        asks = [
            ReservationRequest(tuple(account.scope for account in waiter.hold.accounts), waiter.amount)
            for waiter in waiters
        ]
        accounts = list(self._accounts.values())
        for account in accounts:
            account.spare = max(account.spare, 0)
        before = {account.scope: self._claim(account) for account in accounts}
        self._round_began, self._has_row = time.monotonic(), True
        self._flush()
        try:
            claims, granted = await self._ledger.write(lambda db: self._holder.reconcile(db, before, asks, time.time()))
        except LedgerError:
            self._is_down = True
            self._answer(waiters, [False] * len(waiters), None)
            return
        finally:
            self._round_began = None
        self._is_down, self._has_row, self._heard_at = False, bool(claims), time.monotonic()
        for account in accounts:
            self._adopt(account, claims[account.scope], before[account.scope].spare)
        self._answer(waiters, granted, claims)

    def _claim(self, account: Account) -> Claim:
        # A session mostly keeps to one connection, and so to one worker.
        sharers = self._workers if account.scope.session is None else 1
        return Claim(account.budget, account.reserved, account.spare, sharers)

    def _adopt(self, account: Account, claim: Claim, spare_before: int) -> None:
        """Requests went on drawing from the spare during the round, so only its growth is taken over."""
        account.spent = max(account.spent, claim.spent)
        account.reserved_elsewhere, account.is_new = claim.reserved_elsewhere, False
        if claim.budget == account.budget:
            account.share = claim.share
            account.spare = min(account.spare + claim.spare - spare_before, claim.share)
        if claim.spare > 1.25 * claim.share:
            self._wanted.set()
        if account.scope.key in self._keys:
            self._report(account)

    def _answer(
        self, waiters: Sequence[_Waiter], granted: Sequence[bool], claims: dict[BudgetScope, Claim] | None
    ) -> None:
        for waiter, is_granted in zip(waiters, granted, strict=True):
            if waiter.answer.done():
                self._wanted.set()
                continue
            if is_granted:
                waiter.hold.amount += waiter.amount
                for account in waiter.hold.accounts:
                    account.reserved += waiter.amount
            waiter.answer.set_result(claims)

    def _account(self, scope: BudgetScope, settings: Key) -> Account:
        return self._accounts.get(scope) or self._accounts.setdefault(scope, Account(scope, settings))

    def _tidy(self) -> None:
        """Keep an account for each key's present period, and for the sessions that were here last."""
        now, stale = time.time(), time.monotonic() - _IDLE_SECONDS
        days = {length: period_at(now, length).first_day for length in ("day", "week", "month")}
        budgeted = {name: key for name, key in self._keys.items() if key.budget_usd is not None}
        kept = {self._account(BudgetScope(name, days[key.budget_period]), key) for name, key in budgeted.items()}
        sessions = [a for a in self._accounts.values() if a.scope.session and a.usd is not None and a.used_at > stale]
        kept.update(sorted(sessions, key=lambda account: account.used_at)[-_MOST_IDLE:])
        self._accounts = {scope: a for scope, a in self._accounts.items() if a.tickets or a in kept}


def _refuse_if_spent(hold: Reservation) -> None:
    for account in hold.accounts:
        if account.usd is not None and account.spent >= account.budget:
            if account.scope.session is not None:
                raise refusals.session_spent(account.scope.key, account.usd)
            now, period = time.time(), account.settings.budget_period
            raise refusals.budget_spent(account.scope.key, account.usd, period, period_at(now, period).end, now)


def _reserved(account: Account) -> Limited:
    return refusals.budget_reserved(account.scope.key, account.usd or 0, is_session=account.scope.session is not None)
