"""One Messages request, from its body to the end of the one message that answers it."""

import asyncio
import time

from aiohttp import web

from proxy.config.schema import MB
from proxy.errors import ApiError, read_error
from proxy.outline.cache import SMALLEST_BODY
from proxy.outline.model import Outline
from proxy.outline.read import MisfitError, read_request
from proxy.policy.advisor import OUTSIDE_SCOPE
from proxy.policy.plan import Ask, Plan
from proxy.routing.table import Route, RoutingTable
from proxy.server.budget import Lease
from proxy.server.continuation import Continuation
from proxy.server.dispatch import COUNT_TOKENS, Dispatch
from proxy.server.exchange import Exchange
from proxy.server.leg import Answer
from proxy.server.misfit import forward_misfit
from proxy.server.output import Output
from proxy.server.reply import Reply
from proxy.server.runtime import TICK_SECONDS, Runtime
from proxy.stream.message import PING, assemble
from proxy.wire.splice import encode
from proxy.wire.sse import frame

# A body this large is read in a thread, which gives the loop its turn between messages.
_LARGE_BODY = 2 * MB
_FAILURE_OUTCOMES = {"connect": "unreachable", "timeout": "timeout", "cut": "cut"}


class Turn(Exchange):
    def __init__(
        self, runtime: Runtime, table: RoutingTable, request: web.BaseRequest, reply: Reply, path: str
    ) -> None:
        super().__init__(runtime, table, request, reply, path)
        self._output = Output(reply, table.largest_body)
        self._kept = Lease(runtime.kept)
        self._dispatch: Dispatch | None = None
        self._body_size = 0
        self._wants_pause = False
        self._last_write = self.record.started

    async def serve(self) -> None:
        opening = await self._open()
        if not isinstance(opening, tuple):
            self._finish(opening)
            return
        dispatch, route = opening
        try:
            answer = await dispatch.first_leg(route)
        except ApiError as error:
            if error.code == OUTSIDE_SCOPE:
                self.record.reasons.append(OUTSIDE_SCOPE)
                self.record.count("advisor_decisions", OUTSIDE_SCOPE)
            raise
        if answer is None and dispatch.joiner.is_held:
            answer = await Continuation(self, dispatch).run()
        if (
            answer is None
            and self._wants_pause
            and dispatch.joiner.stop_reason == "pause_turn"
            and not dispatch.joiner.may_pause
        ):
            self.record.count("pauses", "relayed-budget")
        self._finish(answer)

    async def _open(self) -> tuple[Dispatch, Route] | Answer | None:
        """Its own frame, so that `serve` holds no reference to the body while it streams."""
        body = await self.read_body()
        self._body_size = len(body)
        query = self.request.raw_path.partition("?")[2]
        path = f"{self.record.path}?{query}" if query else self.record.path
        try:
            is_small = len(body) < SMALLEST_BODY
            outline, lone_surrogates = self._small_outline(body) if is_small else await self._outline(body)
        except MisfitError as misfit:
            return await forward_misfit(self, body, path, misfit, self._output)
        self.record.model = outline.envelope.model
        route = self.table.resolve(outline.envelope.model)
        self.record.lane = route.lane
        ask = Ask(
            body,
            outline,
            lone_surrogates,
            self.caller.betas,
            self.scope,
            route.lane,
            self.record.path == COUNT_TOKENS,
            query and f"?{query}",
        )
        ask.may_inject = (
            self.scope.key.tool_search and self.caller.named.get(b"seamline-tool-search", b"").lower() != b"off"
        )
        ask.user_agent = self.caller.named.get(b"user-agent", b"")
        self._dispatch = Dispatch(self, ask, self._output, path, may_pause=self._may_pause, on_commit=self._on_commit)
        return self._dispatch, route

    def _small_outline(self, body: bytes) -> tuple[Outline, int]:
        """Saves a small request up to a tenth of its CPU, when it repeats much of the one before."""
        client = self.reply.protocol
        client.small_outline, lone_surrogates = read_request(body, client.small_outline)
        return client.small_outline, lone_surrogates

    async def _outline(self, body: bytes) -> tuple[Outline, int]:
        cache, caller = self.runtime.outlines, self.caller
        key = cache.key((hash(tuple(caller.credentials)), hash(caller.session), hash(caller.agent)), body)
        if len(body) < _LARGE_BODY:
            outline, lone_surrogates = read_request(body, cache.get(key))
        else:
            outline, lone_surrogates = await asyncio.to_thread(read_request, body, cache.get(key))
        cache.put(key, outline, self.body_read_at)
        return outline, lone_surrogates

    def _may_pause(self, plan: Plan) -> bool:
        """Whether a paused turn would be continued here. That takes room for its body in the budget."""
        mode = self.table.server.pause_turn
        is_wanted = mode == "continue" or (
            mode == "auto" and bool(self.caller.session or plan.watch.has_advisor or plan.injected)
        )
        is_possible = plan.request.kind != "translated" and not plan.draft.envelope.has_thread
        self._wants_pause = is_wanted and is_possible and self.record.path != COUNT_TOKENS
        return self._wants_pause and self._kept.resize(max(self._body_size, self._kept.size))

    def _on_commit(self) -> None:
        dispatch = self._dispatch
        assert dispatch is not None
        self.record.first_byte = time.monotonic() - self.record.started
        if not dispatch.joiner.may_pause and not dispatch.plan.watch.intercepts:
            self._kept.release()
            dispatch.release_request()
        elif not self._kept.resize(self._body_size):
            return  # the proxy's Advisor cannot do without the body, so it goes on counting as in flight
        self.in_flight.release()

    def tick(self, now: float) -> None:
        super().tick(now)
        output, dispatch = self._output, self._dispatch
        if not output.streams:
            return
        if dispatch is not None and dispatch.joiner.is_ended and not dispatch.joiner.is_held:
            if self.connection is not None and not self.reply.wrote and not self.connection.is_paused:
                self.connection.abort()  # the message is whole, and the upstream will not end its response
        elif not self.reply.wrote and now - self._last_write > self.table.server.ping_seconds - TICK_SECONDS:
            output.write(PING)
        if self.reply.wrote or self.reply.protocol.writing_paused:
            self.reply.wrote, self._last_write = False, now
        if (
            dispatch is not None
            and output.kept is not None
            and not self._kept.resize(self._body_size + len(output.kept))
        ):
            self._stop_keeping(dispatch)

    def _stop_keeping(self, dispatch: Dispatch) -> None:
        joiner = dispatch.joiner
        if not (dispatch.plan.watch.intercepts or joiner.is_held) and dispatch.leg and dispatch.leg.is_committed:
            joiner.may_pause = False
            self._output.kept = None
            if self.connection is not None:
                self.connection.copy = None
            self._kept.release()
            dispatch.release_request()

    def _finish(self, answer: Answer | None) -> None:
        output, reply, record, dispatch = self._output, self.reply, self.record, self._dispatch
        if answer is None or (answer.status < 400 and not answer.failure and not output.is_open):
            record.outcome = "ok"
        else:
            record.outcome = _FAILURE_OUTCOMES.get(answer.failure, "upstream-error")
            record.error = "" if answer.is_upstreams_own else read_error(answer.body).message
        if output.streams:
            if answer is not None:
                reply.add(answer.event or _error_event(answer))
            reply.end()
            return
        if answer is not None:
            reply.send(answer.status, answer.body, answer.headers + (dispatch.reasons_header() if dispatch else []))
        elif output.original is not None and not (dispatch and dispatch.joiner.blocks.is_changed):
            reply.send(200, output.original, output.headers)
        else:
            reply.send(200, encode(assemble(bytes(output.kept or b""))), output.headers)
        record.first_byte = time.monotonic() - record.started

    def fail(self, error: ApiError) -> None:
        if self._output.streams:
            self.reply.keep_alive &= not self.runtime.is_draining
            self.reply.add(frame("error", error.body))
            self.reply.end()
        else:
            super().fail(error)

    def release(self) -> None:
        super().release()
        self._kept.release()
        dispatch, self._dispatch = self._dispatch, None
        if dispatch is not None:
            if self._output.is_open:
                self.record.spends = dispatch.joiner.spends
                for outcome in dispatch.joiner.blocks.outcomes:
                    self.record.count("advisor_exchanges", outcome)
            dispatch.close()


def _error_event(answer: Answer) -> bytes:
    return frame(
        "error", ApiError(answer.status if answer.status >= 400 else 502, read_error(answer.body).message).body
    )
