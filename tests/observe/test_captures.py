import os
import time

from proxy.config.schema import Config
from proxy.money.units import new_id
from proxy.observe import captures


def test_the_oldest_captures_go_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(captures, "_MOST_BYTES", 350)
    (notes := tmp_path / "sl_notes.json").write_text("x" * 1000)
    paths = [tmp_path / f"{new_id(time.time() + number)}.json" for number in range(5)]
    for path in paths:
        captures._write(path, b"x" * 100, Config())
    assert set(tmp_path.iterdir()) == {notes, *paths[2:]}
    for path in (notes, paths[2]):
        os.utime(path, (0, 0))
    captures._sweep(tmp_path)
    assert set(tmp_path.iterdir()) == {notes, *paths[3:]}
