"""The recent requests that the management API lists."""

import contextlib
from collections import deque
from datetime import datetime
from pathlib import Path

import msgspec

MOST_ENTRIES = 1000


class _Timed(msgspec.Struct):
    time: datetime


class History:
    """In memory for one worker. With several, each appends to its own file under `shared`, and any can read all."""

    def __init__(self, shared: Path | None = None, worker: int = 0) -> None:
        self._lines: deque[bytes] = deque(maxlen=MOST_ENTRIES)
        self._path = shared and shared / f"requests-{worker}.jsonl"
        self._written = 0

    def add(self, lines: list[bytes]) -> None:
        if self._path is None:
            self._lines += lines
            return
        with contextlib.suppress(OSError):  # a full disk must not fail requests
            if self._written >= MOST_ENTRIES:
                self._written = 0
                self._path.replace(self._path.with_suffix(".old"))
            with self._path.open("ab") as file:
                file.write(b"\n".join((*lines, b"")))
            self._written += len(lines)

    def newest(self, limit: int) -> list[msgspec.Raw]:
        lines = list(self._lines)
        for path in self._path.parent.glob("requests-*") if self._path else ():
            with contextlib.suppress(FileNotFoundError):
                lines += path.read_bytes().splitlines()
        timed = []
        for line in lines:
            with contextlib.suppress(ValueError):  # a line that another worker is still writing
                timed.append((msgspec.json.decode(line, type=_Timed).time, line))
        return [msgspec.Raw(line) for _, line in sorted(timed, reverse=True)[:limit]]
