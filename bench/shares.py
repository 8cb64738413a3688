"""The share of a turn's CPU that the ledger and the cache diagnosis take."""

import asyncio
from array import array
from collections import defaultdict
from dataclasses import replace

from bench.scenarios import Load, Row, turns
from bench.subjects import NATIVE, BenchError, Lab, Running
from bench.timed import WAYS_IN

_WRITTEN_SECONDS = 2  # by when every row is in the ledger
_TIMED = replace(NATIVE, command=NATIVE.command.replace("-m proxy", "-m bench.timed {folder}/clocks"))


async def shares(lab: Lab, load: Load) -> list[Row]:
    clocks = lab.folder / "clocks"
    clocks.write_bytes(array("d", [0] * len(WAYS_IN)))

    async def read(proxy: Running) -> list[float]:
        await asyncio.sleep(_WRITTEN_SECONDS)
        return [*array("d", clocks.read_bytes()), proxy.cpu_seconds()]

    async with lab.run(_TIMED) as proxy:
        before = await read(proxy)
        count = len((await turns(proxy, lab.upstream, load))[1])
        *spent, whole = (end - start for start, end in zip(before, await read(proxy), strict=True))
    parts: dict[str, float] = defaultdict(float)
    for (way, part), seconds in zip(WAYS_IN.items(), spent, strict=True):
        if not seconds:
            raise BenchError(f"No turn reached {way}, so bench/timed.py is out of date.")
        parts[part] += seconds
    parts["all else"] = whole - sum(spent)
    return [
        {"part": part, "turns": count, "cpu_ms": seconds / count * 1000, "percent": 100 * seconds / whole}
        for part, seconds in parts.items()
    ]
