"""The one reading of what an upstream said that a request used. Bills, the cache diagnosis and spans all start here."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

from proxy.messages.estimate import Modifiers, estimate_tokens
from proxy.messages.stream.message import Json, as_object
from proxy.messages.stream.usage import ADVISOR_ITERATION, LegUsage

MOST_TOKENS = 10**9  # in one count; this keeps an upstream's nonsense within the ledger's integers
_MOST_STATED_USD = 1e6  # for the same reason
# A refusal before any output is free, except in these categories.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_FEWEST_LOST, _SMALLEST_SHARE = 1024, 0.05


class Pass(Struct, gc=False):
    """One run of one model over one prompt. The bill fills in its cost."""

    provider: str = ""
    model: str = ""
    input: int = 0  # uncached
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # of `cache_write`
    prompt: int = 0  # the size that chooses a price tier
    role: str = "executor"  # or advisor
    is_own: bool = False  # it ran on the caller's own credential
    searches: int = 0
    is_billed: bool = True
    cost: int = 0
    unpriced: int = 0  # a guess, in place of `cost`, for a model with no price

    @property
    def may_have_missed(self) -> bool:
        return self.cache_write + self.input > _FEWEST_LOST

    def lost(self, left: int) -> int:
        """How many of the tokens that the predecessor left it paid for again; 0 if too few to be a miss."""
        lost = min(left, self.prompt) - self.cache_read
        return lost if lost > _FEWEST_LOST and lost > _SMALLEST_SHARE * left else 0


UNTOLD = Pass()  # stands for a pass that the usage does not show, so that neither this turn nor the next is a miss


class Usage(Struct, gc=False):
    """What one upstream request used."""

    passes: Sequence[Pass]  # to be billed; one may be the sum of a server tool's loop
    first: Pass  # the executor's first pass, which shows what the cache held
    last: Pass  # and its last, which shows what the cache holds now
    is_estimated: bool
    is_reported: bool  # some usage came, so the upstream has confirmed the model's name
    is_answered: bool
    is_advisor: bool
    modifiers: Modifiers  # its speed, service tier and inference geography
    stated_cost: float | None  # in dollars
    asked_model: str
    sent_model: str
    message_id: str
    stop_reason: object
    thinking_tokens: int


_Count = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
_Word = Annotated[str, Meta(max_length=40)] | None


class _Details(Struct, gc=False):
    ephemeral_1h_input_tokens: _Count = 0
    web_search_requests: _Count = 0
    thinking_tokens: _Count = 0


class _Said(Struct, gc=False):
    """A `usage` object, or one of its iterations."""

    input_tokens: _Count = 0
    output_tokens: _Count = 0
    cache_read_input_tokens: _Count = 0
    cache_creation_input_tokens: _Count = 0
    cache_creation: _Details | None = None
    server_tool_use: _Details | None = None
    output_tokens_details: _Details | None = None
    speed: _Word = None
    service_tier: _Word = None
    inference_geo: _Word = None
    iterations: list[Any] | None = None
    cost: Annotated[float, Meta(ge=0, le=_MOST_STATED_USD)] | None = None  # what a gateway says that it charged
    is_byok: Any = None  # On the user's own key, OpenRouter's `cost` is only its fee.


def read_usage(leg: LegUsage) -> Usage:
    said = _validate(leg.usage | leg.billing if leg.billing else leg.usage)
    whole = _read_pass(leg, said, leg.model or leg.target_model)
    is_estimated = not (leg.is_final and leg.usage)
    if is_estimated:
        whole.input = whole.input if whole.prompt else leg.prompt_estimate
        whole.prompt = whole.prompt or whole.input
        whole.output = max(whole.output, estimate_tokens(leg.output_characters))
    if said.server_tool_use is not None:
        whole.searches = said.server_tool_use.web_search_requests
    if said.iterations:
        passes, first, last = _read_iterations(leg, said, whole, list(map(as_object, said.iterations)))
    else:
        whole.is_billed = leg.has_output or _is_billed_without_output(leg.ending)
        passes = [whole]
        last = first = _single_pass(leg, said, whole) if leg.usage else UNTOLD
    return Usage(
        passes,
        first,
        last,
        is_estimated,
        bool(leg.usage),
        leg.has_output or leg.is_final,
        leg.is_advisor,
        (said.speed, said.service_tier, said.inference_geo),
        None if said.is_byok else said.cost,
        leg.target_model,
        leg.sent_model,
        leg.message_id,
        leg.ending.get("stop_reason"),
        said.output_tokens_details.thinking_tokens if said.output_tokens_details else 0,
    )


def _validate(usage: Json) -> _Said:
    """An upstream may send anything at all. A field that makes no sense counts as missing."""
    try:
        return convert(usage, _Said)
    except ValidationError:
        if len(usage) == 1:
            return _Said()
    fields = [name for name in _Said.__struct_fields__ if name in usage]
    return _Said(**{name: getattr(_validate({name: usage[name]}), name) for name in fields})


def _read_pass(leg: LegUsage, said: _Said, model: str) -> Pass:
    uncached, read, written = said.input_tokens, said.cache_read_input_tokens, said.cache_creation_input_tokens
    hour = min(written, said.cache_creation.ephemeral_1h_input_tokens) if said.cache_creation else 0
    role, prompt = "advisor" if leg.is_advisor else "executor", uncached + read + written
    return Pass(
        leg.provider, model, uncached, said.output_tokens, read, written, hour, prompt, role, leg.on_own_credential
    )


def _single_pass(leg: LegUsage, said: _Said, whole: Pass) -> Pass:
    """Without `iterations`, a server tool's loop reports its passes added up, and only `message_start` shows one.

    A sum is no prompt's size, so `whole.prompt` is corrected too.
    """
    opening, has_looped = leg.opening, said.server_tool_use is not None
    has_same_input = opening.get("input_tokens") == whole.input
    if not has_looped and has_same_input and opening.get("cache_read_input_tokens", 0) == whole.cache_read:
        return whole
    first = _read_pass(leg, _validate(opening), whole.model)
    # A gateway may open with a guess that has no cache counts, and close with the real ones.
    is_guess = not (has_looped or first.cache_read or first.cache_write) and (whole.cache_read or whole.cache_write)
    if 0 < first.prompt < whole.prompt and "cache_read_input_tokens" in opening and not is_guess:
        whole.prompt = first.prompt
        return first
    if not has_looped or (first.prompt == whole.prompt and "server_tool_use" not in opening):
        return whole
    if any(as_object(leg.usage.get("server_tool_use")).values()):
        whole.prompt = 0
    return UNTOLD


def _read_iterations(leg: LegUsage, said: _Said, whole: Pass, parts: Sequence[Json]) -> tuple[list[Pass], Pass, Pass]:
    """Each iteration, with what only the top level reports; and the executor's first and last."""
    fallbacks, answering = list(leg.fallbacks), whole.model
    hour_writes = said.cache_creation.ephemeral_1h_input_tokens if said.cache_creation else 0
    passes, executors = [], []
    for number, part in enumerate(parts, 1):
        one = _read_pass(leg, _validate(part), str(part.get("model") or answering))
        has_output = leg.has_output and (not leg.fallbacks or one.output > 0)
        if number == len(parts):
            one.is_billed, one.searches = has_output or _is_billed_without_output(leg.ending), whole.searches
        elif fallbacks and _declined(part, parts[number]):
            fallback = fallbacks.pop(0)
            answering = as_object(fallback.get("to")).get("model") or answering
            one.model = str(part.get("model") or as_object(fallback.get("from")).get("model") or answering)
            one.is_billed = has_output or as_object(fallback.get("trigger")).get("category") in _BILLED_REFUSALS
        elif parts[number].get("type") == "fallback_message" and part.get("type") == "message":
            one.is_billed = one.output > 0  # it declined, and no block says why
        if part.get("type") == ADVISOR_ITERATION:
            one.role = "advisor"
        else:
            if not part.get("cache_creation"):
                one.cache_write_1h = min(hour_writes, one.cache_write)
            hour_writes = max(hour_writes - one.cache_write_1h, 0)
            # After a compaction or a fallback, the API has read another prompt, or read it with another model.
            executors.append(one if part.get("type") == "message" else UNTOLD)
        passes.append(one)
    return (passes, executors[0], executors[-1]) if executors else (passes, UNTOLD, UNTOLD)


def _declined(part: Json, following: Json) -> bool:
    """Whether this pass is the one after which another model took over."""
    if part.get("type") != "message":
        return False
    kind = following.get("type")
    return kind == "fallback_message" or (kind == "message" and following.get("model") != part.get("model"))


def _is_billed_without_output(ending: Json) -> bool:
    category = as_object(ending.get("stop_details")).get("category")
    return ending.get("stop_reason") != "refusal" or category in _BILLED_REFUSALS
