"""Runs child processes, restarts any that die, and passes signals on."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence

from proxy.app.process.handover import RETIRE, UPGRADE, Upgrader
from proxy.observe import stderr
from proxy.observe.log import Log

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, RETIRE, UPGRADE}
_RESTART_SECONDS = 1.0  # the least time between two starts of one child


class Supervisor:
    def __init__(self, log: Log) -> None:
        self._log, self._upgrader = log, Upgrader(log)
        self.is_stopping = False

    def run(
        self, jobs: Sequence[Callable[[], None]], on_exit: Callable[[int], None], on_retire: Callable[[], None]
    ) -> None:
        """Run each job in its own process until told to stop. Signals must be blocked, and stay so for each job."""
        # SIGCHLD needs a handler, because some systems discard an ignored signal before `sigwait` sees it.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        children = {_fork(job, self._log): (slot, time.monotonic()) for slot, job in enumerate(jobs)}
        while children:
            received = signal.sigwait(_SIGNALS)
            if received == UPGRADE:
                self._upgrader.start(is_leaving=self.is_stopping)
            elif received != signal.SIGCHLD:
                self.is_stopping |= received != signal.SIGHUP
                if received == RETIRE:
                    on_retire()
                for pid in children:
                    os.kill(pid, signal.SIGTERM if received == signal.SIGINT else received)
            for pid in list(children):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if not ended:
                    continue
                slot, started = children.pop(pid)
                on_exit(slot)
                if not self.is_stopping:
                    code = os.waitstatus_to_exitcode(status)
                    self._log.event("error", "Worker died; restarting it", worker=slot, status=code)
                    time.sleep(max(started + _RESTART_SECONDS - time.monotonic(), 0))
                    children[_fork(jobs[slot], self._log)] = slot, time.monotonic()


def block() -> None:
    """Block the signals. Call it before any thread starts, so that only the main one will take them."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def unblock() -> None:
    """Let the signals in. A job calls this once its handlers are in place."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _fork(job: Callable[[], None], log: Log) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(UPGRADE, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        job()
        status = 0
    except Exception as error:
        with contextlib.suppress(Exception):
            log.fault("other", error)
    finally:
        stderr.flush()
        os._exit(status)
