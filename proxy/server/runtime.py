"""What the requests of one worker share."""

import contextlib
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from proxy.config.checks import check_exposure
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.config.schema import MB, Config
from proxy.errors import ApiError
from proxy.observe.history import History
from proxy.observe.log import Log
from proxy.observe.metrics import Metrics
from proxy.observe.recorder import Recorder
from proxy.outline.cache import OutlineCache
from proxy.routing.memory import Memory
from proxy.routing.table import RoutingTable
from proxy.server.budget import Budget
from proxy.upstream.dial import Dialer
from proxy.upstream.pool import Pool

TICK_SECONDS = 0.5
_LAST_GOOD = "config.toml"
_READ_AT_START = ("host", "port", "metrics_port", "workers", "state", "log_format")


class OpenRequest(Protocol):
    def tick(self, now: float) -> None: ...

    def interrupt(self, error: ApiError) -> None: ...


@dataclass(frozen=True)
class Crew:
    """What one of several workers shares with the others."""

    worker: int
    folder: Path
    config_stamp: mmap.mmap  # changed by the worker that writes the config, and compared before each request


class Runtime:
    def __init__(self, source: Source, config: Config, crew: Crew | None = None) -> None:
        self.source, self.crew = source, crew
        folder, worker = (crew.folder, crew.worker) if crew else (None, 0)
        self.log = Log(config.server.log_format)
        self.metrics = Metrics(folder, worker)
        # A scrape can flush only its own worker's batch, so with several the batches are shorter.
        self.recorder = Recorder(self.metrics, self.log, History(folder, worker), 0.02 if crew else 0.2)
        self.pool = Pool(Dialer(source.environ))
        self.memory = Memory()
        self.outlines = OutlineCache(0)
        self.in_flight, self.kept = Budget(0), Budget(0)
        self.open: set[OpenRequest] = set()
        self.is_draining = False
        self._started_with = config.server
        self._file_state: object = None
        self._last_look: object = None
        self._stamp = crew.config_stamp[:] if crew else b""
        self._use(config)

    def current_table(self) -> RoutingTable:
        if self.crew is not None and self.crew.config_stamp[:] != self._stamp:
            self._stamp = self.crew.config_stamp[:]
            self.reload()
        return self.table

    def check_config(self, config: Config) -> None:
        check_exposure(config, self._started_with.host)

    def config_written(self) -> None:
        self.reload()
        if self.crew is not None:
            self.crew.config_stamp[:] = os.urandom(len(self._stamp))

    def reload_if_changed(self) -> None:
        """Waits for the file to look the same twice, since an editor may be half-way through saving it."""
        look, previous = self._look_at_file(), self._last_look
        self._last_look = look
        if look == previous and look != self._file_state:
            self.reload()

    def catch_up(self) -> None:
        """A restarted worker has the config from start-up. It needs the others', even if the file is now broken."""
        if self.crew is not None and (self.crew.folder / _LAST_GOOD).exists():
            self._use(self.source.load((self.crew.folder / _LAST_GOOD).read_text("utf-8")))
        self.reload()

    def reload(self) -> None:
        self._file_state = self._look_at_file()
        try:
            text = self.source.read()
            if self.source.path and not text.strip() and self.table.config != self.source.load(text):
                # Taken at its word, an emptied file would drop every client key and send all traffic to the default.
                raise ConfigError(f"{self.source.path}: is empty.")
            config = self.source.load(text)
            self.check_config(config)
        except ConfigError as error:
            self.metrics.count("config_reloads", ("failed",))
            self.log.event("error", "Config not reloaded; the old one stays in use", problem=str(error))
            return
        if config != self.table.config:
            self._use(config)
            self._share(text)
            self.metrics.count("config_reloads", ("ok",))
            stale = [key for key in _READ_AT_START if getattr(config.server, key) != getattr(self._started_with, key)]
            self.log.event("info", "Config reloaded", **({"needsRestart": stale} if stale else {}))

    def update_gauges(self) -> None:
        self.metrics.open_streams.set(len(self.open))
        for name, size in (
            ("in_flight", self.in_flight.used),
            ("kept", self.kept.used),
            ("outlines", self.outlines.size),
        ):
            self.metrics.held_bytes.labels(name).set(size)

    def _use(self, config: Config) -> None:
        self.table = RoutingTable(config)
        self.in_flight.capacity = config.server.max_inflight_mb * MB
        self.kept.capacity = config.server.kept_bodies_mb * MB
        self.outlines.capacity = config.server.outline_cache_mb * MB
        self.metrics.start_at_zero(config.providers, config.keys)

    def _share(self, text: str) -> None:
        if self.crew is not None:
            with contextlib.suppress(OSError):
                scratch = self.crew.folder / f"{_LAST_GOOD}.{self.crew.worker}"
                scratch.write_text(text, "utf-8")
                scratch.replace(self.crew.folder / _LAST_GOOD)

    def _look_at_file(self) -> object:
        try:
            state = self.source.path.stat() if self.source.path else None
        except OSError:
            return "missing"
        return state and (state.st_ino, state.st_mtime_ns, state.st_size)
