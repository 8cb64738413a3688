"""Results as terminal tables and as one self-contained HTML page."""

import html
import io
from collections.abc import Iterator
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter
from rich.table import Table

from bench.scenarios import Row
from bench.suite import Results

_TITLES = {
    "turn": "Agent turns",
    "latency": "First byte at a fixed arrival rate",
    "memory": "Open streams",
    "size": "Transcript size",
}
_COLUMNS = {
    "subject": "Subject",
    "rate": "Requests/s",
    "streams": "Streams",
    "transcript_kb": "KB",
    "cpu_ms": "CPU ms/turn",
    "versus_nginx": "x nginx",
    "p50_ms": "p50 ms",
    "p95_ms": "p95 ms",
    "p99_ms": "p99 ms",
    "resident_mb": "Memory MB",
    "kb_each": "KB/stream",
    "first_turn_ms": "First turn ms",
    "next_turn_ms": "Next turn ms",
    "peak_over_body": "Peak / body",
    "stall_ms": "Stall ms",
    "limit": "Bench was the limit",
}
_IDENTITY = ("subject", "rate", "streams", "transcript_kb")
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em; }
table { border-collapse: collapse; } svg { max-width: 100%; height: auto; }
th, td { padding: .25em .8em; text-align: right; border-bottom: 1px solid #ddd; }
tr > :first-child { text-align: left; }
"""


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.2f}"
    return value or ""


def _grids(results: Results) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    for name, rows in results["scenarios"].items():
        reference = next((row["cpu_ms"] for row in rows if name == "turn" and row["subject"] == "nginx"), None)
        if reference:
            rows = [row | {"versus_nginx": row["cpu_ms"] and row["cpu_ms"] / reference} for row in rows]
        keys = [key for key in _COLUMNS if any(row.get(key) for row in rows)]
        yield name, [_COLUMNS[key] for key in keys], [[_cell(row.get(key)) for key in keys] for row in rows]


def _table(title: str, headings: list[str], cells: list[list[str]]) -> Table:
    table = Table(title=title, title_justify="left")
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left")
    for row in cells:
        table.add_row(*row)
    return table


def tables(results: Results) -> list[Table]:
    return [_table(_TITLES[name], headings, cells) for name, headings, cells in _grids(results)]


def comparison(old: Results, new: Results) -> Table:
    """Every figure that both runs have."""

    def figures(results: Results) -> dict[tuple[str, str, str], float]:
        return {
            (name, " ".join(_cell(row[key]) for key in _IDENTITY if key in row), heading): value
            for name, rows in results["scenarios"].items()
            for row in rows
            for key, heading in _COLUMNS.items()
            if key not in _IDENTITY and isinstance(value := row.get(key), int | float)
        }

    before, after = figures(old), figures(new)
    cells = [
        [*key, _cell(value), _cell(after[key]), f"{after[key] / value - 1:+.0%}" if value else ""]
        for key, value in before.items()
        if key in after
    ]
    return _table(f"{old['time']} to {new['time']}", ["Scenario", "Subject", "Figure", "Old", "New", "Change"], cells)


def page(results: Results) -> str:
    load = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in results["load"].items())
    parts = [
        f"<!doctype html><html lang=en><meta charset=utf-8><title>Seamline bench</title><style>{_STYLE}</style>",
        f"<h1>Seamline {results['seamline']} bench</h1>",
        f"<p>{results['time']}. {html.escape(results['machine'])}.<br>{load}.",
        "<p>Where a row says that the bench was the limit, its times describe the bench as much as the subject.",
    ]
    for name, headings, cells in _grids(results):
        parts += f"<h2>{_TITLES[name]}</h2>", _plot(name, results["scenarios"][name]), "<table>"
        for tag, row in [("th", headings), *(("td", row) for row in cells)]:
            parts.append("<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row))
        parts.append("</table>")
    return "\n".join(parts)


def _plot(name: str, rows: list[Row]) -> str:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes: Any = figure.add_subplot()
    if name == "turn":
        measured = [row for row in reversed(rows) if row["cpu_ms"]]
        if not measured:
            return ""
        bars = axes.barh([row["subject"] for row in measured], [row["cpu_ms"] for row in measured])
        axes.bar_label(bars, fmt="%.2f", padding=4)
        axes.set_xlabel(_COLUMNS["cpu_ms"])
    else:
        x, *ys = {
            "latency": ("rate", "p50_ms", "p99_ms"),
            "memory": ("streams", "resident_mb"),
            "size": ("transcript_kb", "first_turn_ms", "next_turn_ms"),
        }[name]
        for number, subject in enumerate(dict.fromkeys(row["subject"] for row in rows)):
            own = [row for row in rows if row["subject"] == subject]
            for y, line in zip(ys, ("-", "--"), strict=False):
                label = f"{subject}, {_COLUMNS[y]}" if len(ys) > 1 else subject
                axes.plot([row[x] for row in own], [row[y] for row in own], f"C{number}o{line}", label=label)
        axes.set(xlabel=_COLUMNS[x], ylabel="MB" if name == "memory" else "ms to first byte")
        axes.set(yscale="linear" if name == "memory" else "log", xscale="log" if name == "size" else "linear")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter("{x:,g}")
            if axis.get_scale() == "log":
                axis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    drawing = io.StringIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    return drawing.getvalue()[drawing.getvalue().index("<svg") :]
