import asyncio
import sys
from pathlib import Path


async def start(*arguments):
    pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
    command = sys.executable, "-m", "bench", *map(str, arguments)
    return await asyncio.create_subprocess_exec(
        *command, cwd=Path(__file__).parents[2], start_new_session=True, **pipes
    )


async def bench(*arguments):
    process = await start(*arguments)
    output, errors = await process.communicate()
    return process.returncode, output.decode(), errors.decode()
