"""That the report says what its figures show, and no more."""

import json
import re
from pathlib import Path

import pytest

from bench.capacity import judge
from bench.meter import Used, percentile
from bench.report.page import page
from bench.report.summary import summary
from bench.report.tables import grids

RELEASED = json.loads((Path(__file__).parent / "released/results.json").read_text())


def step(agents, delay_ms, core=0.5, share_of_events=1.0, limits=()):
    delays = [delay_ms / 1000] * int(agents * 40 * share_of_events)
    return {"subject": "seamline", **judge(agents, delays, Used(1.0, core, list(limits)), 25)}


def said(**scenarios):
    return " ".join(text for _, text in summary(RELEASED | {"scenarios": scenarios}))


@pytest.mark.parametrize(("rank", "needed"), [(50, 20), (95, 200), (99, 1000)])
def test_a_percentile_needs_ten_samples_above_it(rank, needed):
    assert percentile(range(needed - 1), rank) is None and percentile(range(needed), rank) == needed - 10


def test_a_released_file_shows_no_percentile_that_its_turns_cannot_support():
    (latency,) = (grid for grid in grids(RELEASED) if grid.scenario == "latency")
    assert all(row["p99_ms"] for row in RELEASED["scenarios"]["latency"])
    assert not any(column.key.startswith("p9") for column in latency.columns)


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (step(400, 30, core=0.99), "It did not carry 400."),
        (step(400, 3, core=0.99, share_of_events=0.5), "It did not carry 400."),
        (step(400, 30, limits=["the machine was busy"]), "the machine was busy before the worker was"),
    ],
)
def test_capacity_is_the_largest_fleet_that_was_carried(last, words):
    text = said(capacity=[step(100, 1), step(200, 2), last])
    assert text.startswith("One worker carries 200 agents") and "(2.0 ms measured)" in text and words in text


def test_capacity_claims_nothing_that_was_not_seen():
    assert "No larger fleet was tried" in said(capacity=[step(100, 1)])
    assert "did not carry 100" in said(capacity=[step(100, 26)])
    assert said(capacity=[step(2, 1)]) == ""


@pytest.mark.parametrize(("limit", "words"), [("", "1.9 times as many"), ("needs 6 cores, has 4", "too few cores")])
def test_scaling_is_claimed_only_with_enough_cores(limit, words):
    one = {"subject": "seamline", "workers": 1, "turns_per_second": 100, "busiest_percent": 50, "limit": ""}
    assert words in said(scaling=[one, one | {"workers": 2, "turns_per_second": 190, "limit": limit}])


@pytest.mark.parametrize("limit", ["", "the machine was busy"])
def test_a_cost_measured_on_a_busy_machine_says_so(limit):
    text = said(turn=[{"subject": "seamline", "turns": 50, "cpu_ms": 7.2, "limit": limit}])
    assert "2.0 core-hours" in text and ("rough" in text) == bool(limit)


def test_each_column_is_explained_and_each_subject_keeps_one_colour():
    html = page(RELEASED)
    for section in html.split("<h2>")[1:]:
        assert re.findall(r"<th [^>]*>([^<]*)", section) == re.findall(r"<dt>([^<]*)", section) != []
    swatches = set(re.findall(r'background: (#\w+)"></span>([^<]*)', html))
    assert len(swatches) == len(dict(swatches)) == len({name for _, name in swatches}) == 6
    assert all(re.search(f"(fill|stroke): {colour}", html) for colour, name in swatches if name != "direct")
