"""What a request cost: every pass of every attempt, each at its own model's price."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from proxy.ledger.prices import BYTES_IN_A_TOKEN, Prices, count, prompt_tokens
from proxy.ledger.rows import LONGEST_MODEL, Charge, clean
from proxy.stream.message import Json, as_list, as_object
from proxy.stream.usage import ADVISOR_ITERATION, Spend

# A refusal before any output is free, except in these categories.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


class Bill(Struct, gc=False):
    charges: list[Charge] = []
    cost: int = 0
    is_estimated: bool = False
    unpriced: tuple[str, ...] = ()  # models

    @property
    def budgeted(self) -> int:
        """The cost that did not go on the caller's own credential."""
        return sum(charge.cost for charge in self.charges if not charge.is_own)

    @property
    def tokens(self) -> int:
        """All but cache reads."""
        return sum(charge.input + charge.cache_write + charge.output for charge in self.charges)


def bill(prices: Prices, spends: Iterable[Spend]) -> Bill:
    total = Bill()
    for spend in spends:
        total.is_estimated |= not (spend.is_final and spend.usage)
        _add(total, prices, spend)
    return total


def _add(total: Bill, prices: Prices, spend: Spend) -> None:
    usage = spend.usage if spend.is_final and spend.usage else _estimate(spend)
    listed = as_list(usage.get("iterations"))
    passes = list(map(as_object, listed)) if listed else [usage]
    terms = _terms(spend, passes)
    searches = count(as_object(usage.get("server_tool_use")), "web_search_requests")
    prompt = None if listed else _prompt(spend, usage)
    hour_writes = _hour_writes(usage)  # the top level's split, for passes without one
    for number, (part, (model, is_billed)) in enumerate(zip(passes, terms, strict=True), 1):
        price = prices.of(spend.provider, model, usage, prompt_tokens(part) if prompt is None else prompt)
        total.is_estimated |= price.is_guess
        if not spend.usage:
            model = prices.known_name(model)
        elif price.is_guess:
            total.unpriced += (model,)
        uncached, output = count(part, "input_tokens"), count(part, "output_tokens")
        read, written = count(part, "cache_read_input_tokens"), count(part, "cache_creation_input_tokens")
        hour = written and min(written, _hour_writes(part) if part.get("cache_creation") else max(hour_writes, 0))
        hour_writes -= hour
        searched = searches if number == len(passes) else 0
        cost = price.cost(uncached, output, read, written - hour, hour, searched) if is_billed else 0
        role = "advisor" if spend.is_advisor or part.get("type") == ADVISOR_ITERATION else "executor"
        total.charges.append(
            Charge(spend.provider, model, role, uncached, output, read, written, cost, spend.on_own_credential)
        )
        total.cost += cost


def _estimate(spend: Spend) -> Json:
    """For an answer that ended before its final usage."""
    usage = dict(spend.usage)
    if not prompt_tokens(usage):
        usage["input_tokens"] = spend.request_bytes // BYTES_IN_A_TOKEN
    usage["output_tokens"] = max(count(usage, "output_tokens"), -(-spend.output_characters // BYTES_IN_A_TOKEN))
    return usage


def _prompt(spend: Spend, usage: Json) -> int | None:
    """The size that chooses a price tier, if not the usage's own: a server tool's loop adds its passes up."""
    tools = as_object(usage.get("server_tool_use"))
    if "server_tool_use" not in spend.opening and spend.opening and (first := prompt_tokens(spend.opening)):
        return first
    return 0 if any(tools.values()) else None


def _hour_writes(usage: Json) -> int:
    return count(as_object(usage.get("cache_creation")), "ephemeral_1h_input_tokens")


def _terms(spend: Spend, passes: Sequence[Json]) -> list[tuple[str, bool]]:
    """Each pass's model, and whether it is billed."""
    terms = []
    fallbacks = list(spend.fallbacks)
    answering = spend.model or spend.target_model
    for number, part in enumerate(passes, 1):
        model, is_billed = part.get("model"), True
        if fallbacks and number < len(passes) and _declined(part, passes[number]):
            fallback = fallbacks.pop(0)
            model = model or as_object(fallback.get("from")).get("model")
            answering = as_object(fallback.get("to")).get("model") or answering
            is_billed = bool(count(part, "output_tokens")) or _is_billed(fallback.get("trigger"))
        elif number == len(passes) and spend.ending.get("stop_reason") == "refusal":
            has_output = count(part, "output_tokens") if spend.fallbacks else spend.has_output
            is_billed = bool(has_output) or _is_billed(spend.ending.get("stop_details"))
        terms.append((clean(str(model or answering), LONGEST_MODEL), is_billed))
    return terms


def _declined(part: Json, following: Json) -> bool:
    """Whether this pass is the one after which another model took over."""
    if part.get("type") != "message":
        return False
    kind = following.get("type")
    return kind == "fallback_message" or (kind == "message" and following.get("model") != part.get("model"))


def _is_billed(refusal: object) -> bool:
    return as_object(refusal).get("category") in _BILLED_REFUSALS
