"""What the requests of one worker share."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

from proxy.config.schema import MB, Config
from proxy.messages.errors import ApiError
from proxy.messages.outline.cache import OutlineCache
from proxy.money.prices import Prices, built_in
from proxy.net.dial import Dialer
from proxy.net.pool import Pool
from proxy.observe import stderr
from proxy.observe.log import Log
from proxy.observe.metrics import Metrics
from proxy.observe.recorder import Recorder
from proxy.routing.state.memory import Memory
from proxy.routing.state.table import Table
from proxy.routing.table import RoutingTable
from proxy.serve.admit.capacity import Capacity
from proxy.serve.admit.limits import Limits
from proxy.serve.admit.rates import Tally
from proxy.serve.context import Context
from proxy.serve.relay.queues import Queues
from proxy.serve.renewal import Renewer

TICK_SECONDS = 0.5
_LONG_JOBS = 4  # at once; they share one core, so more would only slow the loop
_Result = TypeVar("_Result")


class OpenRequest(Protocol):
    due_at: float

    def tick(self, now: float) -> None: ...

    def interrupt(self, error: ApiError) -> None: ...


class Runtime:
    def __init__(self, config: Config, environ: Mapping[str, str], folder: Path, tally: Tally, worker: int) -> None:
        """`folder` is the instance's private one."""
        self.log = Log(config.server.log_format)
        self.metrics = Metrics(folder if config.server.workers > 1 else None, worker)
        self.recorder = Recorder(self.metrics, self.log, config, environ)
        self.limits = Limits(tally, worker, self.recorder.ledger, self.metrics, self.log)
        self.pool = Pool(Dialer(environ))
        self.queues = Queues(self.metrics)
        self.memory = Memory()
        self.sightings = Table("sightings")  # of requests without cache markers
        self.renewer = Renewer(self)
        self.outlines = OutlineCache(0)
        self.in_flight, self.kept, self.streams = Capacity(), Capacity(), Capacity()
        self.open: set[OpenRequest] = set()
        self.clock: Callable[[], float] = time.time  # what requests are dated by
        self.catch_up: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0)  # with another worker's config
        self.jobs: list[Callable[[], Awaitable[None]]] = [self.limits.run]  # which the worker keeps running
        self.jobs += self.renewer.run, self.renewer.watch_account
        self.is_draining = False  # new requests are turned away
        self.is_leaving = False  # connections are not kept
        self._threads = ThreadPoolExecutor(_LONG_JOBS, "seamline-long")
        self._long_jobs: dict[int, asyncio.Future[Any]] = {}
        self.use(config)

    def use(self, config: Config) -> None:
        self.table = RoutingTable(config)
        self.in_flight.limit = config.server.max_inflight_mb * MB
        self.kept.limit = config.server.kept_bodies_mb * MB
        self.streams.limit = config.server.max_streams
        self.outlines.capacity = config.server.outline_cache_mb * MB
        self.prices = Prices(config)
        self.recorder.use(config, self.prices)
        self.limits.configure(config)
        self.renewer.configure(config)
        self.metrics.use(config, built_in().models)

    def settle(self, context: Context) -> None:
        """Settle a request's reservation and queue its row, in one step."""
        if (ticket := context.ticket) is not None:
            ticket.settle(context.record.bill)
        if (note := context.record.note) is not None:
            self.renewer.end(context.record, note)
        self.recorder.finish(context.record, has_budget=ticket is not None and ticket.has_budget)

    async def off_loop(self, owner: int, job: Callable[[], _Result]) -> _Result:
        """For work of more than a few milliseconds. Each caller's jobs queue behind its own, and no one else's."""
        while (ahead := self._long_jobs.get(owner)) is not None:
            await asyncio.wait([ahead])
        running = asyncio.get_running_loop().run_in_executor(self._threads, job)
        self._long_jobs[owner] = running
        running.add_done_callback(lambda _: self._long_jobs.pop(owner))
        try:
            return await asyncio.shield(running)
        finally:
            del running  # an error's traceback holds this frame, and the cycle would keep the body

    def update_gauges(self) -> None:
        sizes = {"in_flight": self.in_flight.used, "kept": self.kept.used, "outlines": self.outlines.size}
        sizes["warm"] = self.renewer.room.used
        self.metrics.open_streams.set(len(self.open))
        for name, size in sizes.items():
            self.metrics.held_bytes[name].set(size)
        self.metrics.count("log_dropped", (), stderr.take_dropped())

    def close(self) -> None:
        self.renewer.close()
        self.pool.close()
        self._threads.shutdown(wait=False, cancel_futures=True)
