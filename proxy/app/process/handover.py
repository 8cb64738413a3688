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

from proxy.app.process.shared import Shared
from proxy.observe.log import Log

RETIRE, UPGRADE = signal.SIGUSR1, signal.SIGUSR2
_LEND_IF_DRAINING, _LEND, _GO = b"1 borrow", b"1 replace", b"1 retire"  # the number is the protocol's version
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_MOST_SOCKETS = 250
_PATIENCE_SECONDS = 5.0


class Listeners(NamedTuple):
    public: list[socket.socket]
    metrics: list[socket.socket]

    def close(self) -> None:
        for sock in (*self.public, *self.metrics):
            sock.close()


def borrow(host: str, port: int, *, replaces: bool) -> Listeners | None:
    """The sockets of the instance at this address, if there is one and it will lend them."""
    with contextlib.suppress(OSError, AttributeError), _channel() as channel:  # or this is not Linux
        channel.bind("")
        channel.settimeout(_PATIENCE_SECONDS)
        channel.connect(_name(host, port))
        channel.send(_LEND if replaces else _LEND_IF_DRAINING)
        count, sockets, _ = _receive(channel)
        if count and sockets:
            return Listeners(sockets[: int(count)], sockets[int(count) :])
    return None


class Lender:
    """The running instance's side. It works in a thread of the main process."""

    def __init__(self, host: str, listeners: Listeners, is_draining: Callable[[], bool], *, is_heir: bool) -> None:
        self._name = _name(host, listeners.public[0].getsockname()[1])
        self._listeners, self._is_draining, self._is_heir = listeners, is_draining, is_heir
        self._wait_end, self._ready_end = os.pipe()
        self._channel: socket.socket | None = None
        os.register_at_fork(after_in_child=lambda: self._channel.close() if self._channel else None)
        threading.Thread(target=self._run, name="seamline-handover", daemon=True).start()

    def ready(self) -> None:
        """For a worker to call once it is serving."""
        os.write(self._ready_end, b".")

    def _run(self) -> None:
        os.read(self._wait_end, 1)
        _tell_systemd()
        with contextlib.suppress(OSError, AttributeError), _channel() as self._channel:
            if self._is_heir:
                with contextlib.suppress(OSError):  # it has ended already
                    self._channel.sendto(_GO, self._name)
            self._take_name(self._channel)
            while self._answer(self._channel):
                pass
            os.kill(os.getpid(), RETIRE)

    def _take_name(self, channel: socket.socket) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                return channel.bind(self._name)
            time.sleep(0.01)
        return channel.bind(self._name)

    def _answer(self, channel: socket.socket) -> bool:
        wish, _, asker = _receive(channel)
        if wish == _GO:
            return False
        lends = wish == _LEND or (wish == _LEND_IF_DRAINING and self._is_draining())
        public, metrics = ([s.fileno() for s in group if lends and s.fileno() >= 0] for group in self._listeners)
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", public + metrics))] if public else []
        with contextlib.suppress(OSError, TypeError):
            channel.sendmsg([b"%d" % len(public)], rights, socket.MSG_DONTWAIT, asker)
        return True


def start_successor(log: Log, shared: Shared) -> None:
    """Run this command again, as whatever is installed now. If it fails to start, this instance goes on."""
    environ = os.environ | {"SEAMLINE_REPLACE": "1"} | ({"SEAMLINE_REQUIRE_KEY": "true"} if shared.has_had_keys else {})

    def run() -> None:
        try:
            status = subprocess.call([sys.executable, *sys.orig_argv[1:]], env=environ)
        except OSError as error:
            log.event("error", "The upgrade could not be started", problem=error.strerror)
        else:
            log.event("error" if status else "info", "The instance started for the upgrade has ended", status=status)

    log.event("info", "Starting a new instance to replace this one")
    threading.Thread(target=run, name="seamline-upgrade", daemon=True).start()


def _name(host: str, port: int) -> str:
    return f"\0seamline {host[:80]}:{port}"


def _channel() -> socket.socket:
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    return channel


def _receive(channel: socket.socket) -> tuple[bytes, list[socket.socket], bytes]:
    """A message, the sockets that came with it, and its sender. From another user, it counts as empty."""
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
    """Before the old instance is retired, or systemd would take its end for the service's."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(b"MAINPID=%d\nREADY=1" % os.getpid(), "\0" + address[1:] if address[0] == "@" else address)
