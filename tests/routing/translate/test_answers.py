import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.messages import signatures
from proxy.messages.wire.sse import encode_event
from proxy.routing.translate.chat_answer import ChatTranslator
from proxy.routing.translate.failures import translate_error
from proxy.routing.translate.responses_answer import ResponsesTranslator
from tests.support.blocks import dump, kinds, say, tool_use
from tests.support.events import chat_stream, openai_stream, parse, read


def new(kind, **options):
    return kind("provider", "gpt", {"short": "long"}, 1 << 20, **options)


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
    assert signatures.read_signature(thinking["signature"]) == signatures.Reasoning(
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
    answer = read(new(ChatTranslator).document(dump({"choices": [{"message": said}], "usage": usage})))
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
    assert streamed | {"id": ""} == read(new(ResponsesTranslator).document(dump(response))) | {"id": ""}
    assert streamed["content"][0]["thinking"] == "a\n\nb" and streamed["usage"]["input_tokens"] == 5
    assert signatures.read_signature(streamed["content"][0]["signature"]).payload["encrypted_content"] == "whole"


def test_items_that_all_finish_at_the_end_are_not_repeated():
    items = {"type": "reasoning", "content": [{"text": "a"}]}, {"type": "message", "content": [{"text": "b"}]}
    events = openai_stream(
        {"type": "response.reasoning_text.delta", "delta": "a"},
        {"type": "response.output_text.delta", "delta": "b"},
        *({"type": "response.output_item.done", "item": item} for item in items),
        {"type": "response.completed"},
    )
    thinking, text = read(translate(ResponsesTranslator, events))["content"]
    assert (thinking["thinking"], text) == ("a", say("b"))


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


@pytest.mark.parametrize(
    "words",
    [
        "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Please reduce the length of the messages or completion.",
        "the request exceeds the available context size",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Your request exceeded model token limit: 262144 (requested: 291351)",
        "invalid params, context window exceeds limit",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        "Input is too long for requested model.",
        "prompt token count of 130000 exceeds the limit of 128000",
    ],
)
def test_every_hosts_overflow_is_a_400_that_makes_clients_compact(words):
    plain = {"error": {"message": words}}
    wrapped = {"error": {"message": "Provider returned error", "metadata": {"raw": dump(plain).decode()}}}
    for status, body in (400, plain), (413, [plain]), (500, wrapped), (None, wrapped):
        error = translate_error(status, dump(body))
        assert error.status == 400 and error.message.startswith("prompt is too long") and words in error.message
    assert translate_error(429, dump(plain)).message == words


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("invalid_prompt", "invalid_request_error"),
        ("image_too_large", "invalid_request_error"),
        ("bio_policy", "invalid_request_error"),
        ("rate_limit_exceeded", "rate_limit_error"),
        ("server_error", "api_error"),
    ],
)
def test_a_failed_response_is_retryable_unless_the_request_is_at_fault(code, kind):
    response = {"model": "gpt-1", "error": {"code": code, "message": "No."}, "usage": {"input_tokens": 7}}
    translator = new(ResponsesTranslator)
    (event,) = parse(translator.feed(*openai_stream({"type": "response.failed", "response": response})))
    assert event["error"] == {"type": kind, "message": "No."}
    assert (translator.model, translator.usage["input_tokens"]) == ("gpt-1", 7)


@pytest.mark.parametrize("reason", ["error", "abort", "insufficient_system_resource", "x: MALFORMED_FUNCTION_CALL"])
def test_a_failed_finish_is_an_error_and_keeps_the_usage_that_follows(reason):
    *events, done = chat_stream({"content": "Half"}, call(0, "{}", "a", "A"), finish=reason)
    translator = new(ChatTranslator)
    out = translator.feed(b"".join([*events, *openai_stream({"usage": {"prompt_tokens": 7}}), done]))
    *before, last = parse(out)
    assert kinds(before) == ["message_start", "content_block_start", "content_block_delta"]
    assert last["error"]["type"] in ("api_error", "overloaded_error") and translator.usage["input_tokens"] == 7


def test_an_unknown_finish_is_no_failure():
    assert chat({"content": "a"}, finish="eos")["stop_reason"] == "end_turn"


@given(st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=4), st.lists(st.text("abcd", max_size=4)))
def test_text_ends_before_the_first_stop_sequence_however_it_is_cut(stops, pieces):
    text = "".join(pieces)
    start, _, found = min(((text.find(s), len(s), s) for s in stops if s in text), default=(None, 0, None))
    translator = new(ChatTranslator, stops=stops)
    events = chat_stream(*({"content": piece} for piece in pieces), call(0, "{}", "a", "A"))
    answer = read(b"".join(map(translator.feed, events)))
    expected = [say(text[:start])] * bool(text[:start]) + [tool_use("a", "A")] * (found is None)
    assert (answer["content"], answer["stop_sequence"]) == (expected, found)


DELTAS = [{"content": "a"}, {"content": "%é\n", "reasoning_content": None}, {"reasoning_content": "r"}, {"content": ""}]
DELTAS += [{"reasoning": "s"}, {"content": "b", "reasoning_content": "t"}, call(0, "{}", "a", "A"), {"refusal": "no"}]


@given(st.lists(st.sampled_from(DELTAS), max_size=8))
def test_the_shortcut_for_plain_deltas_changes_nothing(deltas):
    quick, slow = new(ChatTranslator), new(ChatTranslator)
    slow.continuation = lambda payload: None
    outs = [b"".join(map(translator.feed, chat_stream(*deltas))) for translator in (quick, slow)]
    assert parse(outs[0])[1:] == parse(outs[1])[1:]


@pytest.mark.parametrize(
    ("kind", "event"),
    [
        (ChatTranslator, chat_stream({"content": "a"})[0]),
        (ChatTranslator, chat_stream({"reasoning_content": "a"})[0]),
        (ResponsesTranslator, encode_event("response.output_text.delta", delta="a")),
    ],
)
def test_the_shortcut_is_taken_only_between_whole_events(kind, event):
    translator = new(kind)
    assert not translator.decode_one_delta(event)
    assert translator.feed(event).endswith(translator.decode_one_delta(event) or b"not taken")
    translator.feed(b"data: ")
    assert not translator.decode_one_delta(event)


@pytest.mark.parametrize(
    ("phase", "wants_thinking", "expected"),
    [
        ("commentary", False, ["thinking", "text"]),
        ("final_answer", True, ["thinking", "text"]),
        ("final_answer", False, ["text"]),
        (None, True, ["text"]),
    ],
)
def test_a_phase_rides_on_a_thinking_block(phase, wants_thinking, expected):
    item = {"type": "message", "phase": phase, "content": [{"text": "a"}]}
    content = read(new(ResponsesTranslator, wants_thinking=wants_thinking).document(dump({"output": [item]})))[
        "content"
    ]
    assert kinds(content) == expected
    assert [signatures.read_signature(block["signature"]).phase for block in content[:-1]] == [phase] * (
        len(content) - 1
    )
