"""That the report says what its figures show, and no more."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from bench.__main__ import app
from bench.fleet import Load, Tally
from bench.meter import Times, Used
from bench.report.page import page
from bench.report.summary import summary
from bench.report.tables import grids
from bench.report.verdicts import REFERENCES, Threshold, always_checked
from bench.scenarios import verdict
from bench.subjects import BenchError

RELEASED = json.loads((Path(__file__).parent / "released/results.json").read_text())


def step(agents, delay_ms, core=0.5, share_of_events=1.0, limits=(), refused=0):
    tally = Tally({"subject": "seamline", "agents": agents, "allowed_ms": 25})
    tally.delays[delay_ms * 100] = tally.sums["events"] = int(agents * 40 * share_of_events)
    tally.failures["429"] = refused
    tally.rounds.append((Used(1.0, core, list(limits)), 1))
    return tally.row() | {"carried": verdict(tally.row(), Load(agents, [1], 200, 25, 0, 1))}


def run_of(**scenarios):
    return RELEASED | {"scenarios": scenarios}


def said(**scenarios):
    return " ".join(text for _, text in summary(run_of(**scenarios)))


@pytest.mark.parametrize(("rank", "needed"), [(50, 20), (95, 200), (99, 1000)])
def test_a_percentile_needs_ten_samples_above_it(rank, needed):
    too_few, enough = (Times(range(count)).percentiles()[f"p{rank}_ms"] for count in (needed - 1, needed))
    assert too_few is None and enough == (needed - 10) / 100


def test_a_released_file_shows_no_percentile_that_its_turns_cannot_support():
    (latency,) = (grid for grid in grids(RELEASED) if grid.scenario == "latency")
    assert all(row["p99_ms"] for row in RELEASED["scenarios"]["latency"])
    assert not any(column.key.startswith("p9") for column in latency.columns)


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (step(400, 30, core=0.99), "It did not carry 400."),
        (step(400, 3, core=0.99, share_of_events=0.5), "It did not carry 400."),
        (step(400, 30, limits=["the machine was busy"]), "the machine was busy, so it may carry more"),
        (step(400, 3, refused=9), "100% of requests failed (429: 9)"),
    ],
)
def test_capacity_is_the_largest_fleet_that_was_carried(last, words):
    text = said(capacity=[step(100, 1), step(200, 2), last])
    assert text.startswith("seamline carries 200 agents") and "(2.0 ms measured)" in text and words in text


def test_capacity_claims_nothing_that_was_not_seen():
    assert "No larger fleet was tried" in said(capacity=[step(100, 1)])
    assert "did not carry 100" in said(capacity=[step(100, 26)])
    assert said(capacity=[step(2, 1)]) == ""


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("capacity.agents>=200", True),
        ("agents > 200", False),
        ("capacity.event_p99_ms<=2", True),
        ("turn.p50_ms<7", False),
        ("turn.p50_ms<8", True),
        ("turn.p95_ms<1000", False),
        ("saved_percent>0", False),
    ],
)
def test_a_threshold_is_judged_by_the_worst_row_and_the_largest_fleet_carried(text, holds):
    waits = {"nginx": 99, "seamline": 3, "seamline, to Vertex": 7}
    turn = [{"subject": name, "turns": 50, "p50_ms": wait, "p95_ms": None} for name, wait in waits.items()]
    results = run_of(turn=turn, capacity=[step(100, 1), step(200, 2), step(400, 30)])
    assert Threshold.parse(text, ("turn", "capacity")).check(results, REFERENCES)[2] == holds


def test_a_run_fails_by_itself_only_if_no_fleet_was_carried():
    assert not list(always_checked(run_of(capacity=[step(100, 1), step(200, 30)]), REFERENCES))
    assert [holds for *_, holds in always_checked(run_of(capacity=[step(100, 30)]), REFERENCES)] == [False]


def test_a_ramp_that_was_too_short_to_judge_fails():
    unjudged = step(100, 1) | {"carried": "too few events"}
    assert [check[1:] for check in always_checked(run_of(capacity=[unjudged]), REFERENCES)] == [
        ("too few events", False)
    ]
    assert not list(always_checked(run_of(capacity=[unjudged, step(200, 1)]), REFERENCES))


def turn(subject="seamline", **figures):
    return {"turn": [{"subject": subject, "turns": 50, **figures}]}


@pytest.mark.parametrize(
    ("old", "new", "options", "status"),
    [
        (turn(cpu_ms=4), turn(cpu_ms=9), "", 0),
        (turn(cpu_ms=4), turn(cpu_ms=9), "--tolerance 124", 1),
        (turn(cpu_ms=4), turn(cpu_ms=9), "--tolerance 125", 0),
        (turn(cpu_ms=9), turn(cpu_ms=4), "--tolerance 1", 0),
        (turn("nginx", cpu_ms=4), turn("nginx", cpu_ms=9), "--tolerance 1", 0),
        (turn(turns_per_second=9), turn(turns_per_second=4), "--tolerance 10", 1),
        (turn(error_percent=0), turn(error_percent=1), "--tolerance 500", 1),
        (turn(cpu_ms=4, p50_ms=1), turn(cpu_ms=4, p50_ms=9), "--tolerance 1 --figure cpu_ms", 0),
        ({"capacity": [step(100, 1), step(200, 1)]}, {"capacity": [step(100, 1)]}, "--tolerance 10", 1),
        (*({"shares": [{"part": "ledger", "turns": 9, "percent": n}]} for n in (1, 2)), "--tolerance 10", 1),
    ],
)
def test_compare_fails_on_a_figure_that_is_worse_than_its_tolerance(tmp_path, old, new, options, status):
    for name, scenarios in ("old", old), ("new", new):
        (tmp_path / name).write_text(json.dumps(run_of(**scenarios)))
    result = CliRunner().invoke(app, ["compare", f"{tmp_path}/old", f"{tmp_path}/new", *options.split()])
    assert (result.exit_code, "FAILED" in result.output) == (status, bool(status)) and "%" in result.output


@pytest.mark.parametrize(
    "edit", [{"scenarios": None}, {"load": None}, {"scenarios": turn(cpu_ms="4")}, {"scenarios": {"turn": [{}]}}]
)
def test_compare_does_not_take_a_damaged_file_for_a_slower_run(tmp_path, edit):
    (tmp_path / "old").write_text(json.dumps(run_of(**turn(cpu_ms=4))))
    (tmp_path / "new").write_text(json.dumps(RELEASED | edit))
    error = CliRunner().invoke(app, ["compare", f"{tmp_path}/old", f"{tmp_path}/new"]).exception
    assert isinstance(error, BenchError) and "new: is not a bench's results.json" in str(error)


@pytest.mark.parametrize("option", ["--workers=2", "--team", "--no-tls", "--proxy=a={port} {upstream}"])
def test_a_target_is_not_reported_with_a_set_up_that_the_bench_cannot_give_it(tmp_path, option):
    error = CliRunner().invoke(app, ["run", "--target=http://127.0.0.1:9", f"--output={tmp_path}", option]).exception
    assert "cannot go with --target" in str(error)


def test_each_column_is_explained_and_each_subject_keeps_one_colour():
    html = page(run_of(memory=RELEASED["scenarios"]["memory"], capacity=[step(100, 1)]))
    for section in html.split("<h2>")[1:]:
        assert re.findall(r"<th [^>]*>([^<]*)", section) == re.findall(r"<dt>([^<]*)", section) != []
    swatches = set(re.findall(r'background: (#\w+)"></span>([^<]*)', html))
    assert len(swatches) == len(dict(swatches)) == len({name for _, name in swatches}) == 3
    assert all(re.search(f"(fill|stroke): {colour}", html) for colour, _ in swatches)
