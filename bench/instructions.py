"""Counts the instructions that Seamline runs on a team's set-up. Unlike a time, a count holds on a busy machine."""

import asyncio
import contextlib
import platform
import re
import shutil
import ssl
import subprocess
import time
import tomllib
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

from bench.agents import Agent, Order
from bench.client import Connection
from bench.subjects import TEAM, BenchError, Lab, Running

CEILINGS = Path(__file__).with_name("ceilings.toml")
LOADS = {"small": "A small request", "turn": "A follow-up turn of 400 KB", "event": "An event"}
_AGENTS, _ROUNDS, _ANSWER_EVENTS = 32, 2, 20
_EVENTS, _GAP_MS = 4000, 3  # far enough apart that each event is a read of its own
_LEDGER_SECONDS = 1.5  # rows are written in batches
_IDLE_SECONDS = 5  # the slowest of the frequent timers
_CALLGRIND = (
    "valgrind --tool=callgrind --instr-atstart=no --vgdb-prefix={folder}/vgdb --callgrind-out-file={folder}/profile"
)
_STEADY = {
    "PYTHONHASHSEED": "0",
    # Valgrind counts a string instruction once for each byte, so glibc must copy and fill without them.
    "GLIBC_TUNABLES": ":".join(f"glibc.cpu.x86_rep_{name}_threshold={2**30}" for name in ("movsb", "stosb")),
}


def this_build() -> str:
    """Name this build. Counts can be compared only between builds of the same name."""
    python = f"Python {platform.python_version()} ({platform.python_compiler()})"
    return f"{python}, {' '.join(ssl.OPENSSL_VERSION.split()[:2])}, {platform.machine()}"


def recorded() -> tuple[str, dict[str, int]]:
    """The build that the ceilings were set on, and the ceiling of each load."""
    settings = tomllib.loads(CEILINGS.read_text())
    return settings["build"], {load: settings[load] for load in LOADS}


class _Counter:
    def __init__(self, proxy: Running, folder: Path, profiles: Path | None) -> None:
        assert proxy.process is not None
        self._vgdb = ["vgdb", f"--vgdb-prefix={folder}/vgdb", f"--pid={proxy.process.pid}"]
        self._folder, self._profiles = folder, profiles
        self._idle_per_second = 0.0
        self.counts: dict[str, float] = {}

    def command(self, *words: str) -> None:
        if (done := subprocess.run([*self._vgdb, *words], capture_output=True, text=True)).returncode:
            raise BenchError(f"valgrind did not answer: {done.stderr.strip()}")

    @contextlib.asynccontextmanager
    async def counting(self, name: str) -> AsyncIterator[None]:
        """Timers run all the while. What they cost is learned from the load `idle`, and taken off the later ones."""
        self.command("zero")
        started = time.monotonic()
        yield
        seconds = time.monotonic() - started
        self.command("dump")
        (dump,) = self._folder.glob("profile.*")
        total = int(re.findall(rb"^totals: (\d+)", dump.read_bytes(), re.MULTILINE)[0])
        if self._profiles is not None:
            shutil.copy(dump, self._profiles / f"callgrind.out.{name}")
        dump.unlink()
        self.counts[name] = total - self._idle_per_second * seconds
        if name == "idle":
            self._idle_per_second = total / seconds


def _small(agent: Agent) -> tuple[bytes, Order]:
    return agent.small_request(_ANSWER_EVENTS, 0)


def _turn(agent: Agent) -> tuple[bytes, Order]:
    return agent.request(_ANSWER_EVENTS, 0)


async def _until_quiet(proxy: Running) -> None:
    before = 0.0
    while (used := proxy.cpu_seconds()) - before > 0.03:
        before = used
        await asyncio.sleep(0.3)


async def count_instructions(profiles: Path | None = None) -> dict[str, int]:
    """Count the instructions of one request or event of each load, and save each load's profile in `profiles`."""
    if not (shutil.which("valgrind") and shutil.which("vgdb")):
        raise BenchError("Counting instructions needs valgrind.")
    subject = replace(TEAM, command=f"{_CALLGRIND} {TEAM.command}", environ=_STEADY)
    async with Lab.open(tls=True) as lab, lab.run(subject) as proxy, contextlib.AsyncExitStack() as stack:
        agents = [Agent(seed, 400_000) for seed in range(_AGENTS)]
        clients = {agent: await Connection.open(proxy.endpoint) for agent in agents}
        for client in clients.values():
            stack.callback(client.close)

        async def take_turns(request: Callable[[Agent], tuple[bytes, Order]]) -> None:
            """The answers wait for the last request, so the ledger's batches do not depend on the machine's speed."""
            assert lab.upstream.process is not None
            lab.upstream.process.suspend()
            turns = asyncio.gather(*(client.turn(*request(agent)) for agent, client in clients.items()))
            await _until_quiet(proxy)
            lab.upstream.process.resume()
            await turns
            await asyncio.sleep(_LEDGER_SECONDS)

        for request in _small, _turn, _turn:
            await take_turns(request)
        counter = _Counter(proxy, lab.folder, profiles)
        counter.command("instrumentation", "on")
        async with counter.counting("idle"):
            await asyncio.sleep(_IDLE_SECONDS)
        for name, request in ("turn", _turn), ("small", _small):
            async with counter.counting(name):
                for _ in range(_ROUNDS):
                    await take_turns(request)
        async with counter.counting("event"):
            await clients[agents[0]].turn(*agents[0].small_request(_EVENTS, _GAP_MS))
    each = {name: round(counter.counts[name] / (_AGENTS * _ROUNDS)) for name in ("small", "turn")}
    return each | {"event": round((counter.counts["event"] - each["small"]) / _EVENTS)}
