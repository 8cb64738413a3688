"""What is asked of the kernel for an upstream connection."""

import asyncio
import contextlib
import os
import socket

_LONGEST_REFUSAL = 256 * 1024
# A peer that has vanished is noticed within a minute, and a NAT keeps the mapping through a long silence.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def keep_alive(transport: asyncio.BaseTransport) -> None:
    sock = transport.get_extra_info("socket")
    with contextlib.suppress(OSError, AttributeError):  # it has closed already, or the system lacks an option
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def last_words(transport: asyncio.BaseTransport) -> bytes:
    """A peer that refuses an upload answers and resets. The failed write can be seen before the answer is read."""
    sock = transport.get_extra_info("socket") if transport.get_extra_info("ssl_object") is None else None
    try:
        return b"" if sock is None else os.read(sock.fileno(), _LONGEST_REFUSAL)
    except OSError:
        return b""
