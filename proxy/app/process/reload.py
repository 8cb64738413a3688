"""Keeps a worker's config up with its files. They are read in a thread, since a disk can hang."""

import asyncio
import contextlib
import os
import ssl
import time
from itertools import islice

from proxy.app.edits.store import Edit, edit_config
from proxy.app.process.certificate import load_certificate
from proxy.app.process.key_history import KeyHistory
from proxy.app.process.shared import Loaded, Shared
from proxy.config.changes import changes
from proxy.config.checks import check_exposure, check_extras
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.serve.runtime import TICK_SECONDS, Runtime

_READ_AT_START = ("host", "port", "metrics_port", "workers", "state", "log_format", "ledger")
_RETRY_SECONDS = 2.0
_LONGEST_LEDGER_PAUSE = 30.0
_MOST_CHANGES_SHOWN = 50


class _StillSavingError(Exception):
    """The files changed again after they had come to rest, so what was read may be half of a save."""


class Reloader:
    def __init__(self, source: Source, runtime: Runtime, shared: Shared, tls: ssl.SSLContext | None) -> None:
        self._source, self._runtime, self._shared, self.tls = source, runtime, shared, tls
        self._started_with = runtime.table.server
        self._stamp = shared.stamp
        self._loaded: object = None  # how the files looked
        self._problem: tuple[object, str] | None = None
        self._retry_at = 0.0
        self._lock = asyncio.Lock()
        self._history = KeyHistory(shared, runtime.table.config)

    @property
    def is_behind(self) -> bool:
        return self._shared.stamp != self._stamp

    @property
    def is_undecided(self) -> bool:
        return self._history.is_undecided(self._runtime.table.config)

    async def catch_up(self) -> None:
        """Take the other workers' config, even if the file is now broken. A restarted worker has that of start-up."""
        self._adopt_shared()
        await self._reload()

    async def watch_ledger(self) -> None:
        """Ask the ledger about keys again and again: it may be down, or a replaced instance may still write to it."""
        pause = TICK_SECONDS
        while not self._history.had_keys:
            await asyncio.sleep(pause)
            await asyncio.to_thread(self._history.ask_ledger, self._runtime.table.config)
            pause = TICK_SECONDS if self.is_undecided else min(2 * pause, _LONGEST_LEDGER_PAUSE)
        self._guard(self._runtime.table.config)

    async def watch(self) -> None:
        """Reload changed files once they look the same twice, since an editor may be half-way through a save."""
        previous: object = None
        while self._source.path is not None or self.tls is not None:
            await asyncio.sleep(TICK_SECONDS)
            look = await asyncio.to_thread(self._look)
            is_due = self._problem is not None and time.monotonic() >= self._retry_at
            if look == previous and (look != self._loaded or is_due):
                with contextlib.suppress(_StillSavingError):
                    await self._reload(at_rest=look)
            previous = look

    async def reload(self) -> None:
        """Take up another worker's write. Requests that wait for it together cause one reload."""
        if self.is_behind:
            await self._reload(only_if_behind=True)

    async def reload_now(self) -> None:
        """Reload on request, and report a problem even if it was reported before."""
        self._problem = None
        await self._reload()

    async def edit(self, edit: Edit, key: str | None = None) -> None:
        async def write() -> None:
            await asyncio.to_thread(edit_config, self._source, edit, self._check, key=key)
            await self._reload()
            self._shared.restamp()

        await asyncio.shield(write())  # the file changes whether or not the caller stays

    async def _reload(self, *, only_if_behind: bool = False, at_rest: object = None) -> None:
        async with self._lock:
            stamp = self._shared.stamp
            if only_if_behind and stamp == self._stamp:
                return
            self._loaded = at_rest or await asyncio.to_thread(self._look)
            try:
                config = await asyncio.to_thread(self._load, may_be_shared=only_if_behind, at_rest=at_rest)
                self._use(config)
                # The certificate comes second, so that a half-renewed one does not delay the revoking of a key.
                if self.tls is not None:
                    self.tls = await asyncio.to_thread(load_certificate, config.server) or self.tls
                self._problem = None
            except ConfigError as error:
                self._report(str(error))
                if stamp != self._stamp:  # another worker has read what this one cannot
                    self._adopt_shared()
            self._stamp = stamp

    def _adopt_shared(self) -> None:
        shared = self._shared.last_good()
        self._guard(shared.config if shared else self._runtime.table.config)

    def _guard(self, config: Config) -> None:
        if (config := self._history.guarded(config)) != self._runtime.table.config:
            self._runtime.use(config)

    def _load(self, *, may_be_shared: bool, at_rest: object) -> Config:
        if may_be_shared and (shared := self._shared.last_good()) and shared.look == self._loaded:
            return shared.config
        source = self._source
        text = source.read()
        if at_rest and self._look() != at_rest:
            raise _StillSavingError
        config = source.load(text)
        if source.path and not text.strip() and self._runtime.table.config != self._history.guarded(config):
            # Taken at its word, an emptied file would send all traffic to the default.
            raise ConfigError(f"{source.path}: is empty.")
        if self._history.is_undecided(config) and config != self._runtime.table.config:
            self._history.ask_ledger(config)
        self._check(config)
        self._shared.share(Loaded(config, self._loaded))
        return config

    def _check(self, config: Config) -> None:
        check_extras(config)
        check_exposure(self._history.guarded(config), self._started_with.host)

    def _use(self, config: Config) -> None:
        runtime, old = self._runtime, self._runtime.table.config
        self._history.note(config)
        if (config := self._history.guarded(config)) == old:
            return
        runtime.use(config)
        runtime.metrics.count("config_reloads", ("ok",))
        stale = [key for key in _READ_AT_START if getattr(config.server, key) != getattr(self._started_with, key)]
        stale += ["tls_cert"] if (config.server.tls_cert is None) != (self.tls is None) else []
        changed = list(islice(changes(old, config), _MOST_CHANGES_SHOWN))
        runtime.log.event("info", "Config reloaded", changes=changed, **({"needsRestart": stale} if stale else {}))
        if old.names_callers and not config.names_callers:
            runtime.log.event("warning", "No client key is left, so every caller gets 401")

    def _report(self, problem: str) -> None:
        """Report a failed reload once. It is tried again, since the cause may not be in the file."""
        self._retry_at = time.monotonic() + _RETRY_SECONDS
        if self._problem != (self._loaded, problem):
            self._problem = self._loaded, problem
            self._runtime.metrics.count("config_reloads", ("failed",))
            self._runtime.log.event("error", "Config not reloaded; the old one stays in use", problem=problem)

    def _look(self) -> object:
        config = self._runtime.table.config
        paths = self._source.path, config.server.tls_cert, config.server.tls_key
        return [_look_at(path) for path in (*paths, *(p.api_key_file for p in config.providers.values())) if path]


def _look_at(path: str | os.PathLike[str]) -> object:
    try:
        state = os.stat(path)
    except OSError:
        return None
    return state.st_ino, state.st_mtime_ns, state.st_size
