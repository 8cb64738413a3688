"""Keeps cache markers within the API's count and in its order."""

from typing import NamedTuple

from proxy.outline import model as m
from proxy.outline.blocks import read_block
from proxy.outline.draft import Draft, marker_of
from proxy.repairs.removal import edit_blocks
from proxy.wire.splice import edit_array, edit_object, field, items

_MOST_MARKERS = 4


class _Site(NamedTuple):
    ttl: str
    member: str
    position: int = 0  # of the tool, system block or message
    number: int = 0  # of the block in its message
    inner: int | None = None  # which marked part of a result's content


def mend_cache_markers(draft: Draft) -> int:
    sites = _sites(draft)
    if len(sites) < 2:
        return 0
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
    # Last first, so that dropping one inner marker does not renumber the others.
    in_messages = sorted((site for site in drops if site.member == "messages"), key=lambda site: -(site.inner or 0))
    places = [(site.position, site.number) for site in in_messages]
    blocks = {place: block.raw for place, block in draft.open_places(places).items()}
    for place, site in zip(places, in_messages, strict=True):
        blocks[place] = _changed(blocks[place], drops[site], site.inner)
    edit_blocks(draft, {place: [read_block(raw)] for place, raw in blocks.items()})


def _changed(holder: bytes, drop: bool, inner: int | None = None) -> bytes:
    if inner is None:
        return edit_object(holder, cache_control=None if drop else _lowered(field(holder, "cache_control")))
    content = field(holder, "content")
    parts = items(content)
    number = [number for number, part in enumerate(parts) if marker_of(part)][inner]
    parts[number] = _changed(parts[number], drop)
    return edit_object(holder, content=edit_array(content, parts))


def _lowered(marker: bytes) -> bytes:
    return edit_object(marker, ttl=b'"5m"')
