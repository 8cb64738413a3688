"""What the policies decided for one turn, for the next to reuse. That turn then has only its messages checked."""

from msgspec import Struct

from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft, Preamble
from proxy.messages.reasons import SEARCH_EXPANDED
from proxy.messages.stream.pairing import Watch
from proxy.routing.policy.advisor import Ruling

# The policies look inside messages that have any of these, so no earlier decision can stand for such a history.
_LOOKED_INTO = m.DEFINITION | m.LOOSE | m.PADDED | m.UNKNOWN_VARIANT
# For these traits, the policies ask only whether the history has any.
_ASKED_ABOUT = m.ADVISOR | m.SEARCH | m.REFERENCES | m.DEFERRED
DECIDING_TRAITS = _LOOKED_INTO | _ASKED_ABOUT


class Precedent(Struct, gc=False):
    """The policies' edits outside the messages. They hold only for a request with the same tools and `case`."""

    case: tuple[object, ...]  # all else that the policies read: the config, the target, the caller and the traits
    preamble: Preamble
    ruling: Ruling
    watch: Watch
    reasons: tuple[str, ...]
    injected: bool
    deferred_tokens: int


def can_stand(draft: Draft, ruling: Ruling, reasons: list[str]) -> bool:
    """Whether the policies would decide the same for any history with these traits."""
    has_advisor = (draft.traits | draft.outline.envelope.traits) & m.ADVISOR
    return not (
        draft.traits & _LOOKED_INTO
        or draft.messages is not draft.outline.messages
        or draft.system is not draft.envelope.system
        or (has_advisor and draft.traits & _ASKED_ABOUT and not ruling.forwards)  # They may remove a later block.
        or ruling.allowance is not None  # An allowance shrinks with each use.
        or SEARCH_EXPANDED in reasons  # Expansion loads the tools that the history calls.
    )
