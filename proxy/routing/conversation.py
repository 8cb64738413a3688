"""Names for a conversation that every worker and replica computes alike."""

import hashlib

from proxy.outline.draft import Draft
from proxy.outline.model import Outline
from proxy.wire.splice import edit_object, field


def digest(*parts: bytes) -> bytes:
    state = hashlib.sha256()
    for part in parts:
        state.update(b"%d:" % len(part))
        state.update(part)
    return state.digest()[:16]


def conversation_id(outline: Outline, session: bytes, agent: bytes) -> bytes:
    if session or agent:
        return digest(session, agent)
    if outline.envelope.user_id or not outline.messages:
        return digest(outline.envelope.user_id.encode())
    # A first message is a marked block while it is also the last, and may be a plain string afterwards.
    blocks = Draft(outline).open(outline.messages[0])
    return digest(*(field(block.raw, "text") or edit_object(block.raw, cache_control=None) for block in blocks))


def preamble_digest(outline: Outline) -> bytes:
    """Tells a hook or another side request from the main loop, with which it shares a session id."""
    envelope = outline.envelope
    if not envelope.preamble_digest:
        envelope.preamble_digest = digest(outline.member("system"), outline.member("tools"))
    return envelope.preamble_digest
