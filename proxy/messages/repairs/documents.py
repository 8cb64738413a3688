"""Replaces PDFs that an upstream could not read, in messages and in tool results."""

import re
from collections.abc import Collection
from itertools import groupby

from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft, text_block, with_marker_of
from proxy.messages.outline.model import Block, Place
from proxy.messages.repairs.images import Attachment
from proxy.messages.repairs.removal import edit_attachments, parts_of
from proxy.messages.wire.splice import field

_PATH = re.compile(r"messages\.(\d{1,9})\.content\.(\d{1,9})(?:\.tool_result\.content\.(\d{1,9}))?")
_MARGIN = 1024  # readers look this far into a file for its header, and this far from its end for the trailer
_REFUSED = text_block("(A PDF was left out, because it is not valid or is password protected.)")


def refused_documents(draft: Draft, error: str) -> list[str]:
    """The seals of all PDFs that plainly have the error's fault, or else of those that its path points to."""
    pdfs = [
        (place, number, Attachment(part))
        for place, block in _holders(draft).items()
        for number, part in enumerate(parts_of(block) if block.traits & m.RESULT else [block])
        if _is_pdf(part)
    ]
    is_locked = "password" in error
    faulty, torn = [], set()
    for _, _, pdf in pdfs:
        data = pdf.decoded()
        if b"%PDF-" not in data[:_MARGIN] or (is_locked and b"/Encrypt" in data):
            faulty.append(pdf.seal)
        elif not is_locked and b"%%EOF" not in data[-_MARGIN:]:
            torn.add(pdf.seal)
    if faulty:
        return faulty
    if path := _PATH.search(error):
        places = _places(draft, int(path[1]))
        if not any(pdf[0] in places for pdf in pdfs):  # A gateway may count each message as a turn.
            places = {place: place[1] for place, _, _ in pdfs if place[0] == int(path[1])}
        pdfs = [pdf for pdf in pdfs if pdf[0] in places] or pdfs
        pdfs = [pdf for pdf in pdfs if places.get(pdf[0]) == int(path[2])] or pdfs
        pdfs = [pdf for pdf in pdfs if str(pdf[1]) == path[3]] or pdfs
    seals = [pdf.seal for _, _, pdf in pdfs]
    return [seal for seal in seals if seal in torn] or seals


def leave_out_documents(draft: Draft, seals: Collection[str]) -> int:
    def edit(part: Block) -> Block:
        return with_marker_of(part, _REFUSED) if _is_pdf(part) and Attachment(part).seal in seals else part

    return edit_attachments(draft, _holders(draft), edit)


def _holders(draft: Draft) -> dict[Place, Block]:
    """The opened blocks that are a document, or a result that holds one."""
    found = draft.find(m.SOURCE)
    return draft.open_places([place for place, block in found if block.type in ("document", "tool_result")])


def _is_pdf(block: Block) -> bool:
    source = field(block.raw, "source") if block.type == "document" else b""
    return source.startswith(b"{") and field(source, "type") == b'"base64"'


def _places(draft: Draft, turn: int) -> dict[Place, int]:
    """Each block of a turn, with its number there. In an error's path, a turn lasts until the other side speaks."""
    turns = groupby(enumerate(draft.messages), lambda pair: pair[1].role == "assistant")
    for number, (_, messages) in enumerate(turns):
        if number == turn:
            places = [(index, at) for index, message in messages for at in range(len(message.blocks))]
            return {place: at for at, place in enumerate(places)}
    return {}
