"""The bench's commands."""

import contextlib
import io
import json
import math
import ssl
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, cast

import msgspec
import typer
import uvloop
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bench import upstream
from bench.agents import MODEL
from bench.client import Endpoint
from bench.faults import run_faults
from bench.fleet import Load
from bench.instructions import LOADS, count_instructions, recorded, this_build
from bench.report.page import page
from bench.report.summary import summary
from bench.report.tables import cell, tables
from bench.report.verdicts import REFERENCES, Check, Threshold, always_checked, changes, differences, known_figure
from bench.subjects import TEAM, BenchError, Subject
from bench.suite import FORMAT, QUICK, REMOTE, TRACED, USUAL, Plan, Results, Suite
from bench.trace import read_trace
from proxy.app.process.system import raise_descriptor_limit
from proxy.config.urls import parse_url
from proxy.net.compiled import RELAY

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.info.context_settings = {"help_option_names": ["-h", "--help"]}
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


def _endpoint(target: str, model: str, key: str) -> Endpoint:
    try:
        url = parse_url(target)
    except ValueError as error:
        raise BenchError(f"--target: {error}.") from None
    if not (key.isascii() and key.strip().isprintable()):
        raise BenchError("--key: it may hold only printable ASCII.")
    return Endpoint(url, model, key.strip(), tls=ssl.create_default_context())


def _option(help_text: str, default: object = True, **limits: Any) -> Any:
    shown = default if default is True else ",".join(map(str, default if isinstance(default, tuple) else [default]))
    return typer.Option(help=help_text, show_default=shown, **limits)


@app.command()
def run(
    quick: Annotated[bool, typer.Option("--quick", help="Only what the summary needs, in about a minute.")] = False,
    only: Annotated[list[str] | None, _option(f"Run only this scenario: {', '.join(USUAL + TRACED)}.")] = None,
    threshold: Annotated[list[str] | None, _option("Exit with 1 unless this holds, as in 'p95_ms<50'.")] = None,
    agents: Annotated[int | None, _option("Concurrent agents, or a trace's first conversations.", 32, min=1)] = None,
    transcript_kb: Annotated[str, _option("Each transcript's size at the start, or a mix: 50,50,400.")] = "400",
    events: Annotated[int, _option("Events in each answer.", min=1)] = 200,
    pace_ms: Annotated[float | None, _option("Time between events.", "10, or 25 for capacity", min=0)] = None,
    think_seconds: Annotated[float, _option("An agent's mean pause between turns.", min=0)] = 0,
    damaged: Annotated[float, _option("The share of transcripts that need a repair.", min=0, max=1)] = 0,
    seconds: Annotated[float | None, _option("How long to keep starting turns.", "5, or a trace", min=0.01)] = None,
    trace: Annotated[Path | None, _option("Times and token counts, for replay and savings.")] = None,
    speed: Annotated[float | None, _option("How much faster a trace runs.", "1, or 20 for savings", min=0.01)] = None,
    rounds: Annotated[int | None, _option("Repeats of turn and size.", "3, or 1 for a target", min=1)] = None,
    sessions: Annotated[int | None, _option("Sessions for each kind of damage.", Plan.sessions, min=1)] = None,
    fleets: Annotated[str | None, _option("Agents, for capacity.", Plan.fleets)] = None,
    delay_ms: Annotated[float, _option("The event delay that capacity allows.", min=0)] = Plan.delay_ms,
    rates: Annotated[
        str | None, _option("Requests a second, for latency, which has short answers.", Plan.rates)
    ] = None,
    streams: Annotated[str | None, _option("Open streams, for memory.", Plan.streams)] = None,
    sizes: Annotated[str | None, _option("Transcript sizes in KB, for size.", Plan.sizes)] = None,
    workers: Annotated[str | None, _option("Measure Seamline with each of these numbers of workers.", 1)] = None,
    team: Annotated[bool, typer.Option("--team", help="Give Seamline a client key and a budget.")] = False,
    tls: Annotated[bool, typer.Option("--tls/--no-tls", help="Reach the upstream over TLS.")] = True,
    proxy: Annotated[list[str] | None, _option("Another proxy to measure.", metavar="NAME=COMMAND")] = None,
    target: Annotated[str | None, _option("Load this deployment instead. A real upstream bills for it.")] = None,
    model: Annotated[str, _option("The model to ask --target for, or whose prices savings uses.")] = MODEL,
    key: Annotated[str, _option("The key to give --target.", envvar="BENCH_KEY")] = "bench-key",
    output: Annotated[Path | None, _option("Where results go.", "bench-results/TIME")] = None,
) -> None:
    """Measure capacity, delay and cost, here or on a deployment. Exits 1 if a threshold is missed."""
    only = only and ",".join(only).split(",")
    if target is not None and (workers or team or proxy or not tls):
        raise BenchError("--workers, --team, --proxy and --no-tls set up a local run, so they cannot go with --target.")
    if trace and not only:
        only = ["replay"]
    elif target is not None and not only:  # a deployment gets a ramp or a flood only when that is asked for
        only = ["turn", *["capacity"] * bool(fleets), *["latency"] * bool(rates)]
    known = USUAL + TRACED if target is None else REMOTE
    if unknown := set(only or ()) - set(known):
        raise BenchError(f"--only {unknown.pop()}: choose from {', '.join(known)}.")
    if bool(trace) != bool(set(only or ()) & set(TRACED)):
        raise BenchError("The scenarios replay and savings need --trace, and only they read it.")
    given: dict[str, Any] = {"scenarios": only and list(dict.fromkeys(only)), "rounds": rounds, "sessions": sessions}
    given |= {"delay_ms": delay_ms, "tls": tls, "own": TEAM if team else None, "model": model, "speed": speed}
    given |= {"fleet_pace_ms": pace_ms, "trace_seconds": seconds, "trace": trace and read_trace(trace)[:agents]}
    given |= {"others": list(map(_other_proxy, proxy or ())), "rates": rates and _numbers(rates, "--rates")}
    for name, text in {"fleets": fleets, "workers": workers, "streams": streams, "sizes": sizes}.items():
        given[name] = None if text is None else sorted({max(int(n), 1) for n in _numbers(text, f"--{name}")})
    if target is not None:
        given |= {"target": _endpoint(target, model, key), "rounds": rounds or 1}
    plan = replace(QUICK if quick else Plan(), **{name: value for name, value in given.items() if value is not None})
    if "capacity" in plan.scenarios and pace_ms == 0 == think_seconds:
        raise BenchError("capacity needs a --pace-ms or --think-seconds above 0.")
    mix = [max(int(size), 1) for size in _numbers(transcript_kb, "--transcript-kb")]
    load = Load(agents or 32, mix, events, 10 if pace_ms is None else pace_ms, damaged, seconds or 5, think_seconds)
    thresholds = [Threshold.parse(text, plan.scenarios) for text in threshold or ()]
    folder = output or Path("bench-results", time.strftime("%Y%m%d-%H%M%S"))
    (output or folder.parent).mkdir(parents=True, exist_ok=True)  # a path that will not do should fail before the run
    suite, unjudged = Suite(load, plan, _progress), [*REFERENCES, *(other.name for other in plan.others)]
    try:
        uvloop.run(suite.run())
    finally:  # a failure should not cost the minutes before it
        results = suite.results()
        checks = [*(each.check(results, unjudged) for each in thresholds), *always_checked(results, unjudged)]
        if results["scenarios"]:
            _report(results | {"thresholds": checks}, folder)
    raise typer.Exit(_verdict(checks) if suite.is_whole else 130)


