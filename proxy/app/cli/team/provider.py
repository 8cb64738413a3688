"""The team's clock, and a provider that can be told to fail."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

from proxy.simulator.cache import PromptCache
from proxy.simulator.messages import event
from proxy.simulator.server import Simulator

Fault = Callable[[web.Request], Awaitable[web.StreamResponse]]


@dataclass
class Clock:
    """The time as the proxy and the providers' caches see it, so that weeks can pass in seconds."""

    now: float
    is_live: bool = False  # once the team has caught up with the present

    def __call__(self) -> float:
        return time.time() if self.is_live else self.now


class Provider(Simulator):
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self.faults: list[Fault] = []  # each answers one request in the simulator's place
        self._clock = clock
        self.lose_cache()

    def lose_cache(self) -> None:
        self.cache = PromptCache(self._clock)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if not self.faults:
            return await super()._handle(request)
        await request.read()
        return await self.faults.pop(0)(request)


def refuses(status: int, kind: str, message: str, retry_after: int = 0) -> Fault:
    async def answer(request: web.Request) -> web.StreamResponse:
        envelope = {"type": "error", "error": {"type": kind, "message": message}}
        return web.json_response(envelope, status=status, headers={"retry-after": str(retry_after)})

    return answer


async def sends_an_error_event(request: web.Request) -> web.StreamResponse:
    body = event("error", error={"type": "overloaded_error", "message": "Overloaded"})
    return web.Response(body=body, content_type="text/event-stream")


async def sends_nothing(request: web.Request) -> web.StreamResponse:
    return web.Response(content_type="text/event-stream")


async def falls_silent(request: web.Request) -> web.StreamResponse:
    """Say nothing until the proxy gives up, which cancels this handler."""
    return await asyncio.Future[web.StreamResponse]()
