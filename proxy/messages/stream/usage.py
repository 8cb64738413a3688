"""Token usage across the legs of one message."""

from collections.abc import Sequence

from msgspec import Struct

from proxy.messages.stream.message import Json, as_object, merge_usage

COUNTS = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_OF_THE_INPUT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "iterations")
# The API's names for the cache counts, and their names in Bedrock's invocation metrics.
_CACHE_COUNTS = {
    "cache_read_input_tokens": "cacheReadInputTokenCount",
    "cache_creation_input_tokens": "cacheWriteInputTokenCount",
}
ADVISOR_ITERATION = "advisor_message"
DELTA_FRAMING = 115  # the bytes of a delta event that are not its text, roughly


class LegUsage(Struct):
    """What the upstream said of one request's usage, as it came. `money/usage.py` reads it for the bill."""

    provider: str
    model: str  # the upstream's name for it; the target's, until the answer says
    usage: Json  # empty if none came
    is_advisor: bool = False
    target_model: str = ""
    sent_model: str = ""  # the provider's id for that one
    message_id: str = ""
    on_own_credential: bool = False
    opening: Json = {}  # the usage in `message_start`
    is_final: bool = False  # the closing usage came
    prompt_estimate: int = 0  # in tokens, in case no usage comes
    billing: Json | None = None  # what a decoder learned that the events do not show
    output_characters: int = 0  # roughly, in the deltas so far
    has_output: bool = False  # a content block began
    ending: Json = {}  # the closing `delta`, with `stop_reason` and `stop_details`
    fallbacks: list[Json] = []  # the `fallback` blocks, in order

    @property
    def has_input(self) -> bool:
        return any(map(self.usage.get, _OF_THE_INPUT))

    def note_closing(self, usage: Json) -> None:
        """Take in the usage of a `message_delta`. Some gateways fill its input counts with zeros, which say nothing."""
        if 0 in usage.values() and not any(map(usage.get, _OF_THE_INPUT)) and self.opening:
            usage = {name: value for name, value in usage.items() if name not in (*_OF_THE_INPUT, "cache_creation")}
        merge_usage(self.usage, usage)

    def note_stop(self, event: Json) -> None:
        """Bedrock may give the cache counts only in `message_stop`, whichever route or gateway its events come by."""
        if any(map(self.usage.get, _CACHE_COUNTS)):
            return
        usage, metrics = as_object(event.get("usage")), as_object(event.get("amazon-bedrock-invocationMetrics"))
        counts = {name: usage.get(name) or metrics.get(metric) for name, metric in _CACHE_COUNTS.items()}
        if any(counts.values()):
            merge_usage(self.usage, counts | {"cache_creation": usage.get("cache_creation")})

    def note_block(self, block: Json) -> None:
        if block.get("type") == "fallback":
            self.fallbacks.append(block)
        else:
            self.has_output = True

    def iterations(self) -> list[Json]:
        listed = self.usage.get("iterations")
        if isinstance(listed, list) and listed and not self.is_advisor:
            return list(map(as_object, listed))
        entry = {"type": ADVISOR_ITERATION, "model": self.model} if self.is_advisor else {"type": "message"}
        counts = {name: self.usage.get(name) or 0 for name in COUNTS}
        breakdown = self.usage.get("cache_creation")
        return [entry | counts | ({"cache_creation": breakdown} if breakdown else {})]


def total_usage(spends: Sequence[LegUsage]) -> Json:
    """As the API reports it: the top level sums the executor's passes, and only `iterations` shows the Advisor."""
    total: Json = {}
    for spend in spends:
        if not spend.is_advisor:
            total = _add(total, spend.usage)
    return total | {"iterations": [entry for spend in spends for entry in spend.iterations()]}


def _add(total: Json, usage: Json) -> Json:
    summed = dict(total)
    for name, value in usage.items():
        if isinstance(value, dict):
            summed[name] = _add(as_object(total.get(name)), value)
        elif type(value) is int and type(total.get(name)) is int:
            summed[name] += value
        elif value is not None:
            summed[name] = value
    return summed
