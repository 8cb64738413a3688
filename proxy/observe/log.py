"""Log lines on standard error: readable on a terminal, JSON otherwise."""

import contextlib
import select
import sys
import traceback
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from proxy.observe.entry import Entry
from proxy.wire.splice import encode


class Log:
    def __init__(self, style: str) -> None:
        """`style` is the `log_format` setting. With `off`, only requests go unlogged."""
        self._logs_requests = style != "off"
        self._is_text = style == "text" or (style != "json" and sys.stderr.isatty())

    def event(self, level: str, message: str, **fields: Any) -> None:
        now = datetime.now(UTC)
        if self._is_text:
            details = "".join(f" {name}={value}" for name, value in fields.items())
            _write([f"{now.astimezone():%H:%M:%S} {level.upper()} {message}{details}".encode()])
        else:
            _write([encode({"time": now, "level": level, "message": message, **fields})])

    def fault(self, stage: str, error: BaseException) -> None:
        """Says where, but not the exception's own words, which could quote a prompt or a header."""
        frames = [f"{Path(f.filename).name}:{f.lineno} {f.name}" for f in traceback.extract_tb(error.__traceback__)]
        self.event("error", "Internal fault", stage=stage, exception=type(error).__name__, frames=frames[-8:])

    def requests(self, entries: Iterable[Entry], lines: list[bytes]) -> None:
        if self._logs_requests:
            _write(map(_readable, entries) if self._is_text else lines)


def _readable(entry: Entry) -> bytes:
    words = [f"{entry.time.astimezone():%H:%M:%S}", str(entry.status or "---"), entry.outcome]
    words.append(entry.model or entry.path)
    if entry.provider:
        words.append(f"-> {entry.provider}")
    words.append(f"{entry.total_ms:.0f} ms")
    if entry.key:
        words.append(f"key={entry.key}")
    if len(entry.attempts) > 1:
        words.append(f"attempts={len(entry.attempts)}")
    for kind in ("input", "cache_read", "output"):
        if total := sum(tokens.counts.get(kind, 0) for tokens in entry.usage):
            words.append(f"{kind}={total}")
    if entry.reasons:
        words.append(f"[{', '.join(entry.reasons)}]")
    line = " ".join((*words, entry.error)).rstrip()
    return "".join(c if c.isprintable() else "?" for c in line).encode()


def _write(lines: Iterable[bytes]) -> None:
    """Few writes, each small enough to reach a pipe whole while other workers write to it too."""
    batch = bytearray()
    with contextlib.suppress(OSError, ValueError):  # a closed log must not fail requests
        stream = sys.stderr.buffer
        for line in lines:
            if batch and len(batch) + len(line) >= select.PIPE_BUF:
                stream.write(batch)
                stream.flush()
                batch.clear()
            batch += line + b"\n"
        stream.write(batch)
        stream.flush()
