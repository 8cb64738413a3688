"""The results in sentences. Each says only what its rows show."""

from collections.abc import Callable, Iterator
from typing import Any

from bench.meter import BUSY_SHARE
from bench.report.tables import Rows, grids
from bench.sessions import HEALTHY
from bench.subjects import DIRECT, NATIVE
from bench.suite import Results


def _of(rows: Rows, subject: str) -> Rows:
    return [row for row in rows if row["subject"] == subject]


def _capacity(rows: Rows, load: dict[str, Any]) -> Iterator[str]:
    own = [row for row in _of(rows, NATIVE.name) if row["event_p99_ms"] is not None]
    if not own:
        return
    carried, last = [row for row in own if row["carried"] == "yes"], own[-1]
    promise = f"99 of 100 events delayed by at most {last['allowed_ms']:g} ms"
    if carried:
        best = carried[-1]
        yield (
            f"One worker carries {best['agents']:,} agents that all stream at once, with {promise} "
            f"({best['event_p99_ms']:.1f} ms measured), on {best['core_percent']:.0f}% of one core."
        )
    else:
        yield f"One worker did not carry {last['agents']:,} agents, the fewest tried, with {promise}."
    if last["carried"] == "yes":
        yield "No larger fleet was tried."
    elif last["limit"] and last["core_percent"] < 100 * BUSY_SHARE:
        yield f"At {last['agents']:,} {last['limit']} before the worker was, so it may carry more than this shows."
    elif carried:
        yield f"It did not carry {last['agents']:,}."
    beside = [row for row in _of(rows, "nginx") if carried and row["agents"] == carried[-1]["agents"]]
    if beside and beside[0]["carried"] == "yes":
        yield f"nginx carries the same {beside[0]['agents']:,} on {beside[0]['core_percent']:.0f}% of a core."


def _cost(rows: Rows, load: dict[str, Any]) -> Iterator[str]:
    for row in _of(rows, NATIVE.name):
        yield (
            f"A turn with a {load['transcript_kb']:,} KB transcript costs {row['cpu_ms']:.1f} ms of processor time"
            f"{', with TLS to the upstream' if load['tls'] else ''}: {row['cpu_ms'] / 3.6:.1f} core-hours for a "
            "million turns."
        )
        if "versus_nginx" in row:
            yield f"That is {row['versus_nginx']:.2f} times the cost of nginx, which only passes bytes along."
        if row["limit"]:
            yield f"Take this as rough: {row['limit']} while it was measured."


def _sessions(rows: Rows, load: dict[str, Any]) -> Iterator[str]:
    def total(subject: str, key: str, is_damaged: bool = True) -> int:
        return sum(row[key] for row in _of(rows, subject) if (row["damage"] != HEALTHY) == is_damaged)

    yield (
        f"Of {total(NATIVE.name, 'sessions')} agent sessions with a damaged history, "
        f"{total(DIRECT.name, 'finished')} finish without Seamline and {total(NATIVE.name, 'finished')} finish with it."
    )
    yield (
        f"Of {total(NATIVE.name, 'sessions', False)} undamaged ones, {total(DIRECT.name, 'finished', False)} finish "
        f"without it and {total(NATIVE.name, 'finished', False)} with it."
    )
    yield "The judge is Seamline's simulator of the API, not the live API."


def _scaling(rows: Rows, load: dict[str, Any]) -> Iterator[str]:
    fair = [row for row in rows if not row["limit"]]
    if len(fair) > 1:
        few, many = fair[0], fair[-1]
        gain = many["turns_per_second"] / few["turns_per_second"]
        yield f"{many['workers']} workers serve {gain:.1f} times as many turns as {few['workers']}."
    elif len(rows) > 1:
        most = rows[-1]
        yield (
            f"This machine has too few cores to show what more workers add. Of {most['workers']}, the busiest did "
            f"{most['busiest_percent']:.0f}% of the work; an even share is {100 / most['workers']:.0f}%."
        )


def _shares(rows: Rows, load: dict[str, Any]) -> Iterator[str]:
    ledger, diagnosis, _ = (row["percent"] for row in rows)
    yield f"Of a turn's cost, {ledger:.1f}% goes to the ledger of spending, and {diagnosis:.1f}% to cache diagnosis."


def _rush(rows: Rows, load: dict[str, Any]) -> Iterator[str]:
    for row in rows:
        yield (
            f"{row['agents']:,} agents on {row['workers']} workers, all racing to use up ${row['budget_usd']:,.2f}, "
            f"were stopped at ${row['spent_usd']:,.2f}."
        )


_TOPICS: dict[str, tuple[str, Callable[[Rows, dict[str, Any]], Iterator[str]]]] = {
    "capacity": ("Capacity", _capacity),
    "turn": ("Cost", _cost),
    "sessions": ("What it buys", _sessions),
    "shares": ("Accounting", _shares),
    "rush": ("Budgets", _rush),
    "scaling": ("More workers", _scaling),
}


def summary(results: Results) -> list[tuple[str, str]]:
    """Paragraphs, each with its topic."""
    rows = {grid.scenario: grid.rows for grid in grids(results)}
    paragraphs = [
        (topic, " ".join(write(rows[name], results["load"])))
        for name, (topic, write) in _TOPICS.items()
        if name in rows
    ]
    return [(topic, text) for topic, text in paragraphs if text]
