"""Drops citations whose source is gone, and keeps their text.

A citation is judged by what precedes it alone, so that a later turn never changes the verdict.
"""

import zlib
from collections.abc import Collection, Iterator
from itertools import groupby

from proxy.messages.outline import model as m
from proxy.messages.outline.blocks import read_citation
from proxy.messages.outline.draft import Draft, edit_block
from proxy.messages.outline.model import Block, Place, Sources
from proxy.messages.repairs.removal import edit_blocks
from proxy.messages.wire.splice import edit_array, field, items
from proxy.messages.wire.text import read_object

Doomed = dict[Place, set[bytes]]  # the citations to drop from each text


def drop_dangling_citations(draft: Draft) -> int:
    """Drop citations whose source is surely absent. A search result's index is sealed, so that waits for a refusal."""
    searches = documents = results = 0
    present: dict[Place, Sources] = {}
    for place, block in draft.find(m.CITES | m.SOURCE):
        sources = block.sources
        if block.traits & m.SOURCE:
            searches += sources.searches
            documents += sources.documents
            results += sources.results
        elif sources.exceeds(before := Sources(searches, documents, results)):
            present[place] = before
    doomed = {
        place: {raw for raw in _citations(block) if read_citation(raw).needs().exceeds(present[place])}
        for place, block in draft.open_places(present).items()
    }
    return _drop(draft, doomed)


def drop_citations_of(draft: Draft, lost: Collection[Place]) -> None:
    """Drop the citations that rest on the sources at these places, which are about to go. No block moves."""
    doomed: Doomed = {}
    first_search = min((place for place in lost if _at(draft, place).sources.searches), default=None)
    if first_search is not None:
        doomed = {place: raws for place, raws in _unlisted(draft, lost).items() if place > first_search}
    # A citation names a document by its position, which shifts when an earlier one goes. Only citations in the lost
    # document's own message are sure to have counted it, so only those are dropped.
    documents = 0
    opened = draft.open_found(m.CITES)
    for _, found in groupby(draft.find(m.CITES | m.SOURCE), lambda item: item[0][0]):
        trusted: int | None = None
        for place, block in found:
            if block.traits & m.SOURCE:
                if trusted is None and block.sources.documents and place in lost:
                    trusted = documents
                documents += block.sources.documents
            elif trusted is not None:
                shifted = {raw for raw in _citations(opened[place]) if read_citation(raw).needs().documents > trusted}
                doomed[place] = doomed.get(place, set()) | shifted
    _drop(draft, doomed)


def refused_citations(draft: Draft, *, of_documents: bool) -> set[str]:
    """The seals of the citations that no search lists, if there are any; or else of all of the refused kind."""
    suspects = [] if of_documents else [raw for raws in _unlisted(draft, ()).values() for raw in raws]
    every = (raw for _, raws in _all(draft) for raw in raws)
    return set(
        map(_seal, suspects or (raw for raw in every if bool(read_citation(raw).needs().documents) == of_documents))
    )


def leave_out_citations(draft: Draft, seals: Collection[str]) -> int:
    return _drop(draft, {place: {raw for raw in raws if _seal(raw) in seals} for place, raws in _all(draft)})


def _seal(citation: bytes) -> str:
    return str(zlib.crc32(citation))


def _unlisted(draft: Draft, lost: Collection[Place]) -> Doomed:
    """The citations of an address that no earlier search result lists. Results at `lost` do not count."""
    urls: set[str] = set()
    found: Doomed = {}
    places = [place for place, block in draft.find(m.CITES | m.SOURCE) if block.sources.searches and place not in lost]
    for place, block in draft.open_places(places).items():
        if block.traits & m.CITES:
            cited = ((raw, read_citation(raw)) for raw in _citations(block))
            found[place] = {raw for raw, one in cited if one.needs().searches and str(one.url) not in urls}
        elif (content := field(block.raw, "content")).startswith(b"["):
            urls.update(str(hit.get("url")) for hit in map(read_object, items(content)) if hit)
    return found


def _at(draft: Draft, place: Place) -> Block:
    return draft.messages[place[0]].blocks[place[1]]


def _citations(text: Block) -> list[bytes]:
    return items(field(text.raw, "citations"))


def _all(draft: Draft) -> Iterator[tuple[Place, list[bytes]]]:
    for place, block in draft.open_found(m.CITES).items():
        yield place, _citations(block)


def _drop(draft: Draft, doomed: Doomed) -> int:
    edits = {}
    for place, block in draft.open_places([place for place, raws in doomed.items() if raws]).items():
        source = field(block.raw, "citations")
        kept = [raw for raw in items(source) if raw not in doomed[place]]
        edits[place] = [edit_block(block, citations=edit_array(source, kept) if kept else None)]
    edit_blocks(draft, edits)
    return len(edits)
