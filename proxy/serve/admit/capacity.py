"""Limits on the bytes and streams that a worker's requests hold together."""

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


class Lease:
    """One request's share of a capacity."""

    __slots__ = ("_capacity", "_owner", "size")

    def __init__(self, capacity: Capacity, owner: int) -> None:
        self._capacity, self._owner, self.size = capacity, owner, 0

    def fits(self, size: int) -> bool:
        return size <= self.size or self._capacity.has_room(self._owner, size - self.size)

    def resize(self, size: int) -> bool:
        """False, with nothing changed, if growing would overdraw the capacity."""
        capacity, more = self._capacity, size - self.size
        if capacity.used + more > capacity.limit and more > 0 and not capacity.has_room(self._owner, more):
            return False
        self.force(size)
        return True

    def force(self, size: int) -> None:
        """For what is held already, and for giving it back."""
        capacity, more = self._capacity, size - self.size
        if more:
            self.size = size
            capacity.used += more
            if own := capacity.held.pop(self._owner, 0) + more:
                capacity.held[self._owner] = own

    @property
    def is_crowding(self) -> bool:
        """The capacity would be overdrawn even without it, and its owner holds more than a newcomer could."""
        capacity = self._capacity
        return capacity.used - self.size > capacity.limit and not capacity.has_room(self._owner, 0)
