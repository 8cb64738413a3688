"""Turns a second with more and more workers. Each worker gets a generator and an upstream process of its own."""

import asyncio
import contextlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from threading import Barrier, BrokenBarrierError

import uvloop

from bench.agents import Agent
from bench.client import Connection, Endpoint
from bench.scenarios import Load, Row
from bench.subjects import NATIVE, Lab

_PROCESSES_FOR_A_WORKER = 3
_gates: list[Barrier] = []


async def scaling(lab: Lab, load: Load, workers: int) -> Row:
    loop, spawning = asyncio.get_running_loop(), multiprocessing.get_context("spawn")
    subject = replace(NATIVE, command=f"{NATIVE.command} --workers {workers}")
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(workers - 1):
            await stack.enter_async_context(lab.another_upstream())
        proxy = await stack.enter_async_context(lab.run(subject))
        # The clocks start when every generator has taken its first turns.
        gate = spawning.Barrier(workers + 1, timeout=120)
        pool = stack.enter_context(ProcessPoolExecutor(workers, spawning, _keep_gate, (gate,)))
        counts = asyncio.gather(
            *(loop.run_in_executor(pool, _generate, proxy.endpoint, load, number) for number in range(workers))
        )
        with contextlib.suppress(BrokenBarrierError):  # the generator that broke it has the reason
            await asyncio.to_thread(gate.wait)
        before, start = proxy.cpu_seconds_each(), time.perf_counter()
        turns = sum(await counts)
        elapsed = time.perf_counter() - start
        used = [seconds - before[pid] for pid, seconds in proxy.cpu_seconds_each().items()]
    needed, cores = workers * _PROCESSES_FOR_A_WORKER, os.cpu_count() or 1
    return {
        "workers": workers,
        "turns": turns,
        "turns_per_second": turns / elapsed,
        "cpu_ms": sum(used) / turns * 1000,
        "busiest_percent": 100 * max(used) / sum(used),
        "limit": f"needs {needed} cores, has {cores}" if needed > cores else "",
    }


def _keep_gate(gate: Barrier) -> None:
    """A barrier can reach a process only as it starts."""
    _gates.append(gate)


def _generate(endpoint: Endpoint, load: Load, number: int) -> int:
    async def work(agent: Agent, connection: Connection, deadline: float) -> int:
        turns = 0
        while not turns or time.perf_counter() < deadline:
            await connection.turn(*agent.request(load.events, 0, grows=False))
            turns += 1
        return turns

    async def run() -> int:
        agents = [Agent(number * load.agents + n, load.transcript_kb * 1000) for n in range(load.agents)]
        try:
            pairs = [(agent, await Connection.open(endpoint)) for agent in agents]
            await asyncio.gather(*(work(*pair, 0) for pair in pairs))
        except Exception:
            _gates[0].abort()
            raise
        _gates[0].wait()
        deadline = time.perf_counter() + load.seconds / 2
        return sum(await asyncio.gather(*(work(*pair, deadline) for pair in pairs)))

    return uvloop.run(run())
