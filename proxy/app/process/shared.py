"""What the workers of one instance share. It is made before they are forked."""

import mmap
import os
import shutil
import struct
import tempfile
import zlib
from pathlib import Path
from typing import Self

from proxy.config.problems import ConfigError
from proxy.serve.admit.rates import Tally

_STAMP = slice(0, 8)
_HAS_HAD_KEYS = 8
_TEXT_HEAD = struct.Struct("<II")  # the length and checksum of the text that follows
_TEXT_AT = 16
_MOST_BYTES = 16 * 1024 * 1024  # only what is written takes memory


class Shared:
    """All but `folder` is in memory, so that a cleaner of temporary files cannot bring a revoked key back."""

    def __init__(self, workers: int) -> None:
        try:
            self.folder = Path(tempfile.mkdtemp(prefix="seamline-"))
        except OSError as error:
            raise ConfigError(f"Cannot make a temporary directory: {error.strerror}. Set TMPDIR.") from None
        self.tally = Tally(workers)
        self._memory = mmap.mmap(-1, _MOST_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @property
    def stamp(self) -> bytes:
        """Changed by the worker that writes the config, and compared before each request."""
        return self._memory[_STAMP]

    def restamp(self) -> None:
        self._memory[_STAMP] = os.urandom(_STAMP.stop)

    @property
    def has_had_keys(self) -> bool:
        return bool(self._memory[_HAS_HAD_KEYS])

    def note_keys(self) -> None:
        self._memory[_HAS_HAD_KEYS] = 1

    def last_good(self) -> str | None:
        """The text of the last config that a worker reloaded."""
        length, checksum = _TEXT_HEAD.unpack_from(self._memory, _TEXT_AT)
        text = self._memory[_TEXT_AT + _TEXT_HEAD.size : _TEXT_AT + _TEXT_HEAD.size + length]
        return text.decode() if length and zlib.crc32(text) == checksum else None

    def share(self, config_text: str) -> None:
        text = config_text.encode()
        entry = _TEXT_HEAD.pack(len(text), zlib.crc32(text)) + text
        if _TEXT_AT + len(entry) <= _MOST_BYTES:
            self._memory[_TEXT_AT : _TEXT_AT + len(entry)] = entry
