"""What decides an exit status: thresholds on one run, and a tolerance between two."""

import math
import operator
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec

from bench.report.tables import cell, grids
from bench.report.wording import COLUMNS
from bench.subjects import DIRECT, BenchError
from bench.suite import Results

REFERENCES = (DIRECT.name, "nginx")  # shown beside Seamline, and never judged
_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_THRESHOLD = re.compile(r"\s*(?:(\w+)\.)?(\w+)\s*([<>]=?)\s*(-?\d+(?:\.\d+)?)\s*")
_KNOWN = {column.key: column for column in COLUMNS}
_TEXTS = ("subject", "damage", "model", "failures", "cpu_range", "carried", "unlike", "limit")
_NAMES = (*(column.key for column in COLUMNS if column.role == "name"), "workers", "part", "query", "rows")
_UNITS = ("_ms", "percent", "overshoot")
Check = tuple[str, str, bool]  # what must hold, what was found, and whether it holds


def known_figure(key: str) -> str:
    if key not in (figures := [each for each in _KNOWN if each not in _TEXTS]):
        raise BenchError(f"{key} is not a figure. These are: {', '.join(figures)}.")
    return key


class Threshold(NamedTuple):
    scenario: str
    figure: str
    sign: str
    limit: float

    @classmethod
    def parse(cls, text: str, scenarios: Collection[str]) -> "Threshold":
        if not (found := _THRESHOLD.fullmatch(text)):
            raise BenchError(f"--threshold {text}: write [SCENARIO.]FIGURE<NUMBER, in quotes, as in 'p95_ms<50'.")
        if found[1] and found[1] not in scenarios:
            raise BenchError(f"--threshold {text}: {found[1]} is not among this run's scenarios.")
        return cls(found[1] or "", known_figure(found[2]), found[3], float(found[4]))

    def check(self, results: Results, unjudged: Collection[str]) -> Check:
        """The worst row decides. A figure that was not measured has not held."""
        judged = _judged(results, unjudged)
        values = [row[self.figure] for name, row in judged if self.scenario in ("", name) and self.figure in row]
        text = f"{self.scenario}.{self.figure} {self.sign} {self.limit:g}".lstrip(".")
        if not values or None in values:
            return text, "not measured, or too few samples", False
        worst = (max if "<" in self.sign else min)(values)
        return text, cell(worst), _OPERATORS[self.sign](worst, self.limit)


def _judged(results: Results, unjudged: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A ramp ends with a fleet that fails, so each subject's capacity is judged by the largest that it carried."""
    for name, _, rows in grids(results):
        if name == "capacity":
            best = {row["subject"]: row | {"agents": 0} for row in reversed(rows)}
            rows = list((best | {row["subject"]: row for row in rows if row.get("carried") == "yes"}).values())
        yield from ((name, row) for row in rows if row.get("subject") not in unjudged)


def always_checked(results: Results, unjudged: Collection[str]) -> Iterator[Check]:
    """What fails a run that was given no threshold."""
    for name, row in _judged(results, unjudged):
        if row.get("carried") in ("no", "too few events"):
            yield f"{row['subject']} carries the smallest fleet", row["carried"], False
        elif row.get("error_percent") == 100:
            yield f"{row['subject']} answers some request of {name}", cell(row["failures"]), False


class Change(NamedTuple):
    scenario: str
    label: str
    figure: str
    old: float
    new: float

    @property
    def heading(self) -> str:
        return _KNOWN[self.figure].heading if self.figure in _KNOWN else self.figure

    @property
    def percent(self) -> float:
        return 100 * (self.new - self.old) / abs(self.old) if self.old else self.new and self.new * math.inf

    def is_worse(self, tolerance: float) -> bool:
        role = "more" if self.figure == "agents" else _KNOWN[self.figure].role if self.figure in _KNOWN else "less"
        return self.label.split(", ")[0] not in REFERENCES and self.percent * (-1 if role == "more" else 1) > tolerance


def _figures(results: Results) -> dict[tuple[str, str, str], float]:
    """Each figure by scenario, row and key. One with no column is from another version, and counts all the same."""
    figures = {(n, row["subject"], "agents"): row["agents"] for n, row in _judged(results, ()) if n == "capacity"}
    for name, _, rows in grids(results):
        for row in rows:
            label = ", ".join(cell(row[key]).removesuffix(".00") for key in _NAMES if key in row)
            for key, value in row.items():
                is_figure = _KNOWN[key].role in ("less", "more") if key in _KNOWN else key.endswith(_UNITS)
                if is_figure and value is not None and key != "allowed_ms":
                    figures[name, label, key] = msgspec.convert(value, int | float)
    return figures


def changes(old: Results, new: Results) -> list[Change]:
    """Every figure that both runs have."""
    after = _figures(new)
    return [Change(*key, value, after[key]) for key, value in _figures(old).items() if key in after]


def differences(old: Results, new: Results) -> Iterator[str]:
    """What makes a comparison unfair."""
    usual = {"team": False, "think_seconds": 0, "whole": True}
    before, after = (usual | {k: run[k] for k in ("machine", "whole") if k in run} | run["load"] for run in (old, new))
    for name in sorted(before.keys() & after.keys()):
        if before[name] != after[name]:
            yield f"The runs differ in {name}: {before[name]}, then {after[name]}."
