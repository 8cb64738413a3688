"""An upstream on a real socket that does exactly what a test scripts, down to the bytes."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

from tests.support.blocks import dump
from tests.support.events import message, stream

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
HANG_UP = object()
STALL = object()


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def sse(events, then=LAST_CHUNK):
    return [STREAM_HEAD, *map(chunk, events), then]


def streams(*blocks, **options):
    return sse(stream(*blocks, **options))


def whole(body, status=200, **headers):
    body = body if isinstance(body, bytes) else dump(body)
    headers = {"content_type": "application/json", "content_length": len(body)} | headers
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return [f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body]


def refuses(status, text="No.", **headers):
    return whole({"type": "error", "error": {"type": "some_error", "message": text}}, status, **headers)


@dataclass
class Seen:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def provider(self):
        return self.target.split("/")[1]


class ScriptedUpstream:
    """A reply is a list of steps: bytes to write, an `asyncio.Event` to wait for, `STALL` or `HANG_UP`."""

    def __init__(self):
        self.replies, self.seen = [], []
        self.connections = self.open_connections = self.written = 0
        self._tasks = set()

    def will(self, *replies):
        self.replies, self.seen = list(replies), []

    @contextlib.asynccontextmanager
    async def serving(self, tls=None):
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls, backlog=1024)
        self.port = server.sockets[0].getsockname()[1]
        self.url = f"https://localhost:{self.port}" if tls else f"http://127.0.0.1:{self.port}"
        try:
            yield self
        finally:
            server.close()
            for task in self._tasks:
                task.cancel()

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        self.connections += 1
        self.open_connections += 1
        try:
            with contextlib.suppress(OSError, EOFError, RuntimeError, asyncio.CancelledError):
                while await self._answer(await self._read(reader), reader, writer):
                    pass
        finally:
            self.open_connections -= 1
            writer.close()

    async def _read(self, reader):
        start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
        body = await reader.readexactly(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers:
            size = int(await reader.readline(), 16)
            body += (await reader.readexactly(size + 2))[:size]
            if not size:
                break
        self.seen.append(Seen(*start.split()[:2], headers, body))
        return self.seen[-1]

    async def _answer(self, seen, reader, writer):
        usual = streams("OK") if b'"stream":true' in seen.body else whole(message("OK"))
        for step in self.replies.pop(0) if self.replies else usual:
            if step is STALL:
                await reader.read()
            if step is STALL or step is HANG_UP:
                return False
            if isinstance(step, asyncio.Event):
                await step.wait()
                continue
            writer.write(step)
            await writer.drain()
            self.written += len(step)
            await asyncio.sleep(0.001)  # so that each step is a read of its own
        return True
