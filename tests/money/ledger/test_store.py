import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from proxy.config.problems import ConfigError
from proxy.money.ledger import recent_turns, reports, schema
from proxy.money.ledger.store import Store
from proxy.money.ledger.writing import write_rows
from tests.support.ledgers import row
from tests.support.turns import step, turn_of


def test_rows_of_any_number_are_inserted_and_added_up(db):
    db.define("CREATE TABLE sample (name TEXT PRIMARY KEY, data BLOB, amount BIGINT) WITHOUT ROWID")
    rows = [(f"'?%s{n}", b"\0\xff", 2**40) for n in range(343)]
    adding = "ON CONFLICT (name) DO UPDATE SET amount = sample.amount + excluded.amount"
    for _ in range(2):
        db.insert("sample (name, data, amount)", rows, adding)
    assert db.query("SELECT COUNT(*), SUM(amount) FROM sample") == [(343, 343 * 2**41)]
    assert db.query("SELECT data FROM sample WHERE name = ?", ("'?%s7",)) == [(b"\0\xff",)]


def test_a_failed_transaction_leaves_nothing(db):
    with pytest.raises(ZeroDivisionError), db.transaction():
        db.insert("writers", [("one", 1, 1)])
        raise ZeroDivisionError
    assert db.query("SELECT * FROM writers") == []


def test_many_processes_may_create_one_ledger_at_once(location):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: Store(location).open().close(), range(6)))
    with contextlib.closing(Store(location).open()) as db:
        assert db.query("SELECT version FROM seamline_ledger") == [(schema.VERSION,)]


def test_an_older_ledger_migrates_and_a_newer_one_is_refused(location, db, monkeypatch):
    db.insert("writers", [("one", 1, 1)])
    with monkeypatch.context() as later:
        later.setattr(schema, "_STEPS", (*schema._STEPS, ("ALTER TABLE writers ADD COLUMN note TEXT",)))
        later.setattr(schema, "VERSION", schema.VERSION + 1)
        assert Store(location).check() is None
    assert db.query("SELECT writer, note FROM writers") == [("one", None)]
    with pytest.raises(ConfigError, match="newer Seamline") as refusal:
        Store(location).check()
    assert db.name in str(refusal.value)


def test_a_store_with_other_tables_is_refused(location, db):
    db.execute("DROP TABLE seamline_ledger")
    with pytest.raises(ConfigError, match="not a Seamline ledger"):
        Store(location).check()
    assert "seamline_ledger" not in db.tables()


def foreign(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE recipes (name)")


def damaged(change):
    def make(path):
        Store(str(path)).check()
        path.write_bytes(change(path.read_bytes()))

    return make


@pytest.mark.parametrize(
    "make",
    [
        foreign,
        lambda path: path.write_text("date,amount\n" * 50),
        lambda path: path.write_text("\n"),
        damaged(lambda data: data[: len(data) // 2]),
        damaged(lambda data: data[:-8192] + b"\xa5" * 8192),
    ],
    ids=["foreign", "text", "one byte", "cut", "overwritten"],
)
def test_a_wrong_file_is_refused_by_name_and_left_alone(tmp_path, make):
    make(path := tmp_path / "books.db")
    before = path.read_bytes()
    with pytest.raises(ConfigError, match=r"server\.ledger: .*books\.db"):
        Store(str(path)).check()
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["missing/ledger.db", "."])
def test_a_path_that_cannot_hold_a_ledger_is_a_config_error(tmp_path, name):
    with pytest.raises(ConfigError, match=r"server\.ledger"):
        Store(str(tmp_path / name)).check()


def test_a_new_file_is_private(tmp_path):
    Store(str(path := tmp_path / "a b?#%.db")).check()
    assert path.stat().st_mode & 0o777 == 0o600 and path.stat().st_size


def test_a_wrong_url_is_refused_without_its_password(postgres):
    for url in (postgres.url("absent"), postgres.url("postgres?nonsense=1")):
        with pytest.raises(ConfigError, match=r"server\.ledger") as refusal:
            Store(url.replace("seamline@", "seamline:hunter2@")).check()
        assert "hunter2" not in str(refusal.value)


def test_a_server_that_is_down_does_not_stop_the_start(postgres):
    url = postgres.new_database()
    with postgres.stopped():
        assert str(postgres.port) in Store(url).check()


def new_database(postgres, encoding):
    name = f"in_{encoding.lower()}"
    with contextlib.closing(Store(postgres.new_database()).open()) as db:
        db.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    return Store(postgres.url(name))


@pytest.mark.parametrize("encoding", ["LATIN1", "EUC_JP"])
def test_an_encoding_that_cannot_hold_all_text_is_refused(postgres, encoding):
    with pytest.raises(ConfigError, match=rf"server\.ledger: .*{encoding}.*UTF8"):
        new_database(postgres, encoding).check()


def test_a_database_without_an_encoding_holds_any_text(postgres):
    with contextlib.closing(new_database(postgres, "SQL_ASCII").open()) as db:
        db.insert("writers", [("\ufffd\U0001f600", 1, 1)])
        assert db.query("SELECT writer FROM writers") == [("\ufffd\U0001f600",)]


@pytest.fixture
def old_sqlite(tmp_path, monkeypatch):
    """A ledger in a SQLite that takes 999 values in a statement, as those before 3.32 do."""

    def connect(*arguments, connect=sqlite3.connect, **options):
        connection = connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect)
    with contextlib.closing(Store(str(tmp_path / "ledger.db")).open()) as db:
        yield db


def test_a_burst_fits_the_statements_of_an_old_sqlite(old_sqlite):
    write_rows(old_sqlite, [row(session=str(number), upstream_ids=["req_same"]) for number in range(1100)])
    assert old_sqlite.query("SELECT COUNT(*) FROM requests") == [(1100,)]
    assert reports.requests(old_sqlite, {"id": "req_same"})["requests"]
    turn = turn_of(step(1))
    recent_turns.find_misses(old_sqlite, [row(fingerprint=replace(turn, thread=number)) for number in range(1100)])
