"""One SVG drawing for each scenario that has something to draw."""

import io
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from bench.report.tables import Grid, Rows
from bench.sessions import HEALTHY

Colours = Mapping[str, str]


def _by_subject(rows: Rows) -> dict[str, Rows]:
    return {name: [row for row in rows if row["subject"] == name] for name in dict.fromkeys(r["subject"] for r in rows)}


def _bars(axes: Any, colours: Colours, bars: Mapping[str, tuple[float, str]], label: str) -> None:
    drawn = axes.barh(list(bars), [length for length, _ in bars.values()], 0.7, color=[colours[name] for name in bars])
    axes.bar_label(drawn, [text for _, text in bars.values()], padding=4)
    axes.invert_yaxis()
    axes.set_xlabel(label)
    axes.margins(x=0.12)
    axes.figure.set_figheight(0.8 + 0.36 * len(bars))


def _sessions(axes: Any, rows: Rows, colours: Colours) -> None:
    bars = {}
    for name, own in _by_subject([row for row in rows if row["damage"] != HEALTHY]).items():
        finished, started = (sum(row[key] for row in own) for key in ("finished", "sessions"))
        bars[name] = 100 * finished / max(started, 1), f"{finished} of {started}"
    _bars(axes, colours, bars, "Damaged sessions that finish, %")


def _turn(axes: Any, rows: Rows, colours: Colours) -> None:
    bars = {row["subject"]: (row["cpu_ms"], f"{row['cpu_ms']:.2f}") for row in rows if row["cpu_ms"]}
    if bars:
        _bars(axes, colours, bars, "CPU ms for a turn")


def _lines(axes: Any, rows: Rows, colours: Colours, x: str, ys: Mapping[str, str], **settings: str) -> None:
    """`ys` names each figure that gets a line."""
    for subject, own in _by_subject(rows).items():
        for (y, name), style in zip(ys.items(), ("o-", "s--"), strict=False):
            if points := [(row[x], row[y]) for row in own if row[y]]:
                label = f"{subject}, {name}" if name else subject
                axes.plot(*zip(*points, strict=True), style, color=colours[subject], label=label, markersize=5)
    axes.set(**settings)
    axes.set_xticks(sorted({row[x] for row in rows}))
    for axis in axes.xaxis, axes.yaxis:
        axis.set(major_formatter="{x:,g}", minor_formatter=NullFormatter())
    if axes.get_yscale() == "log":
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.grid(axis="y", color="#eee")


def _capacity(axes: Any, rows: Rows, colours: Colours) -> None:
    if any(row["event_p99_ms"] for row in rows):
        axes.axhline(rows[0]["allowed_ms"], color="black", linestyle=":", label="allowed for p99")
    delays = {"event_p50_ms": "median", "event_p99_ms": "p99"}
    _lines(axes, rows, colours, "agents", delays, xlabel="Agents", ylabel="Event delay, ms", yscale="log")


def _scaling(axes: Any, rows: Rows, colours: Colours) -> None:
    """A line through rows that lacked cores would show the machine's limit as Seamline's."""
    if len(fair := [row for row in rows if not row["limit"]]) > 1:
        _lines(axes, fair, colours, "workers", {"turns_per_second": ""}, xlabel="Workers", ylabel="Turns a second")


_waits = partial(_lines, ylabel="First byte, ms", yscale="log")
_PLOTS: dict[str, Callable[[Any, Rows, Colours], None]] = {
    "sessions": _sessions,
    "capacity": _capacity,
    "turn": _turn,
    "latency": partial(_waits, x="rate", ys={"p50_ms": "median", "p95_ms": "p95"}, xlabel="Requests a second"),
    "scaling": _scaling,
    "memory": partial(_lines, x="streams", ys={"resident_mb": ""}, xlabel="Open streams", ylabel="Memory, MB"),
    "size": partial(
        _waits,
        x="transcript_kb",
        ys={"first_turn_ms": "first turn", "next_turn_ms": "next turn"},
        xlabel="Transcript, KB",
        xscale="log",
    ),
}


@matplotlib.rc_context({"text.parse_math": False})  # a subject's name may hold dollar signs
def plot(grid: Grid, colours: Colours) -> str:
    if grid.scenario not in _PLOTS:
        return ""
    figure = Figure(figsize=(8.5, 3.2), layout="constrained")
    axes = figure.add_subplot()
    _PLOTS[grid.scenario](axes, grid.rows, colours)
    if not axes.has_data():
        return ""
    if axes.lines:
        figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    drawing = io.StringIO()
    figure.savefig(drawing, format="svg", metadata={"Date": None})
    return drawing.getvalue()[drawing.getvalue().index("<svg") :]
