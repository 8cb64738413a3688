"""The ways in which OpenAI-style hosts differ, and the refusals that reveal each.

A lesson here is a set of quirks, which the translation reads. A request is resent only twice, so a refusal that shows
which host this is also teaches that host's other quirks.
"""

import re
from collections.abc import Callable, Iterable

from msgspec import Struct

from proxy.messages.outline import model as m
from proxy.messages.repairs.healing import Heal, Lessons, Refusal

NOTES_AS_USER = "notes-as-user"  # a system message may only come first
BRIDGES = "bridges"  # only the assistant may speak after a tool
NINE_CHARACTER_IDS = "nine-character-ids"
SIGNED_CALLS = "signed-calls"
REASONED_CALLS = "reasoned-calls"
PLAIN_SCHEMAS = "plain-schemas"
NO_STRICT = "no-strict"
NO_EFFORT_WITH_TOOLS = "no-effort-with-tools"
NO_IMAGES, NO_FILES = "no-images", "no-files"
NO_EFFORT, NO_SUMMARY, NO_SEALED_REASONING = "no-effort", "no-summary", "no-sealed-reasoning"
NO_STOP, NO_SAMPLING = "no-stop", "no-sampling"
OLDER_LIMIT_NAME, NEWER_LIMIT_NAME = "older-limit-name", "newer-limit-name"
NO_STREAM_OPTIONS, NO_MARKER = "no-stream-options", "no-marker"
MOST_TOKENS = "most-tokens:"  # The highest `max_tokens` that the model takes follows the colon.
TAKES_EFFORT = "effort:"  # A level that the model takes follows the colon.
UNREADABLE = "unreadable:"  # The seal of a thinking block follows the colon.

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_MISTRAL = (NOTES_AS_USER, BRIDGES, NINE_CHARACTER_IDS)
# Not every model refuses `stop`, but applying it to the answer instead gives the client the same text.
_OPENAI = (PLAIN_SCHEMAS, NO_STOP)
_BY_PARAMETER = {
    "reasoning_effort": (NO_EFFORT,),
    "reasoning.effort": (NO_EFFORT, NO_SUMMARY),
    "reasoning.summary": (NO_SUMMARY,),
    "max_completion_tokens": (OLDER_LIMIT_NAME,),
    "max_tokens": (NEWER_LIMIT_NAME, NO_STOP),
    "stream_options": (NO_STREAM_OPTIONS,),
    "stop": (NO_STOP,),
    "temperature": (NO_SAMPLING, NO_STOP),
    "top_p": (NO_SAMPLING, NO_STOP),
}
_PARAMETERS = (
    r"(?:Unsupported parameter|Unknown parameter|Unrecognized request arguments? supplied): '?([\w., ]+)"
    r"|Unsupported value: '(temperature|top_p)'"
    r"""|extra_forbidden['"], ?['"]loc['"]: ?[\[(]['"]body['"], ?['"](\w+)"""  # Mistral's API, and older vLLM
)
_TOKEN_RANGE = r"(?i)range of max_tokens (?:is|should be) \[1, ?([1-9]\d{0,8})\]"
_MENDABLE_SCHEMA = r"not a 'regex'|missing items|not a valid format|'(?:allOf|oneOf)' is not permitted|at the top level"


class Dialect(Struct, frozen=True, gc=False):
    """All that a translation depends on, apart from the request."""

    format: str
    provider: str
    reasoning_field: str | None
    quirks: frozenset[str]


def quirks_of(lessons: Lessons) -> frozenset[str]:
    return frozenset().union(*lessons.values())


def _row(
    cause: str,
    wording: str,
    *quirks: str,
    read: Callable[[Refusal], Iterable[str]] | None = None,
    also: tuple[str, ...] = (),
    statuses: tuple[int, ...] = (400, 422),
) -> Heal:
    """Make a heal. `quirks`, and those that `read` finds, mend the refusal. `also` are this host's other quirks."""

    def learn(refusal: Refusal) -> Iterable[str]:
        found = {*quirks, *(read(refusal) if read else ())}
        return () if found <= quirks_of(refusal.known) else found.union(also)

    return Heal(cause, wording, learn=learn, statuses=statuses)


def _refused_parameters(refusal: Refusal) -> Iterable[str]:
    listed = ",".join(map("".join, re.findall(_PARAMETERS, refusal.message)))
    return (quirk for name in re.split("[, ]+", listed) for quirk in _BY_PARAMETER.get(name.rstrip("."), ()))


def _stated_limit(refusal: Refusal) -> Iterable[str]:
    return [MOST_TOKENS + most for most in re.findall(_TOKEN_RANGE, refusal.message)]


def _listed_efforts(refusal: Refusal) -> Iterable[str]:
    listed = refusal.message.partition("Supported values")[2]
    return [TAKES_EFFORT + effort for effort in EFFORTS if f"'{effort}'" in listed] or (NO_EFFORT,)


def _schema_fault(refusal: Refusal) -> Iterable[str]:
    is_mendable = re.search(_MENDABLE_SCHEMA, refusal.message) and PLAIN_SCHEMAS not in quirks_of(refusal.known)
    return (PLAIN_SCHEMAS if is_mendable else NO_STRICT,)


def _reasoning_sent(refusal: Refusal) -> Iterable[str]:
    return (f"{UNREADABLE}{block.seal}" for _, block in refusal.sent.find(m.MINTED))


HEALS = (
    _row("parameter-refused", _PARAMETERS, read=_refused_parameters, also=(PLAIN_SCHEMAS,)),
    _row("parameter-refused", "cache_control", NO_MARKER),
    _row("limit-refused", _TOKEN_RANGE, read=_stated_limit),
    _row(
        "effort-refused",
        rf"Unsupported value: '(?:reasoning[_.]effort|{'|'.join(EFFORTS)})'",
        read=_listed_efforts,
        also=_OPENAI,
    ),
    _row("schema-refused", "Invalid schema for (?:function|response_format)", read=_schema_fault, also=_OPENAI),
    _row("late-system-message", "(?i)system message must be at the beginning", NOTES_AS_USER, statuses=(400, 422, 500)),
    _row("media-refused", "unknown variant `(?:image_url|file)`", NO_IMAGES, NO_FILES),
    _row(
        "media-refused",
        "No endpoints found that support image input|image input is not supported|is not a multimodal model"
        "|image_url is only supported by certain models",
        NO_IMAGES,
        statuses=(400, 404, 422, 500),
    ),
    _row(
        "effort-refused", "Function tools with reasoning_effort are not supported", NO_EFFORT_WITH_TOOLS, also=_OPENAI
    ),
    _row("role-order", r"Unexpected role '(?:user|system)' after role|Expected last role .{0,99}got system", *_MISTRAL),
    _row("call-id-refused", "must be a-z, A-Z, 0-9, with a length of 9", *_MISTRAL),
    _row("call-unsigned", "missing a `?thought_signature", SIGNED_CALLS),
    _row(
        "reasoning-missing",
        "`reasoning_content` in the thinking mode must be passed back|Missing `reasoning_content`"
        "|reasoning_content is missing",
        REASONED_CALLS,
    ),
    _row("parameter-refused", "Encrypted content is not supported", NO_SEALED_REASONING, also=(PLAIN_SCHEMAS,)),
    _row(
        "reasoning-unreadable",
        r"invalid_encrypted_content|encrypted content .{0,200}could not be verified",
        read=_reasoning_sent,
    ),
)
