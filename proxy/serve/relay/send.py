"""The one way in which a request goes upstream."""

import time
from collections.abc import AsyncIterator

from proxy.messages.errors import ApiError, read_error
from proxy.messages.wire.headers import Headers
from proxy.messages.wire.splice import Buffer
from proxy.net.upstream import Bypass, Connection, UpstreamError
from proxy.observe.record import Attempt, milliseconds
from proxy.routing.providers.base import CredentialError, Outbound, Provider
from proxy.serve.exchange import Exchange
from proxy.serve.relay.client import ClientStream
from proxy.serve.relay.results import Failure, Refused, Result

_OUTCOMES = {"timeout": "timeout", "cut": "cut"}
_COUNTED_EVERY = 256 * 1024  # bytes of an answer


class Receiver:
    """Takes one upstream response, inside the connection's own callbacks. Subclasses say what becomes of it."""

    def __init__(self, exchange: Exchange, provider: Provider, client: ClientStream) -> None:
        self.exchange, self.provider, self.client = exchange, provider, client
        self.connection: Connection | None = None
        self.status = 0
        self.request_id = ""
        self._uncounted = 0
        self._is_counted = False
        self._moved = 0.0

    @property
    def held(self) -> int:
        """Bytes of the answer that are in memory here."""
        raise NotImplementedError

    def receive_head(self, headers: Headers, named: dict[bytes, bytes]) -> None:
        raise NotImplementedError

    def receive(self, data: bytes, is_last: bool) -> Bypass | None:
        raise NotImplementedError

    def result(self, problem: UpstreamError | None) -> Result:
        """Once the response is over, whole or with that problem."""
        raise NotImplementedError

    def on_connection(self, connection: Connection) -> None:
        self.connection, self._moved = connection, 0.0
        self.exchange.connection.follow(connection)

    def on_head(self, status: int, headers: Headers, named: dict[bytes, bytes]) -> None:
        request_id = named.get(b"request-id") or named.get(b"x-request-id") or named.get(b"x-amzn-requestid") or b""
        self.status, self.request_id = status, request_id[:100].decode("latin-1")
        self.receive_head(headers, named)

    def on_data(self, data: bytes, is_last: bool) -> Bypass | None:
        bypass = self.receive(data, is_last)
        self._uncounted += len(data)
        if self._uncounted > _COUNTED_EVERY:
            self._uncounted, self._is_counted = 0, True
            if not self.exchange.hold_answer(held := self.held) and held > _COUNTED_EVERY:
                raise ApiError(529, "Seamline holds too many answers that have not been read. Try again shortly.")
        return bypass

    def tick(self, now: float) -> None:
        connection, patience = self.connection, self.exchange.table.server.upstream_timeout_seconds
        if connection is None:
            return
        if self._is_counted:
            self.exchange.hold_answer(self.held)
        if connection.has_moved() or not self._moved:
            self._moved = now
        elif now - self._moved > patience:
            connection.abort(UpstreamError("timeout", f"sent nothing for {patience:g} s"))


async def send(
    receiver: Receiver,
    request: Outbound,
    purpose: str = "request",
    model: str = "",
    *,
    on_own_credential: bool,
    upload: AsyncIterator[Buffer] | None = None,
) -> Result:
    """Takes the body out of `request`, and lets go of it as soon as the response begins."""
    exchange, provider = receiver.exchange, receiver.provider
    record, started = exchange.record, time.monotonic()
    attempt = Attempt(provider.name, model[:100], purpose, at_ms=milliseconds(started - record.started))
    record.attempts.append(attempt)
    exchange.timed.append(receiver)
    try:
        try:
            credential = await provider.authorize(request, exchange.caller if on_own_credential else None)
            pieces, request.body = [provider.head(request, exchange.caller, credential), *request.body], []
            timeout, head_only = exchange.table.server.connect_timeout_seconds, request.method == "HEAD"
            await exchange.runtime.pool.fetch(provider.url.origin, pieces, receiver, timeout, upload, head_only)
        except CredentialError as error:
            result = receiver.result(UpstreamError("auth", str(error)))
        except UpstreamError as error:
            result = receiver.result(error)
        else:
            result = receiver.result(None)
        if receiver.status == 401 and not on_own_credential:
            provider.doubt_credential()
        attempt.failure = result.cause if isinstance(result, Failure) else ""
        return result
    finally:
        exchange.timed.remove(receiver)
        exchange.connection.follow(None)
        attempt.status, attempt.request_id = receiver.status, receiver.request_id
        attempt.ms = milliseconds(time.monotonic() - started)


def conclude(exchange: Exchange, result: Result) -> None:
    """End the client's response with the result that counts, and record what it was."""
    client, record = exchange.client, exchange.record
    if isinstance(result, Failure):
        record.provider = result.provider
        if isinstance(result, Refused):
            record.outcome, record.upstream_error = "ok" if result.status < 400 else "upstream-error", result.body
            for credential in exchange.caller.credentials:
                if len(credential) >= 6:  # a shorter one could be an ordinary word
                    record.upstream_error = record.upstream_error.replace(credential, b"***")
        else:
            record.outcome, record.error = _OUTCOMES.get(result.cause, "unreachable"), read_error(result.body).message
        client.reasons = client.reasons if result.reasons is None else result.reasons
        client.fail(result.status, result.headers, result.body, result.event)
    else:
        record.outcome = "ok"
        client.end()
    if record.first_byte is None:
        record.first_byte = time.monotonic() - record.started
