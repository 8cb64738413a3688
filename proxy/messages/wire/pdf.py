"""How many pages a PDF has, found without parsing it. The count only feeds an estimate."""

import re
import zlib

_PAGE = re.compile(rb"/Type\s{0,9}/Page\b")
# Since version 1.5, a file may keep its pages in compressed streams of objects.
_OBJECT_STREAM = re.compile(rb"/ObjStm\b(?:(?!/ObjStm).){0,300}?stream\r?\n", re.DOTALL)
_MOST_GROWTH = 8  # All of those streams may inflate to this many times the file's size.


def count_pages(pdf: bytes) -> int:
    """The pages that can be seen. An encrypted or damaged file may show none."""
    pages, room = len(_PAGE.findall(pdf)), _MOST_GROWTH * len(pdf)
    for found in _OBJECT_STREAM.finditer(pdf):
        if room <= 0 or (end := pdf.find(b"endstream", found.end())) < 0:
            break
        try:
            objects = zlib.decompressobj().decompress(pdf[found.end() : end], room)
        except zlib.error:
            break
        pages, room = pages + len(_PAGE.findall(objects)), room - len(objects) - (end - found.end())
    return pages
