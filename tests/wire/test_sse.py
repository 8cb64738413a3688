import pytest

from proxy.wire.sse import EventBuffer, EventTooLargeError, event_data, event_name, split_events

EVENTS = [b"event: a\ndata: 1\n\n", b": comment\n\n", b"data:2\ndata: 3\nevent:b\n\n"]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_only_whole_events_come_out_at_any_split(newline):
    events = [event.replace(b"\n", newline) for event in EVENTS]
    source = b"".join(events)
    for cut in range(len(source) + 1):
        buffer = EventBuffer(1000)
        first, second = buffer.feed(source[:cut]), buffer.feed(source[cut:])
        assert split_events(first) + split_events(second) == events
    assert [(event_name(event), event_data(event)) for event in events] == [("a", b"1"), ("", b""), ("b", b"2\n3")]


def test_a_read_of_whole_events_is_not_copied():
    source = b"".join(EVENTS)
    assert EventBuffer(1000).feed(source) is source


def test_an_endless_event_is_refused():
    buffer = EventBuffer(10)
    buffer.feed(b"data: 123")
    with pytest.raises(EventTooLargeError):
        buffer.feed(b"456")
