"""Where a ledger is, and how it is opened."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from proxy.config.problems import ConfigError
from proxy.config.schema import POSTGRES_SCHEMES
from proxy.config.state_folder import state_folder
from proxy.money.ledger.database import Database, LedgerError, RefusedError, UnavailableError
from proxy.money.ledger.schema import VERSION, migrate, version_of
from proxy.money.ledger.sqlite import Sqlite


@dataclass(frozen=True, repr=False)
class Store:
    location: str  # a file's path, or a PostgreSQL URL

    @property
    def is_postgres(self) -> bool:
        return self.location.startswith(POSTGRES_SCHEMES)

    @property
    def _is_in_state_folder(self) -> bool:
        return Path(self.location).parent == state_folder()

    @property
    def _advice(self) -> str:
        advice = " Set server.ledger to a file that can be written, or XDG_STATE_HOME to such a folder."
        return advice if self._is_in_state_folder else ""

    def open(self) -> Database:
        with ExitStack() as on_failure:
            db = on_failure.enter_context(closing(self._connect(creates=True)))
            migrate(db)
            on_failure.pop_all()
        return db

    @contextmanager
    def reading(self) -> Iterator[Database]:
        """Open the ledger for a report. This creates nothing, and writes only to migrate."""
        with closing(self._connect(creates=False)) as db:
            if not (version := version_of(db)):
                raise RefusedError(f"{db.name}: holds no ledger yet.")
            if version < VERSION:
                migrate(db)
            yield db

    def has_keyed_request(self) -> bool:
        """Whether a client key was ever used. The daily totals tell, since they outlast the rows. Writes nothing."""
        with closing(self._connect(creates=False)) as db:
            return bool(version_of(db) and db.query("SELECT 1 FROM days WHERE key <> '' LIMIT 1"))

    def check(self) -> str | None:
        """Try the store at start-up. Raise if it is wrong, and return a warning if it may only be out of reach."""
        try:
            with closing(self._connect(creates=True)) as db:
                version_of(db)
                db.verify()
                migrate(db)
        except LedgerError as error:
            may_pass = self.is_postgres or _is_writable(Path(self.location))
            if may_pass and isinstance(error, UnavailableError):
                return str(error)
            raise ConfigError(f"server.ledger: {error}{self._advice}") from None
        if not self.is_postgres and not _is_writable(Path(self.location)):
            raise ConfigError(f"server.ledger: {self.location}: cannot be written.{self._advice}")
        return None

    def _connect(self, *, creates: bool) -> Database:
        if self.is_postgres:
            if importlib.util.find_spec("psycopg") is None:
                raise RefusedError("needs the postgres extra. In the checkout, run: pip install '.[postgres]'")
            from proxy.money.ledger.postgres import Postgres

            return Postgres(self.location)
        path = Path(self.location)
        if creates and self._is_in_state_folder:
            _make_folder(path.parent)
        return Sqlite(path, creates=creates)


def _make_folder(folder: Path) -> None:
    if not folder.is_absolute():
        raise UnavailableError(f"{folder}: this user has no home folder.")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UnavailableError(f"{folder}: {error.strerror}.") from None


def _is_writable(path: Path) -> bool:
    return path.is_file() and os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
