"""Seamline with a CPU clock on the ways into some of its features: `python -m bench.timed FILE serve ...`.

Running with a feature and without it cannot show a few percent, since runs differ by more than that. This takes the
part and the whole from one run. FILE is mapped into memory, and holds the seconds spent behind each way in.
"""

import functools
import mmap
import pkgutil
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from proxy.app.cli.main import main

WAYS_IN = {
    "proxy.money.ledger.db_thread:DbThread._do_next": "ledger",  # all that the writer's thread does
    "proxy.money.usage:read_usage": "ledger",
    "proxy.money.bills:Bill.add": "ledger",
    "proxy.money.ledger.ledger:Ledger.add": "ledger",
    "proxy.observe.recorder:Recorder._row": "ledger",
    "proxy.observe.recorder:Recorder.written": "ledger",
    "proxy.money.cache.fingerprint:fingerprint": "cache diagnosis",
    "proxy.money.ledger.recent_turns:find_misses": "cache diagnosis",
}


class _Thread(threading.local):
    counted = 0.0


_thread = _Thread()


def timed(function: Callable[..., Any], seconds: Any, slot: int) -> Callable[..., Any]:
    """Time spent in another timed function is that one's alone."""

    @functools.wraps(function)
    def run(*arguments: Any, **named: Any) -> Any:
        start = time.thread_time() - _thread.counted
        try:
            return function(*arguments, **named)
        finally:
            own = time.thread_time() - _thread.counted - start
            _thread.counted += own
            seconds[slot] += own

    return run


def _install(seconds: Any) -> None:
    for slot, way in enumerate(WAYS_IN):
        function = pkgutil.resolve_name(way)
        clocked = timed(function, seconds, slot)
        holders = [module for name, module in sys.modules.items() if name.startswith("proxy.")]
        if "." in function.__qualname__:
            holders = [pkgutil.resolve_name(way.rpartition(".")[0])]
        for holder in holders:
            for name in [name for name, value in vars(holder).items() if value is function]:
                setattr(holder, name, clocked)


if __name__ == "__main__":
    with Path(sys.argv.pop(1)).open("r+b") as file:
        _install(memoryview(mmap.mmap(file.fileno(), 0)).cast("d"))
    main()
