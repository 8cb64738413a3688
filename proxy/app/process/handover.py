"""An upgrade with no gap: the running instance lends its listening sockets to the new one, which then retires it.

They meet at a Unix socket in Linux's abstract namespace, named for the address. Each side checks that the other is the
same user. An instance lends only when it is draining or is told that it is being replaced, so two never share a port
by accident.
"""

import array
import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from proxy.app.process.key_history import KeyHistory
from proxy.observe.log import Log

RETIRE, UPGRADE = signal.SIGUSR1, signal.SIGUSR2
# The number is the protocol's version. An instance answers "0" to a message that it does not know.
_LEND_IF_DRAINING, _LEND, _GO, _HAD_KEYS = b"1 borrow", b"1 replace", b"1 retire", b"1 had keys"
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_MOST_SOCKETS = 250
PATIENCE_SECONDS = 5.0


class Listeners(NamedTuple):
    public: list[socket.socket]
    metrics: list[socket.socket]

    def close(self) -> None:
        for sock in (*self.public, *self.metrics):
            sock.close()


def borrow(host: str, port: int, *, replaces: bool) -> Listeners | None:
    """The sockets of the instance at this address, if there is one and it will lend them."""
    count, sockets = _ask(host, port, _LEND if replaces else _LEND_IF_DRAINING)
    return Listeners(sockets[: int(count)], sockets[int(count) :]) if count and sockets else None


def lender_had_keys(host: str, port: int) -> bool:
    """Ask the instance at this address, since its last rows may not be in the ledger yet."""
    return _ask(host, port, _HAD_KEYS)[0] == b"1"


def _ask(host: str, port: int, question: bytes) -> tuple[bytes, list[socket.socket]]:
    with contextlib.suppress(OSError, AttributeError), _channel() as channel:  # AttributeError: this is not Linux
        channel.bind("")
        channel.settimeout(PATIENCE_SECONDS)
        channel.connect(_name(host, port))
        channel.send(question)
        return _receive(channel)[:2]
    return b"", []


class Lender:
    """The running instance's side. It works in a thread of the main process."""

    def __init__(
        self, host: str, listeners: Listeners, is_draining: Callable[[], bool], history: KeyHistory, *, is_heir: bool
    ) -> None:
        self._name = _name(host, listeners.public[0].getsockname()[1])
        self._listeners, self._is_draining, self._history, self._is_heir = listeners, is_draining, history, is_heir
        self._wait_end, self._ready_end = os.pipe()
        self._channel: socket.socket | None = None
        with contextlib.suppress(AttributeError):  # this is not Linux
            self._channel = _channel()
            os.register_at_fork(after_in_child=self._channel.close)  # a worker's copy would keep the name taken
        threading.Thread(target=self._run, name="seamline-handover", daemon=True).start()

    def ready(self) -> None:
        """Start to lend. A worker calls this once it is serving."""
        os.write(self._ready_end, b".")

    def _run(self) -> None:
        os.read(self._wait_end, 1)
        _tell_systemd()
        if self._channel is None:
            return
        with contextlib.suppress(OSError), self._channel as channel:
            self._take_name(channel)
            while self._answer(channel):
                pass
            os.kill(os.getpid(), RETIRE)

    def _take_name(self, channel: socket.socket) -> None:
        """An heir retires whoever has the name, even another heir, so of several that start together one is left."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            if self._is_heir:
                # Sending gives a socket a name of the kernel's choosing, so this one cannot be `channel`.
                with contextlib.suppress(OSError), _channel() as messenger:
                    messenger.sendto(_GO, socket.MSG_DONTWAIT, self._name)
            time.sleep(0.01)
            with contextlib.suppress(OSError):
                return channel.bind(self._name)
        return channel.bind(self._name)

    def _answer(self, channel: socket.socket) -> bool:
        """Answer one message. Return false if it says to retire."""
        wish, _, asker = _receive(channel)
        if wish == _GO:
            return False
        lends = wish == _LEND or (wish == _LEND_IF_DRAINING and self._is_draining())
        public, metrics = ([s.fileno() for s in group if lends and s.fileno() >= 0] for group in self._listeners)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", public + metrics))] if public else []
        answer = self._history.had_keys if wish == _HAD_KEYS else len(public)
        with contextlib.suppress(OSError, TypeError):
            channel.sendmsg([b"%d" % answer], rights, socket.MSG_DONTWAIT, asker)
        return True


class Upgrader:
    """Runs this command again, as whatever is installed now. If that fails to start, this instance goes on."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._is_under_way = False

    def start(self, *, is_leaving: bool) -> None:
        if self._is_under_way or is_leaving:
            self._log.event("warning", "No new instance is started, since this one is being replaced or stopped")
            return
        self._is_under_way = True
        self._log.event("info", "Starting a new instance to replace this one")
        threading.Thread(target=self._run, name="seamline-upgrade", daemon=True).start()

    def _run(self) -> None:
        try:
            status = subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | {"SEAMLINE_REPLACE": "1"})
        except OSError as error:
            self._is_under_way = False
            self._log.event("error", "The upgrade could not be started", problem=error.strerror)
        else:
            self._is_under_way = False
            level = "error" if status else "info"
            self._log.event(level, "The instance started for the upgrade has ended", status=status)


def _name(host: str, port: int) -> str:
    return f"\0seamline {host[:80]}:{port}"


def _channel() -> socket.socket:
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    return channel


def _receive(channel: socket.socket) -> tuple[bytes, list[socket.socket], bytes]:
    """Return a message, the sockets that came with it, and its sender. Another user's message counts as empty."""
    room = socket.CMSG_SPACE(_CREDENTIALS.size) + socket.CMSG_SPACE(4 * _MOST_SOCKETS)
    message, extras, _, sender = channel.recvmsg(64, room, socket.MSG_CMSG_CLOEXEC)
    by_kind = {kind: data for _, kind, data in extras}
    descriptors = array.array("i", by_kind.get(socket.SCM_RIGHTS, b""))
    if _CREDENTIALS.unpack(by_kind[socket.SCM_CREDENTIALS])[1] == os.getuid():
        return message, [socket.socket(fileno=descriptor) for descriptor in descriptors], sender
    for descriptor in descriptors:
        os.close(descriptor)
    return b"", [], sender


def _tell_systemd() -> None:
    """Name this as the main process. That comes first, or systemd would take the old one's end for the service's."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(b"MAINPID=%d\nREADY=1" % os.getpid(), "\0" + address[1:] if address[0] == "@" else address)
