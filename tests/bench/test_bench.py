"""That the bench runs and that its checks can fail. No figure is asserted."""

import asyncio
import json
import shlex
import sys
import time
from collections import defaultdict
from pathlib import Path

import pytest
import trustme
from typer.testing import CliRunner

from bench.__main__ import app
from bench.agents import Agent, Order
from bench.client import BadReplyError, Endpoint, Reply
from bench.faults import ledger_check
from bench.instructions import recorded
from bench.scenarios import Load
from bench.sessions import DAMAGES, HEALTHY
from bench.subjects import NATIVE, BenchError, Lab, nginx
from bench.suite import SCENARIOS
from bench.timed import timed
from proxy.config.urls import parse_url
from tests.support.events import OVERLOADED, stream
from tests.support.mending import plan, refusal
from tests.support.proxies import program

ROOT = Path(__file__).parents[2]
RELEASED = Path(__file__).parent / "released"  # written by the bench of version 0.1.0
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


def test_agents_have_different_conversations():
    endpoint = Endpoint(parse_url("http://127.0.0.1:1"))
    agents = Load(200, 20, 1, 0, 0.5, 1).new_agents(endpoint)
    requests = [json.loads(agent.request(1, 0)[0]) for agent in agents]
    for part in (lambda request: request["messages"][0], lambda request: request["system"]):
        assert len({json.dumps(part(request)) for request in requests}) == len(agents)


async def test_a_subjects_ledger_stays_out_of_the_users_state_folder(state_folder):
    async with Lab.open() as lab, lab.run(NATIVE) as proxy:
        assert Path(proxy.process.environ()["XDG_STATE_HOME"]).parent == lab.folder
    assert not list(state_folder.iterdir())


@pytest.mark.parametrize(("excess", "status"), [(0, 0), (1, 1)])
def test_a_count_past_its_ceiling_fails_the_command(monkeypatch, excess, status):
    async def count(profiles):
        ceilings = recorded()[1]
        return ceilings | {"event": ceilings["event"] + excess}

    monkeypatch.setattr("bench.__main__.count_instructions", count)
    result = CliRunner().invoke(app, ["instructions"])
    assert (result.exit_code, result.output.count("OVER")) == (status, excess)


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


@pytest.mark.parametrize("stored", [[], [("a", 1, 2, 4)], [("b", 1, 2, 3)], [("a", 1, 2, 3)] * 2])
def test_a_missing_wrong_or_doubled_row_is_caught(stored):
    assert ledger_check({"a": (1, 2, 3)}, [("a", 1, 2, 3), ("cut", 1, 0, 0)])[2]
    assert not ledger_check({"a": (1, 2, 3)}, stored)[2] and not ledger_check({}, stored)[2]


def test_time_in_a_timed_function_is_not_also_its_callers(monkeypatch):
    readings, seconds = iter([0, 1, 3, 7]), [0, 0]
    monkeypatch.setattr(time, "thread_time", lambda: next(readings))
    timed(timed(list, seconds, 1), seconds, 0)()
    assert seconds == [5, 2]


async def test_a_run_writes_its_reports_and_compares_with_a_released_one(tmp_path):
    other = f"<other>={sys.executable} -m proxy serve --port {{port}} --upstream {{upstream}} --repair off"
    small = shlex.split(
        "--sessions 1 --fleets 2 --rates 50 --workers 1,2 --streams 2,4 --sizes 20 --crowd 4 --rows 500 --tls"
    )
    status, output, errors = await bench("run", *TINY, *small, "--proxy", other, "--output", tmp_path)
    assert status == 0, errors
    results = json.loads((tmp_path / "results.json").read_text())["scenarios"]
    assert tuple(results) == SCENARIOS and all(results.values()) and "CPU ms/turn" in output
    for name in "sessions", "capacity", "turn", "latency", "memory", "size":
        assert {"seamline", "<other>"} <= {row["subject"] for row in results[name]}
    finished = defaultdict(list)
    for row in results["sessions"]:
        finished[row["subject"]] += [row["damage"]] * row["finished"]
    assert finished["direct"] == [HEALTHY] and finished["seamline"] == list(DAMAGES) != finished["<other>"]
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") >= 4 and "&lt;other&gt;" in page and "<other>" not in page
    assert "+0%" in (await bench("compare", tmp_path, tmp_path / "results.json"))[1]
    _, output, _ = await bench("compare", RELEASED, tmp_path)
    assert all(
        text in output for text in ("CPU ms/turn", "KB/stream", "Next turn ms", "differ in tls: False, then True")
    )


async def test_a_failure_keeps_the_scenarios_that_had_ended(tmp_path):
    only = "--only", "scaling", "--workers", "1", "--only", "size", "--sizes", "20"
    status, _, errors = await bench(
        "run", *TINY, *only, "--proxy", "gone=false {port} {upstream}", "--output", tmp_path
    )
    assert status == 2 and "gone never answered" in errors
    assert list(json.loads((tmp_path / "results.json").read_text())["scenarios"]) == ["scaling"]


async def test_nginx_verifies_the_upstreams_certificate():
    program("nginx")
    async with Lab.open(tls=True) as lab:
        trustme.CA().cert_pem.write_to_path(lab.folder / "ca.pem")
        with pytest.raises(BenchError, match="502"):
            async with lab.run(*nginx()):
                pass


async def test_a_target_is_loaded_after_a_warning(serve, simulator, tmp_path):
    proxy = await serve(simulator)
    status, _, errors = await bench("run", *TINY, "--target", proxy.url, "--output", tmp_path)
    assert status == 0 and "bills" in errors
    assert await proxy.metric("repairs_total") > 0 and not any(seen.refusal for seen in simulator.received)


@pytest.mark.parametrize("arguments", [("run", "--only", "x"), ("run", "--proxy", "x"), ("compare", "README.md", "x")])
async def test_a_mistake_is_one_clear_line(arguments):
    status, _, errors = await bench(*arguments)
    assert status == 2 and errors.startswith("bench: ") and len(errors.splitlines()) == 1


async def test_switches_take_no_value():
    _, output, _ = await bench("run", "--help")
    assert "--quick" in output and "bool" not in output.lower()
