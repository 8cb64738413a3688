"""`seamline explain`: files in, findings out."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.text import Text

from proxy.app.cli.app import ConfigFile, FirstParty, Upstream, app, source_of
from proxy.app.cli.explain_miss import explain_miss
from proxy.messages.errors import ApiError
from proxy.routing.policy.explain import Explanation, explain
from proxy.routing.table import RoutingTable
from proxy.simulator.messages import refusal_of


@app.command("explain")
def explain_command(
    file: Annotated[str, typer.Argument(metavar="FILE", hidden=True)],
    after: Annotated[str | None, typer.Argument(metavar="AFTER", hidden=True)] = None,
    config: ConfigFile = None,
    upstream: Upstream = None,
    first_party: FirstParty = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write the repaired body here, or to - for standard output."
        ),
    ] = None,
) -> None:
    """Say what would change in a saved request, and why.

    FILE is a request body, or - for standard input. With AFTER, a later request, say why that one would miss the
    cache. Sends nothing. Exits with 0 if all is well, and 1 if not.
    """
    if after is not None and output is not None:
        raise ApiError(400, "--output writes one repaired request, so it takes one file.")
    if file == after == "-":
        raise ApiError(400, "Only one of the two requests can come from standard input.")
    table = RoutingTable(source_of(config, upstream, first_party).load())
    explanation = _explain_file(file, table)
    if after is not None:
        holds = explain_miss(explanation.planned, _explain_file(after, table).planned, as_json=as_json)
        raise typer.Exit(0 if holds else 1)
    if output is not None:
        _write(explanation.body, output)
    stream = sys.stderr if output == "-" else sys.stdout
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(explanation.report())).decode(), file=stream)
    else:
        _print(explanation, Console(file=stream, highlight=False, soft_wrap=True))
    raise typer.Exit(0 if explanation.is_healthy else 1)


def _explain_file(file: str, table: RoutingTable) -> Explanation:
    name = "standard input" if file == "-" else file
    try:
        return explain(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes(), table, judge=refusal_of)
    except OSError as error:
        raise ApiError(400, f"{name}: {error.strerror}.") from None
    except ApiError as error:
        raise ApiError(400, f"{name}: {error}") from None


def _write(body: bytes, output: str) -> None:
    try:
        if output == "-":
            sys.stdout.buffer.write(body)
        else:
            # The body holds a prompt, and may come from a private capture.
            with open(output, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.write(body)
    except OSError as error:
        raise ApiError(400, f"{output}: {error.strerror}.") from None


def _print(explanation: Explanation, console: Console) -> None:
    for finding in explanation.findings:
        console.print(Text.assemble((finding.path, "bold"), "  ", (finding.rule, "red" if finding.damage else "cyan")))
        console.print(Text(f"  {finding.why}"))
        console.print(Text(f"  before: {finding.before or '(nothing)'}", "dim"))
        console.print(Text(f"  after:  {finding.after or '(removed)'}\n"))
    repairs = sum(finding.damage for finding in explanation.findings)
    target, refusal = explanation.target, explanation.refusal
    if repairs:
        console.print(Text(f"Damaged: {repairs} repair{'s' * (repairs > 1)} before it goes to {target}.", "bold"))
    elif refusal is None:
        console.print(Text(f"Healthy: no rule changes it on its way to {target}.", "bold"))
    if refusal is not None:
        opening = "Even so" if repairs else "No rule repairs it, but"
        console.print(Text(f"Refused: {opening} the simulator expects {target} to say:", "bold"))
        console.print(Text(f"  {refusal if refusal.isprintable() else ascii(refusal)}"))
    for cause in explanation.heals:
        console.print(Text(f"Seamline would heal that and send it again ({cause})."))
