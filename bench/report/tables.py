"""Results as rows of text, and as tables for the terminal."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.table import Table

from bench.meter import supports
from bench.report.wording import SECTIONS, Column
from bench.subjects import NATIVE
from bench.suite import Results

Rows = list[dict[str, Any]]


class Grid(NamedTuple):
    scenario: str
    columns: list[Column]
    rows: Rows


def cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.2f}"
    return value or ""


def _supported(row: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 saved every percentile, however few its turns."""
    ranks = {key: int(found[1]) for key in row if (found := re.fullmatch(r"p(\d+)_ms", key))}
    return row | {key: None for key, rank in ranks.items() if not supports(row["turns"], rank)}


def _with_ratios(rows: Rows) -> Rows:
    costs = {row["subject"]: row["cpu_ms"] for row in rows if row["cpu_ms"]}
    references = {f"versus_{name}": costs[name] for name in ("nginx", NATIVE.name) if name in costs}
    return [row | {key: row["cpu_ms"] / cost for key, cost in references.items() if row["cpu_ms"]} for row in rows]


def grids(results: Results) -> Iterator[Grid]:
    """Each scenario's rows, with the columns that have something in them."""
    for name, section in SECTIONS.items():
        if rows := list(map(_supported, results["scenarios"].get(name, ()))):
            rows = _with_ratios(rows) if name == "turn" else rows
            columns = [column for column in section.columns if any(cell(row.get(column.key)) for row in rows)]
            yield Grid(name, columns, rows)


def as_shown(grid: Grid) -> Grid:
    """Sessions read best with a row for each damage and a column for each subject."""
    if grid.scenario != "sessions":
        return grid
    rows: dict[str, dict[str, Any]] = {}
    finished = {}
    for row in grid.rows:
        key = f"finished {row['subject']}"
        rows.setdefault(row["damage"], dict(row))[key] = f"{row['finished']} of {row['sessions']}"
        finished[key] = Column(key, f"Finished, {row['subject']}", "Sessions that had every request answered.")
    shared = [column for column in grid.columns if column.key == "damage"]
    return Grid(grid.scenario, [*shared, *finished.values()], list(rows.values()))


def is_text(column: Column, rows: Rows) -> bool:
    return any(isinstance(row.get(column.key), str) for row in rows)


def tables(results: Results) -> Iterator[Table]:
    for name, columns, rows in map(as_shown, grids(results)):
        table = Table(title=SECTIONS[name].title, title_justify="left")
        for column in columns:
            table.add_column(column.heading, justify="left" if is_text(column, rows) else "right")
        for row in rows:
            table.add_row(*(cell(row.get(column.key)) for column in columns))
        yield table


def _label(row: dict[str, Any], columns: Sequence[Column]) -> str:
    names = (row[column.key] for column in columns if column.role == "name")
    return ", ".join(name if isinstance(name, str) else f"{name:,.10g}" for name in names)


def _figures(results: Results) -> dict[tuple[str, str, str], float]:
    return {
        (name, _label(row, columns), column.heading): value
        for name, columns, rows in grids(results)
        for row in rows
        for column in columns
        if column.role == "figure" and (value := row.get(column.key)) is not None
    }


def comparison(old: Results, new: Results) -> Table:
    """Every figure that both runs have."""
    table = Table("Scenario", "Subject", "Figure", title=f"{old['time']} to {new['time']}", title_justify="left")
    for heading in "Old", "New", "Change":
        table.add_column(heading, justify="right")
    after = _figures(new)
    for key, value in _figures(old).items():
        if key in after:
            table.add_row(*key, cell(value), cell(after[key]), f"{after[key] / value - 1:+.0%}" if value else "")
    return table


def differences(old: Results, new: Results) -> Iterator[str]:
    """What makes a comparison unfair."""
    before, after = ({"machine": results["machine"], **results["load"]} for results in (old, new))
    for name in before.keys() & after.keys():
        if before[name] != after[name]:
            yield f"The runs differ in {name}: {before[name]}, then {after[name]}."
