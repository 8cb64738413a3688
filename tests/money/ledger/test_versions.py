"""Each file here was written by the release that brought its version in. Add one with each version; change none."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from proxy.money.ledger import reports, schema
from proxy.money.ledger.store import Store
from proxy.money.ledger.writing import write_rows
from tests.support.ledgers import row


@pytest.fixture(params=range(1, schema.VERSION + 1))
def old(request, tmp_path):
    store = Store(str(shutil.copy(Path(__file__).with_name(f"version-{request.param}.db"), tmp_path)))
    assert store.check() is None
    with contextlib.closing(store.open()) as db:
        yield db


def test_it_can_be_read_and_added_to(old):
    turns = [json.loads(bytes(entry)) for entry in reports.story(old, "req_busy")]
    assert [turn["costUsd"] for turn in turns] == [0.10015, 0.1014, 0.00015, 0]
    assert turns[1]["cacheMiss"]["cause"] == "system-changed" and "max_tokens" in turns[3]["upstreamError"]["message"]
    write_rows(old, [row(key="ana", team="payments", session="s-1")])
    [total] = reports.usage(old, {"team": "payments"})
    assert (total["requests"], total["costUsd"], total["lostUsd"]) == (5, 0.2027, 0.092)
    assert [session["turns"] for session in reports.sessions(old, {"key": "ana"})["sessions"]] == [5]


def test_it_migrates_to_the_tables_of_a_new_ledger(old, tmp_path):
    def tables(db):
        return {" ".join(sql.split()) for (sql,) in db.query("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")}

    with contextlib.closing(Store(str(tmp_path / "new.db")).open()) as new:
        assert tables(old) == tables(new), "a released step of the schema was edited"
