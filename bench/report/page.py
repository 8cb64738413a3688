"""Results as one self-contained HTML page."""

import itertools
from collections.abc import Iterator
from datetime import datetime
from html import escape

from bench.report.plots import Colours, plot
from bench.report.summary import summary
from bench.report.tables import Grid, as_shown, cell, grids
from bench.report.wording import BLANKS, SECTIONS
from bench.suite import Results

# From Okabe and Ito's palette and Tol's, which readers with colour blindness can tell apart.
_FIXED_COLOURS = {"direct": "#888888", "nginx": "#009e73", "seamline": "#0072b2"}
_MORE_COLOURS = ("#56b4e9", "#e69f00", "#cc79a7", "#d55e00", "#332288", "#999933", "#882255", "#000000")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; max-width: 72em; margin: 2em auto; padding: 0 1em; }
h2 { margin: 2.2em 0 .3em; } p { max-width: 50em; } svg { max-width: 100%; height: auto; }
.summary { font-size: 17px; background: #f3f7fa; border-left: 4px solid #0072b2; padding: .3em 1.2em; max-width: 46em; }
.aside, dl { color: #555; font-size: 13px; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1em 1em; } dt { font-weight: 600; } dd { margin: 0; }
.scrolls { overflow-x: auto; } table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: .2em .6em; text-align: right; border-bottom: 1px solid #ddd; } th { vertical-align: bottom; }
td { white-space: nowrap; } .text { text-align: left; }
.swatch { display: inline-block; width: .75em; height: .75em; margin-right: .5em; print-color-adjust: exact; }
"""


def _colours(results: Results) -> Colours:
    names = dict.fromkeys(row["subject"] for grid in grids(results) for row in grid.rows if "subject" in row)
    others = (name for name in names if name not in _FIXED_COLOURS)
    return _FIXED_COLOURS | dict(zip(others, itertools.cycle(_MORE_COLOURS)))


def _table(grid: Grid, colours: Colours) -> Iterator[str]:
    classes = {column: "text" if isinstance(grid.rows[0].get(column.key), str) else "number" for column in grid.columns}
    yield "<div class=scrolls><table><tr>"
    yield from (f'<th class="{names}">{escape(column.heading)}</th>' for column, names in classes.items())
    for row in grid.rows:
        yield "<tr>"
        for column, names in classes.items():
            text = escape(cell(row.get(column.key)))
            if column.key == "subject":
                text = f'<span class=swatch style="background: {colours[row["subject"]]}"></span>{text}'
            yield f'<td class="{names}">{text}</td>'
    yield "</table></div><dl>"
    yield from (f"<dt>{escape(column.heading)}<dd>{escape(column.meaning)}" for column in grid.columns)
    yield "</dl>"


def page(results: Results) -> str:
    colours = _colours(results)
    parts = [
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>",
        f"<title>Seamline bench</title><style>{_STYLE}</style><h1>Seamline {results['seamline']}, measured</h1>",
    ]
    parts += (f"<p class=summary><b>{topic}.</b> {escape(text)}" for topic, text in summary(results))
    when = datetime.fromisoformat(results["time"])
    parts.append(f"<p class=aside>Measured on {when:%Y-%m-%d at %H:%M} UTC: {escape(results['machine'])}. {BLANKS}")
    for grid in grids(results):
        title, method = SECTIONS[grid.scenario]
        parts += f"<h2>{title}</h2><p>{escape(method)}</p>", plot(grid, colours)
        parts += (line for shown in as_shown(grid) for line in _table(shown, colours))
    return "\n".join(parts)
