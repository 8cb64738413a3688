"""Runs child processes, restarts any that die, and passes signals on."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Sequence

from proxy.observe.log import Log

_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}
_RESTART_SECONDS = 1.0  # the least time between two starts of one child


def supervise(
    jobs: Sequence[Callable[[], None]], log: Log, on_exit: Callable[[int], None], on_stop: Callable[[], None]
) -> None:
    """Run each job in its own process until told to stop. A job starts with `_SIGNALS` blocked: see `unblock`."""
    # A handler, because some systems discard an ignored signal instead of leaving it for `sigwait`.
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    children = {_fork(job, log): (slot, time.monotonic()) for slot, job in enumerate(jobs)}
    is_stopping = False
    while children:
        received = signal.sigwait(_SIGNALS)
        if received != signal.SIGCHLD:
            if received != signal.SIGHUP and not is_stopping:
                is_stopping = True
                on_stop()
            for pid in children:
                os.kill(pid, signal.SIGHUP if received == signal.SIGHUP else signal.SIGTERM)
        for pid in list(children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if not ended:
                continue
            slot, started = children.pop(pid)
            on_exit(slot)
            if not is_stopping:
                log.event("error", "Worker died; restarting it", worker=slot, status=os.waitstatus_to_exitcode(status))
                time.sleep(max(started + _RESTART_SECONDS - time.monotonic(), 0))
                children[_fork(jobs[slot], log)] = slot, time.monotonic()


def unblock() -> None:
    """For a job to call once its handlers are in place, so that no signal finds it without them."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _fork(job: Callable[[], None], log: Log) -> int:
    if pid := os.fork():
        return pid
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        job()
        status = 0
    except Exception as error:
        with contextlib.suppress(Exception):
            log.fault("other", error)
    finally:
        os._exit(status)
