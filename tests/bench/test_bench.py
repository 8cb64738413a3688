"""That the bench runs and that its checks can fail. No figure is asserted."""

import asyncio
import json
import shlex
import sys
from pathlib import Path

import pytest

from bench.agents import Agent, Order
from bench.client import BadReplyError, Reply
from tests.support.events import OVERLOADED, stream
from tests.support.mending import plan, refusal

ROOT = Path(__file__).parents[2]
TINY = shlex.split("--agents 2 --transcript-kb 20 --events 3 --pace-ms 1 --seconds 0.1 --rounds 1 --damaged 0.5")
ORDER = Order("nonce1x1z", 2, 0)


async def bench(*arguments):
    pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "bench", *map(str, arguments), cwd=ROOT, **pipes
    )
    output, errors = await process.communicate()
    return process.returncode, output.decode(), errors.decode()


@pytest.mark.parametrize("damaged", [False, True])
def test_transcripts_are_valid_unless_damaged(damaged):
    body, order = Agent(1, 200_000, damaged=damaged).request(5, 1.5)
    assert 190_000 < len(body) < 210_000 and Order.found_in(body) == order
    assert bool(refusal(json.loads(body))) == damaged
    assert plan(body)[0].reasons == (["advisor-orphan-result"] if damaged else [])


@pytest.mark.parametrize(
    "events",
    [
        stream("nonce1x1z"),
        stream("nonce1x1z nonce1x1z")[:-1],
        [*stream("nonce1x1z nonce1x1z")[:4], b"event: error\nda"],
        [*stream("nonce2x1z")[:4], OVERLOADED],
    ],
)
def test_a_short_unended_torn_or_foreign_reply_is_caught(events):
    assert Reply(200, pieces=stream("nonce1x1z nonce1x1z")).ending(ORDER) == "whole"
    with pytest.raises(BadReplyError):
        Reply(200, pieces=events).ending(ORDER)


async def test_a_run_writes_its_reports_and_can_be_compared(tmp_path):
    other = f"other={sys.executable} -m proxy serve --port {{port}} --upstream {{upstream}}"
    small = "--rates", "50", "--streams", "2,4", "--sizes", "20", "--tls", "--proxy", other
    status, output, errors = await bench("run", *TINY, *small, "--output", tmp_path)
    assert status == 0, errors
    results = json.loads((tmp_path / "results.json").read_text())["scenarios"]
    assert list(results) == ["turn", "latency", "memory", "size"] and "CPU ms/turn" in output
    assert all({"seamline", "other"} <= {row["subject"] for row in rows} for rows in results.values())
    assert (tmp_path / "report.html").read_text().count("<svg") >= 3
    assert "+0%" in (await bench("compare", tmp_path, tmp_path / "results.json"))[1]


async def test_a_target_is_loaded_after_a_warning(serve, simulator, tmp_path):
    proxy = await serve(simulator)
    status, _, errors = await bench("run", *TINY, "--target", proxy.url, "--output", tmp_path)
    assert status == 0 and "bills" in errors
    assert await proxy.metric("repairs_total") > 0 and not any(seen.refusal for seen in simulator.received)


@pytest.mark.parametrize("arguments", [("run", "--only", "x"), ("run", "--proxy", "x"), ("compare", "README.md", "x")])
async def test_a_mistake_is_one_clear_line(arguments):
    status, _, errors = await bench(*arguments)
    assert status == 2 and errors.startswith("bench: ") and len(errors.splitlines()) == 1
