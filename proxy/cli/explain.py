"""`seamline explain`: files in, findings out."""

import sys
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.console import Console
from rich.text import Text

from proxy.cli.app import ConfigFile, FirstParty, Upstream, app, source_of
from proxy.config.schema import Config
from proxy.errors import ApiError
from proxy.policy.explain import Explanation, explain
from proxy.routing.table import RoutingTable


@app.command("explain")
def explain_command(
    file: Annotated[str, typer.Argument(help="A saved request body, or - for standard input.")],
    config: ConfigFile = None,
    upstream: Upstream = None,
    first_party: FirstParty = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    output: Annotated[str | None, typer.Option("--output", "-o", help="Write the mended body here, or to -.")] = None,
) -> None:
    """Say what would change in a saved request, and why. Sends nothing. Exits 0 if healthy, 1 if damaged."""
    is_healthy = explain_file(file, source_of(config, upstream, first_party).load(), as_json=as_json, output=output)
    raise typer.Exit(0 if is_healthy else 1)


def explain_file(file: str, config: Config, *, as_json: bool, output: str | None) -> bool:
    """True if the request is healthy."""
    name = "standard input" if file == "-" else file
    try:
        explanation = explain(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes(), RoutingTable(config))
        if output == "-":
            sys.stdout.buffer.write(explanation.body)
        elif output is not None:
            Path(output).write_bytes(explanation.body)
    except OSError as error:
        raise ApiError(400, f"{error.filename or name}: {error.strerror}.") from None
    except ApiError as error:
        raise ApiError(400, f"{name}: {error}") from None
    stream = sys.stderr if output == "-" else sys.stdout
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(explanation.report())).decode(), file=stream)
    else:
        _print(explanation, Console(file=stream, highlight=False, soft_wrap=True))
    return explanation.is_healthy


def _print(explanation: Explanation, console: Console) -> None:
    for finding in explanation.findings:
        console.print(Text.assemble((finding.path, "bold"), "  ", (finding.rule, "red" if finding.damage else "cyan")))
        console.print(Text(f"  {finding.why}"))
        console.print(Text(f"  before: {finding.before or '(nothing)'}", "dim"))
        console.print(Text(f"  after:  {finding.after or '(removed)'}\n"))
    mends = sum(finding.damage for finding in explanation.findings)
    if mends:
        verdict = f"Damaged: {mends} mend{'s' * (mends > 1)} before it goes to {explanation.target}."
    else:
        verdict = f"Healthy: no rule changes it on its way to {explanation.target}."
    console.print(Text(verdict, "bold"))
