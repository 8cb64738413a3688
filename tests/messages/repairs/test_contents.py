"""Mends and heals of what blocks and tools hold: images, citations, calls, error results and schemas."""

import struct

import pytest

from proxy.messages.repairs import healing
from proxy.messages.wire import pictures
from tests.support.blocks import (
    ADVISOR_TOOL,
    DOCUMENT,
    FALLBACK,
    SEARCH_TOOL,
    advises,
    ask,
    asks,
    browsed,
    citing,
    defines,
    dump,
    function,
    human,
    kinds,
    marked,
    model,
    notice,
    picture,
    png,
    refers,
    say,
    searched,
    server_use,
    thought,
    tool_result,
    tool_use,
)
from tests.support.mending import healed, plan, refusal, sent, table_for

GO, NEXT, PICKY = human("Go"), human("Next"), human("[sim: picky]")
TOOLS = [ADVISOR_TOOL, SEARCH_TOOL]
GAP = say("(omitted)")
SHOT = picture(png())
NO_IMAGE = say("(An empty image was left out.)")
LEFT_OUT = say("(An image was left out, because the API could not take it.)")
NO_MESSAGE = tool_result("t1", "The tool failed without a message.", is_error=True)
STATE = {"tabs": [], "type": "browser_state"}
LOST_SEARCH = browsed("srvtoolu_b", "lost")[1]
BROWSER = {"toolset_name": "browser"}
JPEG = b"\xff\xd8\xff\xe0\0\4ab\xff\xc0" + struct.pack(">HBHH", 7, 8, 30, 2400) + b"\xff\xda..\xff\xd9"
GIF = b"GIF89a" + struct.pack("<HH", 2400, 30) + b"..\0;"


def webp(kind, header):
    return b"RIFF" + struct.pack("<I", 12 + len(header)) + b"WEBP" + kind + struct.pack("<I", len(header)) + header


WEBPS = [
    webp(b"VP8X", bytes(4) + (2399).to_bytes(3, "little") + (29).to_bytes(3, "little")),
    webp(b"VP8L", b"/" + struct.pack("<I", 29 | 2399 << 14)),
    webp(b"VP8 ", bytes(6) + struct.pack("<HH", 2400, 30)),
]


def failed(*parts, call_id="t1"):
    return tool_result(call_id, list(parts), is_error=True)


def fetched(call_id):
    result = {"type": "web_fetch_tool_result", "tool_use_id": call_id, "content": {"type": "web_fetch_result"}}
    return [server_use("web_fetch", call_id), result]


