"""Streams as odd servers send them: nothing is lost, repeated or passed off as whole."""

import asyncio
import json

import pytest

from proxy.messages import signatures
from proxy.routing.translate.chat_answer import ChatTranslator
from proxy.routing.translate.responses_answer import ResponsesTranslator
from tests.routing.translate.test_answers import call, new, translate
from tests.support.blocks import ask, dump, human, kinds, say, tool_use
from tests.support.events import chat_stream, openai_stream, parse, read
from tests.support.upstream import sse

EMOJI = "\N{SPOOL OF THREAD}"
BYTES = EMOJI.encode()
SPLITS = [
    (rb"\ud83e", rb"\uddf5"),
    (rb"\ud83e", b"", rb"\uddf5"),
    (BYTES[:1], BYTES[1:]),
    (BYTES[:3], BYTES[3:]),
    (BYTES[:1], BYTES[1:2], BYTES[2:]),
]
SHAPES = [
    (ChatTranslator, b'{"choices":[{"delta":{"content":"%b"}}]}'),
    (ChatTranslator, b'{"choices":[{"delta":{"reasoning_content":"%b"}}]}'),
    (ResponsesTranslator, b'{"type":"response.output_text.delta","delta":"%b"}'),
    (ResponsesTranslator, b'{"type":"response.reasoning_text.delta","delta":"%b"}'),
]
ENDING = openai_stream({"type": "response.completed"}, b"[DONE]")


def as_relayed(kind, events):
    """Each event is a read of its own, which is first offered to the short way."""
    translator = new(kind)
    return b"".join(translator.decode_one_delta(event) or translator.feed(event) for event in events) + translator.end()


def words(kind, shape, *pieces):
    events = [*openai_stream(*(shape % piece for piece in pieces)), *ENDING]
    (block,) = read(as_relayed(kind, events))["content"]
    assert read(translate(kind, events))["content"] == [block]
    return block[block["type"]]


@pytest.mark.parametrize(("kind", "shape"), SHAPES)
@pytest.mark.parametrize("split", SPLITS)
def test_a_character_that_is_split_between_chunks_is_kept(kind, shape, split):
    first, *middle, last = split
    pieces = b"a", b"b" + first, *middle, last + first, *middle, last + b"c"
    assert words(kind, shape, *pieces) == f"ab{EMOJI}{EMOJI}c"


@pytest.mark.parametrize(("kind", "shape"), SHAPES)
def test_a_half_with_no_other_half_is_replaced_in_its_place(kind, shape):
    assert words(kind, shape, b"a", rb"\ud83e", b"b", rb"\uddf5", rb"\\ud83e", b"\xf0") == "a\ufffdb\ufffd\\ud83e\ufffd"


def test_a_split_character_in_a_calls_arguments_is_kept():
    deltas = call(0, '{"x":"\ud83e', "c", "A"), call(0, '\uddf5"}')
    events = openai_stream(*(json.dumps({"choices": [{"delta": delta}]}).encode() for delta in deltas), b"[DONE]")
    assert read(as_relayed(ChatTranslator, events))["content"] == [tool_use("c", "A", {"x": EMOJI})]


@pytest.mark.parametrize(("kind", "shape"), SHAPES)
@pytest.mark.parametrize("bad", [b'{"delta":"secret', b"<html>", b"[1]"])
def test_a_chunk_that_cannot_be_read_ends_the_answer_with_an_error(kind, shape, bad):
    raw = as_relayed(kind, [*openai_stream(shape % b"a", bad, shape % b"b"), *ENDING])
    assert parse(raw)[-1]["error"]["type"] == "api_error" and b"message_stop" not in raw and b"secret" not in raw


