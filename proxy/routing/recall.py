"""One request's view of the soft state. Its keys cost hashing, so each is made only if something could be found."""

from collections.abc import Sequence
from functools import cached_property

from proxy.outline.model import Outline
from proxy.repairs.healing import NO_LESSONS, Lessons
from proxy.routing.choice import by_rendezvous, is_in_tool_loop
from proxy.routing.conversation import conversation_id, digest, preamble_digest
from proxy.routing.memory import Memory
from proxy.routing.table import Route, Scope, Target
from proxy.wire.headers import Caller


class Recall:
    def __init__(self, memory: Memory, caller: Caller, scope: Scope, outline: Outline) -> None:
        self._memory, self._caller, self._scope, self._outline = memory, caller, scope, outline
        self._route: Route | None = None
        self._home: Target | None = None

    def order(self, route: Route, targets: Sequence[Target]) -> Sequence[Target]:
        if len(targets) == 1:
            return targets
        if route.balanced:
            targets = by_rendezvous(targets, self._conversation)
        self._route, self._home = route, targets[0]
        is_thread = self._outline.envelope.continues_thread
        pins = self._memory.pins
        pinned = pins.get(self._pin_key()) if pins.entries and (is_thread or is_in_tool_loop(self._outline)) else b""
        if is_thread:  # only the target that holds the thread can continue it
            return [next((target for target in targets if target.name.encode() == pinned), targets[0])]
        return self._memory.order(targets, pinned)

    def served_by(self, target: Target) -> None:
        if self._route is None:
            return
        if target != self._home:
            self._memory.pin(self._pin_key(), target)
        elif self._memory.pins.entries:
            self._memory.pins.forget(self._pin_key())

    def lessons(self, target: Target) -> Lessons:
        return self._memory.recall_refusals(self._refusal_key(target)) if self._memory.refusals.entries else NO_LESSONS

    def remember(self, target: Target, lessons: Lessons) -> None:
        self._memory.remember_refusals(self._refusal_key(target), lessons)

    @cached_property
    def _conversation(self) -> bytes:
        return conversation_id(self._outline, self._caller.session, self._caller.agent)

    def _pin_key(self) -> str:
        assert self._route is not None
        # A thread's later requests may leave out `system` and `tools`.
        preamble = b"" if self._outline.envelope.has_thread else preamble_digest(self._outline)
        return digest(self._scope.name.encode(), self._route.name.encode(), self._conversation, preamble).hex()

    def _refusal_key(self, target: Target) -> str:
        # With no client keys, the caller's own credential is what tells one account from another.
        account = self._scope.name.encode() or b" ".join(self._caller.credentials)
        return digest(account, target.name.encode(), self._conversation, preamble_digest(self._outline)).hex()
