"""Starts the proxy, as one process or as several on one port."""

import asyncio
import contextlib
import importlib.util
import os
import signal
import socket
import ssl
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial

import uvloop

from proxy import __version__
from proxy.app.admin.console import console_link
from proxy.app.process import handover, supervisor, system
from proxy.app.process.certificate import load_certificate
from proxy.app.process.handover import Lender, Listeners, Upgrader
from proxy.app.process.key_history import KeyHistory
from proxy.app.process.shared import Shared
from proxy.app.process.worker import Worker
from proxy.config.checks import check_exposure, check_extras
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.config.schema import Config, Server
from proxy.config.urls import Origin, parse_url
from proxy.money.ledger.store import Store
from proxy.net.compiled import RELAY
from proxy.net.dial import Dialer
from proxy.observe import stderr
from proxy.observe.log import Log
from proxy.observe.metrics import forget_worker
from proxy.observe.recorder import check_at_start

Companion = Callable[[], AbstractAsyncContextManager[object]]


def launch(
    source: Source, companion: Companion | None = None, *, replaces: bool = False, console: bool = False
) -> None:
    """Serve until a signal says to stop. `companion` runs beside the first worker, on its loop."""
    config = source.load()
    settings, tls = config.server, _check(source, config)
    system.raise_descriptor_limit()
    log = Log(settings.log_format)
    log.adopt_libraries()
    with Shared(settings.workers) as shared, contextlib.ExitStack() as stack:
        warnings = check_at_start(config, source.environ)
        history = KeyHistory(shared, config)
        if history.depends_on_ledger(config) and handover.lender_had_keys(settings.host, settings.port):
            history.note_earlier_keys()
        history.ask_ledger(config)
        check_exposure(history.guarded(config), settings.host)
        if history.guarded(config) != config:
            warnings.append(
                "Client keys were in use and none is left, so every caller gets 401. "
                "To serve anyone, set server.require_key = false and restart"
            )
        listeners, is_heir = _listen(settings, replaces=replaces)
        supervisor.block()
        stack.callback(stderr.flush)
        _announce(log, config, listeners.public[0], console=console)
        if console and "admin_token" in source.flags and not sys.stderr.isatty():
            warnings.append(
                "The console's link holds a token, so only a terminal is shown it. To get in, set server.admin_token "
                "or SEAMLINE_ADMIN_TOKEN, restart, and sign in with that at /console/"
            )
        for warning in warnings:
            log.event("warning", warning)
        if settings.workers == 1:
            # The worker gets copies, since a loop closes what it is given.
            own = Listeners(*([sock.dup() for sock in group] for group in listeners))
            worker = Worker(source, config, shared, 0, own, tls)
            lender = Lender(settings.host, listeners, lambda: worker.runtime.is_draining, history, is_heir=is_heir)
            uvloop.run(_work(worker, lender, companion, listeners))
            return
        boss = supervisor.Supervisor(log)
        lender = Lender(settings.host, listeners, lambda: boss.is_stopping, history, is_heir=is_heir)
        shares = [_share(listeners.public, number, settings.workers) for number in range(settings.workers)]

        def job(number: int) -> None:
            for other in set(listeners.public) - set(shares[number]):
                other.close()
            worker = Worker(source, config, shared, number, Listeners(shares[number], listeners.metrics), tls)
            uvloop.run(_work(worker, lender, None if number else companion))

        def on_exit(number: int) -> None:
            forget_worker(shared.folder, number)
            if boss.is_stopping:  # no connection should queue for a worker that has ended
                ended, shares[number] = shares[number], []
                for sock in set(ended).difference(*shares):
                    sock.close()

        boss.run([partial(job, number) for number in range(settings.workers)], on_exit, listeners.close)


@contextlib.asynccontextmanager
async def serving(source: Source, sock: socket.socket) -> AsyncIterator[Worker]:
    """One worker on the running loop, for the demo and for tests."""
    config = source.load()
    with Shared(1) as shared:
        check_at_start(config, source.environ)
        KeyHistory(shared, config).ask_ledger(config)
        worker = Worker(source, config, shared, 0, Listeners([sock], []), load_certificate(config.server))
        running = asyncio.create_task(worker.run())
        try:
            yield worker
        finally:
            worker.stop()
            await running