def _report(results: Results, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=2))
    (folder / "report.html").write_text(page(results), "utf-8")
    console.print(*tables(results, console.width))
    for topic, text in summary(results):
        console.print(Text.assemble((f"{topic}. ", "bold"), text, "\n"), width=min(console.width, 120))
    console.print(f"Wrote {folder}/results.json, and {folder}/report.html, which explains each column.")


def _verdict(checks: Sequence[Check]) -> int:
    console.print(*(f"{'ok' if holds else 'FAILED':8}{name}: {found}" for name, found, holds in checks), sep="\n")
    return 0 if all(holds for *_, holds in checks) else 1


@app.command()
def provider(host: str = "127.0.0.1", port: Annotated[int, typer.Option(min=1, max=65535)] = 8792) -> None:
    """Serve the bench's provider, for a deployment to route to."""
    _progress(f"Starting the bench's provider at http://{host}:{port}. A GET gives its counts of what it has served.")
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(upstream.serve(host, port))


@app.command()
def compare(
    old: Path,
    new: Path,
    tolerance: Annotated[float | None, _option("Exit with 1 if a figure is worse by more percent.", min=0)] = None,
    figure: Annotated[list[str] | None, _option("Compare only this figure.")] = None,
) -> None:
    """Show what changed between two runs, given their folders or JSON files."""
    before, after, wanted = _saved(old), _saved(new), list(map(known_figure, figure or ()))
    shared = [change for change in changes(before, after) if not wanted or change.figure in wanted]
    missing = set(wanted) - {change.figure for change in shared}
    if tolerance is not None and (missing or not shared):
        raise BenchError(f"The runs have no {', '.join(missing) or 'figure'} in common.")
    worse = [change for change in shared if tolerance is not None and change.is_worse(tolerance)]
    table = Table("Scenario", "Subject", "Figure", "Old", "New", "Change", title=f"{before['time']} to {after['time']}")
    for each in shared:
        change = ("from 0" if math.isinf(each.percent) else f"{each.percent:+.0f}%") + " FAILED" * (each in worse)
        table.add_row(each.scenario, each.label, each.heading, cell(each.old), cell(each.new), change)
    console.print(table if shared else "The runs have no figure in common.", *differences(before, after), sep="\n")
    raise typer.Exit(1 if worse else 0)


class _Saved(msgspec.Struct):
    """What `compare` needs of a results file."""

    format: Annotated[int, msgspec.Meta(ge=FORMAT, le=FORMAT)]
    time: str
    load: dict[str, Any]
    scenarios: dict[str, list[dict[str, Any]]]


def _saved(path: Path) -> Results:
    try:
        results = json.loads((path / "results.json" if path.is_dir() else path).read_bytes())
    except (OSError, ValueError) as error:
        raise BenchError(f"{path}: cannot be read: {error}") from None
    try:
        msgspec.convert(results, _Saved)
        changes(results, results)  # this reads every row, as the comparison will
    except (msgspec.ValidationError, KeyError, TypeError) as error:
        cause = f"a row lacks {error}" if isinstance(error, KeyError) else error
        raise BenchError(f"{path}: is not a bench's results.json: {cause}.") from None
    return cast(Results, results)


@app.command()
def faults(
    agents: Annotated[int, _option("Concurrent agents.", min=1)] = 1000,
    seconds: Annotated[float, _option("How long the faults go on.", min=1)] = 600,
    refusal_seconds: Annotated[float, _option("How long refusing an abusive request may take.", min=0)] = 5,
) -> None:
    """Run agents through upstream and client faults under a 1 GB cap. Exits 1 if a check fails."""
    outcomes, checks = uvloop.run(run_faults(agents, seconds, refusal_seconds, _progress))
    console.print(*(f"{count:>9,}  {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    raise typer.Exit(_verdict(checks))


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
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="replace")  # a CI job's locale may be ASCII
    try:
        app(prog_name="python -m bench")
    except (BenchError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        sys.exit(2)
