"""One conversation, which sends its whole history through the proxy on every turn, as a coding agent does."""

import json
import random
import uuid
from dataclasses import dataclass
from typing import Any

import aiohttp

from proxy.app.cli.team.provider import Clock, Provider
from proxy.messages.outline.advisor_shape import BETA
from proxy.serve.renewal import Renewer

Json = dict[str, Any]
MARKER = {"cache_control": {"type": "ephemeral"}}


@dataclass
class World:
    client: aiohttp.ClientSession
    clock: Clock
    provider: Provider  # the default one, and the first target of every combo that can reach it
    secret: str  # each client key is this secret followed by the key's name
    dice: random.Random
    renewer: Renewer


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def filler(tokens: int) -> str:
    return "src " * tokens


def tool(name: str) -> Json:
    return {"name": name, "description": filler(200), "input_schema": {"type": "object"}}


class Agent:
    def __init__(self, world: World, key: str, model: str, session: str = "", agent: str = "") -> None:
        self.world, self.key = world, key
        self.session = session or str(uuid.UUID(int=world.dice.getrandbits(128), version=4))
        self.headers = {
            "x-api-key": f"{world.secret}-{key}",
            "x-claude-code-session-id": self.session,
            "anthropic-version": "2023-06-01",
            "anthropic-beta": BETA,
            "user-agent": "simulated-agent",
        } | ({"x-claude-code-agent-id": agent} if agent else {})
        self.messages: list[Json] = []
        self.request: Json = {
            "model": model,
            "max_tokens": 4096,
            "system": [text(f"Work for {key} in {self.session}. {filler(6_000 if agent else 16_000)}") | MARKER],
            "tools": [tool(name) for name in ("Bash", "Read", "Edit", "Grep")],
        }

    def subagent(self, model: str) -> "Agent":
        return Agent(self.world, self.key, model, self.session, f"a{self.world.dice.getrandbits(64):016x}")

    async def work(self, turns: int) -> None:
        for _ in range(turns):
            await self.turn()

    async def turn(self, steps: str = "", *, is_marked: bool = True, **settings: Any) -> int:
        """Send a turn and return its status. `steps` direct the simulator, and `settings` hold for this turn alone."""
        dice = self.world.dice
        self.world.clock.now += dice.uniform(10, 50)
        words = f"{filler(dice.choice((300, 600, 1200, 3500)))} [sim: words={dice.randint(100, 900)} {steps}]"
        prompt = {"role": "user", "content": [text(words)]}
        sent = prompt | {"content": [text(words) | MARKER]} if is_marked else prompt
        request = self.request | {"messages": [*self.messages, sent]} | settings
        async with self.world.client.post("/v1/messages", json=request, headers=self.headers) as response:
            body = await response.read()
        if response.status == 200 and not request.get("stream"):
            self.messages += [prompt, {"role": "assistant", "content": json.loads(body)["content"]}]
        return response.status

    def replay(self, *messages: list[Json]) -> None:
        """Add a prompt to the history, and then these contents, from the assistant and the user in turn."""
        for number, content in enumerate([[text("Go on.")], *messages]):
            self.messages.append({"role": "assistant" if number % 2 else "user", "content": content})