def _check(source: Source, config: Config) -> ssl.SSLContext | None:
    """Find mistakes before the workers start, so that each is reported once. Return the certificate, if any."""
    Dialer(source.environ)
    check_extras(config)
    if config.server.state and importlib.util.find_spec("redis") is None:
        raise ConfigError("server.state: needs the redis extra. In the checkout, run: pip install '.[redis]'")
    return load_certificate(config.server)


def _listen(settings: Server, *, replaces: bool) -> tuple[Listeners, bool]:
    """The sockets, and whether they were another instance's."""
    # An instance that is itself starting or taking over has the port a moment before it can lend it.
    deadline = time.monotonic() + (handover.PATIENCE_SECONDS if replaces else 0)
    advice = "Choose another --port" + ("" if replaces else ", or --replace to take over from a Seamline there")
    while True:
        lent = handover.borrow(settings.host, settings.port, replaces=replaces)
        try:
            public, metrics = lent or (
                system.listen(settings.host, settings.port, settings.workers, if_taken=advice),
                [],
            )
            break
        except ConfigError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(0.05)
    if metrics and metrics[0].getsockname()[1] != settings.metrics_port:
        metrics.pop().close()
    if settings.metrics_port is not None and not metrics:
        metrics = system.listen(settings.host, settings.metrics_port, if_taken="Choose another metrics_port")
    return Listeners(public, metrics), lent is not None


def _share(sockets: list[socket.socket], worker: int, workers: int) -> list[socket.socket]:
    """One worker's sockets. Those that another instance lent may be more or fewer than the workers."""
    return sockets[worker::workers] or [sockets[worker % len(sockets)]]


async def _work(worker: Worker, lender: Lender, companion: Companion | None, spare: Listeners | None = None) -> None:
    """Run a worker under its signals. One that is also the main process gets `spare`, the sockets kept for lending."""
    loop = asyncio.get_running_loop()

    def retire() -> None:
        worker.retire()
        if spare is not None:
            spare.close()

    def on_ready() -> None:
        supervisor.unblock()
        lender.ready()

    loop.add_signal_handler(signal.SIGTERM, worker.stop)
    loop.add_signal_handler(signal.SIGHUP, worker.reload)
    loop.add_signal_handler(handover.RETIRE, retire)
    if spare is not None:  # A supervised worker would get Ctrl-C twice: from the terminal and from the supervisor.
        loop.add_signal_handler(signal.SIGINT, worker.stop)
        upgrader = Upgrader(worker.runtime.log)
        loop.add_signal_handler(handover.UPGRADE, lambda: upgrader.start(is_leaving=worker.runtime.is_leaving))
    else:
        worker.parent = os.getppid()
    async with AsyncExitStack() as stack:
        if companion is not None:
            await stack.enter_async_context(companion())
        system.tune_memory()
        await worker.run(on_ready)


def _announce(log: Log, config: Config, sock: socket.socket, *, console: bool) -> None:
    settings, (host, port) = config.server, sock.getsockname()[:2]
    scheme = "https" if settings.tls_cert else "http"
    default = config.providers.get(config.default_provider or "")
    log.event(
        "info",
        f"Seamline {__version__} listening on {scheme}://{Origin(False, host, port).address}",
        upstream=parse_url(default.base_url).shown if default else None,
        workers=settings.workers,
        relay=RELAY,
        ledger="PostgreSQL"
        if Store(str(settings.ledger)).is_postgres
        else settings.ledger,  # a URL may hold a password
    )
    # The link holds the token, so it goes to a person and never to a log.
    if console and settings.admin_token and sys.stderr.isatty():
        address = Origin(False, "127.0.0.1" if host in ("0.0.0.0", "::") else host, port).address
        stderr.write([f"The console: {console_link(f'{scheme}://{address}', settings.admin_token)}".encode()])
