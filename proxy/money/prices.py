"""What a model's tokens cost: the built-in table, under the config's `[prices]`."""

import datetime
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from proxy.config.schema import Config
from proxy.messages.stream.message import Json
from proxy.messages.stream.usage import Spend

BYTES_IN_A_TOKEN = 4
_OTHER_MODEL = "other"
_MOST_TOKENS = 10**9  # in one count; keeps an upstream's nonsense within the ledger's integers
# Clouds and gateways put a path, a region or a vendor before the name, and a date or a version after it.
_WRAPPING = re.compile(
    r"^(?:.*/)?(?:[a-z-]+\.){0,2}(.+?)(?:[-@](?:\d{8}|\d{4}-\d\d-\d\d|latest|default))?(?:-v\d+(?::\w+)*)?(?:\[1m])?$"
)


class _Listed(Struct, forbid_unknown_fields=True):
    prices: tuple[float, float, float, float, float]
    long_from: int = 0
    long: tuple[float, float, float, float, float] | None = None


class _Table(Struct, forbid_unknown_fields=True):
    date: datetime.date
    sources: list[str]
    unknown: str
    web_search: float
    modifiers: dict[str, tuple[str, float]]
    models: dict[str, _Listed]


@cache
def built_in() -> _Table:
    return msgspec.toml.decode(files("proxy.money").joinpath("prices.toml").read_bytes(), type=_Table)


class Price(Struct, frozen=True, gc=False):
    """In trillionths of a dollar a token. Amounts that come out are in billionths."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int
    web_search: int
    is_guess: bool
    long_from: int = 0
    long: "Price | None" = None

    @property
    def is_free(self) -> bool:
        return not (self.input or self.output or self.cache_read or self.cache_write or self.cache_write_1h)

    def cost(self, uncached: int, output: int, read: int, written_5m: int, written_1h: int, searches: int = 0) -> int:
        tokens = uncached * self.input + output * self.output + read * self.cache_read
        writes = written_5m * self.cache_write + written_1h * self.cache_write_1h
        return (tokens + writes + searches * self.web_search + 500) // 1000

    def lost(self, tokens: int, written_5m: int, written_1h: int) -> int:
        """What tokens that were written or left uncached cost beyond reading them."""
        return max(0, self.cost(tokens - written_5m - written_1h, 0, -tokens, written_5m, written_1h))


class Prices:
    """Safe to use from any thread."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._table = built_in()
        self._modifiers = [(name, value, factor) for name, (value, factor) in self._table.modifiers.items()]
        # The most specific pattern first: one that names a provider, then the one that spells out more.
        self._patterns = sorted(config.prices, key=lambda glob: ("/" not in glob, -len(glob.replace("*", ""))))
        self._price = lru_cache(maxsize=1024)(self._look_up)
        targets = (target.partition("/")[2] for combo in config.combos.values() for target in combo.targets)
        self._named = {*self._table.models, *config.prices, *targets}
        self._renaming = {name for name, provider in config.providers.items() if provider.format.startswith("openai")}

    def of(self, provider: str, model: str, usage: Json | None = None, prompt: int | None = None) -> Price:
        """`usage` has the modifiers, and stands for the size of the `prompt` if that is not given."""
        factor = 1.0
        if usage:
            for name, value, modifier in self._modifiers:
                if usage.get(name) == value:
                    factor *= modifier
        price = self._price(provider, model[:300], factor)
        if price.long and (prompt_tokens(usage or {}) if prompt is None else prompt) > price.long_from:
            return price.long
        return price

    def ceiling(self, provider: str, model: str, body_bytes: int, max_tokens: int) -> int:
        """What to reserve for a request: its input uncached, and all the output that it allows."""
        prompt = body_bytes // BYTES_IN_A_TOKEN
        return self.of(provider, model, None, prompt).cost(prompt, min(max(max_tokens, 0), _MOST_TOKENS), 0, 0, 0)

    def answering(self, spend: Spend) -> str:
        """The model that answered. An OpenAI-style server may call it by a name of its own, such as a file's."""
        provider, answered, asked = spend.provider, spend.model, spend.target_model
        is_renamed = provider in self._renaming and self.of(provider, answered).is_guess
        return asked if not answered or (is_renamed and not self.of(provider, asked).is_guess) else answered

    def known_name(self, model: str) -> str:
        """For a name that no upstream has confirmed. Totals are kept for ever, so no client may add names."""
        return next((name for name in (model, plain_name(model[:300])) if name in self._named), _OTHER_MODEL)

    def _look_up(self, provider: str, model: str, modifier: float) -> Price:
        names = model, plain_name(model)
        listed = self._configured(provider, names) or self._table.models.get(model) or self._table.models.get(names[1])
        is_guess = listed is None
        listed = listed or self._table.models[self._table.unknown]
        settings = self._config.providers.get(provider)
        factor = 1.0 if settings is None or settings.price_factor is None else settings.price_factor
        search = round(self._table.web_search * factor * 1e12)

        def scaled(prices: Sequence[float], long: Price | None = None) -> Price:
            uncached, output, read, write, write_1h = (round(price * factor * modifier * 1e6) for price in prices)
            return Price(uncached, output, read, write, write_1h, search, is_guess, listed.long_from, long)

        return scaled(listed.prices, scaled(listed.long) if listed.long else None)

    def _configured(self, provider: str, names: Sequence[str]) -> _Listed | None:
        for glob in self._patterns:
            candidates = (*names, *(f"{provider}/{name}" for name in names)) if "/" in glob else names
            if any(name == glob or fnmatchcase(name, glob) for name in candidates):
                given = self._config.prices[glob]
                cached = (given.cache_read, 0.1), (given.cache_write, 1.25), (given.cache_write_1h, 2)
                read, write, write_1h = (given.input * usual if price is None else price for price, usual in cached)
                return _Listed((given.input, given.output, read, write, write_1h))
        return None


def plain_name(model: str) -> str:
    """`us.anthropic.claude-sonnet-4-5-20250929-v1:0` is `claude-sonnet-4-5`."""
    found = _WRAPPING.match(model.lower())
    name = found[1] if found else model
    return name.replace(".", "-").removesuffix("-0").removesuffix("-v2") if name.startswith("claude") else name


def count(usage: Json, name: str) -> int:
    """An upstream's count, which may be missing or anything at all."""
    value = usage.get(name)
    return value if type(value) is int and 0 < value <= _MOST_TOKENS else 0


def prompt_tokens(usage: Json) -> int:
    return sum(
        count(usage, name) for name in ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    )
