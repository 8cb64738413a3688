"""One process's view of the budgets. `ledger/reservations.py` says how it is shared with the others."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec import Struct

from proxy.config.people import Member
from proxy.config.schema import Key, Team
from proxy.messages.errors import Limited
from proxy.money import refusals
from proxy.money.ledger.database import LedgerError
from proxy.money.ledger.ledger import Ledger
from proxy.money.ledger.reservations import LAPSE_SECONDS, TEAM_MARK, BudgetScope, Claim, Holder, ReservationRequest
from proxy.money.units import nanos, period_at

_ROUND_SECONDS = 0.5
_GAP_SECONDS = 0.01  # Rounds are this far apart, so that requests in a rush share them.
_SECOND_LOOK_SECONDS = 0.1  # time for a request that has just ended elsewhere to reach the ledger
_PATIENCE_SECONDS = 2.0  # A ledger that takes longer to answer counts as down.
_FIRST_LOOK_SECONDS = 0.25  # A budget that is new to this process, or far from spent, waits only this long.
_FAR = 20  # A budget is far from spent while it has room for this many requests of the present size.
_IDLE_SECONDS = 120.0
_MOST_IDLE = 1000
_UNLIMITED = 2**62


@dataclass(slots=True, eq=False)
class Account:
    """One budget that this process's requests are using. A budget that is idle has none, and costs nothing."""

    scope: BudgetScope
    settings: Key
    ends_at: float  # This is when its period ends.
    budget: int = _UNLIMITED  # a reload may lift a budget while requests still hold part of it
    spent: int = 0  # never more than the truth, so that nobody is told "spent" who is not
    reserved: int = 0
    spare: int = 0
    share: int = 0
    heard: Claim | None = None  # what the ledger last said
    requests: int = 0
    used_at: float = 0.0
    is_new: bool = True

    @property
    def usd(self) -> float | None:
        return self.settings.budget_usd if self.scope.session is None else self.settings.session_budget_usd

    def follow(self, settings: Key) -> None:
        self.settings, self.spare, self.share = settings, 0, 0
        self.budget = _UNLIMITED if self.usd is None else nanos(self.usd)


class Reservation(Struct, gc=False):
    """What one request holds of each budget that covers it."""

    accounts: list[Account]
    amount: int = 0
    from_spare: int = 0


@dataclass(slots=True)
class _Waiter:
    reservation: Reservation
    amount: int
    must_fit: bool = False
    is_granted: bool = False
    # This gets the round's claims, or `None` if the ledger did not answer.
    answer: asyncio.Future[dict[BudgetScope, Claim] | None] = field(default_factory=asyncio.Future)


