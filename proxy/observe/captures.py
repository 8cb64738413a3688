"""The bodies of requests that an upstream refused, as private files for `seamline explain`."""

import asyncio
import contextlib
import os
import re
import time
from pathlib import Path

from proxy.config.problems import ConfigError
from proxy.config.schema import MB, Config
from proxy.money.units import time_of
from proxy.observe.log import Log

_MOST_BYTES = 256 * MB
_MOST_FILES = 1000
_MOST_SECONDS = 7 * 86_400
_MOST_WAITING_BYTES = 64 * MB
_SWEEP_SECONDS = 600
_SHORTEST_SECRET = 8  # a shorter one would also match ordinary words
_MASK = b"REDACTED"
# An MCP server's token is a field of the request, and an agent that prints its environment puts keys in its history.
_TOKEN_FIELD = re.compile(rb'("authorization_token"\s*:\s*")(?:[^"\\]++|\\.)*+')
_KEY = re.compile(rb"sk-(?:ant|proj|seamline)-[\w-]{8,}")


def check_folder(config: Config) -> None:
    if (folder := config.server.capture) is not None:
        try:
            Path(folder).mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"server.capture: {folder}: {error.strerror}.") from None
        if not os.access(folder, os.W_OK):
            raise ConfigError(f"server.capture: {folder}: cannot be written.")


class Captures:
    def __init__(self, config: Config, log: Log) -> None:
        self.config = config
        self._log = log
        self._waiting: asyncio.Queue[tuple[Path, bytes]] = asyncio.Queue()
        self._waiting_bytes = 0
        self._is_failing = False

    def add(self, request_id: str, body: bytes) -> str | None:
        """The path that the body will have, if it is kept."""
        folder = self.config.server.capture
        if folder is None or self._waiting_bytes + len(body) > _MOST_WAITING_BYTES:
            return None
        path = Path(folder, f"{request_id}.json")
        self._waiting.put_nowait((path, body))
        self._waiting_bytes += len(body)
        return str(path)

    async def run(self) -> None:
        while True:
            if self._waiting.empty() and (folder := self.config.server.capture):
                await asyncio.to_thread(_sweep, Path(folder))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SWEEP_SECONDS):
                    capture = await self._waiting.get()
                await self._save(*capture)
                del capture

    async def finish(self) -> None:
        await self._waiting.join()

    async def _save(self, path: Path, body: bytes) -> None:
        try:
            await asyncio.to_thread(_write, path, body, self.config)
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                self._log.event("error", "Capture not written", problem=f"{path}: {error.strerror}")
            self._is_failing = True
        finally:
            self._waiting_bytes -= len(body)
            self._waiting.task_done()


def _write(path: Path, body: bytes, config: Config) -> None:
    body = _KEY.sub(_MASK, _TOKEN_FIELD.sub(rb"\1" + _MASK, body))
    secrets = [config.server.admin_token, *(key.key for key in config.keys.values())]
    for provider in config.providers.values():
        secrets += (provider.api_key, *(provider.headers or {}).values())
    for secret in secrets:
        if secret and len(secret) >= _SHORTEST_SECRET:
            body = body.replace(secret.encode(), _MASK)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    _sweep(path.parent, len(body))
    scratch = path.with_suffix(".part")
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(body)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _sweep(folder: Path, coming: int = 0) -> None:
    """Delete the oldest captures past the caps, and no other file."""
    size = coming
    paths = sorted((path for path in folder.glob("sl_*") if time_of(path.stem)), reverse=True)
    for number, path in enumerate(paths, 1 + bool(coming)):
        with contextlib.suppress(OSError):  # another worker may be sweeping too
            state = path.stat()
            size += state.st_size
            if size > _MOST_BYTES or number > _MOST_FILES or time.time() - state.st_mtime > _MOST_SECONDS:
                path.unlink()
