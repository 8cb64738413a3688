"""What a request cost: every pass of every attempt, each at its own model's price."""

from msgspec import Struct

from proxy.money.prices import Price, Prices
from proxy.money.units import nanos
from proxy.money.usage import Pass, Usage


class CacheUse(Struct, gc=False):
    """What a turn found in the prompt cache, and what it left there."""

    first: Pass
    last: Pass
    price: Price  # of `first`


class Bill(Struct, gc=False):
    """What one request cost. Each leg is added as it ends. Budgets, rates, the row, the log and spans read it."""

    passes: list[Pass] = []
    cost: int = 0
    unpriced: int = 0  # guessed, for models with no price
    budgeted: int = 0  # of both, what did not go on the caller's own credential
    is_estimated: bool = False
    guessed: tuple[str, ...] = ()  # the models that have no price of their own
    cache: CacheUse | None = None  # once the executor has answered

    @property
    def tokens(self) -> int:
        """All but cache reads."""
        return sum(one.input + one.cache_write + one.output for one in self.passes)

    def add(self, usage: Usage, prices: Prices) -> None:
        self.is_estimated |= usage.is_estimated
        stated, first_price = usage.stated_cost, None
        for one in usage.passes:
            one.model, price = prices.of_answer(one.provider, one.model, usage)
            if price.long and one.prompt > price.long_from:
                price = price.long
            first_price = price if first_price is None or one is usage.first else first_price
            amount = price.cost(one) if one.is_billed else 0
            if not price.is_guess:
                one.cost = amount
            elif stated is not None:
                amount = one.cost = nanos(stated)
                stated = 0
            else:
                one.cost, one.unpriced = (0, amount) if price.is_unknown else (amount, 0)
                self.is_estimated = True
                self.guessed += (one.model,) if usage.is_reported else ()
            self.cost += one.cost
            self.unpriced += one.unpriced
            self.budgeted += 0 if one.is_own else amount
        self.passes += usage.passes
        if usage.is_answered and not usage.is_advisor and first_price is not None:
            self.cache = self.cache or CacheUse(usage.first, usage.last, first_price)
            self.cache.last = usage.last
