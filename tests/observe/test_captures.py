import asyncio
import os
import time
from pathlib import Path

import pytest

from proxy.config.schema import Config, Server
from proxy.money.units import new_id
from proxy.observe import captures
from proxy.observe.captures import Captures

JWT = b"eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJhbmEifQ.c2lnbmF0dXJl-_x"


@pytest.fixture
def start(tmp_path):
    return lambda: Captures(Config(server=Server(capture=str(tmp_path))), log=None)


def add(store, key="", body=b"x" * 100):
    path = store.add(new_id(time.time()), body, key)
    return path and Path(path)


async def written(store, *arguments):
    path = add(store, *arguments)
    await store.finish()
    return path


async def test_the_oldest_captures_go_and_other_files_stay(start, tmp_path, monkeypatch):
    monkeypatch.setattr(captures, "_MOST_BYTES", 350)
    (notes := tmp_path / "sl_notes.json").write_text("x" * 1000)
    paths = [await written(start()) for _ in range(5)]
    assert set(tmp_path.iterdir()) == {notes, *paths[2:]}
    for path in (notes, paths[2]):
        os.utime(path, (0, 0))
    captures._sweep(tmp_path)
    assert set(tmp_path.iterdir()) == {notes, *paths[3:]}


@pytest.mark.parametrize(("limit", "value"), [("_MOST_BYTES", 500), ("_MOST_FILES", 5)])
async def test_a_flood_pushes_only_its_own_captures_off_the_disk(start, tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(captures, limit, value)
    others = [await written(start(), key) for key in ("", "ana")]
    flood = [await written(start(), "../bo") for _ in range(10)]
    assert set(tmp_path.glob("*.json")) == {*others, *flood[-3:]}
    assert len(list(tmp_path.glob(".owners/*"))) == 4


async def test_a_flood_leaves_room_in_the_queue(start, tmp_path, monkeypatch):
    monkeypatch.setattr(captures, "_MOST_WAITING_BYTES", 500)
    store = start()
    early, *flood, late = (add(store, key) for key in ("ana", *["bo"] * 10, "cy"))
    await store.finish()
    assert set(tmp_path.glob("*.json")) == {early, late, *flood[:3]} and not any(flood[4:])


async def test_all_are_written_after_the_background_task_is_cancelled(start, tmp_path):
    store = start()
    sweeping = asyncio.create_task(store.run())
    paths = [add(store) for _ in range(3)]
    await asyncio.sleep(0)
    paths.append(add(store))
    sweeping.cancel()
    await asyncio.wait_for(store.finish(), 10)
    assert set(tmp_path.iterdir()) == set(paths)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"Bearer %b. Next" % JWT, b"Bearer REDACTED. Next"),
        (rb"token:\n%b\n" % JWT, rb"token:\nREDACTED\n"),
        (b'"eyJhbGciOiJub25lIn0.eyJzdWIiOiJhbmEifQ."', b'"REDACTED"'),
        (b"eyJhbGciOiJkaXIifQ..aXY.Y2lwaGVy.dGFn", b"REDACTED"),
        (b"seamline.v1.eyJwcm92aWRlciI6ImNoYXQifQ", None),
        (b"eyJ" * 100_000, None),
    ],
    ids=["signed", "after an escape", "unsigned", "encrypted", "a thinking signature", "a long run"],
)
async def test_a_jwt_is_masked(start, text, expected):
    assert (await written(start(), "", text)).read_bytes() == (expected or text)
