"""Log lines on standard error: readable on a terminal, JSON otherwise."""

import logging
import sys
import time
import traceback
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from proxy.messages.wire.splice import encode
from proxy.observe import stderr
from proxy.observe.entry import Entry

_REPEAT_SECONDS = 60.0


class Log:
    def __init__(self, style: str) -> None:
        """`style` is the `log_format` setting. With `off`, only requests go unlogged."""
        self._logs_requests = style != "off"
        self._is_text = style == "text" or (style != "json" and sys.stderr.isatty())
        self._repeats: dict[tuple[str, ...], tuple[float, int]] = {}  # when each may next be written; those held back

    def event(self, level: str, message: str, **fields: Any) -> None:
        now = datetime.now(UTC)
        if self._is_text:
            details = "".join(f" {name}={value}" for name, value in fields.items())
            stderr.write([f"{now.astimezone():%H:%M:%S} {level.upper()} {message}{details}".encode()])
        else:
            stderr.write([encode({"time": now, "level": level, "message": message, **fields})])

    def warn_seldom(self, message: str, kind: dict[str, str], **fields: Any) -> None:
        """Write each kind of a warning once a minute at most. `times` counts those since the last such line."""
        key, now = (message, *kind.values()), time.monotonic()
        due, held = self._repeats.get(key, (now, 0))
        if now < due:
            self._repeats[key] = due, held + 1
        else:
            self._repeats[key] = now + _REPEAT_SECONDS, 0
            self.event("warning", message, **kind, **fields, times=held + 1)

    def adopt_libraries(self) -> None:
        """Take over the libraries' warnings, which would otherwise go straight to standard error and could block."""
        logging.getLogger().handlers = [_ToLog(self)]

    def fault(self, stage: str, error: BaseException) -> None:
        """Log where a bug struck, without the exception's own words, which could quote a prompt or a header."""
        frames = [f"{Path(f.filename).name}:{f.lineno} {f.name}" for f in traceback.extract_tb(error.__traceback__)]
        self.event("error", "Internal fault", stage=stage, exception=type(error).__name__, frames=frames[-8:])

    def requests(self, entries: Iterable[Entry], lines: list[bytes]) -> None:
        if self._logs_requests:
            stderr.write(map(_readable, entries) if self._is_text else lines)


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
    if entry.advised_by:
        words.append(f"advised_by={','.join(entry.advised_by)}")
    if entry.reasons:
        words.append(f"[{', '.join(_with_blocks(reason, entry) for reason in entry.reasons)}]")
    line = " ".join((*words, entry.error)).rstrip()
    return "".join(c if c.isprintable() else "?" for c in line).encode()


def _with_blocks(reason: str, entry: Entry) -> str:
    blocks = (entry.repaired_blocks or {}).get(reason.removeprefix("observed:"))
    return f"{reason} ({blocks} block{'s' * (blocks > 1)})" if blocks else reason


class _ToLog(logging.Handler):
    def __init__(self, log: Log) -> None:
        super().__init__(logging.WARNING)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        """Log a record without its arguments and its exception's words, which could hold a credential."""
        exception = record.exc_info[0].__name__ if record.exc_info and record.exc_info[0] else None
        message = str(record.msg).partition("\n")[0][:200]
        self._log.event(record.levelname.lower(), message, library=record.name, exception=exception)
