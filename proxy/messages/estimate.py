"""The one estimate of tokens that no provider counted: text by its bytes, images and PDF pages at a flat count."""

import binascii
import re

from msgspec import Struct
from msgspec.json import decode

from proxy.messages.outline import model as m
from proxy.messages.outline.model import Outline
from proxy.messages.wire.pdf import count_pages

_BYTES_IN_A_TOKEN = 4
_TOKENS_IN_AN_IMAGE = 1600  # about the most that the API makes of one
_TOKENS_IN_A_PAGE = 2300  # The API reads both a page's text and a picture of it.
_MOST_PAGES = 600  # The API refuses more.
_PDF_START = b"JVBERi"  # %PDF in base64
_HOLDS_FILES = m.IMAGE | m.SOURCE
# A file is a `data` field or a `data:` URL. Encoders may escape its /, + or =, or break the text into lines.
_FILE_DATA = re.compile(rb'"data(?:"\s*+:\s*+"|:[\w./+-]++;base64,)((?:[A-Za-z0-9+/=]++|\\[/nr]|\\u00\w\w)++)"')
_FILE_ELSEWHERE = re.compile(rb'"source"\s*+:\s*+\{\s*+"(?:url|file_id|type"\s*+:\s*+"(?:url|file))"')
_SMALLEST_FILE = 1000


Modifiers = tuple[str | None, str | None, str | None]  # a speed, a service tier and an inference geography


class Demand(Struct, gc=False):
    """What a request asks of a model, as far as that bears on its cost."""

    prompt_tokens: int  # an estimate
    max_tokens: int | None = None
    is_marked: bool = False  # It has a cache marker, so its prompt may be written to the cache.
    modifiers: Modifiers = (None, None, None)  # as a usage would report them


def estimate_tokens(text_bytes: int) -> int:
    return -(-text_bytes // _BYTES_IN_A_TOKEN)


def body_tokens(body: bytes) -> int:
    """The estimate for a request that has no outline, in any format."""
    file_tokens, size = _files_in(body, 0, len(body))
    return estimate_tokens(len(body) - size) + file_tokens


def demand_of(outline: Outline) -> Demand:
    """Each message is searched for files once, however many turns replay it."""
    messages, envelope, text_bytes, file_tokens = outline.messages, outline.envelope, len(outline.body), 0
    traits = messages[-1].traits_so_far if messages else 0
    if traits & _HOLDS_FILES:
        for message in [message for message in messages if message.traits & _HOLDS_FILES]:
            tokens, size = message.files = message.files or _files_in(outline.body, message.start, message.end)
            file_tokens, text_bytes = file_tokens + tokens, text_bytes - size
    is_marked = envelope.ttl != "" or (traits | envelope.traits) & m.MARKED != 0
    demand = Demand(estimate_tokens(text_bytes) + file_tokens, envelope.max_tokens, is_marked)
    if "speed" in outline.members or "inference_geo" in outline.members:
        demand.modifiers = _text(outline, "speed"), None, _text(outline, "inference_geo")
    return demand


def _text(outline: Outline, key: str) -> str | None:
    member = outline.member(key)
    return decode(member, type=str) if member.startswith(b'"') and len(member) < 100 else None


def _files_in(body: bytes, start: int, end: int) -> tuple[int, int]:
    """The tokens of the files that lie there, and the bytes that they take."""
    spans = [found.span(1) for found in _FILE_DATA.finditer(body, start, end)]
    files = [memoryview(body)[first:last] for first, last in spans if last - first >= _SMALLEST_FILE]
    unseen = len(_FILE_ELSEWHERE.findall(body, start, end))
    return sum(map(_file_tokens, files)) + _TOKENS_IN_AN_IMAGE * unseen, sum(map(len, files))


def _file_tokens(data: memoryview) -> int:
    """`data` is base64, as it stands in a JSON string."""
    if data[: len(_PDF_START)] != _PDF_START:
        return _TOKENS_IN_AN_IMAGE
    try:
        pages = count_pages(binascii.a2b_base64(decode(b'"%b"' % bytes(data), type=str)))
    except ValueError:
        pages = 0
    return _TOKENS_IN_A_PAGE * min(max(pages, 1), _MOST_PAGES)
