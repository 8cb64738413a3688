"""Tells a client that has only finished sending from one that has left.

Both send the same FIN. But only the one that has left answers further bytes with a reset, so the client is sent a few
bytes that change nothing in its response.
"""

import asyncio
import socket
from collections.abc import Callable

from proxy.net.sockets import keep_alive

# A relay in between takes the first byte and passes the reset on only at a later one. An HTTP parser may refuse a
# chunk size of over 16 digits, and the start that all responses share is no longer than this.
_MOST_NUDGES = 8
_FIRST_WAIT, _LONGEST_WAIT = 0.02, 1.0


class HalfClose:
    __slots__ = ("_nudge", "_nudges", "_timer", "_transport", "_wait")

    def __init__(self, transport: asyncio.Transport, nudge: Callable[[], bool]) -> None:
        """`nudge` sends one harmless byte, and returns False if there was none to send."""
        self._transport, self._nudge = transport, nudge
        self._nudges, self._wait = 0, _FIRST_WAIT
        keep_alive(transport)  # it draws the reset from a client that leaves after the last nudge
        self._check()

    def stop(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._wait, self._check)
        self._wait = min(self._wait * 2, _LONGEST_WAIT)
        if self._nudges < _MOST_NUDGES and not self._transport.is_closing():
            self._nudges += self._nudge()
        # The loop no longer reads this socket, so it would learn of a reset only at its next write.
        if not self._transport.is_closing() and self._was_reset():
            self._transport.abort()

    def _was_reset(self) -> bool:
        return bool(self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
