"""What every proxied request has in common: admission, its body, timeouts, and the recording of its outcome."""

import asyncio
import io
import time
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from proxy.config.schema import MB
from proxy.errors import ApiError
from proxy.observe.record import Record
from proxy.providers.base import Outbound, Provider
from proxy.routing.table import UNLIMITED, RoutingTable
from proxy.server.budget import Lease
from proxy.server.reply import Reply
from proxy.server.runtime import Runtime
from proxy.upstream.connection import Connection, UpstreamError
from proxy.wire.headers import Caller
from proxy.wire.inflate import ENCODINGS, Inflater

_OWN_OUTCOMES = {500: "fault", 502: "unreachable", 504: "timeout", 529: "overloaded"}
# Growing a buffer to this size may copy it, which took a 4 MB transcript's peak from 2.7 times its size to 3.5.
_PRESIZED = 4 * MB


class Exchange:
    """Subclasses supply `serve`. It raises `ApiError` to refuse."""

    def __init__(
        self, runtime: Runtime, table: RoutingTable, request: web.BaseRequest, reply: Reply, path: str
    ) -> None:
        self.runtime, self.table, self.request, self.reply = runtime, table, request, reply
        self.record = Record("", path, time.monotonic(), time.time())
        self.caller = Caller(request.raw_headers)
        self.scope = UNLIMITED
        self.in_flight = Lease(runtime.in_flight)
        self.connection: Connection | None = None
        self.body_read_at = 0.0
        self.is_uploading = False
        self._uploaded = 0
        self._client_moved = self._upstream_moved = self.record.started
        self._interruption: ApiError | None = None

    async def serve(self) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """Let go of whatever `serve` holds."""
        self.in_flight.release()

    def fail(self, error: ApiError) -> None:
        """Tell the client, as well as the state of the response allows."""
        if self.reply.status:
            self.reply.abort()
        else:
            self.reply.keep_alive &= self.request.content.is_eof() and not self.runtime.is_draining
            self.reply.refuse(error)

    async def run(self) -> None:
        runtime, record = self.runtime, self.record
        self._task = asyncio.current_task()
        error = None
        try:
            self.admit()
            await self.serve()
        except ApiError as refusal:
            error = refusal
        except asyncio.CancelledError:
            error = self._interruption
            if error is None or self._task is None or self._task.uncancel():
                raise
        except ConnectionError:
            self.reply.abort()
        except Exception as fault:
            runtime.recorder.fault("other", fault)
            error = ApiError(500, "Seamline failed while serving this request. Its log says where.")
        finally:
            if error is not None and not self.reply.is_ended:
                self.fail(error)
                record.outcome, record.error = _OWN_OUTCOMES.get(error.status, "rejected"), error.message
            # An exception refers to this frame and so to itself, which would keep the body until a collection.
            error = self._task = self._interruption = None
            runtime.open.discard(self)
            self.use_connection(None)
            self.release()
            record.status = self.reply.status
            self.finish_record()

    def finish_record(self) -> None:
        self.runtime.recorder.finish(self.record)

    def admit(self) -> None:
        self.scope = self.table.authenticate(self.caller.credentials)
        self.record.key = self.scope.name
        if self.runtime.is_draining:
            raise ApiError(529, "This Seamline instance is shutting down. Try again.")
        if len(self.runtime.open) >= self.table.server.max_streams:
            raise ApiError(529, "Seamline has too many requests open. Try again shortly.")
        self.runtime.open.add(self)

    def interrupt(self, error: ApiError) -> None:
        if self._task is not None and self._interruption is None:
            self._interruption = error
            self._task.cancel()

    def use_connection(self, connection: Connection | None) -> None:
        self.connection = connection
        self._upstream_moved = 0.0
        self.reply.follow(connection)

    def tick(self, now: float) -> None:
        settings, connection = self.table.server, self.connection
        if self.reply.protocol.writing_paused:
            if now - self._client_moved > settings.client_timeout_seconds:
                self.reply.abort()
        elif self.is_uploading and self._uploaded == self.request.content.total_bytes:
            if now - self._client_moved > settings.client_timeout_seconds:
                self.interrupt(ApiError(408, "The request body stopped arriving."))
        else:
            self._client_moved = now
            self._uploaded = self.request.content.total_bytes if self.is_uploading else 0
        if connection is None:
            return
        if connection.heard or connection.relayed or connection.is_paused or not self._upstream_moved:
            self.reply.wrote |= connection.relayed
            connection.heard = connection.relayed = False
            self._upstream_moved = now
        elif now - self._upstream_moved > settings.upstream_timeout_seconds:
            connection.abort(UpstreamError("timeout", f"sent nothing for {settings.upstream_timeout_seconds:g} s"))

    async def head(self, provider: Provider, request: Outbound) -> bytes:
        own = self.caller if provider.uses_caller_credential else None
        return provider.head(request, self.caller, await provider.authorize(request, own))

    def invite_body(self) -> None:
        if b"expect" in self.caller.named and self.reply.is_chunked and (transport := self.reply.transport):
            transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def read_chunk(self) -> bytes:
        """The next piece of the body as it arrived, which may be empty."""
        self.is_uploading = True
        try:
            return (await self.request.content.readchunk())[0]
        except (web.RequestPayloadError, HttpProcessingError):
            raise ApiError(400, "The request body's HTTP framing is broken.") from None
        finally:
            self.is_uploading = False

    async def read_body(self) -> bytes:
        content = self.request.content
        self._check_size((self.request.content_length or 0), reserve=False)
        encoding = self.caller.named.get(b"content-encoding", b"identity").strip().lower()
        if encoding != b"identity" and encoding not in ENCODINGS:
            raise ApiError(
                415, f"Content-Encoding {encoding[:20].decode('latin-1')} is not supported. Use gzip, or none."
            )
        inflater = None if encoding == b"identity" else Inflater()
        self.invite_body()
        is_presized = inflater is None and (self.request.content_length or 0) > MB
        # Unlike a join, this never holds the body twice: `getvalue` gives up its own buffer.
        body = io.BytesIO(bytes(min((self.request.content_length or 0), _PRESIZED)) if is_presized else b"")
        try:
            while not content.at_eof():
                chunk = await self.read_chunk()
                for piece in inflater.feed(chunk) if inflater else (chunk,):
                    self._check_size(self.in_flight.size + len(piece), reserve=True)
                    body.write(piece)
                    if inflater:
                        await asyncio.sleep(0)  # one read can expand a thousandfold
            if inflater and not inflater.is_complete:
                raise zlib.error
            self.body_read_at = time.monotonic()
            return body.getvalue()
        except zlib.error:
            raise ApiError(400, f"The request body is not valid {encoding.decode()}.") from None
        finally:
            body.close()

    def _check_size(self, size: int, *, reserve: bool) -> None:
        if size > self.table.largest_body:
            raise ApiError(413, f"The request body is over the limit of {self.table.largest_body // MB} MB.")
        if not (self.in_flight.resize(size) if reserve else self.in_flight.fits(size)):
            raise ApiError(529, "Seamline holds too many request bytes. Try again shortly.")


def unreachable(provider: str, error: UpstreamError) -> ApiError:
    return ApiError(504 if error.cause == "timeout" else 502, f'The provider "{provider}" {error}.')
