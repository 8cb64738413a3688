"""The limit on how deeply JSON may nest."""

from itertools import accumulate

import msgspec

from proxy.messages.wire.splice import Buffer

DEEPEST = 1000
ALWAYS_SHALLOW = 2 * (DEEPEST - 2)  # bytes: a message or member this small has no room for that many brackets
_SLICE = 1 << 18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes


def _decoder_goes_deeper() -> bool:
    try:
        msgspec.json.decode(b"[" * (DEEPEST + 1) + b"]" * (DEEPEST + 1), type=msgspec.Raw)
    except RecursionError:
        return False
    return True


# Python 3.11 stops a decoder at this depth, for free. Later versions let it run on until the stack is nearly full.
NEEDS_CHECK = _decoder_goes_deeper()


def check_nesting(source: Buffer | msgspec.Raw, levels_above: int = 0) -> None:
    """Raise `RecursionError`, as a decoder would, if this valid JSON nests past the limit."""
    text = bytes(source)
    if levels_above + text.count(b"[") + text.count(b"{") <= DEEPEST:
        return
    depth, in_string, escape = levels_above, 0, b""
    for start in range(0, len(text), _SLICE):
        piece = (escape + text[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.translate(_STEPS, _NOT_STRUCTURE).split(b'"')
        depths = list(accumulate(memoryview(b"".join(runs[in_string::2])).cast("b"), initial=depth))
        if max(depths) > DEEPEST:
            raise RecursionError
        depth, in_string = depths[-1], (in_string + len(runs) - 1) % 2
