"""What one request holds while it goes from target to target, and when it moves on to the next."""

import time
from typing import Self

from msgspec.structs import replace

from proxy.messages.errors import ApiError, Limited
from proxy.messages.reasons import ADVISOR_OUTSIDE_SCOPE
from proxy.messages.stream.joiner import Joiner
from proxy.routing.choice import Reach, allowed_targets, failover_cause, reach_of, retry_after
from proxy.routing.conversation import session_name
from proxy.routing.policy.plan import Ask
from proxy.routing.state.recall import Recall
from proxy.routing.table import Route, Target
from proxy.serve.admit.capacity import Lease
from proxy.serve.exchange import Exchange
from proxy.serve.relay.client import ClientStream, Form, State
from proxy.serve.relay.home import Home
from proxy.serve.relay.place import Place
from proxy.serve.relay.results import Broken, Refused, Result
from proxy.serve.turn.retention import Need, Retention
from proxy.serve.turn.visit import Visit


class Turn:
    __slots__ = (
        "_cools",
        "_failures",
        "_is_own",
        "_limited",
        "_recall",
        "client",
        "exchange",
        "last",
        "place",
        "retention",
        "targets",
    )

    def __init__(self, exchange: Exchange, client: ClientStream, ask: Ask, route: Route) -> None:
        """`client` is the exchange's own, unless this is a question to the proxy's Advisor."""
        self.exchange, self.client = exchange, client
        runtime, record, caller, default = exchange.runtime, exchange.record, exchange.caller, exchange.table.default
        is_clients = client is exchange.client
        record.session = record.session or session_name(ask.outline)
        # A credential that is only relayed is never used for the proxy's own Advisor.
        self._is_own = default is not None and exchange.is_on_own_credential(default) and (is_clients or not record.key)
        credential = b" ".join(caller.credentials)
        self._recall = Recall(runtime.memory, record.key, credential, caller.session, caller.agent, ask.counts_tokens)
        self.targets = self._recall.order(
            route, allowed_targets(route, ask.scope, ask.outline), ask.outline, self._is_own
        )
        self.place: Place | None = None
        if route.has_queue and is_clients and not ask.counts_tokens:
            self.place = exchange.place = self._take_place(ask, route)
        self._cools = len(route.targets) > 1
        self._failures: list[Refused | Broken] = []
        self._limited: Limited | None = None
        self.last: Visit | None = None
        in_flight = exchange.body_room if is_clients else Lease(runtime.in_flight, record.owner)
        self.retention = Retention(ask, len(ask.body), in_flight, Lease(runtime.kept, record.owner))

    def __enter__(self) -> Self:
        self.client.on_commit = self._on_commit
        self.exchange.timed.append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        record = self.exchange.record
        self.client.on_commit = self._limited = None
        self.exchange.timed.remove(self)
        if self.last is not None:
            self.last.close()
        if self.place is not None:
            self.place.close()
            if self.last is not None:
                self.place.home.note_answer(record, self.last.target)
            if record.queued and record.fingerprint is not None:
                record.fingerprint = replace(record.fingerprint, queued=record.queued)
        if isinstance(error, ApiError) and error.code == ADVISOR_OUTSIDE_SCOPE:
            record.reasons.append(ADVISOR_OUTSIDE_SCOPE)
            record.count("advisor_decisions", ADVISOR_OUTSIDE_SCOPE)
        self.retention.let_go()

    def visit(self, target: Target) -> Visit:
        if self.last is not None:
            self.last.close()
        delays_commit = len(self.targets) > 1 or self.client.reply is None
        is_own = self._is_own and target.provider.is_default
        self.last = Visit(self.exchange, self.client, self.retention, self._recall, target, delays_commit, is_own)
        return self.last

    def waits_out(self, refusal: Refused) -> bool:
        """Whether the request goes back into the queue. A wait counts as no heal, and cools no target."""
        if not refusal.is_queued or self.place is None or self.client.state is not State.WAITING:
            return False
        assert self.last is not None
        # A refusal that came as an event has ended the old joiner.
        self.last.joiner = Joiner(self.exchange.table.largest_event)
        return True

    def move_on(self) -> None:
        """The request leaves a target's queue for another's room. If it was never sent there, that leaves no trace."""
        assert self.last is not None
        record, target = self.exchange.record, self.last.target
        if record.attempts and record.attempts[-1].provider == target.provider.name:
            record.count("failovers", target.provider.name, "rate-limit")
        else:
            self.last = None

    def fails_over(self, failure: Refused | Broken) -> bool:
        """Whether this failure calls for the next target. If so, this one cools for whomever the failure concerns."""
        status = 402 if isinstance(failure, Refused) and failure.is_out_of_money else failure.status
        cause = failover_cause(status, failure.cause)
        if not cause or not self._cools or self.client.state is not State.WAITING:
            return False
        assert self.last is not None
        target = self.last.target
        # A 400 is the request's own fault, a lost thread concerns one conversation, and a queue does its own waiting.
        is_lost_thread = status == 404 and self.retention.ask.outline.envelope.has_thread
        if status != 400 and not is_lost_thread and not (isinstance(failure, Refused) and failure.is_queued):
            seconds = retry_after(failure.headers, self.exchange.table.server.cooldown_seconds)
            self._recall.cool(target, self._reach_of(failure, status, self.last), seconds, self._is_own)
        if len(self.place.left) > 1 if self.place else target is not self.targets[-1]:
            self.exchange.record.count("failovers", target.provider.name, cause)
        self._failures.append(failure)
        return True

    def pass_over(self, refusal: Limited) -> None:
        """Skip a target that the key's budget cannot pay for. A later one may cost it nothing."""
        self._limited = self._limited or refusal

    def most_useful_failure(self) -> Refused | Broken:
        """The failure to show the client, the later of equals. If no target could be tried, raise the refusal."""
        if self._limited is not None and not self._failures:
            raise self._limited
        return max(reversed(self._failures), key=lambda failure: failure.usefulness)

    def seen_by_client(self, result: Result) -> Result:
        """Keep a refused body for the record, or disclose edits to the answer, before the response ends."""
        if isinstance(result, Refused):
            self.exchange.record.refused_body = self.retention.body
        elif self.last is not None and self.last.joiner.blocks.is_changed:
            self.client.whole = None
            # These reach the client only if its head has yet to go, as that of an unstreamed answer has.
            self.client.reasons = [*self.client.reasons, *self.last.joiner.blocks.reasons]
        return result

    def tick(self, now: float) -> None:
        """Stop keeping an answer for a pause once it outgrows the memory set aside for that."""
        client, visit = self.client, self.last
        if client.form is not Form.EVENTS or client.kept is None or visit is None:
            return
        if not self.retention.grow(len(client.kept)) and self.retention.need is Need.PAUSE and visit.stop_pausing():
            client.kept = None
            self.retention.let_go()

    def _take_place(self, ask: Ask, route: Route) -> Place:
        exchange, record, recall, targets = self.exchange, self.exchange.record, self._recall, self.targets
        home = Home(recall.memory.warmth, recall.warmth_key(route, record.session, ask.outline))
        if len(targets) > 1:
            targets = sorted(targets, key=lambda one: not home.seconds_at(one) or recall.is_cooling(one, self._is_own))
        queued = [
            target
            for target in targets
            if target.provider.settings.queue_seconds and not (self._is_own and target.provider.is_default)
        ]
        return Place(exchange.runtime.queues, record, targets, queued, exchange.scope.key.priority == "low", home)

    def _reach_of(self, failure: Refused | Broken, status: int, visit: Visit) -> Reach:
        """An answer that is too large, or too long in coming unstreamed, says more of the request than the target."""
        is_slow = failure.cause == "timeout" and not self.retention.ask.outline.envelope.stream
        if is_slow or (visit.leg is not None and visit.leg.is_too_large):
            return Reach.CALLER
        return reach_of(401 if failure.cause == "auth" else status)

    def _on_commit(self) -> None:
        self.retention.commit()
        self.exchange.has_begun |= self.client.reply is not None
        if self.client.form is Form.EVENTS:
            self.exchange.record.first_byte = time.monotonic() - self.exchange.record.started
            self.client.kept = None if self.retention.need is Need.NOTHING else bytearray()
