"""Limits on the bytes and streams that a worker's requests hold together."""

from msgspec import Struct

_SPARE_SHARE = 4


class Capacity:
    """Callers take freely up to the limit. A quarter more is kept for those who find it taken by others.

    Of that spare room, a caller never gets more than it leaves, so some is always there for the next.
    """

    __slots__ = ("held", "limit", "used")

    def __init__(self, limit: int = 0) -> None:
        self.limit = limit
        self.used = 0
        self.held: dict[int, int] = {}  # by owner

    def has_room(self, owner: int, more: int) -> bool:
        if self.used + more <= self.limit:
            return True
        own, spare = self.held.get(owner, 0), -(-self.limit // _SPARE_SHARE)
        # An answer can take one caller past the limit, and that must not come out of the spare room.
        used = self.used - max(max(self.held.values(), default=0) - self.limit, 0)
        return own < self.used and own + more <= self.limit + spare - used


class Lease(Struct, gc=False, eq=False):
    """One request's share of a capacity."""

    _capacity: Capacity
    _owner: int
    size: int = 0

    def fits(self, size: int) -> bool:
        return size <= self.size or self._capacity.has_room(self._owner, size - self.size)

    def resize(self, size: int, *, by_force: bool = False) -> bool:
        """False, with nothing changed, if growing would overdraw the capacity. Force is for what is held already."""
        capacity, owner, more = self._capacity, self._owner, size - self.size
        used = capacity.used + more
        if used > capacity.limit and more > 0 and not by_force and not capacity.has_room(owner, more):
            return False
        self.size, capacity.used = size, used
        if own := capacity.held.pop(owner, 0) + more:
            capacity.held[owner] = own
        return True

    @property
    def is_crowding(self) -> bool:
        """The capacity would be overdrawn even without it, and its owner holds more than a newcomer could."""
        capacity = self._capacity
        return capacity.used - self.size > capacity.limit and not capacity.has_room(self._owner, 0)
