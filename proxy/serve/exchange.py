"""What every request has in common: admission, timeouts, and the one step that records its outcome."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable

from aiohttp import web

from proxy.messages.errors import ApiError, Limited
from proxy.messages.wire.headers import Caller
from proxy.money.units import new_id
from proxy.net.downstream import ClientConnection
from proxy.net.reply import Reply
from proxy.observe.record import Record
from proxy.routing.providers.base import Provider
from proxy.routing.table import UNLIMITED
from proxy.serve.admit.address import client_address
from proxy.serve.admit.capacity import Lease
from proxy.serve.admit.keys import CREDENTIAL_REPLACED, Identity, check_key, identify, judge_tokens
from proxy.serve.context import Context
from proxy.serve.relay.client import ClientStream, State
from proxy.serve.runtime import TICK_SECONDS, Runtime

_OWN_OUTCOMES = {500: "fault", 502: "unreachable", 504: "timeout", 529: "overloaded"}

_LONGEST_REST_SECONDS = 1.9
_LONG_TURN_SECONDS = 20.0  # from then on, a running turn keeps its outline from expiring

Handler = Callable[["Exchange"], Awaitable[None]]
"""Answers through `client`, or raises `ApiError`."""


class Exchange(Context):
    """A client's request: a context, with the connection, the body and the reply."""

    __slots__ = (
        "_interruption", "_stream", "_task", "body_room", "client", "connection", "due_at", "identity", "outline_key",
        "reply", "request", "runtime",
    )  # fmt: skip

    def __init__(self, runtime: Runtime, request: web.BaseRequest, path: str) -> None:
        table, connection = runtime.table, ClientConnection.of(request)
        self.runtime, self.request, self.connection = runtime, request, connection
        who: Identity | None = connection.remembered
        if who is None or who.table is not table or not who.caller.stands_for(request.raw_headers):
            who = self._identify()
        self.identity, now = who, runtime.clock()
        record = Record(
            new_id(now),
            path,
            time.monotonic(),
            now,
            request.method,
            who.owner,
            who.session,
            who.agent,
            who.address,
            who.user_agent,
            who.traceparent,
            who.tracestate,
        )
        Context.__init__(self, runtime, who.caller, who.scope or UNLIMITED, record)
        self.reply = Reply(request, connection, may_keep=not runtime.is_leaving)
        self.client = ClientStream(self.reply, table.largest_answer, record.id)
        self.outline_key: Hashable = None  # under which the body's outline is cached
        self.body_room = Lease(runtime.in_flight, who.owner)
        self._stream = Lease(runtime.streams, who.owner)
        self._interruption: ApiError | None = None
        self.due_at = 0.0  # when it next needs the worker's clock

    async def run(self, serve: Handler, *, is_traffic: bool = True) -> None:
        """Only traffic needs a client key and is recorded: polling the request log must not fill it."""
        self._task = asyncio.current_task()
        self.connection.begin(self.request.content)
        self.runtime.open.add(self)
        try:
            try:
                if is_traffic:
                    if self.identity.tokens is not None:
                        await self._sign_in()
                    self._admit()
                    if self.ticket is not None and self.ticket.is_rated:
                        await self.ticket.enter()
                await serve(self)
            except (Exception, asyncio.CancelledError) as error:
                if not self._answer_with(error):
                    raise
            if self.connection.is_behind:
                self.body_room.resize(0)
                self.hold_answer(self.client.unsent)
                await self.connection.catch_up()
        except asyncio.CancelledError:
            if not self._is_own_interruption():
                raise
            self.reply.abort()
        finally:
            self._finish(is_traffic)

    def is_on_own_credential(self, provider: Provider) -> bool:
        """The caller's credential goes to the default provider alone, and never in place of a cloud's."""
        if self.scope is UNLIMITED:
            return provider.uses_caller_credential
        return provider.is_default and self.scope.key.own_credential and provider.takes_own_credentials

    async def admit_again(self) -> None:
        """An upload can take minutes, in which its key may have been revoked, narrowed or have expired."""
        await self.runtime.catch_up()
        if self.table is not self.runtime.table:
            who = self.identity = self._identify()
            self.table, self.caller, self.scope = who.table, who.caller, who.scope or UNLIMITED
        if self.table.needs_key:
            if self.identity.tokens is not None:
                await self._sign_in()
            check_key(self.identity)

    async def admit_as_reader(self) -> None:
        """Raise unless the caller has a client key or token that is good now. It is counted against no limit."""
        await self._sign_in()
        check_key(self.identity, is_traffic=False)

    async def _sign_in(self) -> None:
        who = self.identity
        if who.tokens is not None:
            await judge_tokens(who, who.tokens, self.runtime.limits.issuers)
            self.scope = who.scope or UNLIMITED
            if not self._stream.size:  # it is not admitted yet, so it holds nothing under its former owner
                self.record.owner, runtime = who.owner, self.runtime
                self.body_room, self._stream = Lease(runtime.in_flight, who.owner), Lease(runtime.streams, who.owner)

    def _identify(self) -> Identity:
        earlier: Identity | None = self.connection.remembered
        table, headers, address = self.runtime.table, self.request.raw_headers, self.connection.address
        if table.trusted_proxies:
            address = client_address(address, headers, table.trusted_proxies)
        who = self.connection.remembered = identify(table, Caller(headers), address, self.runtime.limits.dropped)
        who.small_outline = earlier.small_outline if earlier else None
        return who

    def interrupt(self, error: ApiError) -> None:
        if self._task is not None and self._interruption is None:
            self._interruption = error
            self._task.cancel()

    def tick(self, now: float) -> None:
        settings = self.table.server
        if self.connection.is_uploading and self.connection.quiet_seconds(now) > settings.client_timeout_seconds:
            self.interrupt(ApiError(408, "The request body stopped arriving."))
        if self.outline_key is not None and now - self.record.started > _LONG_TURN_SECONDS:
            self.runtime.outlines.touch(self.outline_key, now)
        for timed in self.timed:
            timed.tick(now)
        # A stream that is flowing is far from every timeout. Passing it over saves a fleet about 1% of its CPU.
        rest = min(settings.ping_seconds / 8, settings.upstream_timeout_seconds / 8, _LONGEST_REST_SECONDS)
        if self.reply.wrote and not self.connection.is_behind:
            self.due_at = now + rest
        self.client.ping_if_silent(now, settings.ping_seconds - TICK_SECONDS - rest)

    def _answer_with(self, error: BaseException) -> bool:
        """Tell the client what stopped its request. False if that was its own leaving."""
        if isinstance(error, asyncio.CancelledError):
            if (interruption := self._interruption) is None or not self._is_own_interruption():
                return False
            self._refuse(interruption)
        elif isinstance(error, ApiError):
            self._refuse(error)
        elif isinstance(error, ConnectionError):
            self.reply.abort()
        else:
            self.runtime.recorder.fault("other", error)
            self._refuse(ApiError(500, "Seamline failed while serving this request. Its log says where."))
        return True

    def _admit(self) -> None:
        runtime, record, caller = self.runtime, self.record, self.caller
        scope = self.scope
        if self.table.needs_key:
            who = self.identity
            named = who.scope or who.lapsed or UNLIMITED
            record.key, record.key_label, record.team = named.name, named.label, named.key.team or ""
            check_key(who)
            if caller.credentials and not scope.key.own_credential:
                record.reasons.append(CREDENTIAL_REPLACED)
        if runtime.is_draining:
            raise ApiError(529, "This Seamline instance is shutting down. Try again.")
        if not self._stream.resize(1):
            raise ApiError(529, "Seamline has too many requests open. Try again shortly.")
        if scope is not UNLIMITED:
            self.ticket = runtime.limits.admit(scope)

    def _is_own_interruption(self) -> bool:
        """If not, the client has left."""
        error, self._interruption = self._interruption, None
        return error is not None and self._task is not None and not self._task.uncancel()

    def _refuse(self, error: ApiError) -> None:
        if isinstance(error, Limited):
            self.record.count("limited", self.scope.label, error.limit)
        if self.client.state is not State.ENDED:
            self.reply.keep_alive &= self.request.content.is_eof() and not self.runtime.is_leaving
            self.client.refuse(error)
            self.record.outcome, self.record.error = _OWN_OUTCOMES.get(error.status, "rejected"), error.message

    def _finish(self, is_traffic: bool) -> None:
        self._task = self.client.on_commit = None  # or a cycle would keep the body until a collection
        self.runtime.open.discard(self)
        self.connection.end()
        for lease in self.body_room, self._stream, self._answer_room:
            if lease is not None and lease.size:
                lease.resize(0)
        if is_traffic:
            self.record.status = self.reply.status
            self.runtime.settle(self)
