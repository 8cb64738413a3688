"""The one estimate of tokens that no provider has counted: text by its bytes, and each file at a flat count."""

import re

from msgspec import Struct
from msgspec.json import decode

from proxy.messages.outline import model as m
from proxy.messages.outline.model import Outline

_BYTES_IN_A_TOKEN = 4
_TOKENS_IN_A_FILE = 1600  # about the most that the API makes of one image
_HOLDS_FILES = m.IMAGE | m.SOURCE
# Some encoders escape a slash, and some break the text into lines.
_FILE_DATA = re.compile(rb'"data"\s*+:\s*+"(?:[A-Za-z0-9+/=]++|\\[/nr])++"')
_SMALLEST_FILE = 1000


Modifiers = tuple[str | None, str | None, str | None]  # a speed, a service tier and an inference geography


class Demand(Struct, gc=False):
    """What a request asks of a model, as far as that bears on its cost."""

    prompt_tokens: int  # an estimate
    max_tokens: int | None = None
    is_marked: bool = False  # It has a cache marker, so its prompt may be written to the cache.
    modifiers: Modifiers = (None, None, None)  # as a usage would report them


def estimate_tokens(text_bytes: int, files: int = 0) -> int:
    return -(-text_bytes // _BYTES_IN_A_TOKEN) + _TOKENS_IN_A_FILE * files


def body_tokens(body: bytes) -> int:
    """The estimate for a Messages request that has no outline."""
    files, size = _files_in(body, 0, len(body))
    return estimate_tokens(len(body) - size, files)


def demand_of(outline: Outline) -> Demand:
    """Each message is searched for files once, however many turns replay it."""
    messages, envelope, text_bytes, files = outline.messages, outline.envelope, len(outline.body), 0
    traits = messages[-1].traits_so_far if messages else 0
    if traits & _HOLDS_FILES:
        for message in [message for message in messages if message.traits & _HOLDS_FILES]:
            count, size = message.files = message.files or _files_in(outline.body, message.start, message.end)
            files, text_bytes = files + count, text_bytes - size
    is_marked = envelope.ttl != "" or (traits | envelope.traits) & m.MARKED != 0
    demand = Demand(estimate_tokens(text_bytes, files), envelope.max_tokens, is_marked)
    if "speed" in outline.members or "inference_geo" in outline.members:
        demand.modifiers = _text(outline, "speed"), None, _text(outline, "inference_geo")
    return demand


def _text(outline: Outline, key: str) -> str | None:
    member = outline.member(key)
    return decode(member, type=str) if member.startswith(b'"') and len(member) < 100 else None


def _files_in(body: bytes, start: int, end: int) -> tuple[int, int]:
    """How many files lie there, and the bytes that they take."""
    sizes = [found.end() - found.start() for found in _FILE_DATA.finditer(body, start, end)]
    sizes = [size for size in sizes if size >= _SMALLEST_FILE]
    return len(sizes), sum(sizes)
