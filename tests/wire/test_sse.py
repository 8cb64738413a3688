import pytest

from proxy.wire.sse import EventBuffer, EventTooLargeError, each_data, event_name

EVENTS = [b"event: a\ndata: 1\n\n", b": comment\n\n", b"data:2\ndata: 3\nevent:b\n\n"]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_only_whole_events_come_out_at_any_split(newline):
    events = [event.replace(b"\n", newline) for event in EVENTS]
    source = b"".join(events)
    for cut in range(len(source) + 1):
        buffer = EventBuffer(1000)
        first, second = buffer.feed(source[:cut]), buffer.feed(source[cut:])
        assert any((first, second) == (b"".join(events[:n]), b"".join(events[n:])) for n in range(4))
    assert list(map(event_name, events)) == ["a", "", "b"] and list(each_data(source)) == [b"1", b"", b"2\n3"]


def test_a_read_of_whole_events_is_not_copied():
    source = b"".join(EVENTS)
    assert EventBuffer(1000).feed(source) is source


def test_an_endless_event_is_refused():
    buffer = EventBuffer(10)
    buffer.feed(b"data: 123")
    with pytest.raises(EventTooLargeError):
        buffer.feed(b"456")
