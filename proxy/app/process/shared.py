"""What the workers of one instance share. It is made before they are forked."""

import enum
import mmap
import os
import pickle
import shutil
import struct
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple, Self

from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.serve.admit.rates import Tally

_STAMP = slice(0, 8)
_CONFIG_HEAD = struct.Struct("<II")  # the length and checksum of the config that follows
_CONFIG_AT = 16
_MOST_BYTES = 64 * 1024 * 1024  # only what is written takes memory


class Flag(enum.IntEnum):
    """Each value is the position of a byte that is set once and never cleared."""

    HAS_HAD_KEYS = 8
    HAD_KEYS_EARLIER = 9  # The ledger or the replaced instance tells of them.
    LEDGER_WAS_READ = 10


class Loaded(NamedTuple):
    config: Config
    look: object  # how its files looked just before they were read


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
        """A value that each write to the config changes. Every worker compares it before each request."""
        return self._memory[_STAMP]

    def restamp(self) -> None:
        self._memory[_STAMP] = os.urandom(_STAMP.stop)

    def has(self, flag: Flag) -> bool:
        return bool(self._memory[flag])

    def set(self, flag: Flag) -> None:
        self._memory[flag] = 1

    def last_good(self) -> Loaded | None:
        """The last config that a worker reloaded. Taking it from here is far quicker than parsing the file."""
        length, checksum = _CONFIG_HEAD.unpack_from(self._memory, _CONFIG_AT)
        start = _CONFIG_AT + _CONFIG_HEAD.size
        data = self._memory[start : start + length]
        return pickle.loads(data) if length and zlib.crc32(data) == checksum else None

    def share(self, loaded: Loaded) -> None:
        data = pickle.dumps(loaded)
        entry = _CONFIG_HEAD.pack(len(data), zlib.crc32(data)) + data
        if _CONFIG_AT + len(entry) <= _MOST_BYTES:
            self._memory[_CONFIG_AT : _CONFIG_AT + len(entry)] = entry
