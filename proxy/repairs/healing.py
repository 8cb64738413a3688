"""Damage that shows only in an upstream's 400: which 400s can be healed, and what the resend leaves out."""

import re

from msgspec import Struct
from msgspec.structs import replace

from proxy.outline import advisor_shape
from proxy.outline import model as m
from proxy.outline.draft import Draft
from proxy.repairs.client_tools import rename_tool_ids
from proxy.repairs.content import remove_blank_text
from proxy.repairs.removal import remove_blocks
from proxy.repairs.server_pairs import remove_pairs

ADVICE = "advice-unreadable"
ADVISOR = "advisor-refused"
REPEATED_IDS = "repeated-tool-id"
BLANK_TEXT = "blank-text"
THINKING = "thinking-refused"
INJECTION = "injection-refused"
CAUSES = (ADVICE, ADVISOR, REPEATED_IDS, BLANK_TEXT, THINKING, INJECTION)

_WORDINGS = {
    ADVICE: re.compile("Advisor tool result content could not be processed"),
    ADVISOR: re.compile(r"cannot be used as an advisor|Input tag 'advisor_|Unexpected value.*advisor-tool-"),
    REPEATED_IDS: re.compile("`tool_use` ids must be unique"),
    BLANK_TEXT: re.compile("text content blocks must (?:contain non-whitespace text|be non-empty)"),
    THINKING: re.compile("Invalid `signature` in `thinking` block|Invalid `data` in `redacted_thinking` block"),
}
_PATH_INDEX = re.compile(r"(?<=\.)\d+")


class Refusals(Struct, frozen=True, omit_defaults=True):
    """What one provider has refused in one conversation. Blocks are named, so that newer ones still go."""

    thinking: frozenset[int] = frozenset()  # seals
    advice: frozenset[str] = frozenset()  # call ids
    advisor_for: frozenset[str] = frozenset()  # executor models
    repeated_ids: bool = False
    blank_text: bool = False


NO_REFUSALS = Refusals()


def diagnose(error: str, sent: Draft, model: str, known: Refusals, *, injected: bool) -> tuple[str, Refusals] | None:
    """The cause of a 400 and all that a resend must leave out, or `None` if a resend would be no different."""
    cause = next((cause for cause, wording in _WORDINGS.items() if wording.search(error)), None)
    if cause == THINKING and sent.envelope.sets_block_binding and "bound to a different conversation" in error:
        return None
    refusals = known
    if cause == THINKING:
        refusals = replace(known, thinking=known.thinking | {block.seal for _, block in sent.find(m.THINKING)})
    elif cause == ADVICE:
        refusals = replace(known, advice=known.advice | {block.id for _, block in sent.find(m.REDACTED)})
    elif cause == ADVISOR and _mentions_advisor(sent):
        refusals = replace(known, advisor_for=known.advisor_for | {model})
    elif cause == REPEATED_IDS and _rename_repeats(sent.copy()):
        refusals = replace(known, repeated_ids=True)
    elif cause == BLANK_TEXT and remove_blank_text(sent.copy()):
        refusals = replace(known, blank_text=True)
    if cause is not None and refusals != known:
        return cause, refusals
    return (INJECTION, known) if injected and may_be_injection(error) else None


def may_be_injection(error: str) -> bool:
    return "prompt is too long" not in error


def is_same_error(first: str, second: str) -> bool:
    """A mend can shift the indexes in an error's path without changing what is wrong."""
    return _PATH_INDEX.sub("", first) == _PATH_INDEX.sub("", second)


def leave_out_refused(draft: Draft, refusals: Refusals) -> list[str]:
    """Apply what is known to be refused; return the causes that changed the draft."""
    thinking = (place for place, block in draft.find(m.THINKING) if block.seal in refusals.thinking)
    changes = {
        THINKING: refusals.thinking and remove_blocks(draft, thinking),
        ADVICE: refusals.advice
        and remove_pairs(draft, lambda p: p.traits & m.REDACTED and p.block.id in refusals.advice),
        REPEATED_IDS: refusals.repeated_ids and _rename_repeats(draft),
        BLANK_TEXT: refusals.blank_text and remove_blank_text(draft),
    }
    return [cause for cause, count in changes.items() if count]


def _mentions_advisor(draft: Draft) -> bool:
    return bool((draft.traits | draft.preamble_traits) & m.ADVISOR) or any(map(advisor_shape.is_beta, draft.betas))


def _rename_repeats(draft: Draft) -> int:
    return rename_tool_ids(draft, illegal=False, across_turns=True)
