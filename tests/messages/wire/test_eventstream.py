import pytest
from botocore.eventstream import EventStreamBuffer
from hypothesis import given
from hypothesis import strategies as st

from proxy.messages.wire.eventstream import FrameReader
from tests.support.frames import frame, header, prelude, strings

SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
EVERY_TYPE = b"".join(header(f"h{kind}", kind, b"\7" * size) for kind, size in SIZES.items())
FRAMES = [
    frame(strings(a="1"), b"first"),
    frame(strings(a="1"), b""),
    frame(EVERY_TYPE + header("raw", 6, b"\0\2\xff\7") + strings(b="2"), b"\0" * 40),
    frame(b"", b"last"),
]
STREAM = b"".join(FRAMES)
WANTED = [({":a": "1"}, b"first"), ({":a": "1"}, b""), ({":b": "2"}, b"\0" * 40), ({}, b"last")]


def read(*reads, limit=1000):
    reader = FrameReader(limit)
    return [found for data in reads for found in reader.feed(data)], reader.damage


def test_botocore_reads_the_same_frames():
    theirs = EventStreamBuffer()
    theirs.add_data(STREAM)
    assert [({k: v for k, v in m.headers.items() if k[0] == ":"}, m.payload) for m in theirs] == WANTED


def test_reads_may_end_anywhere():
    for first in range(len(STREAM) + 1):
        for second in range(first, len(STREAM) + 1):
            assert read(STREAM[:first], STREAM[first:second], STREAM[second:]) == (WANTED, "")


def test_a_frame_leaves_with_its_last_byte():
    reader = FrameReader(1000)
    for whole in FRAMES:
        assert [len(reader.feed(bytes([byte]))) for byte in whole] == [0] * (len(whole) - 1) + [1]


def test_any_flipped_bit_ends_the_stream_after_the_frames_before_it():
    for bit in range(len(FRAMES[2]) * 8):
        damaged = (int.from_bytes(FRAMES[2]) ^ 1 << bit).to_bytes(len(FRAMES[2]))
        frames, damage = read(FRAMES[0] + damaged + FRAMES[3], FRAMES[3])
        assert frames == WANTED[:1] and "checksum" in damage


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (prelude(1001, 0), "larger"),
        (prelude(0, 0), "do not fit"),
        (prelude(20, 5), "do not fit"),
        (frame(header("a", 10), b""), "header"),
        (frame(header("a", 7, b"\0\5abc"), b"de"), "header"),
        (frame(header("a", 7, b"\0"), b""), "header"),
        (frame(b"\5ab", b"cdefg"), "header"),
    ],
)
def test_a_frame_that_lies_under_a_good_checksum_is_refused_at_once(data, words):
    frames, damage = read(data)
    assert not frames and words in damage


@given(st.binary(max_size=30), st.binary(max_size=30))
def test_any_headers_give_a_frame_or_damage(headers, payload):
    frames, damage = read(frame(headers, payload))
    assert [found for _, found in frames] == ([] if damage else [payload])
