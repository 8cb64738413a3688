"""Results as rows of text, and as tables for the terminal."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from bench.meter import supports
from bench.report.wording import COLUMNS, SECTIONS, Column
from bench.suite import Results

Rows = list[dict[str, Any]]


class Grid(NamedTuple):
    scenario: str
    columns: list[Column]
    rows: Rows


def cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{status}: {count:,}" for status, count in value.items())
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.2f}"
    return value or ""


def _supported(row: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1.0 saved every percentile, however few its turns."""
    ranks = {key: int(found[1]) for key in row if (found := re.fullmatch(r"p(\d+)_ms", key))}
    return row | {key: None for key, rank in ranks.items() if not supports(row["turns"], rank)}


def _with_ratios(rows: Rows) -> Rows:
    nginx = next((row.get("cpu_ms") for row in rows if row["subject"] == "nginx"), None)
    return [row | {"versus_nginx": row["cpu_ms"] / nginx} if nginx and row.get("cpu_ms") else row for row in rows]


def grids(results: Results) -> Iterator[Grid]:
    """Each scenario's rows, with the columns that have something in them."""
    for name, saved in results["scenarios"].items():
        rows = list(map(_supported, _with_ratios(saved) if name == "turn" else saved))
        yield Grid(name, [column for column in COLUMNS if any(cell(row.get(column.key)) for row in rows)], rows)


def as_shown(grid: Grid) -> list[Grid]:
    """The figures, then the load that they were measured under. Sessions read best with a column for each subject."""
    if grid.scenario == "sessions":
        rows: dict[str, dict[str, Any]] = {}
        columns = {"damage": grid.columns[1]}
        for row in grid.rows:
            key = f"Finished, {row['subject']}"
            rows.setdefault(row["damage"], dict(row))[key] = f"{row['finished']} of {row['sessions']}"
            columns[key] = grid.columns[-1]._replace(key=key, heading=key)
        return [Grid(grid.scenario, list(columns.values()), list(rows.values()))]
    figures = grid._replace(columns=[column for column in grid.columns if column.role != "load"])
    load = grid._replace(columns=[column for column in grid.columns if column.role in ("name", "load")])
    return [figures, load] if figures.columns != grid.columns else [figures]


def tables(results: Results, width: int) -> Iterator[Table]:
    """Each figure gets a line and each subject a column, with as many subjects at a time as `width` has room for."""
    for grid in grids(results):
        titles, room = (SECTIONS[grid.scenario][0], "The load that was run"), max((width - 26) // 13, 1)
        for title, (_, columns, rows) in zip(titles, as_shown(grid), strict=False):
            lines = [[column.heading, *(cell(row.get(column.key)) for row in rows)] for column in columns]
            lines = list(map(list, zip(*lines, strict=True))) if grid.scenario == "sessions" else lines
            for first in range(1, len(lines[0]), room):
                table = Table(lines[0][0], title=title, title_justify="left", box=box.SIMPLE_HEAD)
                for heading in lines[0][first : first + room]:
                    table.add_column(heading, justify="right", overflow="fold")
                for line in lines[1:]:
                    table.add_row(line[0], *line[first : first + room])
                yield table
