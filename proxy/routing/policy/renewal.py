"""Which requests may be sent again to renew their cache entry, and as what."""

from msgspec.structs import replace

from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.model import Outline
from proxy.messages.repairs.server_pairs import server_pairs
from proxy.messages.stream.message import as_object
from proxy.messages.wire.text import read_object
from proxy.routing.providers.base import Order, Outbound, Provider


def is_renewable(draft: Draft) -> bool:
    """False if the API would refuse it with `max_tokens` 0, or if sending it again could do something again."""
    envelope = draft.envelope
    if envelope.is_renewable is None:
        envelope.is_renewable = _has_renewable_settings(draft.outline)
    if envelope.is_renewable and draft.traits & m.LOOSE:
        return not any(pair.is_pending for pair in server_pairs(draft.messages))
    return envelope.is_renewable


def _has_renewable_settings(outline: Outline) -> bool:
    envelope = outline.envelope
    if envelope.is_extraction or envelope.has_thread or envelope.resumes:
        return False
    if any(outline.member(name) not in (b"", b"null") for name in ("compaction", "fallback_credit_token")):
        return False
    thinking, context = (as_object(read_object(outline.member(name))) for name in ("thinking", "context_management"))
    edits = context.get("edits")
    kinds = [str(as_object(edit).get("type")) for edit in edits] if isinstance(edits, list) else []
    return thinking.get("type") != "enabled" and not any(kind.startswith("compact") for kind in kinds)


def renewal_of(order: Order, provider: Provider) -> Outbound:
    """The same request, for no output and not streamed. Its body is mostly views of the turn's."""
    draft = order.draft.copy()
    draft.envelope = replace(draft.envelope, stream=False, max_tokens=0)  # A cloud's path depends on `stream`.
    draft.set_member("max_tokens", b"0")
    draft.set_member("stream", None)
    return provider.encode(replace(order, draft=draft, original=None))
