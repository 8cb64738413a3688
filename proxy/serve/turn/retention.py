"""Why a request's body is still held, and the budget that it counts against. Nothing else refers to the body."""

from enum import Enum, auto

from msgspec import Struct

from proxy.routing.policy.plan import Ask, Plan
from proxy.serve.admit.capacity import Lease


class Need(Enum):
    """What the body is wanted for after the commit point."""

    NOTHING = auto()
    PAUSE = auto()  # If there is no room, the body goes and a pause is relayed.
    ADVISOR = auto()  # The body stays even if there is no room, since a consultation needs it.


class Retention(Struct, gc=False):
    """Holds a request's body. It counts as in flight until the commit point, and is then kept or let go."""

    _ask: Ask | None
    _size: int
    _in_flight: Lease
    _kept: Lease
    plan: Plan | None = None  # of the latest attempt
    need: Need = Need.NOTHING

    @property
    def ask(self) -> Ask:
        assert self._ask is not None, "the body was let go"
        return self._ask

    @property
    def body(self) -> bytes | None:
        return self._ask.body if self._ask else None

    def keep_for(self, need: Need) -> bool:
        """Arrange to keep the body past the commit point. False if there is no room for it."""
        has_room = need is Need.NOTHING or self._kept.resize(max(self._size, self._kept.size))
        self.need = need if has_room or need is Need.ADVISOR else Need.NOTHING
        return has_room

    def commit(self) -> None:
        self.plan = None
        if self.need is Need.NOTHING:
            self.let_go()
        elif self._kept.size:
            self._in_flight.resize(0)

    def grow(self, answer_size: int) -> bool:
        """Make room for the answer so far, which a later leg needs too. False if there is none."""
        return self._kept.resize(self._size + answer_size)

    def let_go(self) -> None:
        if self._ask is None:
            return
        self._ask = self.plan = None
        self.need = Need.NOTHING
        for lease in self._kept, self._in_flight:
            if lease.size:
                lease.resize(0)
