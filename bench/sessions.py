"""What Seamline buys: agent sessions whose history is damaged half way, judged by the simulator."""

import asyncio
import random
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp

from bench.agents import MODEL
from bench.client import Endpoint
from bench.fleet import Row
from proxy.messages.outline.advisor_shape import BETA

Json = dict[str, Any]

PROMPTS = 4
HEALTHY = "none"
_SCHEMA = {"type": "object", "properties": {}}
_TOOLS: list[Json] = [
    {"name": "Read", "input_schema": _SCHEMA},
    {"name": "Fetch", "input_schema": _SCHEMA, "defer_loading": True},
    {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
    {"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-4-8"},
]


class _Session:
    """One conversation, and the things that clients do to theirs."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.tools = list(_TOOLS)
        self.messages: list[Json] = []

    def _places(self, kind: str) -> Iterator[tuple[int, int]]:
        for number, message in enumerate(self.messages):
            yield from ((number, n) for n, block in enumerate(message["content"]) if block["type"] == kind)

    def _pick(self, kind: str, offset: int = 0) -> tuple[list[Json], int]:
        """The content that holds some block of this kind, and that block's place, plus `offset`."""
        number, place = self.random.choice(list(self._places(kind)))
        return self.messages[number]["content"], place + offset

    def replace(self, kind: str, offset: int = 0, *blocks: Json) -> None:
        content, place = self._pick(kind, offset)
        content[place : place + 1] = blocks

    def edit(self, kind: str, **fields: Any) -> None:
        content, place = self._pick(kind)
        content[place] |= fields

    def interrupt_advice(self) -> None:
        number, place = self.random.choice(list(self._places("advisor_tool_result")))
        content = self.messages[number]["content"]
        parts = _message("assistant", *content[:place]), _message("user", _text("Wait."))
        self.messages[number : number + 1] = *parts, _message("assistant", *content[place:])

    def mark_everything(self) -> None:
        for number, place in *self._places("text"), *self._places("tool_use"), *self._places("tool_result"):
            self.messages[number]["content"][place]["cache_control"] = {"type": "ephemeral"}


DAMAGES: dict[str, Callable[[_Session], object]] = {
    HEALTHY: lambda session: None,
    "a tool that a search found is gone": lambda session: session.tools.remove(_TOOLS[1]),
    "a message splits an Advisor exchange": _Session.interrupt_advice,
    "advice has lost its call": lambda session: session.replace("advisor_tool_result", -1),
    "an Advisor call has lost its advice": lambda session: session.replace("advisor_tool_result"),
    "a tool call has lost its result": lambda session: session.replace("tool_result", 0, _text("Interrupted.")),
    "a tool result has lost its call": lambda session: session.replace("tool_use", 0, _text("Compacted.")),
    "thinking was edited": lambda session: session.edit("thinking", thinking="Shortened."),
    "a text block is empty": lambda session: session.edit("text", text=""),
    "output was cut inside an emoji": lambda session: session.edit("tool_result", content="Done \ud83d"),
    "cache markers have piled up": _Session.mark_everything,
}


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _message(role: str, *blocks: Json) -> Json:
    return {"role": role, "content": list(blocks)}


async def _finishes(client: aiohttp.ClientSession, url: str, damage: str, seed: int) -> bool | None:
    """Each prompt is a tool loop. The damage stays in the history, as it does in a client's.

    `None` if there was nothing to damage, as when a proxy has withheld the Advisor.
    """
    session = _Session(seed)
    damaged_at = session.random.randrange(2, PROMPTS)
    for number in range(PROMPTS):
        if number == damaged_at:
            try:
                DAMAGES[damage](session)
            except IndexError:
                return None
        prompt = f"Task {seed} with {damage}, step {number}. [sim: think search advisor tool]"
        blocks = [_text(prompt)]
        while blocks:
            session.messages.append(_message("user", *blocks))
            request = {"model": MODEL, "max_tokens": 1024, "tools": session.tools, "messages": session.messages}
            async with client.post(url, json=request) as response:
                if response.status != 200:
                    return False
                content = (await response.json())["content"]
            session.messages.append(_message("assistant", *content))
            calls = [block["id"] for block in content if block["type"] == "tool_use"]
            blocks = [{"type": "tool_result", "tool_use_id": call, "content": "Done."} for call in calls]
    return True


async def sessions(endpoint: Endpoint, count: int) -> list[Row]:
    """`count` sessions for each kind of damage. Every subject gets the same ones."""
    headers = {"x-api-key": endpoint.key, "anthropic-version": "2023-06-01", "anthropic-beta": BETA}
    url = f"{endpoint.url.shown}/v1/messages"
    rows: list[Row] = []
    async with aiohttp.ClientSession(headers=headers) as client:
        for damage in DAMAGES:
            endings = await asyncio.gather(*(_finishes(client, url, damage, seed) for seed in range(count)))
            rows.append({"damage": damage, "sessions": count - endings.count(None), "finished": endings.count(True)})
    return rows
