"""Damage that shows only in an upstream's refusal. A heal is a row: what the error looks like, and the edit."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec

from proxy.messages.outline import advisor_shape
from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.repairs import citations, documents, images
from proxy.messages.repairs.client_tools import rename_tool_ids
from proxy.messages.repairs.content import end_turns_on_text, remove_blank_text
from proxy.messages.repairs.markers import lift_inner_markers
from proxy.messages.repairs.references import remove_references_to_search
from proxy.messages.repairs.removal import remove_blocks
from proxy.messages.repairs.server_pairs import remove_pairs

ADVICE = "advice-unreadable"
ADVISOR = "advisor-refused"
REPEATED_IDS = "repeated-tool-id"
BLANK_TEXT = "blank-text"
THINKING = "thinking-refused"
FINAL_THINKING = "final-thinking"
SEARCH_REFERENCE = "search-reference"
CITATION = "citation-refused"
IMAGE = "image-refused"
DOCUMENT = "document-refused"
INNER_MARKER = "inner-marker"
INJECTION = "injection-refused"
MARKERS = "markers-refused"
OWN_EDITS = (INJECTION, MARKERS)  # Seamline made these edits by choice, and undoes them if no heal fits a 400.
ALWAYS = ("*",)  # the lesson of a heal that names nothing in particular
_PATH_INDEX = re.compile(r"(?<=\.)\d+")

Lessons = Mapping[str, frozenset[str]]
"""What one model has refused in one conversation, by cause. Blocks are named, so that newer ones still go."""

NO_LESSONS: Lessons = {}


@dataclass(frozen=True, slots=True)
class Refusal:
    status: int
    message: str
    code: str
    sent: Draft
    known: Lessons  # These were in force when the request was sent.


@dataclass(frozen=True, slots=True)
class Heal:
    cause: str
    wording: str  # a pattern, found in the error's message or code
    # This applies a lesson, and says whether the draft changed. If it is None, a policy or a provider reads the lesson.
    edit: Callable[[Draft, frozenset[str]], object] | None = None
    # This gives what to remember, or nothing if a resend would be no different. If it is None, the lesson is `ALWAYS`,
    # provided that the edit changes anything.
    learn: Callable[[Refusal], Iterable[str]] | None = None
    statuses: tuple[int, ...] = (400,)

    def lesson(self, refusal: Refusal) -> Iterable[str]:
        if refusal.status not in self.statuses or not re.search(self.wording, f"{refusal.message}\n{refusal.code}"):
            return ()
        try:
            if self.learn is not None:
                return self.learn(refusal)
            return ALWAYS if self.edit is None or self.edit(refusal.sent.copy(), frozenset(ALWAYS)) else ()
        except msgspec.ValidationError:  # a part that the outline had skipped is malformed, so no resend can pass
            return ()


def _is_clients_own_choice(refusal: Refusal) -> bool:
    return refusal.sent.envelope.sets_block_binding and "bound to a different conversation" in refusal.message


def _thinking_sent(refusal: Refusal) -> Iterable[str]:
    found = dict(refusal.sent.find(m.THINKING))
    # A client that strips a server tool's pair, as Claude Code does our Advisor's, can leave two of them touching.
    touches = any(later == (index, number + 1) for (index, number), later in pairwise(found))
    if _is_clients_own_choice(refusal) or ("cannot be modified" in refusal.message and not touches):
        return ()
    return (str(block.seal) for block in found.values())


def _without_thinking(draft: Draft, seals: frozenset[str]) -> int:
    return remove_blocks(draft, (place for place, block in draft.find(m.THINKING) if str(block.seal) in seals))


def _advisor_sent(refusal: Refusal) -> Iterable[str]:
    sent = refusal.sent
    is_mentioned = (sent.traits | sent.preamble_traits) & m.ADVISOR or any(map(advisor_shape.is_beta, sent.betas))
    return ALWAYS if is_mentioned else ()


HEALS = (
    Heal(
        THINKING,
        "Invalid `signature` in `thinking` block|Invalid `data` in `redacted_thinking` block"
        "|blocks in the latest assistant message cannot be modified",
        _without_thinking,
        _thinking_sent,
    ),
    Heal(
        ADVICE,
        "Advisor tool result content could not be processed",
        lambda draft, ids: remove_pairs(draft, lambda pair: pair.traits & m.REDACTED and pair.block.id in ids),
        lambda refusal: (block.id for _, block in refusal.sent.find(m.REDACTED)),
    ),
    Heal(
        ADVISOR,
        r"cannot be used as an advisor|Input tag 'advisor_|Unexpected value.*advisor-tool-",
        None,
        _advisor_sent,
    ),
    Heal(
        REPEATED_IDS,
        "`tool_use` ids must be unique",
        lambda draft, _: rename_tool_ids(draft, illegal=False, across_turns=True),
    ),
    Heal(
        BLANK_TEXT,
        "text content blocks must (?:contain non-whitespace text|be non-empty)",
        lambda draft, _: remove_blank_text(draft),
    ),
    Heal(
        FINAL_THINKING,
        "The final block in an assistant message cannot be `(?:redacted_)?thinking`",
        lambda draft, _: end_turns_on_text(draft),
    ),
    Heal(
        SEARCH_REFERENCE,
        r"Tool reference 'tool_search_tool_\w+' not found",
        lambda draft, _: remove_references_to_search(draft),
    ),
    Heal(
        CITATION,
        "Could not find search result for citation index|Invalid document index in document citation",
        citations.leave_out_citations,
        lambda refusal: citations.refused_citations(refusal.sent, of_documents="document index" in refusal.message),
    ),
    Heal(
        IMAGE,
        "image exceeds .{1,20} maximum|image dimensions exceed max allowed size|Could not process image",
        images.leave_out_images,
        lambda refusal: images.refused_images(refusal.sent, refusal.message),
    ),
    Heal(
        DOCUMENT,
        "The PDF specified (?:was not valid|is password protected)",
        documents.leave_out_documents,
        lambda refusal: documents.refused_documents(refusal.sent, refusal.message),
    ),
    Heal(
        INNER_MARKER,
        r"cache_control may not be specified within `tool_result\.content`",
        lambda draft, _: lift_inner_markers(draft),
    ),
)


def diagnose(refusal: Refusal, heals: Sequence[Heal], *, injected: bool, marked: bool = False) -> Lessons:
    """Return each lesson that this refusal adds to, with what it already held. Every heal that matches is used."""
    learned: dict[str, frozenset[str]] = {}
    for heal in heals:
        known = learned.get(heal.cause) or refusal.known.get(heal.cause, frozenset())
        if (grown := known.union(heal.lesson(refusal))) != known:
            learned[heal.cause] = grown
    may_be_ours = (injected or marked) and refusal.status == 400 and "prompt is too long" not in refusal.message
    if not learned and may_be_ours and not _is_clients_own_choice(refusal):
        return {
            cause: frozenset(ALWAYS) for cause, is_made in zip(OWN_EDITS, (injected, marked), strict=True) if is_made
        }
    return learned


def apply_lessons(draft: Draft, lessons: Lessons, heals: Sequence[Heal]) -> list[str]:
    """Leave out what is known to be refused; return the causes that changed the draft."""
    return [h.cause for h in heals if h.edit is not None and h.cause in lessons and h.edit(draft, lessons[h.cause])]


def is_same_error(first: str, second: str) -> bool:
    """A mend can shift the indexes in an error's path without changing what is wrong."""
    return _PATH_INDEX.sub("", first) == _PATH_INDEX.sub("", second)
