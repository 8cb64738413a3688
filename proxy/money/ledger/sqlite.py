"""The embedded store."""

import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from proxy.config.schema import MB
from proxy.money.ledger.database import Database, LedgerError, RefusedError, UnavailableError

_LOCK_WAIT_SECONDS = 2.0
_LARGEST_VERIFIED = 128 * MB  # checking takes about a second for this much


class Sqlite(Database):
    write_order = "rowid"

    def __init__(self, path: Path, *, creates: bool) -> None:
        self.name, self._path = str(path), path
        try:
            # SQLite must be the only one to open an existing file: closing any descriptor drops the process's locks.
            if creates and not path.exists():
                path.touch(0o600)
            self._inode = path.stat().st_ino
            self._connection = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode=rw", timeout=_LOCK_WAIT_SECONDS, isolation_level=None, uri=True
            )
        except OSError as error:
            raise UnavailableError(f"{path}: {error.strerror}.") from None
        except sqlite3.Error as error:
            raise self._failure(error) from None
        self.most_values = self._connection.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)  # 999 before SQLite 3.32

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        try:
            return self._connection.execute(sql, parameters).rowcount
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        try:
            return self._connection.execute(sql, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def close(self) -> None:
        self._connection.close()

    def tables(self) -> set[str]:
        names = {name for (name,) in self.query("SELECT name FROM sqlite_master")}
        if not names and self._path.stat().st_size == 1:  # SQLite takes any one byte for an empty database
            raise RefusedError(f"{self.name}: is corrupt, or not a Seamline ledger. It was left as it is.")
        return names

    def define(self, sql: str) -> None:
        self.execute(sql)

    def begin(self) -> None:
        self.execute("BEGIN IMMEDIATE")

    def prepare(self) -> None:
        self.execute("PRAGMA page_size = 8192")  # for a new file; large batches take a fifth less CPU than with 4096
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                self.query("PRAGMA journal_mode = WAL")
                break
            except UnavailableError:  # SQLite does not wait for this lock, and workers start together
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self.execute("PRAGMA synchronous = NORMAL")
        self.execute("PRAGMA temp_store = MEMORY")
        self.query("PRAGMA secure_delete = FAST")
        self.query(f"PRAGMA journal_size_limit = {8 * MB}")

    def verify(self) -> None:
        if self.used_bytes() <= _LARGEST_VERIFIED and self.query("PRAGMA quick_check(1)") != [("ok",)]:
            raise RefusedError(f"{self.name}: is corrupt. It was left as it is.")

    def is_current(self) -> bool:
        try:
            return os.stat(self._path).st_ino == self._inode
        except OSError:
            return False

    def used_bytes(self) -> int:
        pragmas = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return int(self.query(f"SELECT (page_count - freelist_count) * page_size FROM {pragmas}")[0][0])

    def _failure(self, error: sqlite3.Error) -> LedgerError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            return RefusedError(f"{self.name}: is corrupt, or not a Seamline ledger ({error}). It was left as it is.")
        may_pass = isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR
        return (UnavailableError if may_pass else LedgerError)(f"{self.name}: {error}.")
