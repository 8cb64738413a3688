"""One request's view of the soft state. A key costs a hash, so none is computed for an empty table."""

from collections.abc import Sequence

import msgspec
from xxhash import xxh3_128_digest

from proxy.messages.outline import model as m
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

    def order(self, route: Route, targets: Sequence[Target], outline: Outline, is_own: bool) -> Sequence[Target]:
        """Put the pinned target first and cooling ones last, where they are tried if nothing else works."""
        if len(targets) == 1:
            return targets
        conversation = conversation_id(outline, self.session, self.agent)
        envelope, cooldowns = outline.envelope, self.memory.cooldowns
        # A thread's later requests may leave out `system` and `tools`.
        preamble = b"" if envelope.has_thread else preamble_digest(outline)
        self._pin_key = self._owned(digest(self._account, route.name.encode(), conversation, preamble))
        if route.balanced:
            targets = by_rendezvous(targets, conversation)
        self._home = targets[0]
        pinned = self.memory.pins.get(self._pin_key)
        if envelope.continues_thread:  # only the target that holds the thread can continue it
            return [next((target for target in targets if target.name.encode() == pinned), targets[0])]
        if pinned and is_in_tool_loop(outline):
            targets = sorted(targets, key=lambda target: target.name.encode() != pinned)
        if not cooldowns.entries:
            return targets
        return sorted(targets, key=lambda target: self.is_cooling(target, is_own))

    def is_cooling(self, target: Target, is_own: bool) -> bool:
        return any(self.memory.cooldowns.get(self._cooldown_key(target, reach, is_own)) for reach in Reach)

    def served_by(self, target: Target) -> None:
        if self._home is None or self.counts_tokens:
            return
        if target != self._home:
            self.memory.pins.put(self._pin_key, target.name.encode(), _PIN_SECONDS)
        else:
            self.memory.pins.forget(self._pin_key)

    def warmth_key(self, route: Route, session: str, outline: Outline) -> str:
        """Deferred tools are left out, since Claude Code adds them as it loads them and keeps its cache."""
        loaded = " ".join([tool.name for tool in outline.envelope.tools if not tool.traits & m.DEFERRED])
        preamble = b"" if outline.envelope.has_thread else xxh3_128_digest(loaded.encode() + outline.member("system"))
        return self._owned(digest(self._account, route.name.encode(), session.encode(), self.agent, preamble))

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
