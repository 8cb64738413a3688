"""One SVG drawing for each scenario that has steps."""

import io
from collections.abc import Mapping

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from bench.report.tables import Grid

Colours = Mapping[str, str]

# The key of the steps, the scale of their axis, and the figures that get a line.
_PLOTS = {
    "capacity": ("agents", "linear", ("event_p50_ms", "event_p99_ms")),
    "latency": ("rate", "linear", ("p50_ms", "p95_ms")),
    "memory": ("streams", "linear", ("resident_mb",)),
    "size": ("transcript_kb", "log", ("first_turn_ms", "next_turn_ms")),
}


@matplotlib.rc_context({"text.parse_math": False})  # a subject's name may hold dollar signs
def plot(grid: Grid, colours: Colours) -> str:
    x, scale, ys = _PLOTS.get(grid.scenario, ("", "", ()))
    figure, headings = Figure(figsize=(9.5, 3.2), layout="constrained"), {c.key: c.heading for c in grid.columns}
    axes = figure.add_subplot()
    for y, style in zip(ys, ("o-", "s--"), strict=False):
        for name, colour in colours.items():
            if points := [(row[x], row[y]) for row in grid.rows if row["subject"] == name and row.get(y)]:
                axes.plot(*zip(*points, strict=True), style, color=colour, label=f"{name}: {headings[y]}")
    if not axes.lines:
        return ""
    axes.set(xlabel=headings[x], xscale=scale, yscale="log")
    axes.set_xticks(sorted({row[x] for row in grid.rows}))
    for axis in axes.xaxis, axes.yaxis:
        axis.set(major_formatter="{x:,g}", minor_formatter=NullFormatter())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.grid(axis="y", color="#eee")
    figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    figure.savefig(drawing := io.StringIO(), format="svg", metadata={"Date": None})
    return drawing.getvalue()[drawing.getvalue().index("<svg") :]
