"""Mends images, in messages and in tool results. Only a refusal has one decoded."""

import binascii
import re
import zlib
from collections.abc import Callable, Collection

import msgspec

from proxy.messages.outline import model as m
from proxy.messages.outline.draft import Draft, edit_block, text_block, with_marker_of
from proxy.messages.outline.image_shape import media_type_of
from proxy.messages.outline.model import Block
from proxy.messages.repairs.removal import edit_attachments, parts_of
from proxy.messages.wire import pictures
from proxy.messages.wire.splice import edit_object, encode, field

_PIXEL_LIMIT = re.compile(r": (\d{1,9}) pixels")
_BYTE_LIMIT = re.compile(r"> (\d{1,12}) bytes")
_MEGABYTE_LIMIT = re.compile(r"exceeds (\d{1,4}(?:\.\d+)?) ?MB")
_EMPTY = text_block("(An empty image was left out.)")
_REFUSED = text_block("(An image was left out, because the API could not take it.)")


class Attachment:
    """The source of an image or a document. Its seal is a checksum, by which later turns recognise it."""

    def __init__(self, block: Block) -> None:
        source = field(block.raw, "source")
        self._data = field(source, "data") if source.startswith(b"{") else b""
        self.seal = str(zlib.crc32(self._data or source))
        self.is_inline = self._data.startswith(b'"')

    def base64(self) -> str:
        return msgspec.json.decode(self._data, type=str) if self.is_inline else ""

    def decoded(self) -> bytes:
        try:
            return binascii.a2b_base64(self.base64())
        except ValueError:
            return b""


def refused_images(draft: Draft, error: str) -> list[str]:
    """The seals of every image with the error's fault, though it names only one; or else of all that might have it."""
    blocks = draft.open_found(m.IMAGE).values()
    parts = (part for block in blocks for part in (parts_of(block) if block.traits & m.RESULT else [block]))
    images = [Attachment(part) for part in parts if part.type == "image"]
    if limit := _PIXEL_LIMIT.search(error):
        sides = [(image, pictures.longest_side(image.decoded())) for image in images]
        faulty = [image for image, side in sides if side is not None and side > int(limit[1])]
        unknown = [image for image, side in sides if side is None]
    elif limit := _BYTE_LIMIT.search(error) or _MEGABYTE_LIMIT.search(error):
        most = float(limit[1]) * (1 if limit.re is _BYTE_LIMIT else 1 << 20)
        faulty = [image for image in images if len(image.base64()) > most]
        unknown = [image for image in images if not image.is_inline]
    else:
        faulty = [image for image in images if image.is_inline and not pictures.is_whole(image.decoded())]
        unknown = images
    return [image.seal for image in faulty or unknown]


def mend_images(draft: Draft) -> int:
    return _edit_images(draft, m.ODD_IMAGE, _mended)


def leave_out_images(draft: Draft, seals: Collection[str]) -> int:
    return _edit_images(draft, m.IMAGE, lambda i: with_marker_of(i, _REFUSED) if Attachment(i).seal in seals else i)


def _mended(image: Block) -> Block:
    source = field(image.raw, "source")
    if media_type := media_type_of(field(source, "data")):
        return edit_block(image, source=edit_object(source, media_type=encode(media_type)))
    return with_marker_of(image, _EMPTY)


def _edit_images(draft: Draft, trait: int, edit: Callable[[Block], Block]) -> int:
    def edit_part(part: Block) -> Block:
        return edit(part) if part.type == "image" and part.traits & trait else part

    return edit_attachments(draft, draft.open_found(trait), edit_part)
