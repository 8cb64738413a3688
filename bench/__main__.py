"""The bench's commands."""

import json
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench.agents import MODEL
from bench.client import Endpoint
from bench.faults import run_faults
from bench.instructions import LOADS, count_instructions, recorded, this_build
from bench.report.page import page
from bench.report.summary import summary
from bench.report.tables import comparison, differences, tables
from bench.scenarios import Load
from bench.subjects import BenchError, Subject
from bench.suite import FORMAT, QUICK, SCENARIOS, Plan, Results, Suite
from proxy.app.process.system import raise_descriptor_limit
from proxy.config.urls import parse_url
from proxy.net.compiled import RELAY

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 150)
_started = time.monotonic()


def _progress(text: str) -> None:
    print(f"[{time.monotonic() - _started:4.0f} s] {text}", file=sys.stderr)


def _numbers(text: str, flag: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if not numbers or not all(0 < number < 1e9 for number in numbers):
        raise BenchError(f"{flag}: give numbers above 0 with commas between them.")
    return numbers


def _other_proxy(text: str) -> Subject:
    name, _, command = text.partition("=")
    if "{port}" not in command or "{upstream" not in command:
        raise BenchError("--proxy: write NAME=COMMAND, with {port} and {upstream} or {upstream_port} in the command.")
    return Subject(name, command)


def _option(help_text: str, **limits: Any) -> Any:
    return typer.Option(help=help_text, **limits)


def _steps(help_text: str, default: Sequence[float]) -> Any:
    return typer.Option(help=help_text, metavar="N,N", show_default=",".join(map(str, default)))


@app.command()
def run(
    quick: Annotated[bool, typer.Option("--quick", help="Only what the summary needs, in about a minute.")] = False,
    only: Annotated[
        list[str] | None, _option(f"Run only this scenario: {', '.join(SCENARIOS)}.", metavar="NAME")
    ] = None,
    agents: Annotated[int, _option("Concurrent agents.", min=1)] = 32,
    transcript_kb: Annotated[int, _option("Each transcript's size at the start.", min=1)] = 400,
    events: Annotated[int, _option("Events in each answer.", min=1)] = 200,
    pace_ms: Annotated[float, _option("Time between events.", min=0)] = 10,
    damaged: Annotated[float, _option("The share of transcripts that need a repair.", min=0, max=1)] = 0,
    seconds: Annotated[float, _option("How long each agent keeps starting turns.", min=0.01)] = 5,
    rounds: Annotated[int | None, _option("Repeats of turn and size.", min=1, show_default=str(Plan.rounds))] = None,
    sessions: Annotated[
        int | None, _option("Sessions for each kind of damage.", min=1, show_default=str(Plan.sessions))
    ] = None,
    fleets: Annotated[str | None, _steps("Agents, for capacity.", Plan.fleets)] = None,
    delay_ms: Annotated[float, _option("The event delay that capacity allows.", min=0)] = Plan.delay_ms,
    rates: Annotated[str | None, _steps("Requests a second, for latency.", Plan.rates)] = None,
    workers: Annotated[str | None, _steps("Workers, for scaling.", Plan.workers)] = None,
    streams: Annotated[str | None, _steps("Open streams, for memory.", Plan.streams)] = None,
    sizes: Annotated[str | None, _steps("Transcript sizes in KB, for size.", Plan.sizes)] = None,
    crowd: Annotated[int, _option("Agents, for rush.", min=1)] = Plan.crowd,
    rows: Annotated[int, _option("Requests in the ledger, for ledger.", min=2)] = Plan.rows,
    tls: Annotated[bool, typer.Option("--tls/--no-tls", help="Reach the upstream over TLS.")] = True,
    proxy: Annotated[list[str] | None, _option("Another proxy to measure.", metavar="NAME=COMMAND")] = None,
    target: Annotated[str | None, _option("Load this deployment instead. A real upstream bills for it.")] = None,
    model: Annotated[str, _option("The model to ask --target for.")] = MODEL,
    key: Annotated[str, _option("The key to give --target.", envvar="BENCH_KEY")] = "bench-key",
    output: Annotated[Path | None, _option("Where results go.", show_default="bench-results/TIME")] = None,
) -> None:
    """Measure capacity, cost and what Seamline buys, beside a direct call and nginx."""
    if unknown := set(only or ()) - set(("turn", "latency") if target else SCENARIOS):
        raise BenchError(f"--only: {unknown.pop()} is not a scenario{' that can use --target' if target else ''}.")
    if target and not only:  # it gets a flood at a fixed rate only when that is asked for
        only = ["turn", "latency"] if rates else ["turn"]
    given: dict[str, Any] = {"scenarios": only, "rounds": rounds, "sessions": sessions, "delay_ms": delay_ms}
    given |= {"crowd": crowd, "rows": rows}
    given["rates"] = None if rates is None else _numbers(rates, "--rates")
    for name, text in {"fleets": fleets, "workers": workers, "streams": streams, "sizes": sizes}.items():
        given[name] = None if text is None else sorted({max(int(n), 1) for n in _numbers(text, f"--{name}")})
    plan = replace(QUICK if quick else Plan(), **{name: value for name, value in given.items() if value is not None})
    load = Load(agents, transcript_kb, events, pace_ms, damaged, seconds)
    suite = Suite(load, plan, tls, _progress, list(map(_other_proxy, proxy or ())))
    if target is None:
        measuring = suite.run_here()
    else:
        try:
            endpoint = Endpoint(parse_url(target), model, key, echoes=False)
        except ValueError as error:
            raise BenchError(f"--target: {error}.") from None
        _progress(f"WARNING: a real upstream behind the target bills about {transcript_kb * 250:,} tokens a request.")
        time.sleep(3)  # time for Ctrl-C
        measuring = suite.run_against(endpoint)
    try:
        uvloop.run(measuring)
    finally:  # a failure or Ctrl-C in the last scenario should not cost the minutes before it
        if suite.rows:
            _report(suite.results(), output or Path("bench-results", time.strftime("%Y%m%d-%H%M%S")))


def _report(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=2))
    (folder / "report.html").write_text(page(results), "utf-8")
    console.print(*tables(results))
    for topic, text in summary(results):
        console.print(Text.assemble((f"{topic}. ", "bold"), text, "\n"), width=min(console.width, 120))
    console.print(f"Wrote {folder}/results.json, and {folder}/report.html, which explains each column.")


