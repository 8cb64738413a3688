"""The real Claude Code, with a fresh home, a scrubbed environment and a made-up key."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.support.proxies import program

PACKAGES = Path(__file__).parents[2] / ".tools/node_modules/@anthropic-ai"
ANSWER = "The simulator heard you, and this is its answer."
ADVISED = {"CLAUDE_CODE_ENABLE_EXPERIMENTAL_ADVISOR_TOOL": "1"}


@pytest.fixture
def claude(tmp_path):
    binary = program(str(next(PACKAGES.glob("claude-code-*/claude"), PACKAGES)), ": run `make claude-code`")
    for folder in "home", "work":
        (tmp_path / folder).mkdir()
    (tmp_path / "work/notes.txt").write_text("The password is swordfish.\n")

    async def run(server, prompt, *flags, **variables):
        """The run's result."""
        environment = {
            "PATH": "/usr/bin:/bin",
            "HOME": str(tmp_path / "home"),
            "ANTHROPIC_API_KEY": "made-up",
            "ANTHROPIC_BASE_URL": server.url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        process = await asyncio.create_subprocess_exec(
            *(binary, "-p", prompt, "--output-format", "stream-json", "--verbose", *flags),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            cwd=tmp_path / "work",
            env=environment | variables,
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(), 100)
        finally:
            if process.returncode is None:
                process.kill()
        return next(line for line in map(json.loads, reversed(output.splitlines())) if line["type"] == "result")

    return run


def refusals(simulator):
    return [seen.refusal for seen in simulator.received if seen.refusal]


def answered(result):
    return not result["is_error"] and result["result"] == ANSWER