@pytest.mark.parametrize(
    ("kind", "bad"),
    [
        (ChatTranslator, {"choices": "secret"}),
        (ChatTranslator, {"choices": ["secret"]}),
        (ChatTranslator, {"choices": [{"delta": "secret"}]}),
        (ChatTranslator, {"choices": [{"delta": {"content": {"text": "secret"}}}]}),
        (ChatTranslator, {"choices": [{"delta": {"tool_calls": {"id": "secret"}}}]}),
        (ChatTranslator, {"choices": [{"delta": {"tool_calls": [{"function": "secret"}]}}]}),
        (ChatTranslator, {"choices": [{"text": "secret"}]}),
        (ChatTranslator, {"choices": [{"message": {"content": "secret"}}]}),
        (ResponsesTranslator, {"type": "response.output_text.delta", "delta": {"text": "secret"}}),
    ],
)
def test_a_chunk_of_another_shape_ends_the_answer_with_an_error(kind, bad):
    raw = as_relayed(kind, [*openai_stream(bad), *ENDING])
    assert "shape" in parse(raw)[-1]["error"]["message"] and b"message_stop" not in raw and b"secret" not in raw


@pytest.mark.parametrize(("kind", "shape"), SHAPES)
@pytest.mark.parametrize(
    "framing",
    [
        b'error: {"code":400,"message":"%b","type":"invalid_request_error"}\n\n',
        b"error: %b\r\n\r\n",
        b'error: {"message":"%b"}\n',
        b'event: error\ndata: {"message":"%b"}\n\n',
        b'event: error\ndata: {"error":{"message":"%b"}}\n\n',
        b'{\n  "error": {"message": "%b"}\n}\n\n',
        b'data: {"object":"error","message":"%b"}\n\n',
    ],
)
def test_an_error_is_heard_however_it_is_framed(kind, shape, framing):
    words = "the request exceeds the available context size"
    events = [*openai_stream(shape % b"a"), framing % words.encode(), *ENDING]
    for raw in as_relayed(kind, events), translate(kind, events), as_relayed(kind, [events[0], events[1].rstrip()]):
        assert parse(raw)[-1]["error"] == {"type": "invalid_request_error", "message": f"prompt is too long: {words}"}


@pytest.mark.parametrize("prefix", [b"data: ", b""])
def test_a_whole_message_in_a_stream_is_said_unless_deltas_have_said_it(prefix):
    message = {"content": "ab", "tool_calls": [{"function": {"name": name, "arguments": "{}"}} for name in "AB"]}
    whole = b"%b%b\n\n" % (prefix, dump({"choices": [{"message": message, "finish_reason": "tool_calls"}]}))
    role, *deltas = chat_stream({"role": "assistant", "content": ""}, {"content": "a"}, {"content": "b"})[:3]
    text, *uses = read(as_relayed(ChatTranslator, [role, whole]))["content"]
    assert text == say("ab") and [use["name"] for use in uses] == ["A", "B"]
    assert read(as_relayed(ChatTranslator, [role, *deltas, whole]))["content"] == [say("ab")]


def test_comments_and_empty_events_are_no_error_and_a_torn_ending_is_only_a_cut():
    first, *rest = chat_stream({"content": "a"})
    assert read(as_relayed(ChatTranslator, [first, b": alive\n\n", b"data: \n\n", *rest]))["content"] == [say("a")]
    idle = [b"event: ping\nid: 1\nretry: 5\n\n", *openai_stream({"type": "ping"}, {"choices": [{"delta": None}]})]
    assert read(as_relayed(ChatTranslator, [first, *idle, *rest]))["content"] == [say("a")]
    assert b"error" not in as_relayed(ChatTranslator, [first, first[:20]])


def thinks(n):
    item = {"type": "reasoning", "id": f"rs_{n}", "summary": [{"text": f"think {n}"}], "encrypted_content": f"seal {n}"}
    return item, "reasoning_summary_text", f"think {n}"


def says(n):
    return {"type": "message", "id": f"msg_{n}", "content": [{"text": f"say {n}"}]}, "output_text", f"say {n}"


def calls(n):
    item = {"type": "function_call", "id": f"fc_{n}", "call_id": f"c{n}", "name": "A", "arguments": f'{{"n":{n}}}'}
    return item, "function_call_arguments", item["arguments"]


