"""The bench's commands."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from bench import report
from bench.agents import MODEL
from bench.client import Endpoint
from bench.faults import run_faults
from bench.scenarios import Load
from bench.subjects import BenchError, Subject
from bench.suite import SCENARIOS, Results, Suite
from proxy.config.urls import parse_url
from proxy.server.process import raise_descriptor_limit, run_loop

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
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


@app.command()
def run(
    agents: Annotated[int, _option("Concurrent agents.", min=1)] = 32,
    transcript_kb: Annotated[int, _option("Each transcript's size at the start.", min=1)] = 400,
    events: Annotated[int, _option("Events in each answer.", min=1)] = 200,
    pace_ms: Annotated[float, _option("Time between events.", min=0)] = 10,
    damaged: Annotated[float, _option("The share of transcripts that need a repair.", min=0, max=1)] = 0,
    seconds: Annotated[float, _option("How long each agent keeps starting turns.", min=0.01)] = 5,
    rounds: Annotated[int, _option("Repeats of the turn scenario; the median is shown.", min=1)] = 3,
    rates: Annotated[str | None, _option("Requests a second, for latency.", show_default="25,100,200,400")] = None,
    streams: Annotated[str, _option("Open streams, for memory.")] = "250,500,1000,2000",
    sizes: Annotated[str, _option("Transcript sizes in KB, for size.")] = "40,400,4000,40000",
    only: Annotated[list[str] | None, _option(f"Run only this scenario: {', '.join(SCENARIOS)}.")] = None,
    tls: Annotated[bool, typer.Option("--tls", help="Reach the upstream over TLS.")] = False,
    proxy: Annotated[list[str] | None, _option("Another proxy to measure, as NAME=COMMAND.")] = None,
    target: Annotated[str | None, _option("Load this deployment instead. A real upstream bills for it.")] = None,
    model: Annotated[str, _option("The model to ask --target for.")] = MODEL,
    key: Annotated[str, _option("The key to give --target.", envvar="BENCH_KEY")] = "bench-key",
    output: Annotated[Path | None, _option("Where results go.", show_default="bench-results/TIME")] = None,
) -> None:
    """Measure CPU, latency and memory beside a direct call and nginx."""
    if unknown := set(only or ()) - set(("turn", "latency") if target else SCENARIOS):
        raise BenchError(f"--only: {unknown.pop()} is not a scenario{' that can use --target' if target else ''}.")
    suite = Suite(
        Load(agents, transcript_kb, events, pace_ms, damaged, seconds),
        # A target gets a flood at a fixed rate only when that is asked for.
        only or (["turn"] if target and not rates else SCENARIOS),
        rounds,
        _numbers(rates or "25,100,200,400", "--rates"),
        [max(int(count), 1) for count in _numbers(streams, "--streams")],
        [max(int(size), 1) for size in _numbers(sizes, "--sizes")],
        list(map(_other_proxy, proxy or ())),
        tls,
        _progress,
    )
    if target is None:
        results = run_loop(suite.run_here())
    else:
        try:
            endpoint = Endpoint(parse_url(target), model, key, echoes=False)
        except ValueError as error:
            raise BenchError(f"--target: {error}.") from None
        _progress(f"WARNING: a real upstream behind the target bills about {transcript_kb * 250:,} tokens a request.")
        time.sleep(3)  # time for Ctrl-C
        results = run_loop(suite.run_against(endpoint))
    for table in report.tables(results):
        console.print(table)
    folder = output or Path("bench-results", time.strftime("%Y%m%d-%H%M%S"))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=2))
    (folder / "report.html").write_text(report.page(results), "utf-8")
    console.print(f"Wrote {folder}/results.json and {folder}/report.html")


@app.command()
def compare(old: Path, new: Path) -> None:
    """Show what changed between two runs, given their folders or JSON files."""
    before, after = _saved(old), _saved(new)
    console.print(report.comparison(before, after))
    for name in "machine", "load":
        if before[name] != after[name]:
            console.print(f"The runs differ in their {name}: {before[name]} and {after[name]}")


def _saved(path: Path) -> Results:
    try:
        results = json.loads((path / "results.json" if path.is_dir() else path).read_bytes())
    except (OSError, ValueError) as error:
        raise BenchError(f"{path}: cannot be read: {error}") from None
    if not isinstance(results, dict) or results.get("format") != 1:
        raise BenchError(f"{path}: is not a bench's results.json.")
    return results


@app.command()
def faults(
    agents: Annotated[int, _option("Concurrent agents.", min=1)] = 1000,
    seconds: Annotated[float, _option("How long the faults go on.", min=1)] = 600,
) -> None:
    """Run agents through upstream and client faults under a 1 GB cap. Exits 1 if a check fails."""
    last = 0.0

    def every_ten_seconds(text: str) -> None:
        nonlocal last
        if time.monotonic() - last >= 10:
            last = time.monotonic()
            _progress(text)

    outcomes, checks = run_loop(run_faults(agents, seconds, every_ten_seconds))
    seen, verdicts = Table("Client: what it got", "Turns"), Table("Check", "Found", "")
    for outcome, count in sorted(outcomes.items()):
        seen.add_row(outcome, f"{count:,}")
    for name, found, holds in checks:
        verdicts.add_row(name, found, "ok" if holds else "FAILED")
    console.print(seen, verdicts)
    raise typer.Exit(0 if all(holds for *_, holds in checks) else 1)


if __name__ == "__main__":
    raise_descriptor_limit()
    try:
        app(prog_name="python -m bench")
    except BenchError as error:
        print(f"bench: {error}", file=sys.stderr)
        sys.exit(2)
