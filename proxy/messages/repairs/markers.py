"""Keeps cache markers within the API's count and in its order."""

from collections import defaultdict
from typing import NamedTuple

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_block
from proxy.messages.outline.draft import Draft, edit_block, marker_of, with_marker_of
from proxy.messages.outline.model import Block, Place
from proxy.messages.repairs.removal import edit_blocks, edit_parts, parts_of
from proxy.messages.wire.splice import edit_array, edit_object, field, items

_MOST_MARKERS = 4


class _Site(NamedTuple):
    ttl: str
    member: str
    position: int = 0  # of the tool, system block or message
    number: int = 0  # of the block in its message
    inner: int | None = None  # which marked part of a result's content


def mend_cache_markers(draft: Draft) -> int:
    if _are_surely_fine(draft):
        return 0
    sites = _sites(draft)
    # An early message marker adds the least: a later one covers the same prefix.
    by_worth = sorted(sites, key=lambda site: site.member != "messages") if len(sites) > _MOST_MARKERS else []
    drops = dict.fromkeys(by_worth[:-_MOST_MARKERS], True)
    short_seen = False
    for site in sites:
        if site not in drops:
            if site.ttl == "1h" and short_seen:
                drops[site] = False
            short_seen |= site.ttl == "5m"
    if drops:
        _apply(draft, drops)
    return len(drops)


def lift_inner_markers(draft: Draft) -> int:
    """Move markers from the parts of a result to the result. Some hosts take them, so this waits for a refusal."""
    edits = {}
    for place, result in draft.open_places([place for place, b in draft.find(m.MARKED) if b.inner_ttls]).items():
        parts = parts_of(result)
        bare = edit_parts(result, (edit_block(part, cache_control=None) if part.ttl else part for part in parts))
        edits[place] = [bare if result.ttl else with_marker_of([part for part in parts if part.ttl][-1], bare)]
    edit_blocks(draft, edits)
    return len(edits)


def _are_surely_fine(draft: Draft) -> bool:
    """Whether the markers are few and alike, which the outline tells without a search."""
    envelope, messages = draft.envelope, draft.outline.messages
    if draft.messages is not messages or draft.system is not envelope.system or not messages:
        return False
    ttls = envelope.marker_ttls + messages[-1].ttls_so_far  # an edit of `tools` only moves or drops a marker
    return len(ttls) <= _MOST_MARKERS and len(set(ttls)) <= 1


def _sites(draft: Draft) -> list[_Site]:
    sites = [_Site(tool.ttl, "tools", index) for index, tool in enumerate(draft.tools) if tool.ttl]
    sites += [_Site(block.ttl, "system", index) for index, block in enumerate(draft.system) if block.ttl]
    for (index, number), block in draft.find(m.MARKED):
        for inner, ttl in enumerate(block.inner_ttls):
            sites.append(_Site(ttl, "messages", index, number, inner))
        if block.ttl:
            sites.append(_Site(block.ttl, "messages", index, number))
    if draft.envelope.ttl and (marker := draft.member("cache_control")):
        sites.append(_Site("1h" if b'"1h"' in marker else "5m", "cache_control"))
    return sites


def _apply(draft: Draft, drops: dict[_Site, bool]) -> None:
    """Drop each site's marker, or else lower its TTL."""
    for member in ("tools", "system"):
        if changed := [site for site in drops if site.member == member]:
            raws = items(draft.member(member))
            for site in changed:
                raws[site.position] = _changed(raws[site.position], drops[site])
            draft.set_member(member, edit_array(draft.member(member), raws))
    if any(site.member == "cache_control" for site in drops):
        draft.set_member("cache_control", _lowered(draft.member("cache_control")))
    by_place: dict[Place, dict[int | None, bool]] = defaultdict(dict)
    for site, drop in drops.items():
        if site.member == "messages":
            by_place[site.position, site.number][site.inner] = drop
    opened = draft.open_places(by_place)
    edit_blocks(draft, {place: [_changed_block(block.raw, by_place[place])] for place, block in opened.items()})


def _changed_block(raw: bytes, drops: dict[int | None, bool]) -> Block:
    if drops.keys() - {None}:
        content = field(raw, "content")
        parts = items(content)
        for inner, number in enumerate([number for number, part in enumerate(parts) if marker_of(part)]):
            if inner in drops:
                parts[number] = _changed(parts[number], drops[inner])
        raw = edit_object(raw, content=edit_array(content, parts))
    return read_block(_changed(raw, drops[None]) if None in drops else raw)


def _changed(holder: bytes, drop: bool) -> bytes:
    return edit_object(holder, cache_control=None if drop else _lowered(field(holder, "cache_control")))


def _lowered(marker: bytes) -> bytes:
    return edit_object(marker, ttl=b'"5m"')
