"""Keeps idle conversations' cache entries warm, by sending each one's last request again before its entry runs out."""

import asyncio
import contextlib
import math
import time
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from proxy.config.schema import MB, Config
from proxy.messages.errors import ApiError
from proxy.messages.estimate import Demand
from proxy.messages.stream.joiner import Joiner
from proxy.messages.stream.pairing import UNCHECKED
from proxy.messages.wire.headers import Caller
from proxy.money.cache import warmth
from proxy.money.cache.warmth import Note
from proxy.money.ledger import savings
from proxy.money.ledger.database import LedgerError
from proxy.money.ledger.savings_report import losing_keys
from proxy.money.units import dollars, micros, new_id
from proxy.observe.record import Record
from proxy.routing.providers.base import MESSAGES, Outbound
from proxy.routing.table import Scope, Target
from proxy.serve.admit.capacity import Capacity, Lease
from proxy.serve.context import Context
from proxy.serve.relay.client import ClientStream
from proxy.serve.relay.home import Home
from proxy.serve.relay.leg import Leg
from proxy.serve.relay.send import conclude, send

if TYPE_CHECKING:
    from proxy.serve.runtime import Runtime

_LOOK_SECONDS = 0.1  # Renewals that fall due within this time share one question to the ledger.
_ACCOUNT_SECONDS = 2.0
_LEDGER_WAIT_SECONDS = 5.0
_LONGEST_RENEWAL_SECONDS = 120.0
_TRAVEL_SECONDS = 0.1  # a renewal with less time left might arrive too late, and pay a whole write
_FIRST_LEGS = ("request", "heal")
_MOST_WRITTEN = 0.05
_HELD_BYTES = 4096  # what a held request takes besides its body and headers


class _Held(Struct, gc=False):
    """A conversation's last turn. Its times are the wall clock's, which goes on while a laptop sleeps."""

    name: str
    turn: Record  # This copy has only the fields that say whose turn it was.
    caller: Caller
    target: Target
    request: Outbound
    room: Lease
    lifetime: float
    home: Home | None  # It has one if its route has a queue.
    due_at: float = math.inf  # This is finite only while it waits for its next renewal.
    runs_out_at: float = 0.0
    renewals_left: int = 0
    renewal_cost: int = 0
    cost_in_tokens: int = 0  # A renewal that is cut off before its usage is billed as this much uncached input.
    is_sending: bool = False


