"""`seamline demo`: the simulator, a real proxy in front of it, and three things to see."""

import contextlib
import json
from typing import Annotated, Any

import aiohttp
import typer
import uvloop
from rich.console import Console

from proxy.app.cli.app import app, temporary_ledger
from proxy.app.process.launch import serving
from proxy.app.process.system import listen
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.messages.outline.advisor_shape import BETA
from proxy.messages.stream.message import assemble
from proxy.simulator.server import Simulator

_HEADERS = {"x-api-key": "demo", "anthropic-version": "2023-06-01", "anthropic-beta": BETA}
_BASE = {"model": "claude-sonnet-4-6", "max_tokens": 1024}
_SEARCH = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "tool_search_tool_regex", "input": {"pattern": "fetch"}},
    {
        "type": "tool_search_tool_result",
        "tool_use_id": "srvtoolu_1",
        "content": {
            "type": "tool_search_tool_search_result",
            "tool_references": [{"type": "tool_reference", "tool_name": "WebFetch"}],
        },
    },
]
_DAMAGED = _BASE | {
    "messages": [
        {"role": "user", "content": "Find a tool that fetches pages."},
        {"role": "assistant", "content": [*_SEARCH, {"type": "text", "text": "WebFetch does that."}]},
        {"role": "user", "content": "Is the task done?"},
    ]
}
_ADVISED = _BASE | {
    "stream": True,
    "tools": [{"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-4-8"}],
    "messages": [{"role": "user", "content": "Plan the fix. [sim: advisor]"}],
}
_COUNTERS = ("seamline_bodies", "seamline_repair", "seamline_advisor", "seamline_requests_total")


@app.command()
def demo(
    console: Annotated[bool, typer.Option("--console", help="Serve the console, with a simulated team.")] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="PORT", help="The console's port.", show_default="any free one")
    ] = 0,
) -> None:
    """Show a repair and an Advisor turn, offline."""
    if port and not console:
        raise ConfigError("--port: is the console's, so give --console too.")
    if not console:
        raise typer.Exit(0 if uvloop.run(run_demo()) else 1)
    from proxy.app.cli.team.run import run_team

    uvloop.run(run_team(port))


async def run_demo() -> bool:
    """True if everything shown is as the README says."""
    console = Console(highlight=False, soft_wrap=True, markup=False)
    simulator = Simulator(pace=0.01, remembers=1)
    async with contextlib.AsyncExitStack() as stack:
        direct = await stack.enter_async_context(simulator.serving(listen("127.0.0.1", 0)[0]))
        flags = {"log_format": "off", "ledger": stack.enter_context(temporary_ledger())}
        source = Source(flags=flags, upstream=direct, first_party=True)
        (sock,) = listen("127.0.0.1", 0)
        proxied = f"http://127.0.0.1:{sock.getsockname()[1]}"
        await stack.enter_async_context(serving(source, sock))
        client = await stack.enter_async_context(aiohttp.ClientSession(headers=_HEADERS))

        async def post(url: str, request: dict[str, Any]) -> tuple[int, str, bytes]:
            async with client.post(f"{url}/v1/messages", json=request) as response:
                return response.status, response.headers.get("seamline-reasons", ""), await response.read()

        console.print("1. A transcript that holds a search for a tool that is no longer declared", style="bold")
        refused, _, body = await post(direct, _DAMAGED)
        console.print(f"   direct:   {refused} {json.loads(body).get('error', {}).get('message')}", style="red")
        accepted, reasons, body = await post(proxied, _DAMAGED)
        console.print(f"   Seamline: {accepted} seamline-reasons: {reasons}", style="green")

        console.print("\n2. A healthy turn that consults the Advisor", style="bold")
        _, _, body = await post(proxied, _ADVISED)
        is_identical = simulator.received[-1].body == json.dumps(_ADVISED).encode()
        console.print(f"   request reached the upstream byte for byte: {'yes' if is_identical else 'NO'}")
        blocks = assemble(body)["content"]
        for block in blocks:
            console.print(f"   {block['type']:20} {block.get('name') or block.get('content', block).get('text')}")

        console.print("\n3. The counters", style="bold")
        async with client.get(f"{proxied}/metrics") as response:
            moved = [line for line in (await response.text()).splitlines() if line.startswith(_COUNTERS)]
        moved = [line for line in moved if not line.endswith(" 0.0")]
        console.print("\n".join(f"   {line}" for line in moved))
    has_advice = any(block["type"] == "advisor_tool_result" for block in blocks)
    return (refused, accepted) == (400, 200) and is_identical and has_advice and bool(moved)
