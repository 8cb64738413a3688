"""Bounded decompression of HTTP bodies."""

import zlib
from collections.abc import Iterator

ENCODINGS = (b"gzip", b"x-gzip", b"deflate")
_STEP = 1024 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Inflater:
    """Gives output a step at a time, so that the caller can stop a body that expands without end."""

    def __init__(self) -> None:
        self._state = zlib.decompressobj(_GZIP_OR_ZLIB)

    @property
    def is_complete(self) -> bool:
        return self._state.eof

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Raises `zlib.error` for data that is not gzip or zlib."""
        is_full = False
        while data or is_full:
            if self._state.eof:  # gzip allows several members
                self._state = zlib.decompressobj(_GZIP_OR_ZLIB)
            piece = self._state.decompress(data, _STEP)
            is_full = len(piece) == _STEP and not self._state.eof
            data = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            yield piece
