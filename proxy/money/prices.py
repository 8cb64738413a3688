"""What a model's tokens cost: the built-in table, under the config's `[prices]`."""

import datetime
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from importlib.resources import files

import msgspec
from msgspec import Struct

from proxy.config.clouds import BEDROCK, MANTLE, VERTEX, endpoint_of
from proxy.config.schema import Config, Provider
from proxy.config.urls import parse_url
from proxy.messages.estimate import Demand, Modifiers
from proxy.money.units import LONGEST_MODEL, clean
from proxy.money.usage import Pass, Usage

_OTHER_MODEL = "other"
_LONGEST_ANSWER = 128_000  # tokens, for a request that sets no limit of its own
_CLAUDE = re.compile(r"claude-(?:([a-z]+)-(\d+(?:-\d\d?)?)|(\d+(?:-\d\d?)?)-([a-z]+))(?=-|$)")
_FIRST_WITH_SURCHARGE = (4, 5)
# Clouds and gateways put a path, a region or a vendor before the name, and a date or a version after it.
_WRAPPING = re.compile(
    r"^(?:.*/)?(?:[a-z-]+\.){0,2}(.+?)(?:[-@](?:\d{8}|\d{4}-\d\d-\d\d|latest|default))?(?:-v\d+(?::\w+)*)?(?:\[1m])?$"
)


class _Listed(Struct, forbid_unknown_fields=True):
    prices: tuple[float, float, float, float, float]
    long_from: int = 0
    long: tuple[float, float, float, float, float] | None = None
    tiers: dict[str, float] = {}


class _Table(Struct, forbid_unknown_fields=True):
    date: datetime.date
    sources: list[str]
    web_search: float
    modifiers: dict[str, float]
    tiers: dict[str, float]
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
    is_guess: bool  # the model has no price, and this is another's
    is_unknown: bool  # The model has no price and is not Claude, so the guess is good only for budgets.
    long_from: int = 0
    long: "Price | None" = None

    @property
    def is_free(self) -> bool:
        return not (self.input or self.output or self.cache_read or self.cache_write or self.cache_write_1h)

    def cost(self, one: Pass) -> int:
        tokens = one.input * self.input + one.output * self.output + one.cache_read * self.cache_read
        writes = (one.cache_write - one.cache_write_1h) * self.cache_write + one.cache_write_1h * self.cache_write_1h
        return (tokens + writes + one.searches * self.web_search + 500) // 1000

    def ceiling(self, demand: Demand) -> int:
        """What to reserve for a request: all the output that it allows, and its input with no cache read."""
        prompt, max_tokens = demand.prompt_tokens, demand.max_tokens
        price = self.long if self.long and prompt > self.long_from else self
        output = _LONGEST_ANSWER if max_tokens is None else max_tokens
        rate = max(price.cache_write_1h, price.cache_write, price.input) if demand.is_marked else price.input
        return (prompt * rate + output * price.output) // 1000 or int(not self.is_free)

    def lost(self, tokens: int, first: Pass) -> int:
        """What so many tokens of a pass cost beyond reading them.

        They come straight after those that were read: written for an hour, written, then uncached.
        """
        written, hour = min(tokens, first.cache_write), min(tokens, first.cache_write_1h)
        instead = Pass(input=tokens - written, cache_read=-tokens, cache_write=written, cache_write_1h=hour)
        return 0 if self.is_unknown else max(0, self.cost(instead))


