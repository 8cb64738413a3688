import pytest

from proxy import marks
from proxy.translate.chat_answer import ChatTranslator
from proxy.translate.failures import translate_error
from proxy.translate.responses_answer import ResponsesTranslator
from tests.support.blocks import dump, kinds, say, tool_use
from tests.support.events import chat_stream, openai_stream, parse, read


def new(kind):
    return kind("provider", "gpt", {"short": "long"}, 1 << 20)


def translate(kind, events):
    source, translator = b"".join(events), new(kind)
    return b"".join(translator.feed(source[n : n + 7]) for n in range(0, len(source), 7)) + translator.end()


def chat(*deltas, **options):
    return read(translate(ChatTranslator, chat_stream(*deltas, **options)))


def call(index, arguments, call_id=None, name=None):
    return {"tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]}


def test_interleaved_calls_come_out_whole():
    answer = chat({"content": "a"}, call(0, '{"x"', "c1", "short"), call(1, "", "c2", "B"), call(0, ":1}"))
    assert answer["content"] == [say("a"), tool_use("c1", "long", {"x": 1}), tool_use("c2", "B")]
    assert answer["stop_reason"] == "tool_use"


@pytest.mark.parametrize("ids", [(None, None), ("same", "same"), ("functions.A:0", "functions.A.0")])
def test_call_ids_are_made_legal_and_distinct(ids):
    made = {block["id"] for block in chat(call(0, "{}", ids[0], "A"), call(1, "{}", ids[1], "A"))["content"]}
    assert len(made) == 2 and all(call_id.isidentifier() for call_id in made)


def test_calls_that_share_an_index_are_told_apart_by_id():
    assert chat(call(0, "{}", "a", "A"), call(0, "{}", "b", "B"))["content"] == [tool_use("a", "A"), tool_use("b", "B")]


def test_arguments_that_are_not_json_are_kept():
    answer = chat(call(0, '{"x": "cu', "a", "A"), finish="length")
    assert answer["content"][0]["input"] == {"invalid_arguments": '{"x": "cu'} and answer["stop_reason"] == "max_tokens"


def test_refusals():
    assert chat({"refusal": "No."})["stop_reason"] == chat(finish="content_filter")["stop_reason"] == "refusal"


def test_reasoning_remembers_how_to_return():
    details = [
        {"type": "reasoning.text", "index": 0, **part} for part in ({"text": "a"}, {"text": "b", "signature": "s"})
    ]
    deltas = [{"reasoning": detail["text"], "reasoning_details": [detail]} for detail in details]
    thinking, text = chat(*deltas, {"content": "c"})["content"]
    assert (thinking["thinking"], text) == ("ab", say("c"))
    assert marks.read_signature(thinking["signature"]) == marks.Reasoning(
        "provider", "reasoning", [details[1] | {"text": "ab"}]
    )


@pytest.mark.parametrize(("keep", "ends"), [((0,), False), ((0, 1), True), ((0, 2), True)])
def test_a_stream_needs_a_finish_reason_or_a_terminator(keep, ends):
    events = chat_stream({"content": "a"})
    assert (b"message_stop" in translate(ChatTranslator, [events[n] for n in keep])) == ends


def test_an_unstreamed_chat_answer():
    said = {"content": "a", "tool_calls": [call(None, "{}", name=name)["tool_calls"][0] for name in "AB"]}
    usage = {
        "prompt_tokens": 100,
        "completion_tokens": 3,
        "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
    }
    answer = read(new(ChatTranslator).feed_document({"choices": [{"message": said}], "usage": usage}))
    assert kinds(answer["content"]) == ["text", "tool_use", "tool_use"]
    assert list(answer["usage"].values()) == [10, 3, 60, 30]


def test_responses_streamed_and_not_agree():
    items = [
        {"type": "reasoning", "id": "rs", "encrypted_content": "whole", "summary": [{"text": "a"}, {"text": "b"}]},
        {"type": "message", "content": [{"type": "output_text", "text": "c"}]},
        {"type": "function_call", "call_id": "c1", "name": "short", "arguments": '{"x":1}'},
    ]
    response = {"output": items, "usage": {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 4}}}
    done = [{"type": "response.output_item.done", "item": item} for item in items]
    events = openai_stream(
        {"type": "response.output_item.added", "item": items[0] | {"encrypted_content": "part"}},
        {"type": "response.reasoning_summary_text.delta", "delta": "a"},
        {"type": "response.reasoning_summary_part.added", "summary_index": 1},
        {"type": "response.reasoning_summary_text.delta", "delta": "b"},
        done[0],
        {"type": "response.output_text.delta", "delta": "c"},
        *done[1:],
        {"type": "response.completed", "response": response},
    )
    streamed = read(translate(ResponsesTranslator, events))
    assert streamed | {"id": ""} == read(new(ResponsesTranslator).feed_document(response)) | {"id": ""}
    assert streamed["content"][0]["thinking"] == "a\n\nb" and streamed["usage"]["input_tokens"] == 5
    assert marks.read_signature(streamed["content"][0]["signature"]).payload["encrypted_content"] == "whole"


def test_responses_endings():
    cut_short = {"type": "response.incomplete", "response": {"incomplete_details": {"reason": "max_output_tokens"}}}
    assert read(translate(ResponsesTranslator, openai_stream(cut_short)))["stop_reason"] == "max_tokens"
    failed = {"type": "response.failed", "response": {"error": {"message": "Your input exceeds the context window"}}}
    (event,) = parse(translate(ResponsesTranslator, openai_stream(failed)))
    assert event["error"]["type"] == "invalid_request_error" and "prompt is too long" in event["error"]["message"]


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (400, dump({"error": {"code": "context_length_exceeded", "message": "Big."}}), "prompt is too long: Big."),
        (429, dump({"error": {"message": "Slow down."}}), "Slow down."),
        (404, dump({"detail": "Not Found"}), "Not Found"),
        (502, b"<html>", "<html>"),
    ],
)
def test_errors_keep_their_status(status, body, words):
    error = translate_error(status, body)
    assert (error.status, error.message) == (status, words)
