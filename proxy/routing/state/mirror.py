"""Shares the soft state through Redis or Valkey.

Requests only ever read the tables in this process. Changes are published in the background and mirrored into every
other process, which also loads all entries whenever it connects. So no request waits on Redis or fails with it.
"""

import asyncio
import contextlib
import os
import time
from collections import deque
from collections.abc import Callable

import msgspec
from redis.asyncio import Redis
from redis.asyncio.client import PubSub

from proxy.routing.state.memory import Memory

_PREFIX = "seamline:v1:"
_MOST_UNSENT = 10_000
_TIMEOUT_SECONDS = 3.0
_RETRY_SECONDS = 0.5


class _Change(msgspec.Struct, array_like=True):
    sender: bytes
    table: str
    key: str
    value: bytes
    expires: float


class Mirror:
    def __init__(self, url: str, memory: Memory, on_change: Callable[[str], None]) -> None:
        """`on_change` is told what went wrong with the connection, or nothing when it is back."""
        self._url, self._memory, self._on_change = url, memory, on_change
        self._id = os.urandom(8)
        self._unsent: deque[_Change] = deque(maxlen=_MOST_UNSENT)
        self._has_unsent = asyncio.Event()
        self._is_connected: bool | None = None
        self.first_try = asyncio.Event()
        for table in memory.tables.values():
            table.publish = self._publish

    async def run(self) -> None:
        while True:
            try:
                await self._mirror()
            except Exception as error:
                cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                self._report(is_connected=False, problem=type(cause).__name__)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _mirror(self) -> None:
        redis = Redis.from_url(self._url, socket_timeout=_TIMEOUT_SECONDS, socket_connect_timeout=_TIMEOUT_SECONDS)
        # Channels are common to all of a server's databases, so the name has to keep deployments apart.
        channel = f"{_PREFIX}changes:{redis.connection_pool.connection_kwargs.get('db', 0)}"
        async with redis, redis.pubsub() as changes:
            # The subscription comes before the scan, so that no change falls between the two.
            await changes.subscribe(channel)
            cursor = None
            while cursor != 0:
                cursor, keys = await redis.scan(cursor or 0, match=_PREFIX + "*", count=1000)
                for stored in await redis.mget(keys) if keys else ():
                    self._adopt(stored)
            self._report(is_connected=True)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen(changes))
                group.create_task(self._send(redis, channel))

    async def _listen(self, changes: PubSub) -> None:
        # Reconnecting is left to `run`, which also loads what was missed.
        if changes.connection is not None:
            changes.connection.register_connect_callback(self._refuse_reconnect)
        while True:
            if message := await changes.get_message(ignore_subscribe_messages=True, timeout=1.0):
                self._adopt(message["data"])

    def _refuse_reconnect(self, connection: object) -> None:
        raise RuntimeError("the subscription was interrupted")

    async def _send(self, redis: Redis, channel: str) -> None:
        while True:
            while self._unsent:
                change = self._unsent[0]
                packed, key = msgspec.msgpack.encode(change), f"{_PREFIX}{change.table}:{change.key}"
                lifetime_ms = int((change.expires - time.time()) * 1000)
                batch = redis.pipeline()
                if change.value and lifetime_ms > 0:
                    batch.set(key, packed, px=lifetime_ms)
                else:
                    batch.delete(key)
                batch.publish(channel, packed)
                await batch.execute()
                if self._unsent and self._unsent[0] is change:
                    self._unsent.popleft()
            self._has_unsent.clear()
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await self._has_unsent.wait()
            except TimeoutError:
                await redis.execute_command("PING")  # type: ignore[no-untyped-call]

    def _publish(self, table: str, key: str, value: bytes, expires: float) -> None:
        self._unsent.append(_Change(self._id, table, key, value, expires))
        self._has_unsent.set()

    def _adopt(self, packed: object) -> None:
        with contextlib.suppress(ValueError, TypeError, KeyError):  # it is another version's, or has just expired
            change = msgspec.msgpack.decode(packed, type=_Change)  # type: ignore[call-overload]
            if change.sender != self._id:
                self._memory.tables[change.table].adopt(change.key, change.value, change.expires)

    def _report(self, *, is_connected: bool, problem: str = "") -> None:
        self.first_try.set()
        if is_connected == self._is_connected:
            return
        self._is_connected = is_connected
        self._on_change(problem)
