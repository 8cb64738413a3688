"""The store that replicas share. Its tables are in the schema `seamline`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import conninfo, errors, pq
from psycopg.types.numeric import IntLoader

from proxy.money.ledger.database import Database, LedgerError, RefusedError, UnavailableError

_WRITE_LOCK = int.from_bytes(b"seamline")
_WHOLE_ENCODINGS = ("UTF8", "SQL_ASCII")  # the second stores whatever bytes it is given
_CONNECTION_DEFAULTS = {
    "application_name": "seamline",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "tcp_user_timeout": "15000",
}
# A replica that freezes with the write lock must not hold the others up for long.
_SETTINGS = """SET search_path = seamline; SET lock_timeout = '5s'; SET statement_timeout = '60s';
SET idle_in_transaction_session_timeout = '15s'; SET default_transaction_isolation = 'read committed'; SET jit = off"""


class Postgres(Database):
    most_values = 65_535
    write_order = "xmin::text::bigint"  # Writers take turns, so their transactions are numbered in order.

    def __init__(self, url: str) -> None:
        try:
            given = conninfo.conninfo_to_dict(url)
        except psycopg.Error:  # its words would quote the URL, password included
            raise RefusedError("is not a valid PostgreSQL URL.") from None
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"
        target = conninfo.make_conninfo("", **_CONNECTION_DEFAULTS | given | {"client_encoding": "utf8"})
        try:
            self._connection = psycopg.connect(target, autocommit=True, cursor_factory=psycopg.RawCursor)
        except psycopg.OperationalError as error:
            # A server that is up and still says no was given a wrong password or database, or has no free slot.
            is_up = not isinstance(error, errors.ConnectionTimeout) and pq.PGconn.ping(target.encode()) == pq.Ping.OK
            is_busy = any(words in str(error) for words in ("too many", "slots are reserved", "system is"))
            raise (RefusedError if is_up and not is_busy else UnavailableError)(self._describe(error)) from None
        except psycopg.Error as error:
            raise RefusedError(self._describe(error)) from None
        self._connection.adapters.register_loader("numeric", IntLoader)  # what SUM of BIGINT gives
        self.execute(_SETTINGS)

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        return self._run(sql, parameters).rowcount

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self._run(sql, parameters).fetchall()

    def close(self) -> None:
        self._connection.close()

    def tables(self) -> set[str]:
        return {name for (name,) in self.query("SELECT tablename FROM pg_tables WHERE schemaname = 'seamline'")}

    def define(self, sql: str) -> None:
        if not self.query("SELECT 1 FROM pg_namespace WHERE nspname = 'seamline'"):
            self.execute("CREATE SCHEMA seamline")
        self.execute(sql.replace("WITHOUT ROWID", "").replace(" BLOB", " BYTEA").replace(" TEXT", ' TEXT COLLATE "C"'))

    def begin(self) -> None:
        self.execute(f"BEGIN; SELECT pg_advisory_xact_lock({_WRITE_LOCK})")

    def prepare(self) -> None:
        encoding = self._connection.info.parameter_status("server_encoding")
        if encoding not in _WHOLE_ENCODINGS:
            raise RefusedError(
                f"{self.name}: has the encoding {encoding}, which cannot hold all text. Use a database in UTF8."
            )

    def is_current(self) -> bool:
        return not self._connection.closed

    def _run(self, sql: str, parameters: Sequence[Any]) -> psycopg.Cursor[Any]:
        try:
            # Statements are not prepared, because the best plan depends on the values and a pooler may lose them.
            return self._connection.execute(_numbered(sql), parameters or None, prepare=False)
        except psycopg.Error as error:
            may_pass = isinstance(error, psycopg.OperationalError | errors.ReadOnlySqlTransaction)
            raise (UnavailableError if may_pass or self._connection.closed else LedgerError)(
                self._describe(error)
            ) from None

    def _describe(self, error: psycopg.Error) -> str:
        words = error.diag.message_primary or str(error).partition("\n")[0]
        return f"{self.name}: {words.rstrip('.')}."


@lru_cache(maxsize=128)
def _numbered(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return "".join((first, *(f"${number}{part}" for number, part in enumerate(rest, 1)))).encode()