MENDS = {
    "error-result: an image follows the results": (
        [GO, model(tool_use(), tool_use("t2")), human(failed(say("No"), SHOT), tool_result("t2"), "Again")],
        [GO, model(tool_use(), tool_use("t2")), human(failed(say("No")), tool_result("t2"), SHOT, "Again")],
    ),
    "error-result: nothing else in it": (
        [GO, model(tool_use()), human(failed(SHOT))], [GO, model(tool_use()), human(NO_MESSAGE, SHOT)],
    ),
    "error-result: a server call is waiting": (
        [GO, model(asks(), tool_use()), human(failed(SHOT))],
        [GO, model(asks(), tool_use()), human(failed(say("(image omitted)")))],
    ),
    "error-result: a reference": (
        [GO, model(tool_use()), human(failed(refers("Bash")))],
        [GO, model(tool_use()), human(failed(say("Tool found: Bash")))],
    ),
    "image-data: labels": (
        [human(*(picture(data, "jpg") for data in (png(), JPEG, GIF, WEBPS[0])))],
        [human(SHOT, picture(JPEG, "jpeg"), picture(GIF, "gif"), picture(WEBPS[0], "webp"))],
    ),
    "image-data: in a result": (
        [GO, model(tool_use()), human(tool_result("t1", [picture(png(), "gif"), marked(picture(b"")), SHOT]))],
        [GO, model(tool_use()), human(tool_result("t1", [SHOT, marked(NO_IMAGE), SHOT]))],
    ),
    "tool-call-name: characters count": (
        [GO, model(tool_use(name="\u00e9" * 201)), human(tool_result())],
        [GO, model(tool_use(name="\u00e9" * 200)), human(tool_result())],
    ),
    **{
        f"tool-call-input: {value!r}": (
            [GO, model(tool_use() | {"input": value}), human(tool_result())],
            [GO, model(tool_use(arguments={} if value is None else {"input": value})), human(tool_result())],
        )
        for value in (None, "", [1], 0)
    },
    "toolset-name: added and removed": (
        [GO, model(tool_use() | BROWSER, tool_use("t2")), human(tool_result(), tool_result("t2") | BROWSER)],
        [GO, model(tool_use() | BROWSER, tool_use("t2")), human(tool_result() | BROWSER, tool_result("t2"))],
    ),
    "orphan-tool-result: a browser's state": (
        [human(tool_result("t1", [STATE]) | BROWSER)], [human("Output of an earlier tool call:", dump(STATE).decode())],
    ),
    "trailing-thinking: over two messages": ([GO, model(thought()), model(thought(), thought())], [GO]),
    "trailing-thinking: behind a system message": ([GO, notice("Note"), model(thought())], [GO, notice("Note")]),
    "empty-content: a compaction": (
        [GO, model({"type": "compaction", "content": ""}, "a"), NEXT], [GO, model("a"), NEXT],
    ),
    "dangling-citation: the sound ones stay": (
        [human(DOCUMENT), model(citing("a", 0, 1, "gone"), citing("b", 1)), human(DOCUMENT)],
        [human(DOCUMENT), model(citing("a", 0), "b"), human(DOCUMENT)],
    ),
    "server-tool-orphan: a lost search takes its citations": (
        [GO, model(*browsed("srvtoolu_a", "kept"), LOST_SEARCH, citing("a", "kept", "lost")), NEXT],
        [GO, model(*browsed("srvtoolu_a", "kept"), citing("a", "kept")), NEXT],
    ),
    "server-tool-orphan: a lost page takes its citations": (
        [human(DOCUMENT), model(*fetched("foreign"), *fetched("srvtoolu_b"), citing("a", 0, 1)), NEXT],
        [human(DOCUMENT), model(*fetched("srvtoolu_b"), citing("a", 0)), NEXT],
    ),
    "server-tool-orphan: a call before a fallback": (
        [GO, model(asks(), FALLBACK, tool_use()), human(tool_result())],
        [GO, model(FALLBACK, tool_use()), human(tool_result())],
    ),
    "tool-search-orphan-result: the call is restored": (
        [GO, model(searched("Bash")[1], "a"), NEXT],
        [GO, model(searched()[0] | {"input": {"query": "Bash"}}, searched("Bash")[1], "a"), NEXT],
    ),
}  # fmt: skip
RESUMING = {"resumption": {"type": "enabled"}}
HEALTHY = {
    "a name of 200 characters": ask(GO, model(tool_use(name="\u00e9" * 200)), human(tool_result())),
    "images by address": ask(human({"type": "image", "source": {"type": "url", "url": "https://example.com/a"}})),
    "a failed compaction": ask(GO, model({"type": "compaction", "content": None}, "a"), NEXT),
    "a document in a result": ask(
        GO, model(tool_use()), human(tool_result("t1", [DOCUMENT])), model(citing("a", 0)), NEXT
    ),
    "a search result, whose source is text": ask(
        human({"type": "search_result", "source": "https://example.com", "content": [say("a")]}),
        model(say("a") | {"citations": [{"type": "search_result_location", "search_result_index": 0}]}),
        NEXT,
    ),
    "citations in a thread": ask(model(citing("a", 3)), NEXT, thread={"type": "continue"}),
    "nameless toolsets": ask(tools=[{"type": f"{kind}_toolset_20260801"} for kind in ("browser", "computer")]),
    "a nested union": ask(tools=[function("F", input_schema={"properties": {"oneOf": {"anyOf": [{}]}}})]),
    "thinking that a token resumes": ask(GO, model(thought()), resumption={"type": "enabled", "token": "t"}),
    "calls before a fallback, with resumption": ask(
        GO, model(asks(), tool_use("t0"), FALLBACK, tool_use()), human(tool_result(), "More"), tools=TOOLS, **RESUMING
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", MENDS)
def test_the_mend(name):
    before, after = (ask(*messages, tools=TOOLS) for messages in MENDS[name])
    assert refusal(before) is not None and refusal(after) is None
    assert sent(before) == after and plan(before)[0].reasons == [name.partition(":")[0]]


@pytest.mark.parametrize("request_", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_shape_is_left_alone(request_):
    body = dump(request_)
    assert refusal(request_) is None and plan(body)[1] is body


def test_a_translated_request_needs_results_for_calls_before_a_fallback():
    table = table_for('providers.anthropic = {base_url = "http://127.0.0.1:1/v1", format = "openai-chat"}')
    assert "missing-tool-result" in plan(HEALTHY["calls before a fallback, with resumption"], table)[0].repairs


def test_an_image_is_known_behind_escaped_slashes():
    assert sent(dump(ask(human(picture(JPEG)))).replace(b"/", rb"\/")) == ask(human(picture(JPEG, "jpeg")))


def test_a_healthy_request_decodes_no_image(monkeypatch):
    monkeypatch.delattr("proxy.messages.repairs.images.Attachment")
    assert plan(ask(human(SHOT, picture(png(), "gif"))))[0].reasons == ["image-data"]


def test_the_first_tool_of_a_name_stays():
    assert sent(ask(tools=[marked(function("Bash", description="Again"))]))["tools"] == [marked(function("Bash"))]
    deferred_first = ask() | {"tools": [function("A", defer_loading=True), function("A")]}
    assert sent(deferred_first)["tools"] == [function("A")]


def branch(*required, **properties):
    return {"properties": properties, "required": list(required)}


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
LOOP = {"a": {"allOf": [branch("x", x=TEXT), {"$ref": "#/$defs/a"}]}}


@pytest.mark.parametrize(
    ("schema", "flat"),
    [
        (
            {"anyOf": [branch("k", "a", k=TEXT, a=TEXT), branch("k", "b", k=NUMBER, b=TEXT)], "description": "d"},
            branch("k", k={"anyOf": [TEXT, NUMBER]}, a=TEXT, b=TEXT) | {"description": "d"},
        ),
        (
            branch("r", r=TEXT) | {"allOf": [branch("a", a=TEXT), branch("b", b=TEXT)]},
            branch(*"rab", r=TEXT, a=TEXT, b=TEXT),
        ),
        ({"$defs": LOOP, "oneOf": [{"$ref": "#/$defs/a"}]}, branch("x", x=TEXT) | {"$defs": LOOP}),
        ({"oneOf": [{"anyOf": [branch("a", a=TEXT)]}, True]}, {"properties": {"a": TEXT}}),
        ({"oneOf": [{"additionalProperties": False}] * 2}, {"properties": {}, "additionalProperties": False}),
    ],
)
def test_a_root_union_becomes_one_object(schema, flat):
    def request(schema):
        return ask(GO, notice(defines(function("G", input_schema=schema))), tools=[function("F", input_schema=schema)])

    assert refusal(request(schema)) and sent(request(schema)) == request(flat | {"type": "object"})


SMALL = [picture(png(comment=b"%d" % number)) for number in range(20)]
HEALS = {
    "image-refused: every heavy one": (
        [human(picture(png(comment=bytes(4 << 20))), SHOT, picture(png(2, comment=bytes(4 << 20))))],
        [human(LEFT_OUT, SHOT, LEFT_OUT)],
    ),
    "image-refused: every wide one of many": (
        [human(picture(png(2001)), picture(png(2000)), marked(picture(JPEG, "jpeg")), *SMALL)],
        [human(LEFT_OUT, picture(png(2000)), marked(LEFT_OUT), *SMALL)],
    ),
    "image-refused: every broken one": (
        [GO, model(tool_use()), human(tool_result("t1", [picture(png()[:-9]), SHOT]), picture(b"<html>"))],
        [GO, model(tool_use()), human(tool_result("t1", [LEFT_OUT, SHOT]), LEFT_OUT)],
    ),
    "final-thinking: every such turn": (
        [GO, model(thought()), NEXT, model("a", thought()), NEXT, model(thought()), model("b"), NEXT],
        [GO, model(thought(), GAP), NEXT, model("a", thought(), GAP), NEXT, model(thought()), model("b"), NEXT],
    ),
    "search-reference: the other finds stay": (
        [GO, model(*searched(SEARCH_TOOL["name"], "Bash"), "a"), PICKY], [GO, model(*searched("Bash"), "a"), PICKY],
    ),
    "citation-refused: the listed ones stay": (
        [GO, model(*browsed("srvtoolu_a", "kept"), citing("a", "kept", "gone"), citing("b", "lost")), NEXT],
        [GO, model(*browsed("srvtoolu_a", "kept"), citing("a", "kept"), "b"), NEXT],
    ),
    "inner-marker: with its lifetime": (
        [GO, model(tool_use()), human(tool_result("t1", [marked(say("a"), "1h"), say("b")]), "[sim: picky]")],
        [GO, model(tool_use()), human(marked(tool_result("t1", [say("a"), say("b")]), "1h"), "[sim: picky]")],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", HEALS)
def test_the_heal(name):
    before, after = (ask(*messages, tools=TOOLS) for messages in HEALS[name])
    assert sent(before) == before, "some hosts take it"
    accepted, lessons, resends = healed(before)
    assert (accepted, list(lessons), resends) == (after, [name.partition(":")[0]], 1)


def test_when_the_bad_image_cannot_be_told_all_go_but_later_ones_stay():
    def host(request):
        return "Could not process image" if SMALL[0] in request["messages"][0]["content"] else None

    accepted, lessons, _ = healed(ask(human(*SMALL[:2])), host=host)
    later = sent(ask(human(*SMALL[:2]), model("a"), human(SMALL[2])), lessons=lessons)
    assert later["messages"] == [*accepted["messages"], model("a"), human(SMALL[2])]
    assert accepted["messages"] == [human(LEFT_OUT, LEFT_OUT)]


def test_modified_thinking_is_healed_only_where_two_blocks_touch():
    def host(request):
        words = "`thinking` or `redacted_thinking` blocks in the latest assistant message cannot be modified."
        return words if "thinking" in kinds(request["messages"][1]["content"]) else None

    assert healing.THINKING in healed(ask(GO, model(thought(), thought("b3RoZXI="), "a"), NEXT), host=host)[1]
    with pytest.raises(AssertionError, match="cannot be modified"):
        healed(ask(GO, model(thought(), asks(), advises(), thought(), "a"), NEXT), host=host)


@pytest.mark.parametrize("file", [png(30, 2400), JPEG, GIF, *WEBPS])
def test_an_image_file_shows_its_size_and_whether_it_is_whole(file):
    assert pictures.longest_side(file) == 2400 and pictures.is_whole(file)
    assert not any(pictures.is_whole(file[:length]) for length in range(len(file)))
    assert pictures.longest_side(file[:7]) is None


def test_a_garbled_png_is_not_whole():
    assert not pictures.is_whole(png(comment=b"good").replace(b"good", b"evil"))


def test_a_part_that_cannot_be_read_teaches_nothing():
    body = dump(ask(GO, model(tool_use()), human(tool_result("t1", [SHOT | {"id": 7}])))).replace(b":7}", b":1e999}")
    refused = healing.Refusal(400, "Could not process image", "", plan(body)[0].draft, {})
    assert healing.diagnose(refused, healing.HEALS, injected=False) == {}
