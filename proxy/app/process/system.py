"""Process-wide set-up: sockets, limits, the allocator and the event loop."""

import contextlib
import ctypes
import errno
import gc
import resource
import socket
import struct
import sys
from collections.abc import Iterable

from proxy.config.problems import ConfigError
from proxy.config.schema import MB

BACKLOG = 4096
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_UNACCEPTED = struct.Struct("24xI")  # `tcpi_unacked`, which for a listener is the length of its queue


def listen(host: str, port: int, copies: int = 1, *, if_taken: str = "Choose another --port") -> list[socket.socket]:
    """One socket for each worker. On Linux each has its own queue, and the kernel spreads connections evenly."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    dual = host == "::" and socket.has_dualstack_ipv6()
    try:
        first = socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=dual)
        if copies == 1 or sys.platform != "linux":
            return [first] * copies
        # Binding alone first showed that no other instance has the port, which SO_REUSEPORT would have hidden.
        address = host, first.getsockname()[1]
        first.close()
        return [
            socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=dual, reuse_port=True)
            for _ in range(copies)
        ]
    except OSError as error:
        reason = (error.strerror or "").partition(" (while")[0]
        advice = if_taken if error.errno == errno.EADDRINUSE else "Choose another host or port"
        raise ConfigError(f"Cannot listen on {host}:{port}: {reason}. {advice}.") from None


def count_unaccepted(listeners: Iterable[socket.socket]) -> int:
    """How many connections wait to be accepted. Only Linux says."""
    count = 0
    if sys.platform == "linux":
        for sock in listeners:
            with contextlib.suppress(OSError):  # it is closed after a handover
                count += _UNACCEPTED.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _UNACCEPTED.size))[0]
    return count


def raise_descriptor_limit() -> None:
    """Raise the limit on open files: each stream takes two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (hard, 65536, 10240):  # macOS reports no hard limit, and then refuses a high one
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(wanted, soft), hard))
            return


def tune_memory() -> None:
    # glibc would hand each body's buffers back to the kernel and fault them in again: 15% of a 400 KB request's CPU.
    with contextlib.suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2 * MB)
        mallopt(_M_TRIM_THRESHOLD, 16 * MB)
    # Keep what was loaded at start out of every collection, and collect seldom: requests leave few cycles.
    # With 5,000 streams opening, that takes a quarter of the time in collections, and halves the longest.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    # The loop waits this long for a thread that reads or mends a large request, after each of its own system calls.
    sys.setswitchinterval(0.0005)


def release_memory() -> None:
    """Give freed memory back to the system. glibc keeps whatever lies below an allocation that is still in use."""
    gc.collect()  # this empties Python's free lists, where one object can keep a megabyte's arena
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
