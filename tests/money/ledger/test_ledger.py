import asyncio
import contextlib
import sqlite3

import pytest

from proxy.money.ledger import ledger as ledgers
from proxy.money.ledger import sqlite, writing
from proxy.money.ledger.database import Database, LedgerError, UnavailableError
from proxy.money.ledger.ledger import Ledger
from proxy.money.ledger.rows import Miss
from proxy.money.ledger.sessions import sessions
from proxy.money.ledger.store import Store
from tests.support.ledgers import Witness, row
from tests.support.proxies import eventually


@pytest.fixture
def witness():
    return Witness()


@pytest.fixture
def start(stack, witness, monkeypatch):
    monkeypatch.setattr(ledgers, "BATCH_SECONDS", 0.02)
    monkeypatch.setattr(sqlite, "_LOCK_WAIT_SECONDS", 0.2)

    def start(location):
        ledger = Ledger(Store(str(location)), witness, 90)
        stack.push_async_callback(ledger.close)
        return ledger

    return start


def add(ledger, rows):
    for one in rows:
        ledger.add(one)


async def counts(ledger):
    """Rows, and requests by the daily totals."""
    sql = "SELECT (SELECT COUNT(*) FROM requests), (SELECT COALESCE(SUM(requests), 0) FROM days)"
    return await ledger.read(lambda db: db.query(sql)[0])


async def test_processes_share_one_ledger(start, location, monkeypatch):
    monkeypatch.setattr(sqlite, "_LOCK_WAIT_SECONDS", 30)
    many = [start(location) for _ in range(3)]
    for ledger in many:
        add(ledger, [row(session="one") for _ in range(2100)])
    await asyncio.gather(*(ledger.flush() for ledger in many))
    assert await counts(many[0]) == (6300, 6300)
    assert (await many[1].read(lambda db: sessions(db, {})))["sessions"][0]["turns"] == 6300


async def test_a_commit_whose_answer_was_lost_is_not_repeated(start, location, witness, monkeypatch):
    ledger, usual = start(location), Database.transaction
    await counts(ledger)

    @contextlib.contextmanager
    def unanswered(db):
        with usual(db):
            yield
        raise UnavailableError("no answer")

    add(ledger, [row(), row()])
    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(Database, "transaction", unanswered)
        await ledger.flush()
    add(ledger, [row()])
    await ledger.flush()
    assert await counts(ledger) == (3, 3) and len(witness.rows) == 3


async def test_rows_wait_while_the_file_is_locked(start, tmp_path, witness):
    ledger = start(path := tmp_path / "ledger.db")
    await counts(ledger)
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        add(ledger, [row()])
        assert await counts(ledger) == (0, 0)
        with pytest.raises(LedgerError):
            await ledger.write(lambda db: None)
    await ledger.flush()
    assert await counts(ledger) == (1, 1)
    assert witness.troubles == [f"{path}: database is locked.", None]


async def test_rows_wait_while_the_disk_is_full(start, tmp_path, monkeypatch):
    ledger, usual = start(tmp_path / "ledger.db"), sqlite.Sqlite.begin
    await counts(ledger)
    add(ledger, [row(entry=b'{"id":"%b"}' % (b"x" * 5000)) for _ in range(50)])
    with monkeypatch.context() as patch, pytest.raises(UnavailableError, match="full"):
        patch.setattr(sqlite.Sqlite, "begin", lambda db: (db.query("PRAGMA max_page_count = 1"), usual(db)))
        await ledger.flush()
    await ledger.flush()
    assert await counts(ledger) == (50, 50)


async def test_rows_outlast_a_restart_of_postgres(start, postgres, witness):
    ledger = start(postgres.new_database())
    add(ledger, [row()])
    await ledger.flush()
    await counts(ledger)
    with postgres.stopped("immediate"):
        add(ledger, [row()])
        with pytest.raises(UnavailableError):
            await ledger.flush()
    await ledger.flush()
    assert await counts(ledger) == (2, 2) and not witness.drops


async def test_waiting_rows_are_bounded_and_drops_are_counted(start, tmp_path, witness, monkeypatch):
    monkeypatch.setattr(ledgers, "_MOST_WAITING_BYTES", 20_000)
    ledger = start(tmp_path / "ledger.db")
    for _ in range(2):
        for _ in range(30):
            add(ledger, [row()])
        await ledger.flush()
    assert await counts(ledger) == (26, 26) and witness.drops == 34


async def test_a_row_that_can_never_be_written_costs_no_other(start, location, witness):
    ledger = start(location)
    add(ledger, [row(), row(cost=10**30), row()])
    await ledger.flush()
    assert await counts(ledger) == (2, 2) and witness.drops == len(witness.faults) == 1 and len(witness.rows) == 2


async def test_the_diagnosis_may_hold_a_row_back_and_its_bug_costs_no_row(start, location, witness, monkeypatch):
    def find_misses(db, rows):
        for one in rows:
            one.waits, one.miss = one.can_wait, Miss("expired", "idle", "", 5, 7)
        if rows[0].key == "bug":
            db.execute("SELECT * FROM absent")

    ledger = start(location)
    monkeypatch.setattr(ledgers.recent_turns, "find_misses", find_misses)
    add(ledger, [row(key="bug", can_wait=True)])
    await ledger.flush()
    add(ledger, [row(can_wait=True), row()])
    await ledger.flush()
    assert await counts(ledger) == (2, 2) and len(witness.faults) == 1
    await ledger.close()
    assert await counts(start(location)) == (3, 3) and len(witness.rows) == 3


async def test_old_rows_go_and_their_daily_totals_stay(start, location, stack, monkeypatch):
    monkeypatch.setattr(writing, "_ROWS_IN_A_DELETION", 2)
    ledger = start(location)
    add(ledger, [*(row(f"2020-01-0{day} 12:00", session="old") for day in range(1, 8)), row(session="new")])
    stack.callback(asyncio.create_task(ledger.run()).cancel)

    async def is_pruned():
        return await counts(ledger) == (1, 8)

    await eventually(is_pruned)
    assert await ledger.read(lambda db: db.query("SELECT session FROM sessions")) == [("new",)]


async def test_a_row_wakes_an_idle_writer(start, stack, tmp_path, witness):
    ledger = start(tmp_path / "ledger.db")
    stack.callback(asyncio.create_task(ledger.run()).cancel)
    for count in 1, 2:
        await asyncio.sleep(0.2)
        add(ledger, [row()])
        await eventually(lambda count=count: len(witness.rows) == count)


async def test_a_flood_without_a_key_is_rationed(start, tmp_path, witness):
    ledger, refused = start(tmp_path / "ledger.db"), {"status": 401, "outcome": "rejected"}
    add(ledger, [row("2026-03-01 12:00", **refused) for _ in range(1500)])
    assert await counts(ledger) == (1000, 1000)
    expired, upstreams = refused | {"key": "old"}, refused | {"outcome": "upstream-error"}
    add(ledger, [row("2026-03-01 12:00", **fields) for fields in (expired, upstreams, {})])
    add(ledger, [row("2026-03-01 12:02", **refused) for _ in range(10)])
    assert await counts(ledger) == (1005, 1005)
