"""Standard error, written by a thread: a pipe that nothing reads must cost log lines, and no request."""

import contextlib
import os
import select
import threading
from collections.abc import Iterable, Iterator

_MOST_WAITING_BYTES = 4 * 1024 * 1024


class _Writer:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.waiting: list[bytes] = []
        self.size = self.dropped = 0  # the size covers what is being written too
        self.thread: threading.Thread | None = None

    def run(self) -> None:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.waiting)
                lines, self.waiting = self.waiting, []
            with contextlib.suppress(OSError):  # a closed log must not fail requests
                for batch in _batches(lines):
                    _write_all(batch)
            with self.changed:
                self.size -= sum(map(len, lines))
                self.changed.notify_all()


_writer = _Writer()
os.register_at_fork(after_in_child=lambda: _Writer.__init__(_writer))


def write(lines: Iterable[bytes]) -> None:
    lines = list(lines)
    with _writer.changed:
        if _writer.size > _MOST_WAITING_BYTES:
            _writer.dropped += len(lines)
            return
        _writer.waiting += lines
        _writer.size += sum(map(len, lines))
        _writer.changed.notify_all()
        if _writer.thread is None:
            _writer.thread = threading.Thread(target=_writer.run, name="seamline-log", daemon=True)
            _writer.thread.start()


def flush(seconds: float = 2.0) -> None:
    """Block until the waiting lines are written, or the time is up."""
    with _writer.changed:
        _writer.changed.wait_for(lambda: not _writer.size, seconds)


def take_dropped() -> int:
    with _writer.changed:
        dropped, _writer.dropped = _writer.dropped, 0
    return dropped


def _batches(lines: list[bytes]) -> Iterator[bytes]:
    """Few writes, each small enough to reach a pipe whole while other workers write to it too."""
    start = size = 0
    for end, line in enumerate(lines):
        if size and size + len(line) >= select.PIPE_BUF:
            yield b"\n".join((*lines[start:end], b""))
            start, size = end, 0
        size += len(line) + 1
    yield b"\n".join((*lines[start:], b""))


def _write_all(data: bytes) -> None:
    while data:
        try:
            data = data[os.write(2, data) :]
        except BlockingIOError:  # Another process that shares the pipe has made it non-blocking.
            select.select([], [2], [])
