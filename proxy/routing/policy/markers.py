"""Adds cache markers to a request that has none, where what they cache is likely to be sent again."""

import math
import time

from msgspec import Struct
from xxhash import xxh3_128

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_system
from proxy.messages.outline.draft import Draft, edit_block
from proxy.messages.outline.model import Outline
from proxy.messages.repairs.removal import edit_blocks, last_carrier
from proxy.messages.wire.splice import edit_array, edit_object, items
from proxy.routing.conversation import preamble_digest
from proxy.routing.state.table import Table
from proxy.routing.table import Target

_MARKER = b'{"type":"ephemeral"}'
_REMEMBERED_SECONDS = 3600
_MOST_NEW_MESSAGES = 8  # A request counts as extending another only if it adds no more messages than this.


class Repeats(Struct, gc=False):
    """How many seconds ago the caller sent these tools and this system prompt, and a request that this one extends."""

    head: float = math.inf
    history: float = math.inf


def is_unmarked(outline: Outline) -> bool:
    envelope, messages = outline.envelope, outline.messages
    return bool(messages) and not (envelope.ttl or (envelope.traits | messages[-1].traits_so_far) & m.MARKED)


def takes_markers(target: Target) -> bool:
    """Chat Completions carries a marker to a gateway's Claude, and Responses has no place for one."""
    provider = target.provider
    is_claude = "claude" in f"{target.model} {provider.model_id(target.model)}".lower()
    return is_claude and provider.settings.format != "openai-responses"


def note_sighting(sightings: Table, owner: int, outline: Outline) -> Repeats:
    """Remember an unmarked request, and say what it repeats."""
    now, messages, body = time.time(), outline.messages, memoryview(outline.body)
    state = xxh3_128(b"%d %b %b" % (owner, outline.envelope.model.encode(), preamble_digest(outline)))

    def name() -> str:
        return f"{owner & 0xFFF:03x}:{state.hexdigest()}"

    def age() -> float:
        return now - float(sightings.get(name()) or -math.inf)

    repeats, position = Repeats(age()), messages[0].start
    sightings.put(name(), b"%f" % now, _REMEMBERED_SECONDS)
    for message in messages[max(len(messages) - _MOST_NEW_MESSAGES, 1) :]:
        state.update(body[position : message.lead])
        repeats.history, position = min(repeats.history, age()), message.lead
    state.update(body[position : messages[-1].end])
    sightings.put(name(), b"%f" % now, _REMEMBERED_SECONDS)
    return repeats


def add_markers(draft: Draft, repeats: Repeats, lifetime: float) -> bool:
    """Mark what is likely to be sent again, since a write costs a quarter more. False if nothing was marked."""
    is_loop = bool(draft.traits & m.RESULT)
    has_head = (is_loop or repeats.head <= lifetime) and (_mark_system(draft) or _mark_tools(draft))
    return ((is_loop or repeats.history <= lifetime) and _mark_history(draft)) or has_head


def _mark_system(draft: Draft) -> bool:
    source = draft.member("system")
    if source.startswith(b'"'):
        source = b'[{"type":"text","text":%b}]' % source
    if (number := last_carrier(read_system(source))) is None:
        return False
    draft.set_member("system", _with_marker(source, number))
    return True


def _mark_tools(draft: Draft) -> bool:
    loaded = [number for number, tool in enumerate(draft.tools) if not tool.traits & m.DEFERRED]
    if loaded:
        draft.set_member("tools", _with_marker(draft.member("tools"), loaded[-1]))
    return bool(loaded)


def _with_marker(array: bytes, number: int) -> bytes:
    raws = items(array)
    raws[number] = edit_object(raws[number], cache_control=_MARKER)
    return edit_array(array, raws)


def _mark_history(draft: Draft) -> bool:
    """Mark the last block that takes a marker. A reply that is being continued must stay as it came."""
    for index in reversed(range(len(draft.messages) - (draft.messages[-1].role == "assistant"))):
        message = draft.messages[index]
        if not message.is_transient and (number := last_carrier(message.blocks)) is not None:
            edit_blocks(draft, {(index, number): [edit_block(draft.open(message)[number], cache_control=_MARKER)]})
            return True
    return False
