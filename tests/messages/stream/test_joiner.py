import pytest

from proxy.messages.stream.joiner import Joiner
from proxy.messages.stream.message import assemble, message_events
from proxy.messages.stream.pairing import Watch
from proxy.messages.wire.sse import encode_event
from tests.support.blocks import advises, advisor_error, asks, browsed, model, say, thought, tool_use
from tests.support.events import message, read, stream

ADVISED = Watch(checks=True, has_advisor=True)
CLOSED = advisor_error("unavailable")


def relay(*reads, watch=ADVISED):
    joiner = Joiner(1 << 20)
    joiner.begin_leg("provider", watch, may_pause=False)
    return b"".join(map(joiner.feed, reads))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_healthy_stream_split_at_any_byte_is_unchanged(newline):
    events = stream(thought(), "é😀 event: x", asks(), advises(), tool_use(arguments={"a": 1}), stop="tool_use")
    events.insert(3, b": comment\n\nevent: future\ndata: not json\n\n")
    source = b"".join(events).replace(b"\n", newline)
    for cut in range(len(source)):
        assert relay(source[:cut], source[cut:]) == source
    assert relay(*(source[n : n + 1] for n in range(len(source)))) == source


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("blocks", "stop", "watch", "expected"),
    [
        (["a", advises(), "b c"], "end_turn", ADVISED, ["a", "b c"]),
        ([asks(arguments={"q": "x"}), advises(), "b"], "end_turn", ADVISED, ["b"]),
        ([asks("bad-id"), advises("bad-id"), "b"], "end_turn", ADVISED, ["b"]),
        ([asks(), advises(text=5), "b"], "end_turn", ADVISED, [asks(), CLOSED, "b"]),
        ([asks(), advises(content="x"), "b"], "end_turn", ADVISED, [asks(), CLOSED, "b"]),
        ([asks(), advises(), advises(), "b"], "end_turn", ADVISED, [asks(), advises(), "b"]),
        ([asks(), "b"], "max_tokens", ADVISED, [asks(), "b", CLOSED]),
        ([asks()], "pause_turn", ADVISED, [asks()]),
        ([asks(), tool_use()], "tool_use", ADVISED, [asks(), tool_use()]),
        ([asks(), advises(content={"type": "new"})], "end_turn", ADVISED, [asks(), advises(content={"type": "new"})]),
        ([advises(), "b"], "end_turn", Watch(True, True, frozenset({"srvtoolu_1"})), [advises(), "b"]),
        ([asks(), advises(), *browsed()], "end_turn", Watch(checks=True), browsed()),
        ([advises()], "end_turn", Watch(), [advises()]),
    ],
)
def test_the_pairing_check_at_any_split(blocks, stop, watch, expected, newline):
    source = b"".join(stream(*blocks, stop=stop)).replace(b"\n", newline)
    whole = relay(source, watch=watch)
    assert read(whole)["content"] == model(*expected)["content"]
    for cut in range(len(source)):
        assert relay(source[:cut], source[cut:], watch=watch) == whole


def test_a_call_goes_out_as_soon_as_its_block_closes():
    events = stream(asks(), advises())
    assert relay(*events[:4]) == b"".join(events[:2])
    assert relay(*events[:5]) == b"".join(events[:5])


def test_deltas_are_not_decoded(monkeypatch):
    joiner = Joiner(1 << 20)
    joiner.begin_leg("provider", ADVISED, may_pause=False)
    events = stream("one two three")
    joiner.feed(b"".join(events[:3]))
    monkeypatch.setattr("proxy.messages.stream.joiner.read_object", None)
    deltas = b"".join(events[3:6])
    assert joiner.feed(deltas) is deltas


def test_a_discarded_block_gives_up_its_index_after_a_shift():
    start, ping, *orphan = stream(advises())[:4]
    events = [
        encode_event("content_block_start", index=1, content_block=say("")),
        encode_event("content_block_stop", index=1, incomplete=True),
        encode_event("content_block_start", index=1, content_block={"type": "fallback"}),
    ]
    assert relay(start, ping, *orphan, *events) == start + ping + b"".join(events).replace(b'"index":1', b'"index":0')


def test_a_message_survives_being_turned_into_events():
    original = message(thought(), say("a") | {"citations": [{"n": 1}]}, tool_use(arguments={"a": [1]}), {"type": "new"})
    original["future"] = {"field": True}
    assert assemble(b"".join(message_events(original))) == original
