import gzip
import zlib

import pytest

from proxy.messages.wire.inflate import Inflater
from proxy.messages.wire.text import check_utf8, read_object, replace_lone_surrogates


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (rb"\ud83d", rb"\ufffd"),
        (rb"\uDE00 \uD83D", rb"\ufffd \ufffd"),
        (rb"\ud83d\ud83d\ude00", rb"\ufffd\ud83d\ude00"),
        (rb"\\ud83d", rb"\\ud83d"),
        (rb"\\\ud83d", rb"\\\ufffd"),
        (rb"\ud83d\\ude00", rb"\ufffd\\ude00"),
        (rb"\\ud83d\ude00", rb"\\ud83d\ufffd"),
        (rb"\ud7ff\ue000", rb"\ud7ff\ue000"),
    ],
)
def test_only_unpaired_escapes_are_replaced(source, expected):
    assert replace_lone_surrogates(source) == (expected, expected.count(b"fffd"))


def test_utf8_is_checked_across_slices():
    text = ("a" + "😀" * 20_000).encode()
    check_utf8(text)
    for damaged in (text[:-1], text[:30_000] + b"\xff" + text[30_000:]):
        with pytest.raises(UnicodeDecodeError):
            check_utf8(damaged)


def test_upstream_json_is_read_leniently():
    assert read_object(b'{"a":"\\ud83d \xff"}') == {"a": "\ufffd \ufffd"}
    assert [read_object(source) for source in (b"[]", b"{", b"", b"[" * 100_000)] == [None] * 4


@pytest.mark.parametrize(
    "compress", [gzip.compress, zlib.compress, lambda d: gzip.compress(d[:9]) + gzip.compress(d[9:])]
)
def test_inflation_comes_in_bounded_steps(compress):
    data, inflater = b"x" * 3 * 1024 * 1024, Inflater()
    pieces = list(inflater.feed(compress(data)))
    assert b"".join(pieces) == data and max(map(len, pieces)) <= 1024 * 1024 and inflater.is_complete
