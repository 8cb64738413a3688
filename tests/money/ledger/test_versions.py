"""Ledgers that releases wrote, from `tests/released`. Add a pair with each release that changes the schema.

Each holds the same seven requests, and has rows in every table. The PostgreSQL one comes from `pg_dump --inserts`.
"""

import contextlib
import json
import shutil
import sqlite3
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from proxy.money.cache.fingerprint import Fingerprint, describe
from proxy.money.ledger import reports, schema
from proxy.money.ledger.sessions import sessions
from proxy.money.ledger.store import Store
from proxy.money.ledger.writing import write_rows
from proxy.routing.policy.plan import sending
from tests.support.ledgers import postgres_server, row
from tests.support.mending import table_for
from tests.support.turns import TOOLS, planned, step, why

RELEASED = Path(__file__).parents[2] / "released"


@pytest.fixture(params=["0.2"])
def tables(request, location):
    """Put a release's ledger at `location`, and return each table's columns and rows as it left them."""
    if Store(location).is_postgres:
        connection = pytest.importorskip("psycopg").connect(location, autocommit=True)
        connection.execute((RELEASED / f"ledger-{request.param}.sql").read_bytes())
        connection.execute("SET search_path = seamline")
        listing = "SELECT tablename FROM pg_tables WHERE schemaname = 'seamline'"
    else:
        connection = sqlite3.connect(shutil.copyfile(RELEASED / f"ledger-{request.param}.db", location))
        listing = "SELECT name FROM sqlite_master WHERE type = 'table'"
    with contextlib.closing(connection):
        names = {name for (name,) in connection.execute(listing)} - {"seamline_ledger"}
        cursors = {name: connection.execute(f"SELECT * FROM {name}") for name in names}
        return {name: ([one[0] for one in found.description], found.fetchall()) for name, found in cursors.items()}


@pytest.fixture
def old(tables, location):
    assert Store(location).check() is None
    with contextlib.closing(Store(location).open()) as db:
        yield db


def test_every_row_of_every_table_survives(tables, old):
    assert len(tables) >= 8 and old.query("SELECT version FROM seamline_ledger") == [(schema.VERSION,)]
    for name, (columns, rows) in tables.items():
        assert rows and Counter(old.query(f"SELECT {', '.join(columns)} FROM {name}")) == Counter(rows), name


def test_it_can_be_read_and_added_to(old):
    turns = [json.loads(bytes(entry)) for entry in reports.story(old, "req_busy")]
    assert [turn["costUsd"] for turn in turns] == [0.10015, 0.1014, 0.00015, 0, 0]
    assert turns[1]["cacheMiss"]["cause"] == "system-changed" and "max_tokens" in turns[3]["upstreamError"]["message"]
    write_rows(old, [row(key="ana", team="payments", session="s-1")])
    totals = [
        (one["team"], one["requests"], one["costUsd"], one["lostUsd"]) for one in reports.usage(old, {"by": "team"})
    ]
    assert totals == [("payments", 5, 0.2027, 0.092), ("équipe", 2, 0.003118, 0), (None, 1, 0, 0)]
    assert [session["turns"] for session in sessions(old, {"key": "ana"})["sessions"]] == [5]


def test_a_conversation_is_still_diagnosed(old):
    table = table_for('providers.first = {base_url = "http://127.0.0.1:1", first_party = true}')
    turn = describe(sending(*planned(step(3, system="Other", tools=TOOLS[:2]), table)), "ana", b"s-1")
    [(stored,)] = old.query("SELECT digests FROM turns WHERE thread = ? ORDER BY at DESC LIMIT 1", (turn.thread,))
    assert why(msgspec.msgpack.decode(stored, type=Fingerprint), turn) == ("tools-changed", "client", "tools.Fetch")


def test_it_migrates_to_the_tables_of_a_new_ledger(old, location, tmp_path):
    if Store(location).is_postgres:
        fresh = postgres_server().new_database()
        listing = """SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, collation_name)
            FROM information_schema.columns WHERE table_schema = 'seamline'
            UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'seamline'"""
    else:
        fresh, listing = str(tmp_path / "new.db"), "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL"
    with contextlib.closing(Store(fresh).open()) as new:
        migrated, made = ({" ".join(line.split()) for (line,) in db.query(listing)} for db in (old, new))
    assert migrated == made, "a released step of the schema was edited"
