"""Starts the proxy, as one process or as several on one port."""

import importlib.util
import mmap
import socket
import tempfile
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from pathlib import Path

from proxy import __version__
from proxy.config.checks import check_exposure
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.config.urls import Origin, parse_url
from proxy.observe.log import Log
from proxy.observe.metrics import forget_worker
from proxy.server import process, supervisor
from proxy.server.runtime import Crew, Runtime
from proxy.server.worker import Worker
from proxy.upstream.dial import Dialer

Companion = Callable[[], AbstractAsyncContextManager[object]]


def launch(source: Source, companion: Companion | None = None) -> None:
    """Serve until a signal says to stop. `companion` runs beside the first worker, on its loop."""
    config = source.load()
    settings = config.server
    check_exposure(config, settings.host)
    Dialer(source.environ)  # so that a bad variable is reported once, here
    if settings.state and importlib.util.find_spec("redis") is None:
        raise ConfigError("server.state: needs the redis extra. In the checkout, run: pip install '.[redis]'")
    process.raise_descriptor_limit()
    public = process.listen(settings.host, settings.port, settings.workers)
    metrics = [] if settings.metrics_port is None else process.listen(settings.host, settings.metrics_port)
    log = Log(settings.log_format)
    _announce(log, config, public[0])
    if settings.workers == 1:
        process.run_loop(_work(source, config, None, public, metrics, companion))
        return
    stamp = mmap.mmap(-1, 8)

    def job(crew: Crew) -> None:
        for other in set(public) - {public[crew.worker]}:
            other.close()
        process.run_loop(
            _work(source, config, crew, [public[crew.worker]], metrics, None if crew.worker else companion)
        )

    def close_sockets() -> None:
        """Once a worker has ended, no connection should queue for it."""
        for sock in (*public, *metrics):
            sock.close()

    with tempfile.TemporaryDirectory(prefix="seamline-") as name:
        jobs = [partial(job, Crew(worker, Path(name), stamp)) for worker in range(settings.workers)]
        supervisor.supervise(jobs, log, partial(forget_worker, Path(name)), close_sockets)


async def _work(
    source: Source,
    config: Config,
    crew: Crew | None,
    public: list[socket.socket],
    metrics: list[socket.socket],
    companion: Companion | None,
) -> None:
    runtime = Runtime(source, config, crew)
    runtime.catch_up()
    worker = Worker(runtime, public, metrics)
    worker.handle_signals()
    supervisor.unblock()
    async with AsyncExitStack() as stack:
        if companion is not None:
            await stack.enter_async_context(companion())
        process.tune_memory()
        await worker.run()


def _announce(log: Log, config: Config, sock: socket.socket) -> None:
    address = Origin(False, *sock.getsockname()[:2]).address
    default = config.providers.get(config.default_provider or "")
    upstream = parse_url(default.base_url).shown if default else None
    log.event(
        "info",
        f"Seamline {__version__} listening on http://{address}",
        upstream=upstream,
        workers=config.server.workers,
    )