class Prices:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._table = built_in()
        # The most specific pattern comes first: one that names a provider, then the one that spells out more.
        self._patterns = sorted(config.prices, key=lambda glob: ("/" not in glob, -len(glob.replace("*", ""))))
        targets = (target.partition("/")[2] for combo in config.combos.values() for target in combo.targets)
        self._named = {*self._table.models, *config.prices, *targets}
        self._price = lru_cache(maxsize=1024)(self._look_up)
        self._answer_price = lru_cache(maxsize=1024)(self._look_up_answer)

    def of(self, provider: str, model: str, sent_model: str = "", modifiers: Modifiers = (None, None, None)) -> Price:
        """`sent_model` is the provider's id for the model, which tells whether a cloud keeps it to one region."""
        return self._price(provider, model[:300], sent_model[:300], modifiers)

    def of_answer(self, provider: str, model: str, usage: Usage) -> tuple[str, Price]:
        """The name to book a pass under, and its price."""
        asked, sent = usage.asked_model[:300], usage.sent_model[:300]
        return self._answer_price(provider, model[:300], asked, sent, usage.modifiers, usage.is_reported)

    def known_name(self, model: str) -> str:
        """The name to book an unconfirmed model under. Totals are kept for ever, so no client may add names."""
        return next((name for name in (model, plain_name(model[:300])) if name in self._named), _OTHER_MODEL)

    def _look_up_answer(
        self, provider: str, model: str, asked: str, sent: str, modifiers: Modifiers, is_reported: bool
    ) -> tuple[str, Price]:
        """Price an answer by its model, or by the one asked for if the server has a name of its own for it."""
        price, settings = self._price(provider, model, sent, modifiers), self._config.providers.get(provider)
        is_anthropic = settings is None or settings.first_party or parse_url(settings.base_url).is_anthropic
        is_new_claude = _family_and_version(plain_name(model))[1]
        if settings and price.is_guess and not (is_anthropic or is_new_claude):
            other = self._price(provider, asked, sent, modifiers)
            if not other.is_guess:
                model, price = asked if settings.format.startswith("openai") else model, other
        return clean(model, LONGEST_MODEL) if is_reported else self.known_name(model), price

    def _look_up(self, provider: str, model: str, sent: str, modifiers: Modifiers) -> Price:
        table, name, settings = self._table, plain_name(model), self._config.providers.get(provider)
        configured = self._configured(provider, (model, name))
        found = configured or table.models.get(model) or table.models.get(name)
        listed, is_claude = found or self._newest(_family_and_version(name)[0]), "claude" in name
        if settings is not None and settings.price_factor is not None:
            factor = settings.price_factor
        else:
            factor = 1.0 if settings is None or configured else self._regional_factor(settings, sent, name)
        search = round(table.web_search * factor * 1e12)
        for field, value in zip(("speed", "service_tier", "inference_geo"), modifiers, strict=True):
            factor *= table.modifiers.get(f"{field}={value}", 1)
        if not is_claude:  # Anthropic's own priority tier is a commitment, and no price for each token
            factor *= (table.tiers | table.models.get(name, listed).tiers).get(str(modifiers[1]), 1)

        def scaled(prices: Sequence[float], long: Price | None = None) -> Price:
            uncached, output, read, write, write_1h = (round(price * factor * 1e6) for price in prices)
            guess = found is None, found is None and not is_claude
            return Price(uncached, output, read, write, write_1h, search, *guess, listed.long_from, long)

        return scaled(listed.prices, scaled(listed.long) if listed.long else None)

    def _newest(self, family: str) -> _Listed:
        """The price of a family's newest model, or else of the newest Opus."""
        versions = {name: _family_and_version(name) for name in self._table.models}
        kin = [name for name in versions if family and versions[name][0] == family]
        return self._table.models[max(kin, key=versions.__getitem__)] if kin else self._newest("opus")

    def _regional_factor(self, settings: Provider, sent: str, name: str) -> float:
        """A cloud charges more for a model that is kept to one geography. Bedrock's id tells, or else the host."""
        endpoint, host = endpoint_of(settings), parse_url(settings.base_url).origin.host
        if endpoint not in (BEDROCK, MANTLE, VERTEX):
            return 1.0
        if endpoint is VERTEX:
            place = settings.region if re.fullmatch(VERTEX.host, host) else None
        else:
            found = re.search(r"(?:^|/)(?:([a-z-]+)\.)?anthropic\.", sent)
            place = found and (found[1] or settings.region)
        if (settings.region or "").startswith("us-gov") or place == "us-gov":
            return self._table.modifiers["government_cloud"]
        is_surcharged = place not in (None, "global") and _family_and_version(name)[1] >= _FIRST_WITH_SURCHARGE
        return self._table.modifiers["regional_cloud"] if is_surcharged else 1.0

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
    """`us.anthropic.claude-sonnet-4-5-20250929-v1:0` and `anthropic/claude-4.5-sonnet` are `claude-sonnet-4-5`."""
    found = _WRAPPING.match(model.lower())
    name = found[1] if found else model
    if not name.startswith("claude"):
        return name
    # OpenRouter puts a way of routing, such as `:nitro`, after a colon.
    name = name.partition(":")[0].replace(".", "-").removesuffix("-0").removesuffix("-v2")
    if (parts := _CLAUDE.fullmatch(name)) is None:
        return name
    family, version = parts[1] or parts[4], parts[2] or parts[3]
    # Anthropic put the version first until Claude 4.
    return f"claude-{version}-{family}" if _family_and_version(name)[1] < (4,) else f"claude-{family}-{version}"


def _family_and_version(name: str) -> tuple[str, tuple[int, ...]]:
    """The family and version in a Claude model's plain name. Both are empty for any other name."""
    if (parts := _CLAUDE.match(name)) is None:
        return next((family for family in ("opus", "sonnet", "haiku") if name.startswith(f"claude-{family}")), ""), ()
    return parts[1] or parts[4], tuple(map(int, (parts[2] or parts[3]).split("-")))
