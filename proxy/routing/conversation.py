"""Names for a conversation that every worker and replica computes alike."""

import hashlib

from xxhash import xxh3_128_digest

from proxy.messages.outline.model import Outline
from proxy.messages.wire.splice import decode_items, edit_object, field

_USUAL_OPENING = b'{"role":"user","content":"'
_MOST_BLOCKS = 1000  # Only this many blocks of a first message go into its conversation's name.


def digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join([b"%d:%b" % (len(part), part) for part in parts])).digest()[:16]


def conversation_id(outline: Outline, session: bytes, agent: bytes) -> bytes:
    if session or agent:
        return digest(session, agent)
    if outline.envelope.user_id or not outline.messages:
        return digest(outline.envelope.user_id.encode())
    return _opening_digest(outline)


def session_name(outline: Outline) -> str:
    """Name the session of a request that has no session header. Each of a user's conversations gets its own."""
    opening, user = _opening_digest(outline) if outline.messages else b"", outline.envelope.user_id
    return (xxh3_128_digest(opening + user.encode()) if user else opening).hex()


def _opening_digest(outline: Outline) -> bytes:
    first = outline.messages[0]
    if not first.conversation:
        # Only the text counts, since a client may send it as a marked block in one turn and as a string in the next.
        message = outline.body[first.start : first.end]
        is_usual = message.startswith(_USUAL_OPENING) and message.endswith(b'"}')
        content = message[len(_USUAL_OPENING) - 1 : -1] if is_usual else field(message, "content")
        if content.startswith(b"["):
            blocks = map(bytes, decode_items(content)[:_MOST_BLOCKS])
            content = b",".join([field(block, "text") or edit_object(block, cache_control=None) for block in blocks])
        first.conversation = xxh3_128_digest(content)
    return first.conversation


def preamble_digest(outline: Outline) -> bytes:
    """Tells a hook or another side request from the main loop, with which it shares a session id."""
    envelope = outline.envelope
    if not envelope.preamble_digest:
        envelope.preamble_digest = digest(outline.member("system"), outline.member("tools"))
    return envelope.preamble_digest
