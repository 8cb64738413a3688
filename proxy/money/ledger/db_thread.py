"""A thread with a connection of its own, so that the event loop never waits on the store."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from proxy.money.ledger.database import Database, LedgerError, UnavailableError
from proxy.money.ledger.store import Store

T = TypeVar("T")
Job = Callable[[Database], T]


class DbThread:
    """Unlike an executor's thread, this one cannot keep the process from ending while a server hangs."""

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._db: Database | None = None
        self._jobs: SimpleQueue[tuple[Job[Any] | None, Future[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)

    async def do(self, job: Job[T]) -> T:
        """The job runs a second time if an old connection turns out to be dead, or its tables to be gone."""
        if self._thread.ident is None:
            self._thread.start()
        result: Future[T] = Future()
        self._jobs.put((job, result))
        return await asyncio.wrap_future(result)

    async def close(self) -> None:
        if self._thread.is_alive():
            closed: Future[None] = Future()
            self._jobs.put((None, closed))
            await asyncio.wrap_future(closed)

    def _work(self) -> None:
        while self._do_next():
            pass

    def _do_next(self) -> bool:
        job, result = self._jobs.get()
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(self._run(job) if job else self._disconnect())  # type: ignore[func-returns-value]
            except Exception as error:
                result.set_exception(error)
        return job is not None

    def _run(self, job: Job[T]) -> T:
        if self._db is not None and not self._db.is_current():
            self._disconnect()
        was_connected = self._db is not None
        db = self._db = self._db or self._store.open()
        try:
            return job(db)
        except LedgerError as error:
            is_stale = was_connected and not (isinstance(error, UnavailableError) and db.is_current())
            self._disconnect()
            if not is_stale:
                raise
        return self._run(job)

    def _disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            db.close()
