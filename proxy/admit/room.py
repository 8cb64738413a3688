"""Limits on the bytes and streams that a worker's requests hold together."""

_SPARE_SHARE = 4


class Budget:
    """Callers take freely up to the capacity. A quarter more is kept for those who find it taken by others.

    Of that spare room, a caller never gets more than it leaves, so some is always there for the next.
    """

    __slots__ = ("capacity", "held", "used")

    def __init__(self, capacity: int = 0) -> None:
        self.capacity = capacity
        self.used = 0
        self.held: dict[int, int] = {}  # by owner

    def has_room(self, owner: int, more: int) -> bool:
        if self.used + more <= self.capacity:
            return True
        own, spare = self.held.get(owner, 0), -(-self.capacity // _SPARE_SHARE)
        # An answer can take one caller past the capacity, and that must not come out of the spare room.
        used = self.used - max(max(self.held.values(), default=0) - self.capacity, 0)
        return own < self.used and own + more <= self.capacity + spare - used


class Lease:
    """One request's share of a budget."""

    __slots__ = ("_budget", "_owner", "size")

    def __init__(self, budget: Budget, owner: int) -> None:
        self._budget, self._owner, self.size = budget, owner, 0

    def fits(self, size: int) -> bool:
        return size <= self.size or self._budget.has_room(self._owner, size - self.size)

    def resize(self, size: int) -> bool:
        """False, with nothing changed, if growing would overdraw the budget."""
        budget, more = self._budget, size - self.size
        if budget.used + more > budget.capacity and more > 0 and not budget.has_room(self._owner, more):
            return False
        self.force(size)
        return True

    def force(self, size: int) -> None:
        """For what is held already, and for giving it back."""
        budget, more = self._budget, size - self.size
        if more:
            self.size = size
            budget.used += more
            if own := budget.held.pop(self._owner, 0) + more:
                budget.held[self._owner] = own

    @property
    def is_crowding(self) -> bool:
        """The budget would be overdrawn even without it, and its owner holds more than a newcomer could."""
        budget = self._budget
        return budget.used - self.size > budget.capacity and not budget.has_room(self._owner, 0)
