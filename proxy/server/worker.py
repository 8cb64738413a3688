"""One serving process: its listeners, its clock, and its orderly end."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from aiohttp import web

from proxy.errors import ApiError
from proxy.server.app import App
from proxy.server.process import BACKLOG
from proxy.server.reply import ClientServer
from proxy.server.runtime import TICK_SECONDS, Runtime

_LAG_TICKS = 30  # longer than a usual scrape interval, so that no stall falls between two scrapes
_LAST_WRITES_SECONDS = 1.0


class Worker:
    def __init__(
        self, runtime: Runtime, public: Sequence[socket.socket], metrics: Sequence[socket.socket] = ()
    ) -> None:
        self.runtime = runtime
        self._public, self._metrics = public, metrics
        self._stop = asyncio.Event()
        self._deadline = float("inf")
        self._parent = os.getppid()

    def stop(self) -> None:
        """Begin to drain. A second call ends what is still open."""
        self._deadline = 0 if self._stop.is_set() else time.monotonic() + self.runtime.table.server.drain_seconds
        self.runtime.is_draining = True
        self._stop.set()

    def handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop)
        loop.add_signal_handler(signal.SIGHUP, self.runtime.reload)
        if self.runtime.crew is None:  # else Ctrl-C would arrive twice: from the terminal and from the supervisor
            loop.add_signal_handler(signal.SIGINT, self.stop)

    async def run(self) -> None:
        app = App(self.runtime, serves_metrics=not self._metrics)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self.runtime.recorder.flush)
            stack.callback(self.runtime.pool.close)
            stack.callback(asyncio.create_task(self._keep_time()).cancel)
            if url := self.runtime.table.server.state:
                from proxy.server.shared_state import SharedState

                state = SharedState(url, self.runtime)
                stack.callback(asyncio.create_task(state.run()).cancel)
                with contextlib.suppress(TimeoutError):  # a new replica should know what the others do
                    await asyncio.wait_for(state.first_try.wait(), 1.0)
            await self._listen(stack, app.handle, self._public)
            await self._listen(stack, app.handle_metrics_port, self._metrics)
            await self._stop.wait()
            await self._drain()

    async def _listen(
        self,
        stack: contextlib.AsyncExitStack,
        handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]],
        sockets: Sequence[socket.socket],
    ) -> None:
        server = ClientServer(
            handler,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,  # `Exchange.read_body` inflates in steps that let other streams run
            read_bufsize=256 * 1024,
            max_field_size=32 * 1024,
        )
        stack.push_async_callback(self._close_connections, server)
        for sock in sockets:
            listener = await asyncio.get_running_loop().create_server(server, sock=sock, backlog=BACKLOG)
            stack.callback(listener.close)

    async def _close_connections(self, server: web.Server) -> None:
        """The last events may still be on their way to a slow client."""
        deadline = max(time.monotonic() + _LAST_WRITES_SECONDS, self._deadline)
        transports = [connection.transport for connection in server.connections if connection.transport]
        while time.monotonic() < deadline and any(not t.is_closing() and t.get_write_buffer_size() for t in transports):
            await asyncio.sleep(0.02)
        server.pre_shutdown()
        await server.shutdown(_LAST_WRITES_SECONDS)

    async def _drain(self) -> None:
        runtime = self.runtime
        if runtime.open:
            runtime.log.event("info", "Draining", open=len(runtime.open), seconds=runtime.table.server.drain_seconds)
        while runtime.open:
            if time.monotonic() >= self._deadline:
                for request in list(runtime.open):
                    request.interrupt(ApiError(529, "Seamline is shutting down. Try again."))
            await asyncio.sleep(0.02)

    async def _keep_time(self) -> None:
        """One timer for all timeouts and pings, so that events and requests need none of their own."""
        runtime = self.runtime
        lags: deque[float] = deque(maxlen=_LAG_TICKS)
        for tick in itertools.count():
            due = time.monotonic() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            now = time.monotonic()
            lags.append(max(now - due, 0))
            self._tick_requests(now)
            runtime.reload_if_changed()
            runtime.update_gauges()
            runtime.metrics.loop_lag.set(max(lags))
            if tick % 10 == 0:
                runtime.pool.expire(now)
                runtime.outlines.expire(now)
                runtime.metrics.tasks.set(len(asyncio.all_tasks()))
            if runtime.crew is not None and os.getppid() != self._parent and not runtime.is_draining:
                self.stop()

    def _tick_requests(self, now: float) -> None:
        for request in list(self.runtime.open):
            try:
                request.tick(now)
            except Exception as error:
                self.runtime.recorder.fault("other", error)
                request.interrupt(ApiError(500, "Seamline failed while serving this request."))
