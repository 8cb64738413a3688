"""`seamline serve` and `seamline simulate`."""

import contextlib
import secrets
import sys
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer
import uvloop

from proxy.app.cli.app import ConfigFile, FirstParty, Upstream, app, source_of, temporary_ledger
from proxy.config.problems import ConfigError


@app.command()
def serve(
    config: ConfigFile = None,
    host: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Where to listen. 127.0.0.1 by default.")] = None,
    port: Annotated[int | None, typer.Option(metavar="PORT", help="The port to listen on. 8790 by default.")] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="COUNT", help="Processes that share the port. One by default.")
    ] = None,
    metrics_port: Annotated[int | None, typer.Option(metavar="PORT", help="Serve /metrics on this port only.")] = None,
    upstream: Upstream = None,
    first_party: FirstParty = False,
    simulate: Annotated[bool, typer.Option("--simulate", help="Answer for every provider from the simulator.")] = False,
    repair: Annotated[
        str | None, typer.Option(metavar="MODE", help="on (the default), observe (only count the damage) or off.")
    ] = None,
    pause_turn: Annotated[
        str | None, typer.Option(metavar="MODE", help="For a paused turn: auto (the default), continue or relay.")
    ] = None,
    ledger: Annotated[
        str | None, typer.Option(metavar="FILE|URL", help="Keep the ledger in this SQLite file or in PostgreSQL.")
    ] = None,
    console: Annotated[bool, typer.Option("--console", help="Turn the console on, and print its link.")] = False,
    replaces: Annotated[
        bool, typer.Option("--replace", envvar="SEAMLINE_REPLACE", help="Take over from the instance on this port.")
    ] = False,
) -> None:
    """Run the proxy.

    With no config, it passes each caller's own credential on to Anthropic. Flags beat SEAMLINE_* variables, which beat
    the config file.
    """
    from proxy.app.process.launch import launch
    from proxy.app.process.system import listen

    if simulate and upstream is not None:
        raise ConfigError("--simulate: is an upstream itself, so leave out --upstream.")
    with contextlib.ExitStack() as stack:
        companion, simulator = None, None
        if simulate:
            from proxy.simulator.server import Simulator

            (sock,) = listen("127.0.0.1", 0)
            companion, simulator = (
                partial(Simulator(pace=0.02).serving, sock),
                f"http://127.0.0.1:{sock.getsockname()[1]}",
            )
            ledger, first_party = ledger or stack.enter_context(temporary_ledger()), False
        flags = {"host": host, "port": port, "workers": workers, "metrics_port": metrics_port}
        source = source_of(config, upstream, first_party, repair=repair, pause_turn=pause_turn, ledger=ledger, **flags)
        source = replace(source, simulator=simulator)
        if console and source.load().server.admin_token is None:
            source = replace(source, flags={**source.flags, "admin_token": secrets.token_urlsafe(24)})
        launch(source, companion, replaces=replaces, console=console)


@app.command()
def simulate(
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="The port to listen on.")] = 8791,
    pace: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="The time between events.")] = 0.02,
    gateway: Annotated[bool, typer.Option("--gateway", help="Know neither the Advisor nor server tools.")] = False,
    cache_ttl: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long a cache entry lasts.")] = 300,
) -> None:
    """Run a strict stand-in for the API. It also speaks the OpenAI, Bedrock and Vertex formats."""
    from proxy.app.process.system import listen, raise_descriptor_limit
    from proxy.simulator.cache import PromptCache
    from proxy.simulator.server import Simulator

    raise_descriptor_limit()
    (sock,) = listen(host, port)
    print(f"Simulator listening on http://{host}:{sock.getsockname()[1]}", file=sys.stderr)
    simulator = Simulator(pace=pace, is_gateway=gateway, cache=PromptCache(lifetime=cache_ttl))
    uvloop.run(simulator.serve_until_signal(sock))
