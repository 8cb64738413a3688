"""Any other path, streamed both ways to the default provider, unread and unmetered."""

import time
from collections.abc import AsyncIterator

from proxy.messages.wire.headers import Headers, returned_headers
from proxy.messages.wire.splice import Buffer
from proxy.net.upstream import UpstreamError
from proxy.routing.providers.base import UNCHANGED, Outbound, Provider
from proxy.routing.table import Target
from proxy.serve.admit.keys import check_path, not_served
from proxy.serve.body import invite_body, read_chunk
from proxy.serve.exchange import Exchange
from proxy.serve.relay.client import Form
from proxy.serve.relay.leg import Leg
from proxy.serve.relay.results import COMPLETED, Broken, Result
from proxy.serve.relay.send import conclude, send

_BODY_HEADERS = (b"content-length", b"content-encoding", b"accept-encoding")


class _Pipe(Leg):
    """Passes a response on unread. Only an error is read whole, since it may quote the provider's key."""

    _is_piping = False

    def receive_head(self, headers: Headers, named: dict[bytes, bytes]) -> None:
        self._is_piping = self.status < 400 or not any(self.provider.secrets())
        if not self._is_piping:
            super().receive_head(headers, named)
            return
        self.context.record.first_byte = time.monotonic() - self.context.record.started
        length = named.get(b"content-length")
        self.client.commit(returned_headers(headers), Form.BYTES, self.status, int(length) if length else None)

    def receive(self, data: bytes, is_last: bool) -> None:
        if self._is_piping:
            self.client.write(data)
        else:
            super().receive(data, is_last)

    def result(self, problem: UpstreamError | None) -> Result | None:
        if not self._is_piping:
            return super().result(problem)
        return Broken.by(self.provider.name, problem) if problem else COMPLETED


async def serve_other_path(exchange: Exchange) -> None:
    default, path = exchange.table.default, exchange.record.path
    if default is None or not exchange.scope.allows_provider(default.name):
        raise not_served(path)
    is_own = exchange.is_on_own_credential(default)
    check_path(exchange.record.method, path, exchange.scope, exchange.table, on_own_credential=is_own)
    await pass_through(exchange, default)


async def pass_through(exchange: Exchange, provider: Provider) -> None:
    request, is_own = exchange.request, exchange.is_on_own_credential(provider)
    exchange.record.provider = provider.name
    # Whatever is masked must come uncompressed.
    passed = _BODY_HEADERS[:2] if any(provider.secrets()) else _BODY_HEADERS
    framing = b"".join(b"%b: %b\r\n" % header for header in request.raw_headers if header[0].lower() in passed)
    is_chunked = request.body_exists and request.content_length is None
    framing += b"transfer-encoding: chunked\r\n" if is_chunked else b""
    outbound = Outbound(request.rel_url.raw_path_qs, [], exchange.caller.betas, method=request.method, framing=framing)
    invite_body(exchange)
    pipe = _Pipe(exchange, Target(provider, ""), exchange.client, UNCHANGED, None, delays_commit=False)
    upload = _upload(exchange, is_chunked) if request.body_exists else None
    result = await send(pipe, outbound, on_own_credential=is_own, upload=upload)
    conclude(exchange, exchange.client, result)
    if result is COMPLETED and pipe.status >= 400:
        exchange.record.outcome = "upstream-error"


async def _upload(exchange: Exchange, is_chunked: bool) -> AsyncIterator[Buffer]:
    while not exchange.request.content.at_eof():
        if chunk := await read_chunk(exchange):
            await exchange.admit_again()
            yield b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk
    if is_chunked:
        yield b"0\r\n\r\n"
