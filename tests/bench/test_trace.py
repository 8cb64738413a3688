import gzip
import json

import pytest

from bench.fleet import Tally
from bench.savings import savings
from bench.subjects import BenchError
from bench.trace import Conversation, Turn, read_trace

LINE = '{"subagent": true, "turns": [[0, 200, 0, 5, "tool_use"], [1.5, 300, 128, 6]]}'
READ = Conversation([Turn(0, 200, 0, 5, "tool_use"), Turn(1.5, 300, 128, 6)], True)


@pytest.mark.parametrize("name", ["trace.jsonl", "trace.jsonl.gz"])
def test_a_trace_as_windows_saves_it(tmp_path, name):
    data = f"{LINE}\r\n\r\n{LINE.replace('300', '300.0')}".encode("utf-8-sig")
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    assert read_trace(tmp_path / name) == [READ, READ]


def test_a_folder_of_hashed_traces(tmp_path):
    first = {"t": 0, "type": "s", "in": 200, "out": 5, "hash_ids": [1, 2, 3], "stop": "tool_use"}
    second = {"t": 1.5, "type": "n", "in": 300, "out": 6, "hash_ids": [1, 2, 9, 4]}
    requests = [first, {"type": "subagent", "requests": [first, second]}, {"type": "subagent"}, second]
    (tmp_path / "one.json").write_text(json.dumps({"block_size": 64, "requests": requests}, indent=2))
    assert read_trace(tmp_path) == [READ, Conversation(READ.turns)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("start,input", "malformed"),
        (LINE.replace("subagent", "Subagent"), "unknown field `Subagent`"),
        (LINE.replace("128", "400"), "shares more tokens"),
        (LINE.replace("[0,", "[2,"), "order of their times"),
        (LINE.replace("1.5", "1798778311000"), r"turns\[1\]\[0\]"),
        (LINE.replace("200", "-1"), ">= 0"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, words):
    (tmp_path / "trace").write_text(f"{LINE}\n{line}\n")
    with pytest.raises(BenchError, match=f"line 2: .*{words}"):
        read_trace(tmp_path / "trace")


async def test_savings_are_the_providers_two_bills_and_match_seamlines_account():
    turns = [Turn(0, 90_000, 0, 10), Turn(5, 100_000, 90_000, 10), Turn(405, 100_000, 100_000, 10)]
    row = await savings([Conversation(turns)], "claude-sonnet-4-6", 100, Tally())
    write, read, output = 3.75e-6, 0.3e-6, 15e-6
    assert row["off_usd"] == pytest.approx(200_000 * write + 90_000 * read + 30 * output)
    assert row["saved_usd"] == pytest.approx(100_000 * (write - read - row["renewals"] * read))
    assert row["claimed_usd"] == pytest.approx(row["saved_usd"]) and row["renewals"] > 3
