from codecs import BOM_UTF8

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.messages.wire.sse import EventBuffer, EventTooLargeError, each_data, event_name, next_event
from tests.support.blocks import ask
from tests.support.events import stream
from tests.support.upstream import sse

EVENTS = [b"event: a\ndata: 1\n\n", b": comment\n\n", b"data:2\ndata: 3\nevent:b\n\n"]


def split(run):
    start = 0
    while start < len(run):
        event, data = next_event(run, start)
        start += len(event)
        yield event, data


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_only_whole_events_come_out_at_any_split(newline):
    events = [event.replace(b"\n", newline) for event in EVENTS]
    source = b"".join(events)
    for cut in range(len(source) + 1):
        buffer = EventBuffer(1000)
        first, second = buffer.feed(source[:cut]), buffer.feed(source[cut:])
        assert any((first, second) == (b"".join(events[:n]), b"".join(events[n:])) for n in range(4))
    assert list(map(event_name, events)) == ["a", "", "b"] and each_data(source) == [b"1", b"", b"2\n3"]


@given(st.lists(st.sampled_from([b"\n", b"\r\n", b"\r"]), min_size=9, max_size=9), st.integers(1, 40), st.booleans())
def test_any_mix_of_line_ends_reads_alike_and_keeps_its_bytes(ends, size, has_mark):
    source = BOM_UTF8 * has_mark
    for line, end in zip([b"data: 0", b"", *EVENTS[0].splitlines(), *EVENTS[2].splitlines()], ends, strict=True):
        source += line + (b"\r" if not line and source.endswith(b"\r") and end == b"\n" else end)
    source += b": end\n\n"
    buffer = EventBuffer(1000)
    runs = [buffer.feed(source[n : n + size]) for n in range(0, len(source), size)]
    events = [pair for run in runs for pair in split(run)]
    assert b"".join(event for event, _ in events) == source
    assert [(event_name(event), data) for event, data in events if data] == [("", b"0"), ("a", b"1"), ("b", b"2\n3")]
    assert [data for run in runs for data in each_data(run) if data] == [b"0", b"1", b"2\n3"]


@pytest.mark.parametrize("newline", [b"\r\n", b"\r"])
async def test_an_anthropic_stream_with_other_line_ends_passes_unchanged(proxy, upstream, newline):
    source = BOM_UTF8 + b"".join(stream("Hello there")).replace(b"\n", newline)
    upstream.will(sse([source[n : n + 11] for n in range(0, len(source), 11)]))
    assert (await proxy.post(ask(stream=True))).body == source
    assert await proxy.metric("tokens_total", kind="input") == 50


def test_a_read_of_whole_events_is_not_copied():
    source = b"".join(EVENTS)
    assert EventBuffer(1000).feed(source) is source


def test_an_endless_event_is_refused():
    buffer = EventBuffer(10)
    buffer.feed(b"data: 123")
    with pytest.raises(EventTooLargeError):
        buffer.feed(b"456")
