import json

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from proxy.messages import signatures
from proxy.messages.errors import ApiError
from tests.support.blocks import (
    ask,
    browsed,
    function,
    human,
    marked,
    model,
    notice,
    say,
    thought,
    tool_result,
    tool_use,
)
from tests.support.mending import plan, sent, table_for

TABLE = table_for("""
providers.chat = {format = "openai-chat", base_url = "http://127.0.0.1:1/v1"}
providers.responses = {format = "openai-responses", base_url = "http://127.0.0.1:1/v1"}
[providers.quirky]
format = "openai-chat"
base_url = "http://127.0.0.1:1/v1"
max_tokens_field = "max_tokens"
max_tokens_limit = 32
reasoning_field = "reasoning"
send_effort = false
""")
LONG_NAME = "mcp__" + "x" * 100
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "BBBB"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"], "additionalProperties": False}


def minted(provider, field="", payload=None):
    return thought(signatures.mint_signature(signatures.Reasoning(provider, field, payload)), "Plan.")


def everything(provider):
    reasoning = minted(provider, "reasoning_content", {"id": "rs_1", "encrypted_content": "e"})
    return ask(
        human("Look", IMAGE, PDF),
        notice("Mind this."),
        model(reasoning, "On it.", tool_use("t1", LONG_NAME, {"a": "é"}), tool_use("t2")),
        human(tool_result("t1", [say("seen"), IMAGE]), tool_result("t2", "boom", is_error=True), marked(say("More"))),
        model=f"{provider}/gpt",
        tools=[function(LONG_NAME)],
        system=[say("x-anthropic-billing-header: cc=1"), marked(say("Be brief."))],
        tool_choice={"type": "tool", "name": LONG_NAME, "disable_parallel_tool_use": True},
        stop_sequences=["END"],
        temperature=0.5,
        thinking={"type": "adaptive"},
        output_config={"effort": "max", "format": {"type": "json_schema", "schema": SCHEMA}},
        stream=True,
    )


def validated(kind, value):
    """What the SDK's types keep of a value. They check lists lazily and drop unknown keys, so all is walked."""

    def walk(item):
        if isinstance(item, dict):
            return {key: walk(inner) for key, inner in item.items()}
        return item if isinstance(item, str) or not hasattr(item, "__iter__") else list(map(walk, item))

    adapter = TypeAdapter(kind)
    return walk(adapter.validate_python(value))


