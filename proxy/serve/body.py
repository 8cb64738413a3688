"""Reads a request's body, within the limits. The memory that it takes follows the bytes that have arrived."""

import asyncio
import io
import zlib

from aiohttp import web
from aiohttp.http import HttpProcessingError

from proxy.config.schema import MB
from proxy.messages.errors import ApiError
from proxy.messages.wire.inflate import ENCODINGS, Inflater
from proxy.net import compiled
from proxy.serve.exchange import Exchange

# The buffer for a declared length is made once this share of it has come.
_SHARE_BEFORE_TRUST = 8


def whole_body(exchange: Exchange) -> bytes | None:
    """Return a plain body that has already arrived whole."""
    if b"content-encoding" in exchange.caller.named or not exchange.request.content.is_eof():
        return None
    whole = exchange.connection.whole_body()
    _check_size(exchange, len(whole), exchange.body_room.resize(len(whole)))
    return whole


async def read_body(exchange: Exchange) -> bytes:
    if (whole := whole_body(exchange)) is not None:
        return whole
    content, named = exchange.request.content, exchange.caller.named
    encoding = named.get(b"content-encoding")
    length = int(named.get(b"content-length", 0))
    _check_size(exchange, length, exchange.body_room.fits(length))
    if encoding is not None and (encoding := encoding.strip().lower()) != b"identity":
        return await _inflated(exchange, encoding)
    invite_body(exchange)
    # Unlike a join, this never holds the body twice: `getvalue` gives up its own buffer.
    with io.BytesIO() as body:
        while not content.at_eof():
            is_trusted = length and (content.total_bytes + exchange.connection.unread()) * _SHARE_BEFORE_TRUST >= length
            if is_trusted and exchange.body_room.resize(length):
                return await _rest_in_place(exchange, body, length)
            chunk = await read_chunk(exchange)
            _hold(exchange, body.tell() + len(chunk))
            body.write(chunk)
        return body.getvalue()


async def _rest_in_place(exchange: Exchange, start: io.BytesIO, length: int) -> bytes:
    allocate = compiled.pump.room if compiled.pump else bytes
    body = io.BytesIO(allocate(length))  # never closed: after a reset, the loop may still hold a view of it
    body.write(start.getvalue())
    start.close()
    while chunk := exchange.request.content.read_nowait():
        body.write(chunk)
    if body.tell() < length:
        with body.getbuffer() as room:
            await exchange.connection.fill(room, body.tell())
    return body.getvalue()


async def _inflated(exchange: Exchange, encoding: bytes) -> bytes:
    if encoding not in ENCODINGS:
        raise ApiError(415, f"Content-Encoding {encoding[:20].decode('latin-1')} is not supported. Use gzip, or none.")
    invite_body(exchange)
    inflater = Inflater()
    with io.BytesIO() as body:
        try:
            while not exchange.request.content.at_eof():
                for piece in inflater.feed(await read_chunk(exchange)):
                    _hold(exchange, body.tell() + len(piece))
                    body.write(piece)
                    await asyncio.sleep(0)  # one read can expand a thousandfold
            if inflater.is_complete:
                return body.getvalue()
        except zlib.error:
            pass
    raise ApiError(400, f"The request body is not valid {encoding.decode()}.")


def invite_body(exchange: Exchange) -> None:
    """Not one that has all come: its client may have half-closed, and been sent the start of the status line."""
    request = exchange.request
    if b"expect" in exchange.caller.named and request.version >= (1, 1) and not request.content.is_eof():
        exchange.connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")


async def read_chunk(exchange: Exchange) -> bytes:
    """The next piece of the body as it arrived, which may be empty."""
    connection = exchange.connection
    connection.is_uploading = True
    connection.check_framing()
    connection.read_on()
    try:
        return (await exchange.request.content.readchunk())[0]
    except (web.RequestPayloadError, HttpProcessingError):
        raise ApiError(400, "The request body's HTTP framing is broken.") from None
    finally:
        connection.is_uploading = False


def _hold(exchange: Exchange, size: int) -> None:
    _check_size(exchange, size, exchange.body_room.resize(size))


def _check_size(exchange: Exchange, size: int, fits: bool) -> None:
    if size > exchange.table.largest_body:
        raise ApiError(413, f"The request body is over the limit of {exchange.table.largest_body // MB} MB.")
    if not fits:
        raise ApiError(529, "Seamline holds too many request bytes. Try again shortly.")
