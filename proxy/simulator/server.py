"""The simulator's HTTP side."""

import asyncio
import contextlib
import json
import re
import secrets
import signal
import socket
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from aiohttp import web

from proxy.simulator import clouds, messages, openai
from proxy.simulator.cache import PromptCache
from proxy.simulator.models import LISTED
from proxy.simulator.script import Reply
from proxy.simulator.transcript import Json, RefusalError

_LARGEST_BODY = 128 * 1024 * 1024
_EVENTS_BEFORE_A_FAULT = 4
# These keys stand for accounts that can no longer be served.
_CLOSED_ACCOUNTS = {
    "no_credit": (
        "Your credit balance is too low to access the Anthropic API. Please go to Plans & Billing to upgrade or "
        "purchase credits.",
        400,
    ),
    "capped": ("You have reached your specified API usage limits. You will regain access next month.", 400),
    "expired": (clouds.EXPIRED, 401),
}


class Received(NamedTuple):
    path: str
    body: bytes
    betas: list[str]
    refusal: str | None


class Simulator:
    def __init__(
        self, *, pace: float = 0.0, is_gateway: bool = False, remembers: int = 0, cache: PromptCache | None = None
    ) -> None:
        """`received` keeps the last `remembers` requests, for tests."""
        self.pace, self.is_gateway = pace, is_gateway
        self.received: deque[Received] = deque(maxlen=remembers)
        self.cache = PromptCache() if cache is None else cache

    @contextlib.asynccontextmanager
    async def serving(self, sock: socket.socket) -> AsyncIterator[str]:
        """Gives its URL. Leaving drops every connection, as a crash would."""
        app = web.Application(client_max_size=_LARGEST_BODY)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        site = web.SockSite(runner, sock, backlog=4096)
        await site.start()
        try:
            yield site.name.rstrip("/")
        finally:
            await runner.cleanup()

    async def serve_until_signal(self, sock: socket.socket) -> None:
        stop = asyncio.Event()
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with self.serving(sock):
            await stop.wait()

    async def _list_models(self, request: web.Request) -> web.Response:
        data = [{"type": "model", "id": n, "display_name": n, "created_at": "1970-01-01T00:00:00Z"} for n in LISTED]
        return web.json_response({"data": data, "has_more": False, "first_id": LISTED[0], "last_id": LISTED[-1]})

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        raw = await request.read()
        betas = ",".join(request.headers.getall("anthropic-beta", ())).replace(",", " ").split()
        headers = {"request-id": f"req_{secrets.token_hex(12)}"}
        dialect = clouds.dialect_of(request.rel_url.raw_path)
        try:
            body, betas = dialect.unwrap(_parse(raw) if request.method == "POST" else {}, betas)
            whole, events, reply = self._answer(f"{request.method} {dialect.path}", _account(request), body, betas)
        except RefusalError as refusal:
            self.received.append(Received(request.path, raw, betas, str(refusal)))
            status, envelope, more = dialect.refuse(refusal, headers["request-id"])
            return web.json_response(envelope, status=status, headers=headers | more)
        self.received.append(Received(request.path, raw, betas, None))
        if events is None or not body.get("stream"):
            return web.json_response(dialect.whole(whole), headers=headers)
        response = web.StreamResponse(headers={**headers, "content-type": dialect.stream_type})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            await self._stream(request, response, events, reply, dialect)
        return response

    def _answer(
        self, route: str, account: str, body: Json, betas: list[str]
    ) -> tuple[Json, Iterator[bytes] | None, Reply]:
        if account in _CLOSED_ACCOUNTS:
            raise RefusalError(*_CLOSED_ACCOUNTS[account])
        try:
            if route == "POST /v1/messages":
                transcript, chain = messages.judge(body, betas, account, is_gateway=self.is_gateway)
                message, reply = messages.answer(transcript, chain, self.cache, account)
                return message, messages.events(message, reply.modifiers), reply
            if route == "POST /v1/messages/count_tokens":
                transcript, _ = messages.judge(body, betas, account, is_gateway=self.is_gateway, generates=False)
                return {"input_tokens": sum(PromptCache().charge(transcript, account).values())}, None, Reply()
            if route == "POST /v1/chat/completions":
                return openai.chat(body, account, self.cache)
            if route == "POST /v1/responses":
                return openai.responses(body, account)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise RefusalError(f"Invalid request: {error!r}") from None
        raise RefusalError("Not found", 404)

    async def _stream(
        self,
        request: web.Request,
        response: web.StreamResponse,
        events: Iterator[bytes],
        reply: Reply,
        dialect: clouds.Dialect,
    ) -> None:
        if "throttle" in reply.modifiers:
            throttled = {"type": "rate_limit_error", "message": "Too many requests, please wait before trying again."}
            events = iter([messages.event("error", error=throttled)])
        for number, event in enumerate(map(dialect.frame, events)):
            if number == _EVENTS_BEFORE_A_FAULT and "garble" in reply.modifiers:
                event = event[:-8] + b"\n\n"
            if number == _EVENTS_BEFORE_A_FAULT and "error" in reply.modifiers:
                overloaded = messages.event("error", error={"type": "overloaded_error", "message": "Overloaded"})
                await response.write(dialect.frame(overloaded))
                return
            if number == _EVENTS_BEFORE_A_FAULT and "cut" in reply.modifiers and request.transport:
                await response.write(event[: len(event) // 2])
                request.transport.close()
                return
            await response.write(event)
            if self.pace:
                await asyncio.sleep(self.pace)


def _account(request: web.Request) -> str:
    authorization = request.headers.get("authorization", "")
    signer = re.search(r"Credential=(\w+)/", authorization)
    return request.headers.get("x-api-key") or (signer[1] if signer else authorization.removeprefix("Bearer "))


def _parse(raw: bytes) -> Json:
    try:
        body = json.loads(raw.decode())
        json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise RefusalError("The request body is not valid JSON: no low surrogate in string") from None
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"The request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RefusalError("The request body must be a JSON object")
    return body
