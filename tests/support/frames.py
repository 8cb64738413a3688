"""Bedrock's binary frames, and the clouds' refusals, for a scripted upstream."""

import base64
import json
import struct
from zlib import crc32

from tests.support.blocks import dump
from tests.support.upstream import LAST_CHUNK, chunk, whole

FRAMES_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: application/vnd.amazon.eventstream\r\ntransfer-encoding: chunked\r\n\r\n"
)


def header(name, kind, value=b""):
    return bytes([len(name)]) + name.encode() + bytes([kind]) + value


def strings(**values):
    return b"".join(
        header(":" + name.replace("_", "-"), 7, len(value).to_bytes(2) + value.encode())
        for name, value in values.items()
    )


def sealed(data):
    return data + crc32(data).to_bytes(4)


def prelude(length, headers_length):
    return sealed(struct.pack(">II", length, headers_length))


def frame(headers, payload):
    return sealed(prelude(len(headers) + len(payload) + 16, len(headers)) + headers + payload)


def event_frame(data):
    payload = dump({"bytes": base64.b64encode(data).decode(), "p": "abc"})
    return frame(strings(event_type="chunk", message_type="event"), payload)


def exception_frame(kind, words):
    return frame(strings(exception_type=kind, message_type="exception"), dump({"message": words}))


def framed(events):
    """SSE events as Bedrock would send them, which is without pings."""
    return [event_frame(event.partition(b"data: ")[2].strip()) for event in events if b"event: ping" not in event]


def binary(frames, then=LAST_CHUNK):
    return [FRAMES_HEAD, *map(chunk, frames), then]


def aws_refuses(status, kind, words):
    return whole({"message": words}, status, x_amzn_errortype=f"{kind}:http://example.com/")


def google_refuses(status, kind, words):
    return whole(json.dumps([{"error": {"code": status, "message": words, "status": kind}}]).encode(), status)