@app.command()
def compare(old: Path, new: Path) -> None:
    """Show what changed between two runs, given their folders or JSON files."""
    before, after = _saved(old), _saved(new)
    console.print(comparison(before, after), *sorted(differences(before, after)), sep="\n")


def _saved(path: Path) -> Results:
    try:
        results = json.loads((path / "results.json" if path.is_dir() else path).read_bytes())
    except (OSError, ValueError) as error:
        raise BenchError(f"{path}: cannot be read: {error}") from None
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise BenchError(f"{path}: is not a bench's results.json.")
    return results


@app.command()
def faults(
    agents: Annotated[int, _option("Concurrent agents.", min=1)] = 1000,
    seconds: Annotated[float, _option("How long the faults go on.", min=1)] = 600,
    refusal_seconds: Annotated[float, _option("How long refusing an abusive request may take.", min=0)] = 5,
) -> None:
    """Run agents through upstream and client faults under a 1 GB cap. Exits 1 if a check fails."""
    last = 0.0

    def every_ten_seconds(text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= 10:
            last = time.monotonic()
            _progress(text)

    outcomes, checks = uvloop.run(run_faults(agents, seconds, refusal_seconds, every_ten_seconds))
    seen, verdicts = Table("Client: what it got", "Turns"), Table("Check", "Found", "")
    for outcome, count in sorted(outcomes.items()):
        seen.add_row(outcome, f"{count:,}")
    for name, found, holds in checks:
        verdicts.add_row(name, found, "ok" if holds else "FAILED")
    console.print(seen, verdicts)
    raise typer.Exit(0 if all(holds for *_, holds in checks) else 1)


@app.command()
def instructions(
    profiles: Annotated[Path | None, _option("Save each load's callgrind profile in this folder.")] = None,
) -> None:
    """Count instructions under valgrind. Exits 1 if a load is past its ceiling in bench/ceilings.toml."""
    build, ceilings = recorded()
    if profiles is not None:
        profiles.mkdir(parents=True, exist_ok=True)
    counts = uvloop.run(count_instructions(profiles))
    over = {load for load in LOADS if counts[load] > ceilings[load]}
    table = Table("Load", "Instructions", "Ceiling", "")
    for load, name in LOADS.items():
        table.add_row(name, f"{counts[load]:,}", f"{ceilings[load]:,}", "OVER" if load in over else "ok")
    console.print(table, f"Counted on {this_build()}, with the {RELAY} relay.", sep="\n")
    if build != this_build():
        console.print(f"The ceilings were set on {build}, whose counts may differ.")
    raise typer.Exit(1 if over else 0)


if __name__ == "__main__":
    raise_descriptor_limit()
    try:
        app(prog_name="python -m bench")
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        sys.exit(2)
