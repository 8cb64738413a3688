"""Starts the providers and the proxy, plays the team's traffic, and then serves the console."""

import asyncio
import contextlib
import random
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from proxy.app.admin.console import console_link
from proxy.app.cli.team import schedule
from proxy.app.cli.team.agent import World
from proxy.app.cli.team.provider import Clock, Provider
from proxy.app.process.launch import serving
from proxy.app.process.system import listen
from proxy.config.load import Source

_TOKEN_PREFIX = "simulated-"  # the console sees this, and says that its figures are simulated


async def run_team(port: int) -> None:
    """Run the demo until a signal comes, which may be while the traffic is still playing."""
    showing = asyncio.create_task(_show(port))
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        asyncio.get_running_loop().add_signal_handler(number, showing.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await showing


async def _show(port: int) -> None:
    clock, token, secret = Clock(time.time()), _TOKEN_PREFIX + secrets.token_urlsafe(16), secrets.token_urlsafe(16)
    (sock,) = listen("127.0.0.1", port)
    url = f"http://127.0.0.1:{sock.getsockname()[1]}"
    primary, standby = Provider(clock), Provider(clock)
    async with contextlib.AsyncExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="seamline-demo-"))
        deaf = stack.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))  # it never listens, so connections to it are refused
        variables = {
            "ADMIN_TOKEN": token,
            "SECRET": secret,
            "PROVIDER_KEY": "simulated-provider-key",
            "PRIMARY": await stack.enter_async_context(primary.serving(listen("127.0.0.1", 0)[0])),
            "STANDBY": await stack.enter_async_context(standby.serving(listen("127.0.0.1", 0)[0])),
            "RETIRED": f"http://127.0.0.1:{deaf.getsockname()[1]}",
        }
        source = Source(Path(shutil.copy(Path(__file__).with_name("seamline.toml"), folder)), variables)
        runtime = (await stack.enter_async_context(serving(source, sock))).runtime
        runtime.clock = clock

        print(
            "Sending a simulated team's traffic through Seamline, from last month until now. Give it a moment.",
            file=sys.stderr,
        )
        async with aiohttp.ClientSession(url) as client:
            await schedule.play(World(client, clock, primary, secret, random.Random(1), runtime.renewer))
        clock.is_live = True
        print(console_link(url, token), flush=True)
        print("Open that, and try Sessions: Ana's agent died at about three. Ctrl-C stops it.", file=sys.stderr)
        await asyncio.Future()