def test_chat():
    out = sent(everything("chat"), TABLE)
    short = out["tools"][1]["function"]["name"]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    file = {"type": "file", "file": {"filename": "document.pdf", "file_data": "data:application/pdf;base64,BBBB"}}
    calls = [("t1", short, '{"a":"é"}'), ("t2", "Bash", "{}")]
    calls = [{"id": i, "type": "function", "function": {"name": name, "arguments": text}} for i, name, text in calls]
    assert out["messages"][3].pop("reasoning_content") == "Plan."
    assert out["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [say("Look"), image, file]},
        {"role": "system", "content": "Mind this."},
        {"role": "assistant", "content": "On it.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "t1", "content": "seen"},
        {"role": "tool", "tool_call_id": "t2", "content": "Error: boom"},
        {"role": "user", "content": [image, say("More")]},
    ]
    assert len(short) == 64 and out["tool_choice"]["function"]["name"] == short and not out["parallel_tool_calls"]
    assert (out["max_completion_tokens"], out["stop"], out["reasoning_effort"]) == (64, ["END"], "high")
    assert out["response_format"]["json_schema"] == {"name": "output", "schema": SCHEMA, "strict": True}
    assert validated(CompletionCreateParamsStreaming, out) == out


def test_responses():
    made, body = plan(everything("responses"), TABLE)
    out = json.loads(body)
    assert [item.get("role", item["type"]) for item in out["input"]] == [
        *("user", "system", "reasoning", "assistant", "function_call", "function_call"),
        *("function_call_output", "function_call_output", "user"),
    ]
    assert out["input"][2]["encrypted_content"] == "e" and out["instructions"] == "Be brief." and not out["store"]
    assert out["reasoning"] == {"effort": "high", "summary": "auto"} and out["tools"][0]["strict"] is False
    assert not made.reasons
    assert validated(ResponseCreateParamsStreaming, out) == out


def test_a_providers_settings_cover_its_quirks():
    made, body = plan(everything("quirky"), TABLE)
    out = json.loads(body)
    assert out["max_tokens"] == 32 and out["messages"][3]["reasoning"] == "Plan." and "reasoning_effort" not in out
    assert made.reasons == ["dropped-effort"]


def test_what_cannot_be_carried_is_named():
    history = human("Go"), model(minted("other"), thought(), *browsed(), "a"), human("More", {"type": "future"})
    made, body = plan(ask(*history, model="chat/gpt", top_k=3), TABLE)
    assert made.reasons == ["dropped-top-k", "dropped-thinking", "dropped-server-tool-history", "dropped-block"]
    assert b"Plan." not in body and b"Hm." not in body


@pytest.mark.parametrize("provider", ["chat", "responses"])
def test_a_moving_marker_does_not_change_the_translation(provider):
    as_string = ask({"role": "user", "content": "Go"}, model=f"{provider}/gpt")
    assert plan(ask(human(marked(say("Go"))), model=f"{provider}/gpt"), TABLE)[1] == plan(as_string, TABLE)[1]


@pytest.mark.parametrize("fields", [{"thread": {"type": "continue"}}, {"messages": [human({"type": "image"})]}])
def test_an_untranslatable_request_is_a_400(fields):
    with pytest.raises(ApiError, match='provider "chat"') as refused:
        plan(ask(model="chat/gpt") | fields, TABLE)
    assert refused.value.status == 400


async def test_the_estimate_does_not_count_base64(serve, upstream):
    image = IMAGE | {"source": IMAGE["source"] | {"data": "A" * 400_000}}
    proxy = await serve(upstream, config='providers.chat = {format = "openai-chat", base_url = "${UP}"}')
    counted = await proxy.post(ask(human("word " * 800, image), model="chat/gpt"), "/v1/messages/count_tokens")
    assert 2600 < counted.json["input_tokens"] < 2800 and not upstream.seen


def test_signatures_of_the_first_format_stay_readable():
    stored = "seamline.v1.eyJwcm92aWRlciI6ImNoYXQiLCJmaWVsZCI6InJlYXNvbmluZyJ9"
    assert signatures.read_signature(stored) == signatures.Reasoning("chat", "reasoning")
    assert signatures.read_signature("seamline.v1.!") is signatures.read_signature("seamline.v2.e30=") is None


def chat_messages(*history, **fields):
    made = sent(ask(*history, model="chat/gpt", **fields), TABLE)["messages"]
    return [(message["role"], message["content"]) for message in made]


def test_a_compaction_stands_for_all_before_it():
    failed, summary = ({"type": "compaction", "content": content} for content in (None, "Short."))
    history = human("Old", IMAGE), model(tool_use()), human(tool_result()), model("Older", summary, "Since.")
    assert chat_messages(*history, human("Go"), model(failed, "a"), human("On"), system="Be brief.") == [
        ("system", "Be brief."),
        ("user", "A summary of the conversation so far:\n\nShort."),
        ("assistant", "Since."),
        ("user", "Go"),
        ("assistant", "a"),
        ("user", "On"),
    ]


def test_a_system_message_is_cleared_by_any_later_user_message():
    old, new = (notice(words) | {"clear_at": "next_user_message"} for words in ("Old", "New"))
    shown = chat_messages(human("Go"), old, model(tool_use()), human(tool_result()), new)
    assert [content for role, content in shown if role == "system"] == ["New"]


def test_once_a_provider_has_given_a_phase_every_message_has_one():
    label = thought(signatures.mint_signature(signatures.Reasoning("responses", phase="commentary")), "")
    history = [human("Go"), model("a"), human("On"), model(label, "b"), human("On"), model("c", tool_use())]
    items = sent(ask(*history, human(tool_result()), model("d"), human("On"), model="responses/gpt"), TABLE)["input"]
    phases = [item.get("phase") for item in items if item.get("role") == "assistant"]
    assert phases == [None, "commentary", "commentary", "final_answer"]
    assert not any(item["type"] == "reasoning" for item in items)