def responses_stream(items, *, finishing, names, streamed=lambda index: True):
    ids = iter(range(1000))

    def named(item):
        given = {"ids": item["id"], "both": item["id"], "fresh": f"id_{next(ids)}"}.get(names)
        return item | {"id": given}

    events, endings = [], []
    for index, (item, kind, text) in enumerate(items):
        place = {"output_index": index} if names in ("indexes", "both", "fresh") else {}
        if streamed(index):
            opening = {key: value for key, value in named(item).items() if key in ("type", "id", "call_id", "name")}
            events.append({"type": "response.output_item.added", "item": opening, **place})
            for piece in text[:3], text[3:]:
                events.append({"type": f"response.{kind}.delta", "delta": piece, "item_id": named(item)["id"], **place})
            done = {"type": "response.output_item.done", "item": named(item), **place}
            {"at once": events, "late": endings, "never": []}[finishing].append(done)
    completed = {"type": "response.completed", "response": {"output": [named(item) for item, _, _ in items]}}
    return openai_stream(*events, *endings, completed)


def said(events):
    content = read(as_relayed(ResponsesTranslator, events))["content"]
    sealed = [signatures.read_signature(block["signature"]).payload for block in content if "signature" in block]
    return (
        "".join(block.get("thinking", "") for block in content),
        [payload["encrypted_content"] for payload in sealed if payload],
        "".join(block.get("text", "") for block in content),
        [block["input"]["n"] for block in content if "input" in block],
    )


ITEMS = [thinks(1), thinks(2), says(1), says(2), calls(1), calls(2)]
EVERYTHING = "think 1think 2", ["seal 1", "seal 2"], "say 1say 2", [1, 2]


@pytest.mark.parametrize("finishing", ["at once", "late", "never"])
@pytest.mark.parametrize("names", ["both", "ids", "indexes", "fresh", "none"])
@pytest.mark.parametrize("streamed", [lambda _: True, lambda _: False, lambda index: index % 2 == 0])
def test_each_item_is_said_once(finishing, names, streamed):
    items = responses_stream(ITEMS, finishing=finishing, names=names, streamed=streamed)
    assert said(items) == EVERYTHING


def test_an_item_that_finishes_empty_takes_its_content_from_the_final_output():
    items = says(1)[0], calls(1)[0]
    empty = [{"type": "response.output_item.done", "item": item | {"content": [], "arguments": ""}} for item in items]
    completed = {"type": "response.completed", "response": {"output": items}}
    assert said(openai_stream(*empty, completed))[2:] == ("say 1", [1])
    content = read(as_relayed(ResponsesTranslator, [*openai_stream(*empty), *ENDING]))["content"]
    assert content == [tool_use("c1", "A", {})]


@pytest.mark.parametrize("finishing", ["at once", "never"])
@pytest.mark.parametrize("names", ["both", "ids", "indexes", "fresh", "none"])
def test_text_that_its_deltas_leave_unfinished_is_completed(finishing, names):
    text = f"say {EMOJI} once more"
    item = {"type": "message", "id": "msg", "content": [{"text": text[:4]}, {"text": text[4:]}]}
    events = responses_stream([(item, "output_text", text[:7]), calls(1)], finishing=finishing, names=names)
    assert said(events)[2:] == (text, [1])
    assert said([b"".join(events)])[2] == text


def test_messages_that_the_final_output_merges_are_not_repeated():
    *events, _ = responses_stream([says(1), says(2)], finishing="at once", names="both")
    merged = says(1)[0] | {"content": [{"text": "say 1say 2"}]}
    completed = openai_stream({"type": "response.completed", "response": {"output": [merged]}})
    assert said([*events, *completed])[2] == "say 1say 2"


def test_a_final_text_that_differs_from_its_deltas_adds_nothing():
    item = {"type": "message", "id": "msg", "content": [{"text": "\n\nsay 1"}]}
    assert said(responses_stream([(item, "output_text", "say 1")], finishing="at once", names="both"))[2] == "say 1"


