"""The bodies of requests that an upstream refused, as private files for `seamline explain`.

Room is limited on disk and in the queue before it. When either is full, the key that holds most gives way.
"""

import asyncio
import contextlib
import hashlib
import os
import re
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from proxy.config.problems import ConfigError
from proxy.config.schema import MB, Config
from proxy.money.units import time_of
from proxy.observe.log import Log

T = TypeVar("T")
_MOST_BYTES = 256 * MB
_MOST_FILES = 1000
_MOST_SECONDS = 7 * 86_400
_MOST_WAITING_BYTES = 64 * MB
_SWEEP_SECONDS = 600
_SHORTEST_SECRET = 8  # a shorter one would also match ordinary words
_OWNERS = ".owners"  # a subfolder with an empty file named ID.OWNER for each capture of a client key
_MASK = b"REDACTED"
# An MCP server's token is a field of the request, and an agent that prints its environment puts keys in its history.
_TOKEN_FIELD = re.compile(rb'("authorization_token"\s*:\s*")(?:[^"\\]++|\\.)*+')
_KEY = re.compile(rb"sk-(?:ant|proj|seamline)-[\w-]{8,}")
# This also matches a start that no dots follow, so that the search never goes over a long run of base64 twice.
_JWT = re.compile(rb"eyJ[\w-]{7,}+(?P<rest>\.[\w-]*+\.[\w-]*+(?:\.[\w-]++)*+)?")


class _Capture(NamedTuple):
    path: Path
    owner: str
    body: bytes


class _Room(Generic[T]):
    """Items by owner, oldest first, within a number of bytes."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._items: defaultdict[str, deque[tuple[T, int]]] = defaultdict(deque)
        self._held: Counter[str] = Counter()

    def add(self, owner: str, item: T, size: int) -> None:
        size = max(size, self._most_bytes // _MOST_FILES)  # the one limit then bounds the number of items too
        self._items[owner].append((item, size))
        self._held[owner] += size

    def evict(self, *, newest: bool) -> list[T]:
        """Take items from whoever holds most, until the rest fit."""
        evicted = []
        while self._held.total() > self._most_bytes:
            ((owner, _),) = self._held.most_common(1)
            item, size = self._items[owner].pop() if newest else self._items[owner].popleft()
            self._held[owner] -= size
            evicted.append(item)
        return evicted

    def take_all(self) -> list[T]:
        items = [item for queue in self._items.values() for item, _ in queue]
        self._items.clear()
        self._held.clear()
        return items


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
        self._waiting = _Room[_Capture](_MOST_WAITING_BYTES)
        self._writer: asyncio.Task[None] | None = None
        self._is_failing = False

    def add(self, request_id: str, body: bytes, key: str) -> str | None:
        """Queue a body, and return the path that it will have. Return `None` if it is not kept."""
        if (folder := self.config.server.capture) is None:
            return None
        owner = key and hashlib.blake2b(key.encode(), digest_size=8).hexdigest()
        capture = _Capture(Path(folder, f"{request_id}.json"), owner, body)
        self._waiting.add(owner, capture, len(body))
        if capture in self._waiting.evict(newest=True):
            return None
        # The writer is no background task of the worker's, because those are cancelled before `finish` is called.
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_waiting())
        return str(capture.path)

    async def run(self) -> None:
        """Delete captures as they age."""
        while True:
            if folder := self.config.server.capture:
                await asyncio.to_thread(_sweep, Path(folder))
            await asyncio.sleep(_SWEEP_SECONDS)

    async def finish(self) -> None:
        """Wait until every queued capture is written."""
        if self._writer is not None:
            await self._writer

    async def _write_waiting(self) -> None:
        while captures := self._waiting.take_all():
            problem = await asyncio.to_thread(_write_all, captures, self.config)
            if problem and not self._is_failing:
                self._log.event("error", "Capture not written", problem=problem)
            self._is_failing = bool(problem)


def _write_all(captures: Iterable[_Capture], config: Config) -> str:
    """Return the last problem, or "" if all were written."""
    problem, folders = "", set()
    for path, owner, body in captures:
        folders.add(path.parent)
        try:
            _write(path, owner, _masked(body, config))
        except OSError as error:
            problem = f"{path}: {error.strerror}"
    for folder in folders:
        _sweep(folder)
    return problem


def _masked(body: bytes, config: Config) -> bytes:
    body = _KEY.sub(_MASK, _TOKEN_FIELD.sub(rb"\1" + _MASK, body))
    secrets = [config.server.admin_token, config.server.viewer_token, *(key.key for key in config.keys.values())]
    for provider in config.providers.values():
        secrets += (provider.api_key, *(provider.headers or {}).values())
    for secret in secrets:
        if secret and len(secret) >= _SHORTEST_SECRET:
            body = body.replace(secret.encode(), _MASK)
    return _JWT.sub(lambda found: _MASK if found["rest"] else found[0], body)


def _write(path: Path, owner: str, body: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    scratch = path.with_suffix(".part")
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(body)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    if owner:
        (owners := path.parent / _OWNERS).mkdir(0o700, exist_ok=True)
        (owners / f"{path.stem}.{owner}").touch(0o600)


def _sweep(folder: Path) -> None:
    """Delete the captures that are too old or do not fit, and no other file."""
    # Labels are listed before captures and written after them, so a label with no capture is never a new one.
    labels = {label.stem: label for label in _named_by_id(folder / _OWNERS)}
    room = _Room[Path](_MOST_BYTES)
    doomed = []
    for path in _named_by_id(folder):
        with contextlib.suppress(OSError):  # another worker may be sweeping too
            state = path.stat()
            if time.time() - state.st_mtime > _MOST_SECONDS:
                doomed.append(path)
            else:
                room.add(labels[path.stem].suffix if path.stem in labels else "", path, state.st_size)
    doomed += room.evict(newest=False)
    kept = {path.stem for path in room.take_all()}
    for path in (*doomed, *(label for name, label in labels.items() if name not in kept)):
        with contextlib.suppress(OSError):
            path.unlink()


def _named_by_id(folder: Path) -> list[Path]:
    """The files in a folder whose name is a request's id, oldest first."""
    return sorted(path for path in folder.glob("sl_*") if time_of(path.stem))
