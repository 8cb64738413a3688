"""One serving process: its listeners, its clock, its background tasks, and its orderly end."""

import asyncio
import contextlib
import itertools
import math
import os
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence

from aiohttp import web

from proxy.app.process.handover import Listeners
from proxy.app.process.reload import Reloader
from proxy.app.process.shared import Shared
from proxy.app.process.system import BACKLOG, count_unaccepted, release_memory
from proxy.app.routes import Routes
from proxy.config.load import Source
from proxy.config.schema import Config
from proxy.messages.errors import ApiError
from proxy.net.downstream import ClientConnection
from proxy.net.tls import Tls
from proxy.observe.latency import Wait
from proxy.serve.runtime import TICK_SECONDS, Runtime

_SIZES_SECONDS = 5.0
_LAST_WRITES_SECONDS = 1.0
# A client that has just been answered is likely to ask again on the same connection, and closing it would race that.
_REUSE_SECONDS = 2.0
_RESTART_SECONDS = 0.5


class Worker:
    def __init__(
        self,
        source: Source,
        config: Config,
        shared: Shared,
        number: int,
        listeners: Listeners,
        tls: ssl.SSLContext | None,
    ) -> None:
        self.runtime = Runtime(config, source.environ, shared.folder, shared.tally, number)
        self.reloader = Reloader(source, self.runtime, shared, tls)
        self.parent: int | None = None  # the supervisor, without which it stops
        self._listeners = listeners
        self._servers: list[asyncio.AbstractServer] = []
        self._connections: set[ClientConnection] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._leaving = asyncio.Event()
        self._deadline = math.inf
        self._accepted = 0  # connections, since the last tick

    def stop(self) -> None:
        """Turn new requests away, and give open ones `drain_seconds`. A second call ends them."""
        runtime = self.runtime
        self._deadline = 0 if runtime.is_draining else time.monotonic() + runtime.table.server.drain_seconds
        runtime.is_draining = runtime.is_leaving = True
        self._leaving.set()

    def retire(self) -> None:
        """Another instance has the port. Serve those who are connected, for however long that takes."""
        self.runtime.log.event("info", "Handed over to a new instance", open=len(self.runtime.open))
        self.runtime.is_leaving = True
        for server in self._servers:
            server.close()
        self._leaving.set()

    def reload(self) -> None:
        self._start(self.reloader.reload_now)

    async def run(self, on_ready: Callable[[], object] = lambda: None) -> None:
        runtime = self.runtime
        runtime.catch_up = self.reloader.reload
        routes = Routes(runtime, self.reloader, has_metrics_port=bool(self._listeners.metrics))
        if runtime.metrics.is_partial:
            runtime.log.event("warning", "The temporary directory is unusable, so /metrics shows one worker at a time")
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(runtime.recorder.running(self._start))
            stack.callback(runtime.close)
            stack.push_async_callback(runtime.limits.close)
            stack.callback(lambda: [task.cancel() for task in self._tasks])
            await self.reloader.catch_up()
            watchers = self._watch_sizes, self.reloader.watch, self.reloader.watch_ledger
            for job in self._keep_time, *watchers, *runtime.jobs:
                self._start(job)
            await self._share_state()
            stack.push_async_callback(self._close_connections)
            await self._listen(routes.handle, self._listeners.public, is_public=True)
            await self._listen(routes.handle_metrics_port, self._listeners.metrics, is_public=False)
            on_ready()
            await self._leaving.wait()
            await self._drain()

    def _start(self, job: Callable[[], Awaitable[None]]) -> "asyncio.Task[None]":
        """Run a background task, and start it again if it dies."""

        async def keep_running() -> None:
            while True:
                try:
                    return await job()
                except Exception as error:
                    self.runtime.recorder.fault("other", error)
                    self.runtime.metrics.count("task_restarts", ())
                await asyncio.sleep(_RESTART_SECONDS)

        self._tasks.add(task := asyncio.create_task(keep_running()))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _share_state(self) -> None:
        runtime = self.runtime
        if runtime.table.server.state is None:
            return
        from proxy.routing.state.mirror import Mirror

        def report(problem: str) -> None:
            runtime.metrics.note_sharing("tables", is_failing=bool(problem))
            if problem:
                runtime.log.event("warning", "Shared state unreachable; using this process's own", problem=problem)
            else:
                runtime.log.event("info", "Shared state connected")

        mirror = Mirror(runtime.table.server.state, runtime.memory, report)
        self._start(mirror.run)
        with contextlib.suppress(TimeoutError):  # a new replica should know what the others do
            await asyncio.wait_for(mirror.first_try.wait(), 1.0)

    async def _listen(
        self,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        sockets: Sequence[socket.socket],
        *,
        is_public: bool,
    ) -> None:
        server = web.Server(handler, handler_cancellation=True)

        def accept() -> asyncio.BaseProtocol:
            self._accepted += 1
            connection, tls = ClientConnection(server, self._connections), self.reloader.tls
            return Tls(connection, tls) if tls is not None and is_public else connection

        for sock in sockets:
            self._servers.append(await asyncio.get_running_loop().create_server(accept, sock=sock, backlog=BACKLOG))

    async def _drain(self) -> None:
        runtime = self.runtime
        if runtime.open and runtime.is_draining:
            runtime.log.event("info", "Draining", open=len(runtime.open), seconds=runtime.table.server.drain_seconds)
        # Connections that were just accepted need a moment to send their requests.
        await asyncio.sleep(0 if runtime.is_draining else TICK_SECONDS)
        while runtime.open or (not runtime.is_draining and self._expects_requests()):
            if time.monotonic() >= self._deadline:
                for request in list(runtime.open):
                    request.interrupt(ApiError(529, "Seamline is shutting down. Try again."))
            await asyncio.sleep(0.02)

    def _expects_requests(self) -> bool:
        now = time.monotonic()
        return any(connection.quiet_seconds(now) < _REUSE_SECONDS for connection in self._connections)

    async def _close_connections(self) -> None:
        """Close every connection, after a moment in which a slow client can take its last events."""
        for server in self._servers:
            server.close()
        deadline = time.monotonic() + _LAST_WRITES_SECONDS
        while time.monotonic() < deadline and not all(connection.is_idle for connection in self._connections):
            await asyncio.sleep(0.02)
        for connection in list(self._connections):
            connection.transport.close() if connection.is_idle else connection.transport.abort()
        while self._connections and time.monotonic() < deadline + _LAST_WRITES_SECONDS:
            await asyncio.sleep(0.005)

    async def _keep_time(self) -> None:
        """One timer for all timeouts and pings, so that events and requests need none of their own."""
        runtime = self.runtime
        busiest = 0  # the most bytes of bodies held since memory was last given back
        for tick in itertools.count():
            due = time.monotonic() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            await self._sample_waits(due)
            now = time.monotonic()
            self._tick(now)
            runtime.update_gauges()
            if tick % 10 == 0:
                runtime.pool.expire(now)
                busiest = max(busiest, runtime.outlines.size + runtime.kept.used)
                runtime.outlines.expire(now)
                if runtime.outlines.size + runtime.kept.used < busiest // 4:
                    busiest = 0
                    release_memory()
                runtime.metrics.tasks.set(len(asyncio.all_tasks()))
            if tick % 1000 == 999:
                runtime.memory.expire()
            if self.parent not in (None, os.getppid()) and not runtime.is_draining:
                self.stop()

    async def _sample_waits(self, due: float) -> None:
        """A request waits for the loop as the timer did, and then for one more pass before its handler starts."""
        woke = time.monotonic()
        await asyncio.sleep(0)
        now, lag = time.monotonic(), max(woke - due, 0)
        wait = Wait(lag + now - woke)
        # The loop accepts one connection in each pass, so new ones can queue for long while the timer is on time.
        accepted, self._accepted = self._accepted, 0
        if accepted and (ahead := count_unaccepted(self._listeners.public) - 1) > 0:
            wait.for_accept, wait.newcomers = ahead * min(TICK_SECONDS / accepted, wait.for_loop), accepted
        self.runtime.metrics.latency.note_wait(due, wait)
        self.runtime.metrics.vitals.sample(now, lag)

    async def _watch_sizes(self) -> None:
        while True:
            await asyncio.to_thread(self.runtime.metrics.vitals.sample_sizes)
            await asyncio.sleep(_SIZES_SECONDS)

    def _tick(self, now: float) -> None:
        settings = self.runtime.table.server
        for connection in [one for one in self._connections if one.source is None or one.is_behind or one.is_uploading]:
            connection.tick(now, settings)
        for request in [request for request in self.runtime.open if request.due_at <= now]:
            try:
                request.tick(now)
            except Exception as error:
                self.runtime.recorder.fault("other", error)
                request.interrupt(ApiError(500, "Seamline failed while serving this request."))
