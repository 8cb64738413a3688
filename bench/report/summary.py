"""The results in sentences. Each says only what its rows show."""

from collections.abc import Iterator

from bench.meter import BUSY_SHARE
from bench.report.tables import Rows, cell, grids
from bench.report.verdicts import REFERENCES
from bench.report.wording import SECTIONS
from bench.scenarios import MOST_ERROR_PERCENT
from bench.sessions import HEALTHY
from bench.suite import Results


def _judged(rows: Rows) -> dict[str, Rows]:
    names = (row["subject"] for row in rows if row["subject"] not in REFERENCES)
    return {name: [row for row in rows if row["subject"] == name] for name in names}


def _capacity(rows: Rows) -> Iterator[str]:
    for name, own in _judged([row for row in rows if row.get("carried") in ("yes", "no")]).items():
        carried, last = [row for row in own if row["carried"] == "yes"], own[-1]
        promise = f"99 of 100 events delayed by at most {last['allowed_ms']:g} ms"
        if best := carried and carried[-1]:
            yield f"{name} carries {best['agents']:,} agents, with {promise} ({best['event_p99_ms']:.1f} ms measured)."
        else:
            yield f"{name} did not carry {last['agents']:,} agents, the fewest tried, with {promise}."
        if last["carried"] == "yes":
            yield "No larger fleet was tried."
        elif last.get("error_percent", 0) > MOST_ERROR_PERCENT:
            yield f"At {last['agents']:,}, {last['error_percent']:.0f}% of requests failed ({cell(last['failures'])})."
        elif last["limit"] and last.get("core_percent", 0) < 100 * BUSY_SHARE:
            yield f"At {last['agents']:,} {last['limit']}, so it may carry more than this shows."
        elif carried:
            yield f"It did not carry {last['agents']:,}."


def _turns(rows: Rows) -> Iterator[str]:
    for name, (row,) in list(_judged(rows).items())[:1]:
        yield f"{name} answered {row['turns']:,} of {row['requests']:,} requests in {row['seconds']:,.1f} s."
        if row.get("cpu_ms"):
            yield f"A turn of {row['request_kb']:,.0f} KB costs {row['cpu_ms']:.1f} ms of processor time."
        if "versus_nginx" in row:
            yield f"That is {row['versus_nginx']:.2f} times the cost of nginx, which only passes bytes along."
        if row["unlike"]:
            yield f"This is not the load asked for: {row['unlike']}."
        if row["limit"]:
            yield f"Take this as rough: {row['limit']} while it was measured."


def _sessions(rows: Rows) -> Iterator[str]:
    for name in dict.fromkeys(row["subject"] for row in rows):
        damaged = [row for row in rows if row["subject"] == name and row["damage"] != HEALTHY]
        finished, started = (sum(row[key] for row in damaged) for key in ("finished", "sessions"))
        yield f"{name}: {finished} of {started}."
    yield "The judge is Seamline's simulator of the API, not the live API."


def _savings(rows: Rows) -> Iterator[str]:
    for row in (row for row in rows if row["off_usd"]):
        yield (
            f"At the prices of {row['model']}, {row['turns']:,} turns cost ${row['off_usd']:,.2f} with keep_warm off "
            f"and ${row['on_usd']:,.2f} with it on: a net saving of ${row['saved_usd']:,.2f}, or "
            f"{row['saved_percent']:.1f}%. Seamline's own account says ${row['claimed_usd']:,.2f}. The provider is "
            "the bench's model of a prompt cache, not the live API."
        ) + f" Take this as rough: {row['limit']}." * bool(row["limit"])


_TOPICS = {"capacity": _capacity, "turn": _turns, "replay": _turns, "sessions": _sessions, "savings": _savings}


def summary(results: Results) -> list[tuple[str, str]]:
    """Paragraphs, each with its topic."""
    found = [(name, " ".join(_TOPICS[name](rows))) for name, _, rows in grids(results) if name in _TOPICS]
    ending = [] if results.get("whole", True) else [("Cut short", "The run ended early. This is what it had measured.")]
    return [(SECTIONS[name][0], text) for name, text in found if text] + ending
