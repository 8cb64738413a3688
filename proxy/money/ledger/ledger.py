"""One process's way into the ledger. Rows wait in memory, and go in batches that are each written exactly once."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from proxy.config.schema import MB
from proxy.money.ledger import recent_turns, savings
from proxy.money.ledger.database import Database, LedgerError, RefusedError, UnavailableError
from proxy.money.ledger.db_thread import DbThread, Job, T
from proxy.money.ledger.rows import Row
from proxy.money.ledger.store import Store
from proxy.money.ledger.writing import delete_oldest, write_rows
from proxy.money.units import DAY, micros

BATCH_SECONDS = 0.5
_LARGEST_BATCH = 2048
_MOST_WAITING_BYTES = 64 * MB
_ROW_BYTES = 1500  # what a row holds besides its entry and its turn
_PRUNE_SECONDS = 60
_READ_WAIT_SECONDS = 1
_CLOSE_SECONDS = 10
_REFUSALS_AT_ONCE, _THEN_ONE_EVERY = 1000, micros(60)


class Witness(Protocol):
    """Called on the event loop."""

    def written(self, rows: Sequence[Row]) -> None: ...

    def dropped(self, count: int) -> None: ...

    def trouble(self, problem: str | None) -> None:
        """Once when the store begins to fail, and with `None` when it works again."""

    def fault(self, stage: str, error: BaseException) -> None: ...


class Ledger:
    def __init__(self, store: Store, witness: Witness, days: int) -> None:
        self.store, self.days = store, days
        self.has_session_budget: Callable[[str], bool] = lambda key: False  # such a key's spend outlives its rows
        self._witness = witness
        self._writer, self._reader = DbThread(store, "ledger-writer"), DbThread(store, "ledger-reader")
        self._name = os.urandom(8).hex()
        self._refused_until: dict[str, int] = {}  # by key: when its ration of 401s will be whole again
        self._waiting: list[Row] = []
        self._waiting_bytes = 0
        # A batch keeps its rows and number until it is known to be in: a commit may succeed without an answer.
        self._batch: list[Row] = []
        self._number = 0
        self._turn = asyncio.Lock()
        self._has_rows = asyncio.Event()
        self._is_failing = False

    def add(self, row: Row) -> None:
        if row.status == 401 and row.outcome == "rejected" and not self._has_room_for_refusal(row):
            return
        if self._waiting_bytes + (size := _size(row)) > _MOST_WAITING_BYTES:
            self._witness.dropped(1)
            return
        if not self._waiting:
            self._has_rows.set()
        self._waiting.append(row)
        self._waiting_bytes += size

    async def flush(self) -> None:
        """Write the rows that are waiting now."""
        async with self._turn:
            left = len(self._batch) + len(self._waiting)
            while left > 0 and (self._batch or self._waiting):
                if not self._batch:
                    self._batch, self._waiting = self._waiting[:_LARGEST_BATCH], self._waiting[_LARGEST_BATCH:]
                    self._number += 1
                left -= len(self._batch)
                await self._send_batch()

    async def write(self, job: Job[T]) -> T:
        """Run `job` with the write lock, once this process's rows are in."""
        await self.flush()
        return await self._writer.do(partial(_in_transaction, job))

    async def read(self, job: Job[T]) -> T:
        """Run `job` on the reader's thread. A store that cannot be written may still be read."""
        with contextlib.suppress(LedgerError, TimeoutError):
            async with asyncio.timeout(_READ_WAIT_SECONDS):
                await self.flush()
        return await self.peek(job)

    async def peek(self, job: Job[T]) -> T:
        """`read`, without waiting for this process's rows to be in."""
        return await self._reader.do(job)

    async def run(self) -> None:
        prune_at = 0.0
        while True:
            if not (self._batch or self._waiting):
                # The wait starts at a batch's first row. That saves a quarter of the transactions.
                self._has_rows.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(prune_at - time.monotonic()):
                        await self._has_rows.wait()
            await asyncio.sleep(BATCH_SECONDS)
            try:
                await self.flush()
                if time.monotonic() >= prune_at and await self._writer.do(self._expire):
                    prune_at = time.monotonic() + _PRUNE_SECONDS
            except LedgerError as error:
                self._note(error)
            except Exception as error:
                self._witness.fault("other", error)

    async def close(self) -> None:
        """Write what is left, waiting a while for a store that is locked or restarting."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                while self._batch or self._waiting:
                    for row in (*self._batch, *self._waiting):
                        row.can_wait = False
                    try:
                        await self.flush()
                    except LedgerError:
                        await asyncio.sleep(BATCH_SECONDS)
        if left := len(self._batch) + len(self._waiting):
            self._witness.dropped(left)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(self._reader.close(), self._writer.close()), 1)

    async def _send_batch(self) -> None:
        rows = self._batch
        try:
            faults, refused = await self._writer.do(partial(self._write_batch, self._number, rows))
        except (UnavailableError, RefusedError) as error:
            self._note(error)
            raise
        except Exception as error:  # the fault is in these rows, which must not hold up all later ones
            faults, refused = [error], rows
            if isinstance(error, LedgerError):
                self._note(error)
        else:
            self._note(None)
            if later := [row for row in rows if row.waits]:
                self._waiting[:0] = later
                self._waiting_bytes += sum(map(_size, later))
            self._witness.written([row for row in rows if not (row.waits or (refused and row in refused))])
        if refused:
            self._witness.dropped(len(refused))
        self._batch = []
        self._waiting_bytes -= sum(map(_size, rows))
        for fault in faults:
            self._witness.fault("other", fault)

    def _note(self, error: LedgerError | None) -> None:
        if self._is_failing != (error is not None):
            self._is_failing = error is not None
            self._witness.trouble(str(error) if error else None)

    def _has_room_for_refusal(self, row: Row) -> bool:
        """Ration the rows of 401s, so that a stranger cannot fill the ledger. The log and metrics have them all."""
        until = max(self._refused_until.get(row.key, 0), row.at) + _THEN_ONE_EVERY
        if until > row.at + _REFUSALS_AT_ONCE * _THEN_ONE_EVERY:
            return False
        self._refused_until[row.key] = until
        return True

    def _write_batch(self, number: int, rows: list[Row], db: Database) -> tuple[list[Exception], list[Row]]:
        """Returns the bugs that it met, and the rows that the store would not take."""
        faults: list[Exception] = []
        try:
            with db.transaction():
                if self._claim(db, number):
                    _diagnose(db, rows, faults)
                    write_rows(db, [row for row in rows if not row.waits])
            return faults, []
        except (UnavailableError, RefusedError):
            raise
        except Exception as error:
            faults.append(error)
        # One odd row must not cost the others.
        with db.transaction():
            if not self._claim(db, number):
                return faults, []
            _diagnose(db, rows, [])
            return faults, [row for row in rows if not (row.waits or _attempt(write_rows, db, [row], []))]

    def _claim(self, db: Database, number: int) -> bool:
        """False if this batch is in already."""
        claim = """INSERT INTO writers VALUES (?, ?, ?) ON CONFLICT (writer)
            DO UPDATE SET batch = excluded.batch, at = excluded.at WHERE writers.batch < excluded.batch"""
        return bool(db.execute(claim, (self._name, number, micros(time.time()))))

    def _expire(self, db: Database) -> bool:
        """False if more is left to delete."""
        now = micros(time.time())
        before = max(now - self.days * DAY, 0)
        with db.transaction():
            db.execute("DELETE FROM writers WHERE at < ?", (now - 30 * DAY,))
            reached = delete_oldest(db, before, self.has_session_budget)
            recent_turns.prune(db, reached)
            savings.prune(db, now)
        return reached == before


def _in_transaction(job: Job[T], db: Database) -> T:
    with db.transaction():
        return job(db)


def _diagnose(db: Database, rows: list[Row], faults: list[Exception]) -> None:
    """Find the rows' misses and book their savings. A bug in either must not cost the rows."""
    for row in rows:
        row.waits = False
    if not _attempt(recent_turns.find_misses, db, rows, faults):
        for row in rows:
            row.waits = False
    if noted := [row for row in rows if row.note is not None]:
        _attempt(savings.book, db, noted, faults)


def _attempt(
    step: Callable[[Database, list[Row]], None], db: Database, rows: list[Row], faults: list[Exception]
) -> bool:
    """Run a step so that, if it fails, the transaction goes on without it."""
    db.execute("SAVEPOINT step")
    try:
        step(db, rows)
    except (UnavailableError, RefusedError):
        raise
    except Exception as error:
        db.execute("ROLLBACK TO step")
        faults.append(error)
        return False
    finally:
        with contextlib.suppress(LedgerError):  # if the transaction is lost, the first error says why
            db.execute("RELEASE step")
    return True


def _size(row: Row) -> int:
    return _ROW_BYTES + len(row.entry) + (row.fingerprint.size if row.fingerprint else 0)
