"""One request's view of the soft state. A key costs a hash, so none is computed for an empty table."""

from collections.abc import Sequence

import msgspec

from proxy.messages.outline.model import Outline
from proxy.messages.repairs.healing import NO_LESSONS, Lessons
from proxy.routing.choice import Reach, by_rendezvous, is_in_tool_loop
from proxy.routing.conversation import conversation_id, digest, preamble_digest
from proxy.routing.state.memory import ON_ITS_CREDENTIAL, Memory, read_lessons
from proxy.routing.table import Route, Target

_LONGEST_COOLDOWN = 3600.0
_PIN_SECONDS = 3600.0
_LESSON_SECONDS = 24 * 3600.0


class Recall(msgspec.Struct, gc=False):
    memory: Memory
    key: str  # the client key's name, if there are keys
    credential: bytes  # the caller's own
    session: bytes  # the headers that name the conversation, if they came
    agent: bytes
    counts_tokens: bool
    _home: Target | None = None  # where the conversation belongs, if there is a choice
    _pin_key: str = ""
    warm_at: bytes = b""  # the name of the target that holds its cache, if the route has a queue

    def order(self, route: Route, targets: Sequence[Target], outline: Outline, is_own: bool) -> Sequence[Target]:
        """Put the warm or pinned target first and cooling ones last, where they are tried if nothing else works."""
        if len(targets) == 1 and not route.has_queue:
            return targets
        conversation = conversation_id(outline, self.session, self.agent)
        envelope, cooldowns = outline.envelope, self.memory.cooldowns
        # A thread's later requests may leave out `system` and `tools`.
        preamble = b"" if envelope.has_thread else preamble_digest(outline)
        self._pin_key = self._owned(digest(self._account, route.name.encode(), conversation, preamble))
        if route.has_queue:
            self.warm_at = self.memory.warmth.get(self._pin_key)
        if len(targets) == 1:
            return targets
        if route.balanced:
            targets = by_rendezvous(targets, conversation)
        self._home = targets[0]
        pinned = self.memory.pins.get(self._pin_key)
        if envelope.continues_thread:  # only the target that holds the thread can continue it
            return [next((target for target in targets if target.name.encode() == pinned), targets[0])]
        if first := self.warm_at or (pinned if pinned and is_in_tool_loop(outline) else b""):
            targets = sorted(targets, key=lambda target: target.name.encode() != first)
        if not cooldowns.entries:
            return targets
        return sorted(targets, key=lambda t: any(cooldowns.get(self._cooldown_key(t, r, is_own)) for r in Reach))

    def served_by(self, target: Target) -> None:
        if self._home is None or self.counts_tokens:
            return
        if target != self._home:
            self.memory.pins.put(self._pin_key, target.name.encode(), _PIN_SECONDS)
        else:
            self.memory.pins.forget(self._pin_key)

    def warm_seconds(self, target: Target) -> float:
        return self.memory.warmth.seconds_left(self._pin_key) if target.name.encode() == self.warm_at else 0.0

    def keep_warm(self, target: Target, seconds: float) -> None:
        """Note how long the target will hold the conversation's cache. With no time, it holds none."""
        if seconds > 0:
            self.memory.warmth.put(self._pin_key, target.name.encode(), max(seconds, self.warm_seconds(target)))
        elif target.name.encode() == self.warm_at:
            self.memory.warmth.forget(self._pin_key)

    def cool(self, target: Target, reach: Reach, seconds: float, is_own: bool) -> None:
        if seconds > 0:
            self.memory.cooldowns.put(self._cooldown_key(target, reach, is_own), b"1", min(seconds, _LONGEST_COOLDOWN))

    def lessons(self, target: Target, outline: Outline) -> Lessons:
        memory = self.memory
        if memory.lessons.entries and (stored := memory.lessons.get(self.lesson_key(target, outline))):
            return read_lessons(stored)
        return NO_LESSONS

    def lesson_key(self, target: Target, outline: Outline) -> str:
        return self._owned(
            digest(
                self._account,
                target.name.encode(),
                conversation_id(outline, self.session, self.agent),
                preamble_digest(outline),
            )
        )

    def remember(self, lesson_key: str, lessons: Lessons) -> None:
        """Store the lessons, unless they come from `count_tokens`, which refuses things that a turn may send."""
        if not self.counts_tokens:
            self.memory.lessons.put(lesson_key, msgspec.json.encode(lessons), _LESSON_SECONDS)

    @property
    def _account(self) -> bytes:
        """Who is calling: the client key, or the caller's credential when there are no keys."""
        return self.key.encode() or self.credential

    def _owned(self, key: bytes) -> str:
        """Prefix a key with its owner, so that a full table evicts from the caller who holds most."""
        return f"{digest(self._account).hex()[:3]}:{key.hex()}"

    def _cooldown_key(self, target: Target, reach: Reach, is_own: bool) -> str:
        """Name a cooldown by whom it reaches. `is_own` says that the caller's credential goes upstream."""
        name = f"{target.name} count_tokens" if self.counts_tokens else target.name
        credential = self.credential if is_own and target.provider.is_default else b""
        if reach is Reach.CALLER:
            return self._owned(digest(name.encode(), self._account, credential))
        if reach is Reach.CREDENTIAL and credential:
            return self._owned(digest(name.encode(), credential))
        return name + ON_ITS_CREDENTIAL if reach is Reach.CREDENTIAL else name
