"""The commands and their flags. Each imports what it needs when it runs, so that `serve` loads no more than it uses."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from proxy import __version__
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.errors import ApiError

app = typer.Typer(
    help="A streaming proxy for Anthropic's Messages API.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ConfigFile = Annotated[
    Path | None, typer.Option("--config", "-c", envvar="SEAMLINE_CONFIG", help="The TOML config file.")
]
Upstream = Annotated[
    str | None, typer.Option(envvar="SEAMLINE_UPSTREAM", metavar="URL", help="Replaces the default provider's URL.")
]
FirstParty = Annotated[
    bool, typer.Option("--first-party", envvar="SEAMLINE_FIRST_PARTY", help="--upstream leads straight to Anthropic.")
]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"seamline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def _source(config: Path | None, upstream: str | None, first_party: bool, **flags: object) -> Source:
    if first_party and upstream is None:
        raise ConfigError("--first-party: describes --upstream, so give that too.")
    return Source(config, dict(os.environ), flags, upstream, first_party)


@app.command()
def serve(
    config: ConfigFile = None,
    host: Annotated[str | None, typer.Option(help="Where to listen.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="The port to listen on.", show_default="8790")] = None,
    workers: Annotated[int | None, typer.Option(help="Processes that share the port.", show_default="1")] = None,
    metrics_port: Annotated[int | None, typer.Option(help="Serve /metrics on this port only.")] = None,
    upstream: Upstream = None,
    first_party: FirstParty = False,
    simulate: Annotated[bool, typer.Option("--simulate", help="Answer from the built-in simulator.")] = False,
    repair: Annotated[str | None, typer.Option(help="on, observe (count but send the original) or off.")] = None,
    pause_turn: Annotated[str | None, typer.Option(help="auto, continue or relay.")] = None,
) -> None:
    """Run the proxy."""
    from proxy.server.launch import launch
    from proxy.server.process import listen

    companion = None
    if simulate:
        from proxy.simulator.server import Simulator

        if upstream is not None:
            raise ConfigError("--simulate: is an upstream itself, so leave out --upstream.")
        (sock,) = listen("127.0.0.1", 0)
        upstream, first_party = f"http://127.0.0.1:{sock.getsockname()[1]}", True
        companion = partial(Simulator(pace=0.02).serving, sock)
    flags = {"host": host, "port": port, "workers": workers, "metrics_port": metrics_port}
    launch(_source(config, upstream, first_party, repair=repair, pause_turn=pause_turn, **flags), companion)


@app.command()
def simulate(
    host: Annotated[str, typer.Option(help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8791,
    pace: Annotated[float, typer.Option(min=0, help="Seconds between events.")] = 0.02,
    gateway: Annotated[bool, typer.Option("--gateway", help="Know neither the Advisor nor server tools.")] = False,
) -> None:
    """Run a strict stand-in for the API. It also speaks both OpenAI formats."""
    from proxy.server.process import listen, raise_descriptor_limit, run_loop
    from proxy.simulator.server import Simulator

    raise_descriptor_limit()
    (sock,) = listen(host, port)
    print(f"Simulator listening on http://{host}:{sock.getsockname()[1]}", file=sys.stderr)
    run_loop(Simulator(pace=pace, is_gateway=gateway).serve_until_signal(sock))


@app.command()
def demo() -> None:
    """Show a damaged transcript refused direct and accepted through the proxy. Runs offline."""
    from proxy.cli.demo import run_demo
    from proxy.server.process import run_loop

    raise typer.Exit(0 if run_loop(run_demo()) else 1)


@app.command()
def explain(
    file: Annotated[str, typer.Argument(help="A saved request body, or - for standard input.")],
    config: ConfigFile = None,
    upstream: Upstream = None,
    first_party: FirstParty = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    output: Annotated[str | None, typer.Option("--output", "-o", help="Write the mended body here, or to -.")] = None,
) -> None:
    """Say what would change in a saved request, and why. Sends nothing. Exits 0 if healthy, 1 if damaged."""
    from proxy.cli.explain import explain_file

    is_healthy = explain_file(file, _source(config, upstream, first_party).load(), as_json=as_json, output=output)
    raise typer.Exit(0 if is_healthy else 1)


@app.command()
def check(config: ConfigFile = None, upstream: Upstream = None, first_party: FirstParty = False) -> None:
    """Validate a config and print its routes."""
    from proxy.cli.config import print_routes

    print_routes(_source(config, upstream, first_party))


@app.command()
def key(name: Annotated[str, typer.Argument(help="Who the key is for. It appears in the request log.")]) -> None:
    """Make a client key, and print it once with its config stanza."""
    from proxy.cli.config import print_new_key

    print_new_key(name)


def main() -> None:
    try:
        app(prog_name="seamline")
    except (ConfigError, ApiError) as error:
        print(f"seamline: {error}", file=sys.stderr)
        sys.exit(2)
