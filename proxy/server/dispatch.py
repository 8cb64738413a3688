"""Gets one request answered: target by target, healing on the way, up to the commit point and for later legs."""

import time
from collections.abc import Callable, Sequence

from proxy.errors import read_error
from proxy.observe.record import Attempt, milliseconds
from proxy.policy.advisor import FORWARDED
from proxy.policy.plan import Ask, Plan, plan_attempt
from proxy.repairs import healing
from proxy.repairs.healing import NO_LESSONS
from proxy.routing.choice import allowed_targets, failover_cause, retry_after
from proxy.routing.recall import Recall
from proxy.routing.table import Route, Target
from proxy.server.exchange import Exchange
from proxy.server.leg import Answer, Leg, translated_message_headers
from proxy.server.output import Output
from proxy.server.reply import JSON
from proxy.stream.joiner import Joiner
from proxy.stream.message import Json
from proxy.upstream.connection import Headers

MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
_MOST_HEALS = 2


class Dispatch:
    """After `first_leg`, `target`, `plan` and `joiner` are those of the attempt that counted."""

    target: Target
    plan: Plan
    joiner: Joiner
    leg: Leg | None = None

    def __init__(
        self,
        exchange: Exchange,
        ask: Ask,
        output: Output,
        path: str,
        *,
        may_pause: Callable[[Plan], bool] | None = None,
        on_commit: Callable[[], None] | None = None,
        is_consultation: bool = False,
    ) -> None:
        """`path` has the client's query."""
        self.ask: Ask | None = ask
        self.output = output
        self._exchange, self._path, self._is_consultation = exchange, path, is_consultation
        self._may_pause, self._on_commit = may_pause, on_commit
        self._is_stream, self._counts_tokens = ask.outline.envelope.stream, path.startswith(COUNT_TOKENS)
        self._limit = exchange.table.largest_event
        self._recall: Recall | None = Recall(exchange.runtime.memory, exchange.caller, ask.scope, ask.outline)
        self._refusals = NO_LESSONS
        self._heals: list[str] = []
        self._keeps = False

    def release_request(self) -> None:
        """Once nothing can be resent, the body is the largest thing that an open stream would hold."""
        self.ask = self._recall = self.plan.draft = None  # type: ignore[assignment]

    def close(self) -> None:
        """Break the cycles, so that memory is freed at once and not at the next collection."""
        self.ask = self._recall = self.leg = self._may_pause = self._on_commit = None

    async def first_leg(self, route: Route) -> Answer | None:
        """`None` if a whole message went to the output."""
        targets = self._targets(route)
        best: Answer | None = None
        for target in targets:
            answer = await self._try_target(target, holds=len(targets) > 1 or self._is_consultation)
            cause = answer and failover_cause(answer.status, answer.failure)
            if answer is None or not cause or self.output.is_open or len(route.targets) == 1:
                return answer
            if answer.status != 400:
                seconds = retry_after(answer.headers, self._exchange.table.server.cooldown_seconds)
                self._exchange.runtime.memory.cool(target, seconds)
            if target is not targets[-1]:
                self._exchange.record.count("failovers", target.provider.name, cause)
            if best is None or answer.is_upstreams_own or not best.is_upstreams_own:
                best = answer
        return best

    async def next_leg(self, so_far: Json) -> Answer | None:
        """Continue the turn on the same target. Nothing is healed or failed over after the commit point."""
        self._make_plan(so_far)
        return await self._send("continuation", holds=True)

    def _targets(self, route: Route) -> Sequence[Target]:
        assert self.ask is not None and self._recall is not None
        return self._recall.order(route, allowed_targets(route, self.ask.scope, self.ask.outline))

    async def _try_target(self, target: Target, *, holds: bool) -> Answer | None:
        assert self._recall is not None
        self.target, self._heals = target, []
        self._refusals = self._recall.lessons(target)
        self._make_plan()
        errors: list[tuple[str, Answer]] = []
        try:
            while True:
                self.joiner = Joiner(self._limit)
                answer = await self._send("heal" if errors else "request", holds=holds)
                if answer is None or answer.status < 400 or answer.failure or self.output.is_open:
                    if answer is not None and answer.status == 200:
                        self._accepted()
                    return answer
                message = read_error(answer.body).message
                if errors and healing.is_same_error(errors[0][0], message):
                    return errors[0][1]
                errors.append((message, answer))
                if len(errors) > _MOST_HEALS or not self._heal(answer):
                    return answer
        finally:
            self._count_target()

    def _heal(self, answer: Answer) -> bool:
        error = read_error(answer.body)
        refusal = healing.Refusal(answer.status, error.message, error.code or "", self.plan.draft, self._refusals)
        heals = self.target.provider.heals if self._exchange.table.server.repair == "on" else ()
        if not (learned := healing.diagnose(refusal, heals, injected=self.plan.injected)):
            return False
        self._refusals = {**self._refusals, **learned}
        self._heals += learned
        self._make_plan()
        self.plan.reasons += [f"healed-{cause}" for cause in self._heals]
        return True

    def _make_plan(self, so_far: Json | None = None) -> None:
        assert self.ask is not None
        exchange = self._exchange
        self.plan = plan_attempt(self.ask, exchange.table, self.target, lessons=self._refusals, so_far=so_far)
        for stage, error in self.plan.faults.items():
            exchange.runtime.recorder.fault(stage, error)
        self.plan.faults.clear()

    async def _send(self, purpose: str, *, holds: bool) -> Answer | None:
        exchange, plan, destination = self._exchange, self.plan, self.target.provider
        request, record = plan.request, exchange.record
        if not self._is_consultation:
            record.provider = destination.name
        if request.answer is not None:
            return Answer(200, JSON, request.answer)
        may_pause = self._may_pause is not None and self._may_pause(plan)
        self._keeps = may_pause or plan.watch.intercepts
        self.joiner.begin_leg(destination.name, plan.watch, may_pause=may_pause)
        request.body.insert(0, await exchange.head(destination, request))
        leg = self.leg = Leg(
            exchange,
            destination,
            None if self._counts_tokens else self.joiner,
            self.output,
            request.decoder,
            self._commit,
            holds=holds,
            limit=self._limit,
        )
        attempt = Attempt(destination.name, self.target.model[:100], "advisor" if self._is_consultation else purpose)
        record.attempts.append(attempt)
        started = time.monotonic()
        if record.overhead is None:
            record.overhead = started - exchange.body_read_at
        try:
            answer = await leg.run(request.body)
            attempt.failure = answer.failure if answer else ""
            return answer
        finally:
            attempt.status, attempt.request_id = leg.status, leg.request_id
            attempt.ms = milliseconds(time.monotonic() - started)

    def _commit(self, headers: Headers, is_events: bool) -> None:
        if self.output.is_open:
            return
        self._accepted()
        streams = is_events
        if self.plan.request.decoder.reframes:
            streams = self._is_stream
            headers = translated_message_headers(headers, streams=streams)
        self.output.open(headers + self.reasons_header(), streams=streams, keeps=self._keeps)
        if self._on_commit is not None:
            self._on_commit()

    def _accepted(self) -> None:
        assert self._recall is not None
        self._recall.served_by(self.target)
        if self._heals:
            self._recall.remember(self.target, self._refusals)

    def reasons_header(self) -> Headers:
        reasons = self.plan.reasons
        return [(b"seamline-reasons", ",".join(dict.fromkeys(reasons)).encode())] if reasons else []

    def _count_target(self) -> None:
        """Once for each target, however many requests it took."""
        record, plan = self._exchange.record, self.plan
        is_accepted = self.leg is not None and self.leg.status == 200
        for cause in self._heals:
            record.count("heals", cause, "healed" if is_accepted else "failed")
        if self._is_consultation:
            return
        record.reasons += plan.reasons
        record.count("bodies", plan.request.kind)
        if plan.ruling is not None and plan.ruling.decision is not None:
            record.count("advisor_decisions", plan.ruling.decision)
            if plan.ruling.decision == FORWARDED:
                record.reasons.append(FORWARDED)
        for rule, blocks in plan.repairs.items():
            applied = "true" if rule in plan.reasons else "false"
            record.count("repairs", rule, applied)
            record.count("repaired_blocks", rule, applied, amount=blocks)
            if applied == "false":
                record.reasons.append(f"observed:{rule}")