class Renewer:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.held: dict[str, _Held] = {}
        self.room = Capacity()
        self.losing: frozenset[str] = frozenset()  # the keys whose new turns are only observed
        self.is_on = False  # This is true if any key or issuer has `keep_warm` on.
        self._is_wanted = asyncio.Event()
        self._sending: set[asyncio.Task[None]] = set()

    def configure(self, config: Config) -> None:
        self.room.limit = config.cache.warm_mb * MB * 4 // 5  # A capacity allows a quarter more than its limit.
        callers = (*config.keys.values(), *config.issuers.values())
        self.is_on = "on" in (config.cache.keep_warm, *(caller.keep_warm for caller in callers))
        if self.is_on:
            self._is_wanted.set()
        else:
            self._is_wanted.clear()
        for held in list(self.held.values()):
            if self._rights_of(held) is None or self.room.used > config.cache.warm_mb * MB:
                self._drop(held)

    def begin(self, context: Context, target: Target, request: Outbound | None, size: int) -> None:
        """A turn is about to go upstream, which ends its conversation's pause. `request` would renew it."""
        record, note = context.record, context.record.note
        name = _name_of(record)
        if (earlier := self.held.get(name)) is not None:
            if earlier.turn.time > record.time:
                return
            self._drop(earlier)
        if request is None or note is None:
            return
        size += sum(len(piece) for piece in request.body if isinstance(piece, bytes))
        room = Lease(self.room, record.owner)
        if room.resize(size + _HELD_BYTES + 3 * sum(map(len, context.caller.named.values()))):
            turn = Record(record.id, MESSAGES, 0, record.time, "POST", record.owner, record.session, record.agent)
            turn.key, turn.team, turn.model, turn.lane = record.key, record.team, record.model, record.lane
            home = context.place.home if context.place else None
            self.held[name] = _Held(name, turn, context.caller, target, request, room, note.lifetime, home)

    def end(self, record: Record, note: Note) -> None:
        """The turn is over, and its usage tells whether its entry is worth renewing."""
        for attempt in record.attempts:
            if attempt.purpose in _FIRST_LEGS:
                note.delay = attempt.at_ms / 1000
        note.seconds = time.monotonic() - record.started - note.delay
        held = self.held.get(_name_of(record)) if self.held else None
        if held is None or held.turn.id != record.id:
            return
        if (use := record.bill.cache) is not None:
            held.renewals_left, held.renewal_cost, _ = warmth.outlook(note, use)
        if use is not None and held.renewals_left:
            held.cost_in_tokens = held.renewal_cost * 1000 // use.price.input if use.price.input else 0
            self._wait(held, record.time + note.delay)
        else:
            self._drop(held)

    async def run(self) -> None:
        while await self._is_wanted.wait():
            await self.renew_due()
            await asyncio.sleep(_LOOK_SECONDS)

    async def watch_account(self) -> None:
        while await self._is_wanted.wait():
            with contextlib.suppress(LedgerError):
                self.losing = await self._runtime.recorder.ledger.peek(losing_keys)
            await asyncio.sleep(_ACCOUNT_SECONDS)

    async def renew_due(self) -> None:
        """Start the renewals that are due, if the ledger agrees."""
        runtime, now = self._runtime, self._runtime.clock()
        if not (due := [held for held in self.held.values() if held.due_at <= now]):
            return
        for held in due:
            held.due_at = math.inf
        try:
            await runtime.catch_up()
            # This takes the write lock, since a ledger that can only be read could not record the cost.
            async with asyncio.timeout(_LEDGER_WAIT_SECONDS):
                last = await runtime.recorder.ledger.write(partial(savings.last_turns, names=[h.name for h in due]))
            for held in due:
                if last.get(held.name, 0) <= micros(held.turn.time):
                    self._start(held)
        except (LedgerError, TimeoutError):
            pass
        finally:
            for held in due:
                if not held.is_sending:
                    self._drop(held)

    def close(self) -> None:
        for task in self._sending:
            task.cancel()

    def _start(self, held: _Held) -> None:
        def finish(task: asyncio.Task[None]) -> None:
            self._sending.discard(task)
            held.is_sending = False
            if held.due_at == math.inf or self.held.get(held.name) is not held:
                self._drop(held)
            if not task.cancelled() and (error := task.exception()):
                self._runtime.recorder.fault("other", error)

        held.is_sending = True
        self._sending.add(task := asyncio.create_task(self._renew(held)))
        task.add_done_callback(finish)

    async def _renew(self, held: _Held) -> None:
        if (rights := self._rights_of(held)) is None:
            return
        budgets, scope, turn, now = self._runtime.limits.budgets, rights[0], held.turn, self._runtime.clock()
        record = Record(new_id(now), MESSAGES, time.monotonic(), now, "POST", turn.owner, turn.session, turn.agent)
        reservation = budgets.open(scope.name, scope.key, turn.session, now)
        try:
            if reservation.accounts:
                async with asyncio.timeout(_LEDGER_WAIT_SECONDS):
                    if not await budgets.reserve_within(reservation, held.renewal_cost or 1):
                        return
            await self._send_if_wanted(held, record)
        except TimeoutError:
            record.outcome = "timeout"
        except ApiError as error:
            record.outcome, record.error = "rejected", error.message
        finally:
            budgets.settle(reservation, record.bill.budgeted)
            if record.attempts:
                record.status = record.attempts[-1].status
                self._runtime.recorder.finish(record, has_budget=bool(reservation.accounts))
                self._runtime.metrics.count("renewals", (_outcome(record),))
                self._runtime.metrics.count("renewal_cost_usd", (), dollars(record.bill.cost))
        outcome = _outcome(record)
        if held.home is not None and outcome != "failed" and self.held.get(held.name) is held:
            held.home.note_answer(record, held.target)
        held.renewals_left -= 1
        if outcome == "read" and held.renewals_left:
            self._wait(held, now)

    async def _send_if_wanted(self, held: _Held, record: Record) -> None:
        """While the ledger was asked, a turn may have begun, the config may have changed, or time run out."""
        runtime, rights, turn = self._runtime, self._rights_of(held), held.turn
        is_late = runtime.clock() > held.runs_out_at - _TRAVEL_SECONDS
        if rights is None or is_late or self.held.get(held.name) is not held:
            return
        scope, target = rights
        record.key, record.team, record.model, record.lane = turn.key, scope.key.team or "", turn.model, turn.lane
        record.provider, record.max_tokens, record.is_renewal = target.provider.name, 0, True
        record.key_label, record.note = scope.label, Note(held.lifetime, renews=micros(turn.time))
        # The context has no ticket, so the renewal uses none of the key's rates.
        async with asyncio.timeout(min(runtime.table.server.upstream_timeout_seconds, _LONGEST_RENEWAL_SECONDS)):
            await _send(Context(runtime, held.caller, scope, record), target, held)

    def _wait(self, held: _Held, since: float) -> None:
        held.due_at, held.runs_out_at = since + warmth.interval(held.lifetime), since + held.lifetime

    def _drop(self, held: _Held) -> None:
        if self.held.get(held.name) is held:
            del self.held[held.name]
        if not held.is_sending:
            held.room.resize(0)

    def _rights_of(self, held: _Held) -> tuple[Scope, Target] | None:
        """Return the turn's key and target under the config in force, or `None` if it may no longer be renewed."""
        table = self._runtime.table
        scope = table.scope_named(held.turn.key, held.turn.team)
        provider = table.providers.get(held.target.provider.name)
        if scope is None or provider is None or self._runtime.is_leaving or not provider.capabilities.renew:
            return None
        target = replace(held.target, provider=provider)
        if _cache_of(target) != _cache_of(held.target):
            return None
        is_own = provider.is_default and scope.key.own_credential and provider.takes_own_credentials
        is_on = (scope.key.keep_warm or table.config.cache.keep_warm) == "on"
        return (scope, target) if is_on and scope.allows(target) and not is_own else None