class Budgets:
    def __init__(self, ledger: Ledger, holder: Holder, workers: int, report: Callable[[Account], None]) -> None:
        self._ledger, self._holder, self._workers, self._report = ledger, holder, workers, report
        self._accounts: dict[BudgetScope, Account] = {}
        self._current: dict[str, Account] = {}  # each key's and team's, for the present period
        self._settings_of: Callable[[str], Key | None] = lambda name: None
        self._waiters: list[_Waiter] = []
        self._wanted = asyncio.Event()
        self._has_row = False
        self._is_down = False
        self._round_began: float | None = None
        self._heard_at = 0.0

    def configure(self, settings_of: Callable[[str], Key | None], teams: Mapping[str, Team]) -> None:
        marked = teams_as_keys(teams)
        self._settings_of = lambda name: marked.get(name) or settings_of(name)
        self._current.clear()
        for account in self._accounts.values():
            if (settings := self._settings_of(account.scope.key) or Key()) != account.settings:
                account.follow(settings)
        self._wanted.set()

    def open(self, name: str, settings: Key, session: str, at: float) -> Reservation:
        """An empty reservation on each budget that covers a request. It must be settled."""
        accounts = []
        if settings.budget_usd is not None:
            accounts.append(self._for_period(name, settings, at))
        if isinstance(settings, Member):
            accounts.append(self._for_period(f"{TEAM_MARK}{settings.team}", _as_key(settings.team_budget), at))
        if settings.session_budget_usd is not None and session:
            accounts.append(self._account(BudgetScope(name, 0, session), settings, math.inf))
        for account in accounts:
            account.requests += 1
        return Reservation(accounts)

    def take_spare(self, reservation: Reservation, amount: int) -> bool:
        """Reserve `amount` if this process may do so without asking, as it may for a key far from its limit."""
        for account in reservation.accounts:
            if account.spare < amount or account.spent >= account.budget:
                return False
        self.extend(reservation, amount)
        return True

    async def reserve(self, reservation: Reservation, amount: int) -> None:
        """Reserve `amount` if any of each budget is free, or else raise `Limited`."""
        refuse_if_spent(reservation)
        began = time.monotonic()
        looks = 0
        while True:
            waiter = _Waiter(reservation, amount)
            if (claims := await self._ask(waiter)) is None:
                return await self._reserve_alone(reservation, amount)
            if waiter.is_granted:
                return None
            refuse_if_spent(reservation)
            looks += 1
            tightest = min(reservation.accounts, key=lambda account: claims[account.scope].unreserved)
            # If only spares are in the way, their holders give them back within a round.
            if (looks > 1 and claims[tightest.scope].unreserved <= 0) or time.monotonic() - began > _PATIENCE_SECONDS:
                raise _reserved(tightest)
            await asyncio.sleep(_SECOND_LOOK_SECONDS)

    async def reserve_within(self, reservation: Reservation, amount: int) -> bool:
        """Reserve `amount` only if the ledger says that all of it fits each budget. The caller limits the wait."""
        self._waiters.append(waiter := _Waiter(reservation, amount, must_fit=True))
        self._wanted.set()
        await waiter.answer
        return waiter.is_granted

    def extend(self, reservation: Reservation, amount: int) -> None:
        """Reserve `amount` whatever is left, as a turn that has begun is never cut."""
        reservation.amount += amount
        from_spare = amount
        for account in reservation.accounts:
            account.reserved += amount
            account.spare -= amount
            if account.spare < account.share // 2:
                self._wanted.set()
            if account.spare < 0:
                from_spare = 0
        reservation.from_spare += from_spare

    def resize(self, reservation: Reservation, amount: int) -> None:
        """Hold just `amount`, such as what the request's finished attempts have cost."""
        freed = reservation.amount - amount
        is_from_spare = reservation.from_spare == reservation.amount
        for account in reservation.accounts:
            account.reserved -= freed
            if is_from_spare or freed < 0:
                spare = account.spare + freed
                account.spare = spare if spare < account.share else account.share
            if not is_from_spare or freed < 0 or account.spare < account.share // 2:
                self._wanted.set()
        reservation.amount, reservation.from_spare = amount, amount if is_from_spare and freed >= 0 else 0

    def settle(self, reservation: Reservation, cost: int) -> None:
        """Release the reservation and add the cost.

        Queue the row in the same step, or other workers would see this money as free.
        """
        self.resize(reservation, cost)
        now = time.monotonic()
        for account in reservation.accounts:
            account.requests -= 1
            account.used_at = now
            account.reserved -= cost
            account.spent += cost

    async def run(self) -> None:
        while True:
            self._wanted.clear()
            self._drop_idle()
            if self._accounts or self._has_row:
                await self._round()
            await asyncio.sleep(_GAP_SECONDS)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_SECONDS if self._accounts or self._has_row else None):
                    await self._wanted.wait()

    async def close(self) -> None:
        if self._has_row:
            with contextlib.suppress(LedgerError, TimeoutError):  # A row that cannot be released lapses by itself.
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._ledger.write(self._holder.release)

    async def _ask(self, waiter: _Waiter) -> dict[BudgetScope, Claim] | None:
        accounts, now = waiter.reservation.accounts, time.monotonic()
        # Each process may pass a budget by one request, so a budget's first need not wait long to be sure.
        is_safe = all(a.is_new or (a.heard and self._left_alone(a) > _FAR * waiter.amount) for a in accounts)
        patience = (_FIRST_LOOK_SECONDS if is_safe else _PATIENCE_SECONDS) - (now - (self._round_began or now))
        for account in accounts:
            account.is_new = False
        self._wanted.set()
        if self._is_down or patience <= 0:
            return None
        self._waiters.append(waiter)
        try:
            # `asyncio.timeout` is not used, since it could cancel this task after the round has granted its request.
            await asyncio.wait([waiter.answer], timeout=patience)
            return waiter.answer.result() if waiter.answer.done() else None
        finally:
            waiter.answer.cancel()

    async def _reserve_alone(self, reservation: Reservation, amount: int) -> None:
        """Reserve while the ledger takes no writes. It may still be readable, so a new account reads it once."""
        if unheard := {account.scope: self._claim(account) for account in reservation.accounts if not account.heard}:
            with contextlib.suppress(LedgerError, TimeoutError):
                async with asyncio.timeout(_FIRST_LOOK_SECONDS if self._is_down else _PATIENCE_SECONDS / 2):
                    claims = await self._ledger.peek(lambda db: self._holder.look(db, unheard, time.time()))
                self._heard_at = time.monotonic()
                for scope, claim in claims.items():
                    if not (account := self._accounts[scope]).heard:
                        account.heard, account.spent = claim, account.spent + claim.spent
        refuse_if_spent(reservation)
        for account in reservation.accounts:
            if self._left_alone(account) <= 0:
                raise _reserved(account)
        self.extend(reservation, amount)

    def _left_alone(self, account: Account) -> int:
        """What this process may still take while it cannot ask: the rest of its equal part of what was last free."""
        heard = account.heard or Claim(account.budget, 0, 0, 1)
        # What others had reserved counts until it would have lapsed.
        elsewhere = heard.reserved_elsewhere if time.monotonic() - self._heard_at < LAPSE_SECONDS else 0
        sharers = max(self._workers, 1 + len(heard.spare_elsewhere))
        part = -((heard.spent + elsewhere - account.budget) // sharers)
        return part - (account.spent - heard.spent) - account.reserved

    async def _round(self) -> None:
        waiters, self._waiters = [waiter for waiter in self._waiters if not waiter.answer.done()], []
        asks = [
            ReservationRequest(tuple(a.scope for a in w.reservation.accounts), w.amount, w.must_fit) for w in waiters
        ]
        accounts = list(self._accounts.values())
        for account in accounts:
            account.spare = max(account.spare, 0)
        before = {account.scope: self._claim(account) for account in accounts}
        self._round_began, self._has_row = time.monotonic(), True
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
        """Take in a round's result. Requests drew on the spare meanwhile, so only the change in it is applied."""
        account.spent = max(account.spent, claim.spent)
        account.heard, account.is_new, share = claim, False, claim.share
        if claim.budget == account.budget:
            account.share, account.spare = share, min(account.spare + claim.spare - spare_before, share)
        if claim.spare > 1.25 * share:
            self._wanted.set()
        self._report(account)

    def _answer(
        self, waiters: Sequence[_Waiter], granted: Sequence[bool], claims: dict[BudgetScope, Claim] | None
    ) -> None:
        for waiter, is_granted in zip(waiters, granted, strict=True):
            if waiter.answer.done():
                self._wanted.set()
                continue
            if is_granted:
                waiter.is_granted = True
                waiter.reservation.amount += waiter.amount
                for account in waiter.reservation.accounts:
                    account.reserved += waiter.amount
            waiter.answer.set_result(claims)

    def _for_period(self, name: str, settings: Key, at: float) -> Account:
        account = self._current.get(name)
        if account is None or at >= account.ends_at:
            period = period_at(at, settings.budget_period)
            scope = BudgetScope(name, period.first_day)
            account = self._current[name] = self._account(scope, settings, period.end.timestamp())
        return account

    def _account(self, scope: BudgetScope, settings: Key, ends_at: float) -> Account:
        if (account := self._accounts.get(scope)) is None:
            account = self._accounts[scope] = Account(scope, settings, ends_at)
            account.follow(self._settings_of(scope.key) or settings)  # A reload may have changed them since.
        account.ends_at = ends_at
        return account

    def _drop_idle(self) -> None:
        """Forget idle accounts, unless the ledger is down: then they alone know what was spent since."""
        stale = time.monotonic() - _IDLE_SECONDS
        idle = sorted((a for a in self._accounts.values() if not a.requests), key=attrgetter("used_at"), reverse=True)
        for number, account in enumerate(() if self._is_down else idle):
            if number >= _MOST_IDLE or account.used_at < stale or account.usd is None:
                del self._accounts[account.scope]
                if self._current.get(account.scope.key) is account:
                    del self._current[account.scope.key]


def teams_as_keys(teams: Mapping[str, Team]) -> dict[str, Key]:
    """Each team's budget as a key's, under the name that its `BudgetScope` has."""
    return {TEAM_MARK + name: _as_key(team) for name, team in teams.items()}


def _as_key(team: Team) -> Key:
    return Key(budget_usd=team.budget_usd, budget_period=team.budget_period)


def refuse_if_spent(reservation: Reservation) -> None:
    for account in reservation.accounts:
        if account.usd is not None and account.spent >= account.budget:
            if account.scope.session is not None:
                raise refusals.session_spent(account.scope.key, account.usd)
            now, period = time.time(), account.settings.budget_period
            raise refusals.budget_spent(_owner(account), account.usd, period, period_at(now, period).end, now)


def _owner(account: Account) -> str:
    team = account.scope.team
    return f'key "{account.scope.key}"' if team is None else f'team "{team}"'


def _reserved(account: Account) -> Limited:
    return refusals.budget_reserved(_owner(account), account.usd or 0, is_session=account.scope.session is not None)
