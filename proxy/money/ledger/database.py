"""One connection to the store, with one dialect of SQL for both kinds. Every call blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from typing import Any

# Rows are inserted many at a time, because each statement gives up the interpreter's lock. There are only a few
# sizes, so that all of the statements stay prepared.
_ROWS_IN_A_STATEMENT = (256, 64, 16, 4, 1)
_VALUES_IN_A_LIST = 512  # SQLite before 3.32 takes 999 values


class LedgerError(Exception):
    """The store failed. The message names it, without a password."""


class UnavailableError(LedgerError):
    """The store is down, locked or full, so the same work may succeed later."""


class RefusedError(LedgerError):
    """The store is corrupt, newer than this version, or not a ledger."""


class Database(ABC):
    name: str
    most_values: int  # how many parameters one statement may have
    write_order: str  # SQL for a number of a row that is higher for rows that were written later

    @abstractmethod
    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """Run a statement, and return the number of rows that it changed."""

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def tables(self) -> set[str]: ...

    @abstractmethod
    def define(self, sql: str) -> None:
        """Run a statement of the schema, which is written as SQLite takes it."""

    @abstractmethod
    def begin(self) -> None:
        """Start a transaction that holds the store's one write lock."""

    @abstractmethod
    def prepare(self) -> None:
        """Make the store ready for writing. This is called only once it is known to be a ledger, or empty."""

    def verify(self) -> None:  # noqa: B027
        """Look for damage, as far as that is quick."""

    @abstractmethod
    def is_current(self) -> bool:
        """Whether this connection still leads to the store that its location names."""

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self.begin()
            yield
            self.execute("COMMIT")
        except BaseException:
            with suppress(LedgerError):
                self.execute("ROLLBACK")
            raise

    def query_in(self, select: str, values: Iterable[Any]) -> list[tuple[Any, ...]]:
        """Run a query that ends with a column's name, for the rows in which it holds one of these distinct values."""
        listed, found = list(values), []
        for start in range(0, len(listed), _VALUES_IN_A_LIST):
            some = listed[start : start + _VALUES_IN_A_LIST]
            # The list is padded to a power of two, so that few statements need preparing.
            some += some[:1] * ((1 << (len(some) - 1).bit_length()) - len(some))
            found += self.query(f"{select} IN ({','.join('?' * len(some))})", some)
        return found

    def insert(self, into: str, rows: Sequence[Sequence[Any]], conflict: str = "") -> None:
        """Insert rows into a table, which may list its columns. With a `conflict` clause, their keys must differ."""
        start = 0
        for size in _ROWS_IN_A_STATEMENT:
            while len(rows) - start >= size and (size == 1 or size * len(rows[0]) <= self.most_values):
                values = list(chain.from_iterable(rows[start : start + size]))
                self.execute(_insertion(into, len(rows[0]), size, conflict), values)
                start += size


@lru_cache(maxsize=128)
def _insertion(into: str, width: int, size: int, conflict: str) -> str:
    row = f"({','.join('?' * width)})"
    return f"INSERT INTO {into} VALUES {','.join([row] * size)} {conflict}"
