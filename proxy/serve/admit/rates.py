"""Requests and tokens a minute, and open streams, counted for all workers in memory that they share.

A rate is a bucket that holds one minute's worth. Use raises its level, which then drains at the rate.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import mmap
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from proxy.config.schema import Key
from proxy.messages.errors import Limited, whole_seconds

_Array = TypeVar("_Array", bound="ctypes.Array[Any]")
_SLOTS = 1 << 15
_PROBES = 64
_STREAM_RETRY_SECONDS = 1.0
_REPLICA_SECONDS = 5.0  # how long other replicas' streams count without news of them


class _Slot(ctypes.Structure):
    _fields_ = (
        ("owner", ctypes.c_uint64),
        ("drained_at", ctypes.c_double),
        ("requests", ctypes.c_double),
        ("tokens", ctypes.c_double),
        ("unshared_requests", ctypes.c_double),
        ("unshared_tokens", ctypes.c_double),
        ("streams_elsewhere", ctypes.c_int64),
        ("heard_at", ctypes.c_double),
    )


class Use(NamedTuple):
    requests: float
    tokens: float
    streams: int


class Tally:
    """The shared memory. It is made before the fork, and has no name in any folder."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.instance = os.urandom(8).hex()
        self.slots = _shared(_Slot * _SLOTS)
        # Each worker counts its own, so that those of one that was killed can be forgotten.
        self.streams = [_shared(ctypes.c_int32 * _SLOTS) for _ in range(workers)]
        self._lock = tempfile.TemporaryFile()  # noqa: SIM115

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A file lock, since the system releases it when its holder dies. It is held for microseconds."""
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)


class Rates:
    """One worker's access to the tally."""

    def __init__(self, tally: Tally, worker: int) -> None:
        self._tally = tally
        self._streams = tally.streams[worker]
        ctypes.memset(self._streams, 0, ctypes.sizeof(self._streams))

    def enter(self, name: str, key: Key) -> int:
        """Count a request, or raise `Limited` and count nothing. Gives the place to `leave`."""
        with self._tally.locked():
            place, slot = self._find(name, key)
            waits = []
            # A request needs room for itself. How many tokens it will take is not known, so any room will do.
            for limit, rate, level in (
                ("requests", key.requests_per_minute, slot.requests),
                ("tokens", key.tokens_per_minute, slot.tokens),
            ):
                if rate is not None and level + 1 > rate:
                    waits.append(((level + 1 - rate) * 60 / rate, limit, rate))
            elsewhere = slot.streams_elsewhere if slot.drained_at - slot.heard_at < _REPLICA_SECONDS else 0
            if key.max_streams is not None and self._open(place) + elsewhere >= key.max_streams:
                waits.append((_STREAM_RETRY_SECONDS, "streams", key.max_streams))
            if waits:
                seconds, limit, amount = max(waits)
                raise _too_fast(name, limit, amount, seconds)
            slot.requests += 1
            slot.unshared_requests += 1
            self._streams[place] += 1
        return place

    def leave(self, place: int) -> None:
        self._streams[place] -= 1

    def add_tokens(self, name: str, key: Key, tokens: int) -> None:
        if tokens and key.tokens_per_minute is not None:
            with self._tally.locked():
                _, slot = self._find(name, key)
                slot.tokens += tokens
                slot.unshared_tokens += tokens

    def take_unshared(self, name: str, key: Key) -> Use:
        """What this instance has used since the last call, and the streams that it has open."""
        with self._tally.locked():
            place, slot = self._find(name, key)
            # Only what is still in the buckets is reported, or a long outage's whole use would be charged at its end.
            requests, tokens = min(slot.unshared_requests, slot.requests + 1), min(slot.unshared_tokens, slot.tokens)
            slot.unshared_requests = slot.unshared_tokens = 0
            return Use(requests, tokens, self._open(place))

    def adopt(self, name: str, key: Key, fleet: Use) -> None:
        """Take over the levels of all replicas together, and the streams of the others."""
        with self._tally.locked():
            _, slot = self._find(name, key)
            slot.requests = max(slot.requests, fleet.requests + slot.unshared_requests)
            slot.tokens = max(slot.tokens, fleet.tokens + slot.unshared_tokens)
            slot.streams_elsewhere, slot.heard_at = fleet.streams, slot.drained_at

    def _open(self, place: int) -> int:
        return sum(streams[place] for streams in self._tally.streams)

    def _find(self, name: str, key: Key) -> tuple[int, _Slot]:
        """The key's slot, drained up to now. It goes by name, since workers reload a config at different moments."""
        owner = int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) | 1 << 63
        slots = self._tally.slots
        for probe in range(_PROBES):
            place = (owner + probe) % _SLOTS
            if slots[place].owner in (owner, 0):
                break
        else:
            place = min(((owner + n) % _SLOTS for n in range(_PROBES)), key=lambda near: slots[near].drained_at)
        if slots[place].owner != owner:
            slots[place] = _Slot(owner=owner)
        slot, now = slots[place], time.monotonic()
        minutes, slot.drained_at = (now - slot.drained_at) / 60, now
        slot.requests = _drained(slot.requests, key.requests_per_minute, minutes)
        slot.tokens = _drained(slot.tokens, key.tokens_per_minute, minutes)
        return place, slot


def has_rates(key: Key) -> bool:
    return (key.requests_per_minute, key.tokens_per_minute, key.max_streams) != (None, None, None)


def _too_fast(key: str, limit: str, amount: int, seconds: float) -> Limited:
    what, wait = "requests at once" if limit == "streams" else f"{limit} a minute", whole_seconds(seconds)
    message = f'The key "{key}" has reached its limit of {amount:,} {what}. Try again in {wait} s.'
    return Limited(limit, message, {"retry-after": wait})


def _drained(level: float, rate: int | None, minutes: float) -> float:
    return 0.0 if rate is None else max(level - rate * minutes, 0.0)


def _shared(shape: type[_Array]) -> _Array:
    return shape.from_buffer(mmap.mmap(-1, ctypes.sizeof(shape)))