def _name_of(record: Record) -> str:
    return savings.conversation_name(record.key, record.session, record.agent)


def _cache_of(target: Target) -> tuple[int, str, float | None]:
    """If an edit changes any of this, the next turn would not read the entry, or the timing would be wrong."""
    provider = target.provider
    return provider.account, provider.model_id(target.model), provider.cache_rules.lifetime


async def _send(context: Context, target: Target, held: _Held) -> None:
    listener, joiner = ClientStream(None, context.table.largest_answer), Joiner(context.table.largest_event)
    joiner.begin_leg(target.provider.name, UNCHECKED, may_pause=False)
    leg = Leg(context, target, listener, held.request.decoder, joiner, delays_commit=True)
    try:
        result = await send(
            leg, replace(held.request), "renewal", on_own_credential=False, demand=Demand(held.cost_in_tokens, 0)
        )
    finally:
        context.hold_answer(0)
    conclude(context, listener, result)
    # The recorder needs the body in order to remove from the error whatever that quotes of the prompt.
    if context.record.upstream_error:
        context.record.refused_body = b"".join(held.request.body)


def _outcome(record: Record) -> str:
    if record.outcome != "ok" or (use := record.bill.cache) is None or not use.first.cache_read + use.first.cache_write:
        return "failed"
    return "wrote" if use.first.cache_write > _MOST_WRITTEN * use.first.prompt else "read"
