"""Limits on the bytes that requests hold in memory together."""


class Budget:
    __slots__ = ("capacity", "used")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0


class Lease:
    """One request's share of a budget."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def fits(self, size: int) -> bool:
        return self._budget.used - self.size + size <= self._budget.capacity

    def release(self) -> None:
        self._budget.used -= self.size
        self.size = 0

    def resize(self, size: int) -> bool:
        """False, with nothing changed, if growing would overdraw the budget."""
        if size > self.size and not self.fits(size):
            return False
        self._budget.used += size - self.size
        self.size = size
        return True
