"""One turn's dealings with one target: planning each attempt, sending it, and healing what is refused."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from proxy.messages.errors import read_error
from proxy.messages.estimate import demand_of
from proxy.messages.reasons import ADVISOR_FORWARDED, SEARCH_EXPANDED, SEARCH_INJECTED
from proxy.messages.repairs import healing
from proxy.messages.stream.joiner import Joiner
from proxy.messages.stream.message import Json
from proxy.messages.wire.headers import JSON
from proxy.money.cache.fingerprint import fingerprint
from proxy.routing.policy.advisor import Ruling
from proxy.routing.policy.plan import Plan, plan_attempt, sending
from proxy.routing.policy.renewal import renewal_of
from proxy.routing.providers.base import Outbound
from proxy.routing.state.recall import Recall
from proxy.routing.table import Target
from proxy.serve.admit.keys import CREDENTIAL_REPLACED
from proxy.serve.exchange import Exchange
from proxy.serve.relay.client import ClientStream, State
from proxy.serve.relay.leg import Leg
from proxy.serve.relay.results import COMPLETED, Broken, Refused, Result
from proxy.serve.relay.send import send
from proxy.serve.turn.noting import note_markers, note_plan
from proxy.serve.turn.reading import remember
from proxy.serve.turn.retention import Need, Retention

_MOST_HEALS = 2
_SEARCH_ACTIONS = {SEARCH_INJECTED: "injected", SEARCH_EXPANDED: "expanded"}
# Past either, mending or translating a request could take the loop for more than a few milliseconds.
_MANY_BLOCKS, _LARGE_BODY = 2000, 1024 * 1024
# These are a plan's kind of body, Advisor ruling, reason codes, repairs and deferred tokens.
# They are copied out because keeping the plan would keep the body in memory.
_Decided = tuple[str, Ruling | None, list[str], dict[str, int], int]
_Value = TypeVar("_Value")


class Visit:
    __slots__ = (
        "_client",
        "_decided",
        "_delays_commit",
        "_demand",
        "_exchange",
        "_fingerprint",
        "_heals",
        "_is_accepted",
        "_is_large",
        "_is_own",
        "_lesson_key",
        "_lessons",
        "_recall",
        "_refusals",
        "_retention",
        "_wants_pause",
        "allowance",
        "joiner",
        "leg",
        "target",
    )  # fmt: skip

    def __init__(
        self,
        exchange: Exchange,
        client: ClientStream,
        retention: Retention,
        recall: Recall,
        target: Target,
        delays_commit: bool,
        is_own: bool,
    ) -> None:
        """With `delays_commit`, the response waits for its first content, so that an early error can still fail over.

        `is_own` says that the request runs on the caller's credential.
        """
        self._exchange, self._client, self._retention, self._recall = exchange, client, retention, recall
        self.target, self._delays_commit, self._is_own = target, delays_commit, is_own
        outline = retention.ask.outline
        size = len(outline.body)
        self._is_large = size > _LARGE_BODY or (size > _MANY_BLOCKS and outline.size > _MANY_BLOCKS)
        self._lessons = recall.lessons(target, outline)
        self._lesson_key = ""
        self._heals: list[str] = []
        self._refusals: list[Refused] = []
        self._is_accepted = self._wants_pause = False
        self.joiner = Joiner(exchange.table.largest_event)
        self.leg: Leg | None = None
        self._decided: _Decided | None = None  # by the latest plan for the first leg

    async def send(self, so_far: Json | None = None) -> Result:
        """Send the first leg, or a later one if `so_far` gives the message that the client has had."""
        exchange, record = self._exchange, self._exchange.record
        ask = self._retention.ask
        plan = await self.work(partial(self._make_plan, so_far)) if self._is_large else self._make_plan(so_far)
        request = self._adopt(plan, is_first=so_far is None)
        if request.answer is not None:
            self._client.send(200, JSON, request.answer)
            return COMPLETED
        leg = self.leg = Leg(
            exchange,
            self.target,
            self._client,
            request.decoder,
            None if ask.counts_tokens else self.joiner,
            delays_commit=self._delays_commit or so_far is not None,
            streams=ask.outline.envelope.stream,
        )
        del ask, plan  # This frame lasts as long as the stream, and must not keep the body.
        if record.overhead is None:
            record.overhead = time.monotonic() - record.read_at
        purpose = "continuation" if so_far is not None else "heal" if self._heals else "request"
        purpose = "advisor" if self._client.reply is None else purpose
        try:
            return await send(leg, request, purpose, on_own_credential=self._is_own, demand=self._demand)
        finally:
            self._is_accepted |= leg.is_committed or (leg.status == 200 and self._recall.counts_tokens)

    async def heals(self, refused: Refused) -> bool:
        """Whether the refusal taught something with which to send again."""
        plan = self._retention.plan
        if plan is None or self._client.state is not State.WAITING or refused.is_out_of_money:
            return False
        self._refusals.append(refused)
        error, is_repeat = read_error(refused.body), self._is_repeat(refused)
        refusal = healing.Refusal(refused.status, error.message, error.code or "", plan.draft, self._lessons)
        # Undoing the proxy's own injection is no repair, so it happens even when repairs are off.
        heals = self.target.provider.heals if self._exchange.table.server.repair == "on" else ()
        injected, marked = plan.injected and not is_repeat, plan.is_marked and not is_repeat
        learned = await self.work(partial(healing.diagnose, refusal, heals, injected=injected, marked=marked))
        if not learned:
            return False
        self._lesson_key = self._recall.lesson_key(self.target, plan.draft.outline)
        if len(self._refusals) > _MOST_HEALS:
            if not is_repeat and {*learned, *self._heals}.isdisjoint(healing.OWN_EDITS):
                # Each heal got further, so the client's own retry can start from here.
                self._recall.remember(self._lesson_key, {**self._lessons, **learned})
            return False
        self._lessons = {**self._lessons, **learned}
        self._heals += [cause for cause in learned if cause not in self._heals]
        return True

    def verdict(self, failure: Refused | Broken) -> Refused | Broken:
        """The failure to report for this target. If a heal changed nothing, that is its first error."""
        if isinstance(failure, Refused) and self._is_repeat(failure):
            failure = self._refusals[0]
        if self._decided is not None and self._client.state is State.WAITING:
            self._announce(self._reasons(accepted=False))
        failure.reasons = self._client.reasons
        return failure

    def stop_pausing(self) -> bool:
        """Have a pause relayed after all. False if one is being continued already."""
        if self.joiner.is_held or self.leg is None or not self.leg.is_committed:
            return False
        self.joiner.may_pause = False
        return True

    def close(self) -> None:
        """Record what happened at this target. This runs once, however many requests it took."""
        record, joiner = self._exchange.record, self.joiner
        self.leg = None
        if self._is_accepted:
            self._recall.served_by(self.target)
            if self._heals:
                self._recall.remember(self._lesson_key, self._lessons)
        for cause in self._heals:
            record.count("heals", cause, "healed" if self._is_accepted else "failed")
        if self._decided is None or self._client.reply is None:
            return
        self._record_decisions(self._decided)
        if self._is_accepted:
            record.fingerprint = self._fingerprint
            if record.agent and record.note is not None and joiner.stop_reason != "tool_use":
                record.note.keep_warm = "off"  # a subagent that has finished does not come back
            for outcome in joiner.blocks.outcomes:
                record.count("advisor_exchanges", outcome)
            if joiner.blocks.is_changed:
                record.reasons += joiner.blocks.reasons
            if self._wants_pause and not joiner.may_pause and joiner.stop_reason == "pause_turn":
                record.count("pauses", "relayed-budget")

    def _adopt(self, plan: Plan, *, is_first: bool) -> Outbound:
        exchange, client, self._retention.plan = self._exchange, self._client, plan
        while plan.faults:
            exchange.runtime.recorder.fault(*plan.faults.popitem())
        if is_first:
            self.joiner = Joiner(exchange.table.largest_event) if self._heals else self.joiner
            self._decided = plan.request.kind, plan.ruling, plan.reasons, plan.repairs, plan.deferred_tokens
            if client.reply is not None:
                exchange.record.provider = self.target.provider.name
                self._announce(self._reasons(accepted=True))
        self.allowance = plan.ruling.allowance if plan.ruling else None
        self._wants_pause = client.reply is not None and self._would_continue(plan)
        need = Need.ADVISOR if plan.watch.intercepts else Need.PAUSE if self._wants_pause else Need.NOTHING
        has_room = self._retention.keep_for(need)
        self.joiner.begin_leg(self.target.provider.name, plan.watch, may_pause=self._wants_pause and has_room)
        if is_first and client.reply is not None:
            remember(exchange, plan, is_kept=self._retention.need is not Need.NOTHING)
            if exchange.runtime.renewer.is_on and not (exchange.record.is_side_call or self._recall.counts_tokens):
                exchange.runtime.renewer.begin(exchange, self.target, plan.renewal, len(plan.draft.outline.body))
        return plan.request

    def _make_plan(self, so_far: Json | None) -> Plan:
        ask, exchange = self._retention.ask, self._exchange
        plan = plan_attempt(ask, exchange.table, self.target, lessons=self._lessons, so_far=so_far)
        self._demand = demand_of(ask.outline)
        self._demand.is_marked |= plan.is_marked
        if so_far is None:
            self._fingerprint = None
            if self._client.reply is not None and not ask.counts_tokens:
                try:
                    self._fingerprint = fingerprint(sending(ask, plan, self.target), ask.scope.name, exchange.caller)
                    if (self._fingerprint or exchange.caller.session) and not exchange.record.is_side_call:
                        self._note(plan)
                    elif ask.repeats is not None:
                        exchange.record.note = note_markers(plan)
                except Exception as error:  # neither a diagnosis nor a saving is worth a request
                    plan.faults["other"] = error
        return plan

    def _note(self, plan: Plan) -> None:
        exchange, may_continue = self._exchange, self._fingerprint is not None
        note = note_plan(exchange, plan, self.target, is_own=self._is_own, may_continue=may_continue)
        exchange.record.note = note
        if note is not None and note.keep_warm == "on" and plan.order is not None:
            plan.renewal = renewal_of(plan.order, self.target.provider)

    async def work(self, job: Callable[[], _Value]) -> _Value:
        """Run a job whose cost follows the request's size, in a thread if the request is large."""
        return await self._exchange.runtime.off_loop(self._exchange.record.owner, job) if self._is_large else job()

    def _would_continue(self, plan: Plan) -> bool:
        """Whether a pause in the answer would be continued here."""
        mode = self._exchange.table.server.pause_turn
        client_may_not_resume = self._exchange.caller.session or plan.watch.has_advisor or plan.injected
        if not (mode == "continue" or (mode == "auto" and client_may_not_resume)) or self._recall.counts_tokens:
            return False
        return self.target.provider.capabilities.runs_claude and not plan.draft.envelope.has_thread

    def _is_repeat(self, refused: Refused) -> bool:
        first = self._refusals[0] if self._refusals else refused
        return first is not refused and healing.is_same_error(*(read_error(r.body).message for r in (first, refused)))

    def _reasons(self, *, accepted: bool) -> list[str]:
        assert self._decided is not None
        if not self._heals:
            return self._decided[2] and list(dict.fromkeys(self._decided[2]))
        healed = [f"healed-{cause}" for cause in self._heals]
        tried = healed if accepted else [f"heal-failed-{cause}" for cause in self._heals]
        return list(dict.fromkeys([*(reason for reason in self._decided[2] if reason not in healed), *tried]))

    def _record_decisions(self, decided: _Decided) -> None:
        (body, ruling, reasons, repairs, deferred_tokens), record = decided, self._exchange.record
        record.reasons += self._reasons(accepted=self._is_accepted)
        record.count("bodies", body)
        if ruling is not None and ruling.decision is not None:
            record.count("advisor_decisions", ruling.decision)
            if ruling.decision == ADVISOR_FORWARDED:
                record.reasons.append(ADVISOR_FORWARDED)
        for reason in reasons:
            if reason in _SEARCH_ACTIONS:
                record.count("tool_search", _SEARCH_ACTIONS[reason])
        if deferred_tokens:
            record.count("deferred_tokens_estimated", amount=deferred_tokens)
        for rule, blocks in repairs.items():
            applied = "true" if rule in reasons else "false"
            record.count("repairs", rule, applied)
            record.count("repaired_blocks", rule, applied, amount=blocks)
            if applied == "false":
                record.reasons.append(f"observed:{rule}")

    def _announce(self, reasons: list[str]) -> None:
        is_replaced = CREDENTIAL_REPLACED in self._exchange.record.reasons
        self._client.reasons = [CREDENTIAL_REPLACED, *reasons] if is_replaced else reasons
