"""What a request cost: every pass of every attempt, each at its own model's price."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from proxy.messages.stream.message import Json, as_list, as_object
from proxy.messages.stream.usage import ADVISOR_ITERATION, Spend
from proxy.money.ledger.rows import LONGEST_MODEL, Charge, clean
from proxy.money.prices import BYTES_IN_A_TOKEN, Prices, count, prompt_tokens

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
        usage = spend.usage
        if not (spend.is_final and usage):
            total.is_estimated, usage = True, _estimate(spend)
        if listed := as_list(usage.get("iterations")):
            for part, model, is_billed in _passes(spend, usage, list(map(as_object, listed))):
                _charge(total, prices, spend, part, model, is_billed)
        else:
            is_billed = spend.has_output or _is_billed_without_output(spend.ending)
            _charge(total, prices, spend, usage, prices.answering(spend), is_billed)
    return total


def _charge(total: Bill, prices: Prices, spend: Spend, part: Json, model: str, is_billed: bool) -> None:
    model = clean(model, LONGEST_MODEL)
    price = prices.of(spend.provider, model, spend.usage, 0)
    if price.long and _prompt(spend, part) > price.long_from:
        price = price.long
    if not spend.usage:
        model = prices.known_name(model)
    elif price.is_guess:
        total.is_estimated = True
        total.unpriced += (model,)
    uncached, output = count(part, "input_tokens"), count(part, "output_tokens")
    read, written = count(part, "cache_read_input_tokens"), count(part, "cache_creation_input_tokens")
    hour = written and min(written, _hour_writes(part))
    searches = count(as_object(part["server_tool_use"]), "web_search_requests") if "server_tool_use" in part else 0
    cost = price.cost(uncached, output, read, written - hour, hour, searches) if is_billed else 0
    role = "advisor" if spend.is_advisor or part.get("type") == ADVISOR_ITERATION else "executor"
    charge = Charge(spend.provider, model, role, uncached, output, read, written, cost, spend.on_own_credential)
    total.charges.append(charge)
    total.cost += cost


def _estimate(spend: Spend) -> Json:
    """For an answer that ended before its final usage."""
    usage = dict(spend.usage)
    if not prompt_tokens(usage):
        usage["input_tokens"] = spend.request_bytes // BYTES_IN_A_TOKEN
    usage["output_tokens"] = max(count(usage, "output_tokens"), -(-spend.output_characters // BYTES_IN_A_TOKEN))
    return usage


def _prompt(spend: Spend, part: Json) -> int:
    """The size that chooses a price tier. Without `iterations`, a server tool's loop reports its passes added up."""
    if spend.usage.get("iterations"):
        return prompt_tokens(part)
    if "server_tool_use" not in spend.opening and (first := prompt_tokens(spend.opening)):
        return first
    return 0 if any(as_object(part.get("server_tool_use")).values()) else prompt_tokens(part)


def _hour_writes(usage: Json) -> int:
    return count(as_object(usage.get("cache_creation")), "ephemeral_1h_input_tokens")


def _passes(spend: Spend, usage: Json, parts: Sequence[Json]) -> Iterator[tuple[Json, str, bool]]:
    """Each iteration, with what only the top level reports; its model; and whether it is billed."""
    fallbacks = list(spend.fallbacks)
    answering = spend.model or spend.target_model
    hour_writes = _hour_writes(usage)
    for number, part in enumerate(parts, 1):
        model, is_billed, is_last = part.get("model"), True, number == len(parts)
        has_output = spend.has_output and (not spend.fallbacks or count(part, "output_tokens") > 0)
        if is_last:
            is_billed = has_output or _is_billed_without_output(spend.ending)
        elif fallbacks and _declined(part, parts[number]):
            fallback = fallbacks.pop(0)
            model = model or as_object(fallback.get("from")).get("model")
            answering = as_object(fallback.get("to")).get("model") or answering
            is_billed = has_output or as_object(fallback.get("trigger")).get("category") in _BILLED_REFUSALS
        elif parts[number].get("type") == "fallback_message" and part.get("type") == "message":
            is_billed = count(part, "output_tokens") > 0  # declined, and no block says why
        part = part | {"server_tool_use": usage.get("server_tool_use") if is_last else None}
        if part.get("type") != ADVISOR_ITERATION:
            part["cache_creation"] = part.get("cache_creation") or {"ephemeral_1h_input_tokens": hour_writes}
            hour_writes -= min(_hour_writes(part), count(part, "cache_creation_input_tokens"))
        yield part, str(model or answering), is_billed


def _declined(part: Json, following: Json) -> bool:
    """Whether this pass is the one after which another model took over."""
    if part.get("type") != "message":
        return False
    kind = following.get("type")
    return kind == "fallback_message" or (kind == "message" and following.get("model") != part.get("model"))


def _is_billed_without_output(ending: Json) -> bool:
    category = as_object(ending.get("stop_details")).get("category")
    return ending.get("stop_reason") != "refusal" or category in _BILLED_REFUSALS
