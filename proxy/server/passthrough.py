"""Any other path, streamed both ways to the default provider on the caller's own credential."""

import time
from collections.abc import AsyncIterator

from proxy.errors import ApiError
from proxy.providers.base import Outbound
from proxy.server.exchange import Exchange, unreachable
from proxy.upstream.connection import Connection, Headers, UpstreamError
from proxy.wire.headers import returned_headers
from proxy.wire.splice import Buffer

_BODY_HEADERS = (b"content-length", b"content-encoding", b"accept-encoding")


class Passthrough(Exchange):
    async def serve(self) -> None:
        request, default = self.request, self.table.default
        if default is None or not default.uses_caller_credential:
            raise ApiError(404, f"Seamline does not serve {self.record.path[:100]} with this config.")
        self.record.provider = default.name
        more = b"".join(b"%b: %b\r\n" % header for header in request.raw_headers if header[0].lower() in _BODY_HEADERS)
        is_chunked = request.body_exists and request.content_length is None
        more += b"transfer-encoding: chunked\r\n" if is_chunked else b""
        head = await self.head(
            default, Outbound(request.rel_url.raw_path_qs, [], self.caller.betas, method=request.method, framing=more)
        )
        self.invite_body()
        try:
            await self.runtime.pool.fetch(
                default.url.origin,
                [head],
                self,
                self.table.server.connect_timeout_seconds,
                upload=self._upload(is_chunked) if request.body_exists else None,
                head_only=request.method == "HEAD",
            )
        except UpstreamError as error:
            raise unreachable(default.name, error) from None
        self.reply.end()
        self.record.outcome = "ok" if self.reply.status < 400 else "upstream-error"

    async def _upload(self, is_chunked: bool) -> AsyncIterator[Buffer]:
        while not self.request.content.at_eof():
            if chunk := await self.read_chunk():
                yield b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk
        if is_chunked:
            yield b"0\r\n\r\n"

    def on_connection(self, connection: Connection) -> None:
        self.use_connection(connection)

    def on_head(self, status: int, headers: Headers) -> None:
        self.record.first_byte = time.monotonic() - self.record.started
        length = dict(headers).get(b"content-length")
        self.reply.start(status, returned_headers(headers), int(length) if length else None)

    def on_data(self, data: bytes, is_last: bool) -> None:
        self.reply.add(data)
        self.reply.flush()
