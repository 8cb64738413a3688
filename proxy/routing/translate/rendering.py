"""A JSON body in pieces, around values that are encoded already."""

from typing import NamedTuple

from proxy.messages.stream.message import Json
from proxy.messages.wire.splice import Buffer, encode


class Encoded(NamedTuple):
    pieces: list[Buffer]


def array(items: list[bytes]) -> Encoded:
    """From pieces in which each item comes after a comma."""
    return Encoded([b"[", memoryview(items[0])[1:], *items[1:], b"]"] if items else [b"[]"])


def render(body: Json) -> list[Buffer]:
    pieces: list[Buffer] = []
    for key, value in body.items():
        pieces.append(b"%b%b:" % (b"," if pieces else b"{", encode(key)))
        pieces += value.pieces if isinstance(value, Encoded) else (encode(value),)
    pieces.append(b"}")
    return pieces