@pytest.mark.parametrize("has_deltas", [True, False])
@pytest.mark.parametrize("finished", [None, "empty", "whole"])
def test_content_that_comes_only_in_its_own_done_event_is_said_once(has_deltas, finished):
    events = []
    for item, kind, text in thinks(1), says(1), calls(1):
        opening = {key: value for key, value in item.items() if key in ("type", "id", "call_id", "name")}
        events.append({"type": "response.output_item.added", "item": opening})
        events += [{"type": f"response.{kind}.delta", "delta": text}] * has_deltas
        events.append({"type": f"response.{kind}.done", "arguments" if "call_id" in item else "text": text})
        if finished:
            events.append({"type": "response.output_item.done", "item": item if finished == "whole" else opening})
    thought, _, text, numbers = said([*openai_stream(*events), *ENDING])
    assert (thought, text, numbers) == ("think 1", "say 1", [1])


@pytest.mark.parametrize("before", [[], [{"type": "response.output_item.done", "item": says(1)[0]}]])
def test_a_done_event_with_no_open_item_is_said_once(before):
    assert (
        said([*openai_stream(*before, {"type": "response.output_text.done", "text": "say 1"}), *ENDING])[2] == "say 1"
    )


def test_a_call_that_is_never_finished_or_listed_still_goes_out():
    *events, _ = responses_stream([calls(1)], finishing="never", names="both")
    assert said([*events, *ENDING])[3] == [1]


@pytest.mark.parametrize(
    ("kind", "events", "whole_after"),
    [
        (ChatTranslator, chat_stream(call(0, '{"n', "c", "A"), call(0, '":1}')), 2),
        (ResponsesTranslator, responses_stream([calls(1)], finishing="late", names="both"), 3),
    ],
)
def test_a_calls_arguments_count_as_withheld_until_it_goes_out(kind, events, whole_after):
    translator = new(kind)
    translator.feed(b"".join(events[:whole_after]))
    assert translator.withheld == len('{"n":1}')
    assert b"tool_use" in translator.feed(b"".join(events[whole_after:])) and translator.withheld == 0


def test_output_behind_a_stop_sequence_counts_as_withheld():
    translator = new(ChatTranslator, stops=["END"])
    translator.feed(b"".join(chat_stream({"content": "aEND"}, {"content": "four"}, {"reasoning": "two"})))
    assert translator.withheld == 7


@pytest.mark.parametrize("form", ["openai-chat", "openai-responses"])
async def test_the_simulators_odd_streams(serve, simulator, form):
    proxy = await serve(simulator, config=f'providers.p = {{base_url = "${{UP}}/v1", format = "{form}"}}')

    def post(steps):
        return proxy.post(ask(human(f"[sim: {steps}]"), model="m", stream=True))

    assert (await post("halves words=1")).message["content"] == [say(f"The {EMOJI}")]
    for steps in "late", "final":
        content = (await post(f"think words=2 {steps}")).message["content"]
        assert kinds(content)[:2] == ["thinking", "text"] and content[1] == say("The simulator")
    assert parse((await post("garble")).body)[-1]["type"] == "error"


@pytest.mark.parametrize("item", [thinks(1)[0], calls(1)[0]])
async def test_a_combos_client_gets_pings_while_an_item_shows_nothing(serve, upstream, item):
    config = """providers.p = {format = "openai-responses", base_url = "${UP}"}
    combos.pair.targets = ["p/first", "p/second"]"""
    proxy, heard = await serve(upstream, config=config, ping_seconds=0.1), asyncio.Event()
    added = {"type": "response.output_item.added", "item": item}
    head, opening, *rest = sse(openai_stream(added, {"type": "response.completed", "response": {"output": [item]}}))
    upstream.will([head, opening, heard, *rest])
    async with asyncio.timeout(10), proxy.open(ask(model="pair", stream=True)) as response:
        early = await response.content.readuntil(b"event: ping")
        heard.set()
        assert len(read(early + await response.read())["content"]) == 1
