"""That the bench runs and that its checks can fail. No figure is asserted."""

import itertools
import json
import os
import shlex
import signal
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import trustme
from typer.testing import CliRunner

from bench.__main__ import app
from bench.agents import Agent, Order
from bench.client import BadReplyError, Endpoint, Reply
from bench.faults import ledger_check
from bench.fleet import Load
from bench.instructions import recorded
from bench.sessions import DAMAGES, HEALTHY
from bench.subjects import NATIVE, BenchError, Lab, nginx
from bench.suite import USUAL
from proxy.config.urls import parse_url
from proxy.messages.outline.advisor_shape import BETA
from tests.bench.running import bench, start
from tests.support.events import OVERLOADED, stream
from tests.support.mending import plan, refusal
from tests.support.proxies import program

RELEASED = Path(__file__).parent / "released"  # written by the bench of version 0.1.0
TINY = shlex.split("--agents 2 --transcript-kb 20 --events 3 --pace-ms 1 --seconds 0.1 --rounds 1 --damaged 0.5")
ORDER = Order("nonce1x1z", 2, 0)


@pytest.mark.parametrize("damaged", [False, True])
def test_transcripts_are_valid_unless_damaged(damaged):
    body, order = Agent(1, 200_000, damaged=damaged).request(5, 1.5)
    assert 190_000 < len(body) < 210_000 and Order.found_in(body) == order
    assert bool(refusal(json.loads(body))) == damaged
    assert plan(body)[0].reasons == (["advisor-orphan-result"] if damaged else [])


def test_agents_have_different_conversations():
    endpoint = Endpoint(parse_url("http://127.0.0.1:1"))
    agents = [Load(200, [20], 1, 0, 0.5, 1).agent(endpoint, number) for number in range(200)]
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


async def test_an_agent_reads_its_last_turn_from_the_simulators_cache(serve, simulator):
    proxy, agent, usages = await serve(simulator), Agent(1, 40_000, thinks=False), []
    for _ in range(3):
        body = json.loads(agent.request(1, 0)[0]) | {"stream": False}
        usages.append((await proxy.post(body, anthropic_beta=BETA)).json["usage"])
    for before, usage in itertools.pairwise(usages):
        cached = before["cache_read_input_tokens"] + before["cache_creation_input_tokens"]
        assert usage["cache_read_input_tokens"] == cached > 5000


async def test_a_run_writes_its_reports_and_compares_with_a_released_one(tmp_path):
    other = f"<other>={sys.executable} -m proxy serve --port {{port}} --upstream {{upstream}} --repair off"
    small = shlex.split("--sessions 1 --fleets 2 --rates 50 --streams 2,4 --sizes 20 --team")
    status, output, errors = await bench("run", *TINY, *small, "--proxy", other, "--output", tmp_path)
    # Two agents give too few events to judge a fleet, and nothing else may fail.
    failed = {line.split(": ")[-1].strip() for line in output.splitlines() if line.startswith("FAILED")}
    assert (status, failed) == (1, {"too few events"}), errors
    results = json.loads((tmp_path / "results.json").read_text())["scenarios"]
    assert tuple(results) == USUAL and all(results.values()) and "CPU ms/turn" in output
    for name in "sessions", "capacity", "turn", "latency", "memory", "size":
        assert {"seamline", "<other>"} <= {row["subject"] for row in results[name]}
    finished = defaultdict(list)
    for row in results["sessions"]:
        finished[row["subject"]] += [row["damage"]] * row["finished"]
    assert finished["direct"] == [HEALTHY] and finished["seamline"] == list(DAMAGES) != finished["<other>"]
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") >= 2 and "&lt;other&gt;" in page and "<other>" not in page
    assert "+0%" in (await bench("compare", tmp_path, tmp_path / "results.json"))[1]
    _, output, _ = await bench("compare", RELEASED, tmp_path)
    assert all(
        text in output for text in ("CPU ms/turn", "KB/stream", "Next turn ms", "differ in tls: False, then True")
    )


async def test_a_failure_keeps_what_was_measured(tmp_path):
    only = "--only", "size", "--sizes", "20", "--workers", "2"
    status, _, errors = await bench(
        "run", *TINY, *only, "--proxy", "gone=false {port} {upstream}", "--output", tmp_path
    )
    assert status == 2 and "gone never answered" in errors
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["scenarios"]["size"][-1]["subject"] == "seamline, 2 workers" and not results["whole"]


async def test_ctrl_c_in_a_terminal_keeps_the_results_and_blames_no_subject(tmp_path):
    process = await start("run", *TINY, "--only", "turn", "--seconds", 600, "--output", tmp_path)
    while (line := await process.stderr.readline()) and b"turns" not in line:
        pass
    os.killpg(process.pid, signal.SIGINT)
    _, errors = await process.communicate()
    assert process.returncode == 130 and b"bench:" not in errors
    assert json.loads((tmp_path / "results.json").read_text())["scenarios"]["turn"][0]["turns"] > 0


async def test_nginx_verifies_the_upstreams_certificate():
    program("nginx")
    async with Lab.open(tls=True) as lab:
        trustme.CA().cert_pem.write_to_path(lab.folder / "ca.pem")
        with pytest.raises(BenchError, match="502"):
            async with lab.run(*nginx()):
                pass


@pytest.mark.parametrize(
    "arguments", ["run --only x", "run --proxy x", "run --threshold p95<1", "run --only savings", "compare README.md x"]
)
async def test_a_mistake_is_one_clear_line(arguments):
    status, _, errors = await bench(*arguments.split())
    assert status == 2 and errors.startswith("bench: ") and len(errors.splitlines()) == 1


async def test_switches_take_no_value():
    _, output, _ = await bench("run", "--help")
    assert "--quick" in output and "bool" not in output.lower()
