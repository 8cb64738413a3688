"""Each rule's exact mend, and the healthy shapes that look like its damage."""

import pytest

from proxy.messages.outline.advisor_shape import BETA
from proxy.messages.repairs import rules
from proxy.messages.repairs.removal import STAND_IN
from tests.support.blocks import (
    ADVISOR_TOOL,
    SEARCH_TOOL,
    WEB_TOOL,
    advises,
    ask,
    asks,
    browsed,
    change,
    defines,
    dump,
    function,
    human,
    kinds,
    marked,
    model,
    notice,
    refers,
    say,
    searched,
    thought,
    tool_result,
    tool_use,
)
from tests.support.mending import plan, refusal, sent, table_for

GAP = say("(omitted)")
LABEL = say("Output of an earlier tool call:")
INTERRUPTED = tool_result("t1", "The tool call was interrupted before it returned a result.", is_error=True)
EFFORT = {"role": "system", "content": [], "output_config": {"effort": "low"}}
STALE = searched("Gone")
GO, NEXT = human("Go"), human("Next")
TOOLS = [ADVISOR_TOOL, SEARCH_TOOL, WEB_TOOL]
GATEWAY = table_for('[providers.gateway]\nbase_url = "http://127.0.0.1:1"')

MENDS = {
    "tool-search-pair": {
        "beside text": ([GO, model("a", *STALE, "b"), NEXT], [GO, model("a", "b"), NEXT]),
        "alone": ([GO, model(*STALE), NEXT], [GO, NEXT]),
        "between thinking": (
            [GO, model(thought(), *STALE, thought(), "a"), NEXT],
            [GO, model(thought(), GAP, thought(), "a"), NEXT],
        ),
        "after thinking": ([GO, model(thought(), *STALE), NEXT], [GO, model(thought(), GAP), NEXT]),
        "after a system message": ([GO, notice("n"), model(*STALE), NEXT], [GO, notice("n"), model(GAP), NEXT]),
        "before a system message": ([GO, model("a", *STALE), notice("n")], [GO, model("a"), human(GAP), notice("n")]),
        "marker to an earlier message": (
            [{"role": "user", "content": "Go"}, model(thought(), STALE[0], marked(STALE[1], "1h"), "a"), NEXT],
            [human(marked(say("Go"), "1h")), model(thought(), "a"), NEXT],
        ),
        "another search tool": ([GO, model(*searched("tool_search_tool_regex"), "a"), NEXT], [GO, model("a"), NEXT]),
    },
    "tool-reference": {
        "one of two": (
            [GO, model(tool_use()), human(tool_result("t1", [refers("Gone"), refers("Bash")]))],
            [GO, model(tool_use()), human(tool_result("t1", [refers("Bash")]))],
        ),
        "the only one": (
            [GO, model(tool_use()), human(tool_result("t1", [refers("Gone")]))],
            [GO, model(tool_use()), human(tool_result("t1", [say("The tools found here are no longer available.")]))],
        ),
        "mixed with text": (
            [GO, model(tool_use()), human(tool_result("t1", [say("a"), refers("Bash")]))],
            [GO, model(tool_use()), human(tool_result("t1", [refers("Bash")]), "a")],
        ),
        "a removal": ([GO, notice(change("removal", "Gone"))], [GO]),
        "with output_config": (
            [GO, EFFORT | notice(change("addition", "Gone"))],
            [GO, EFFORT | notice(GAP)],
        ),
    },
    "advisor-malformed": {
        "input": ([GO, model(asks(arguments={"q": 1}), advises(), "a"), NEXT], [GO, model("a"), NEXT]),
        "id": ([GO, model(asks("call-1"), advises("call-1"), "a"), NEXT], [GO, model("a"), NEXT]),
        "id that is no string": ([GO, model(asks([1]), advises([1]), "a"), NEXT], [GO, model("a"), NEXT]),
        "content": ([GO, model(asks(), advises(content="text"), "a"), NEXT], [GO, model("a"), NEXT]),
        "only that pair": (
            [GO, model(asks(), advises(text=None)), NEXT, model(asks(), advises()), NEXT],
            [GO, NEXT, model(asks(), advises()), NEXT],
        ),
    },
    "advisor-split": {
        "rejoined": (
            [GO, model(asks()), human("hook"), model(advises(), tool_use()), human(tool_result(), "more")],
            [GO, model(asks(), advises(), tool_use()), human(tool_result(), "hook", "more")],
        ),
        "past a pending call": (
            [GO, model(asks()), human("hook"), model(advises(), asks("srvtoolu_2"), tool_use()), human(tool_result()),
             model(advises("srvtoolu_2")), NEXT],
            [GO, model(asks(), advises(), asks("srvtoolu_2"), tool_use()), human(tool_result()),
             model(advises("srvtoolu_2")), human("hook", "Next")],
        ),
        "results intervene": (
            [GO, model(asks(), tool_use()), human(tool_result(), "hook"), model(advises()), NEXT],
            [GO, model(tool_use()), human(tool_result(), "hook"), model(asks(), advises()), NEXT],
        ),
        "a system message intervenes": (
            [GO, model("a", asks()), human("hook"), notice("n"), model(advises()), NEXT],
            [GO, model("a"), human("hook"), notice("n"), model(asks(), advises()), NEXT],
        ),
        "nowhere to go": (
            [GO, model("a", asks()), human("hook"), model(advises())],
            [GO, model("a"), human("hook"), model(asks(), advises())],
        ),
    },
    "advisor-orphan-result": {
        "restored": ([GO, model("a", advises()), NEXT], [GO, model("a", asks(), advises()), NEXT]),
        "repeated": (
            [GO, model(asks(), advises(), advises()), NEXT],
            [GO, model(asks(), advises(), asks("srvtoolu_1_repeat1"), advises("srvtoolu_1_repeat1")), NEXT],
        ),
        "in a user message": ([human(advises(text="a"))], [human("Advice from the advisor:\na")]),
    },
    "server-tool-orphan": {
        "abandoned call": ([GO, model("a", asks()), NEXT], [GO, model("a"), NEXT]),
        "result": ([GO, model(browsed()[1], "a"), NEXT], [GO, model("a"), NEXT]),
        "foreign id": ([GO, model(*browsed("ws.1"), "a"), NEXT], [GO, model("a"), NEXT]),
    },
    "missing-tool-result": {
        "absent": ([GO, model(tool_use()), NEXT], [GO, model(tool_use()), human(INTERRUPTED, "Next")]),
        "one of two": (
            [GO, model(tool_use(), tool_use("t2")), human(tool_result("t2"))],
            [GO, model(tool_use(), tool_use("t2")), human(tool_result("t2"), INTERRUPTED)],
        ),
        "in a later message": (
            [GO, model(tool_use()), human("note"), human(tool_result())],
            [GO, model(tool_use()), human(tool_result(), "note")],
        ),
        "behind a system message": (
            [GO, model(tool_use()), notice("n"), human(tool_result())],
            [GO, model(tool_use()), human(tool_result()), notice("n")],
        ),
        "no user": ([GO, model(tool_use()), notice("n")], [GO, model(tool_use()), human(INTERRUPTED), notice("n")]),
    },
    "orphan-tool-result": {
        "before a valid one": (
            [GO, model(tool_use()), human(tool_result("old", "rows"), tool_result())],
            [GO, model(tool_use()), human(tool_result(), LABEL, "rows")],
        ),
        "a second result": (
            [GO, model(tool_use()), human(tool_result(), marked(tool_result("t1", [say("again")])))],
            [GO, model(tool_use()), human(tool_result(), LABEL, marked(say("again")))],
        ),
    },
    "empty-content": {
        "text": ([human("", "Go")], [GO]),
        "a blank message": ([GO, model(" \n"), NEXT], [GO, NEXT]),
        "no content": ([GO, {"role": "assistant", "content": ""}, NEXT], [GO, NEXT]),
        "the final user message": ([GO, model("a"), human("")], [GO, model("a"), human(GAP)]),
        "an error result": (
            [GO, model(tool_use()), human(tool_result("t1", [], is_error=True))],
            [GO, model(tool_use()), human(tool_result("t1", "The tool failed without a message.", is_error=True))],
        ),
    },
    "foreign-thinking": {
        "unsigned": ([GO, model(thought(""), "a"), NEXT], [GO, model("a"), NEXT]),
        "minted": ([GO, model(thought("seamline.v1.e30="), "a"), NEXT], [GO, model("a"), NEXT]),
    },
    "cache-markers": {
        "five": ([human(*(marked(say(t)) for t in "abcde"))], [human("a", *(marked(say(t)) for t in "bcde"))]),
        "order": ([human(marked(say("a")), marked(say("b"), "1h"))], [human(marked(say("a")), marked(say("b"), "5m"))]),
    },
}  # fmt: skip

RUNNING = tool_result(status="running")
HEALTHY = {
    "a call pending at the tail": ask(GO, model("a", asks()), tools=TOOLS),
    "a result in the next assistant message": ask(GO, model(asks()), model(advises(), "a"), NEXT, tools=TOOLS),
    "a result after a results-only turn": ask(
        GO, model(asks(), tool_use()), human(tool_result()), notice("n"), model(advises(), "a"), NEXT, tools=TOOLS
    ),
    "advice with no declaration": ask(GO, model(asks(), advises(), "a"), NEXT),
    "an unknown variant": ask(GO, model(asks() | {"x": 1}, advises(content={"type": "advisor_future"})), NEXT),
    "an unknown kind of pair": ask(
        GO, model({"type": "future_tool_use", "id": "f"}, {"type": "future_tool_result", "tool_use_id": "f"}), NEXT
    ),
    "references with no search tool": ask(GO, model(tool_use()), human(tool_result("t1", [refers("Bash")]))),
    "an inline tool": ask(
        GO, notice(defines(function("Late"))), model(tool_use()), human(tool_result("t1", [refers("Late")]))
    ),
    "an MCP server's tool": ask(GO, model(*STALE), NEXT, tools=[SEARCH_TOOL, {"type": "mcp_toolset"}]),
    "signed empty thinking": ask(GO, model(thought(text=""), "a"), NEXT),
    "blank text beside a call": ask(GO, model("\n\n", tool_use()), human(tool_result(content=""))),
    "an effort change before a result": ask(GO, model(tool_use()), EFFORT, human(tool_result())),
    "parted results": ask(GO, model(tool_use(), tool_use("t2")), human(tool_result("t2")), human(tool_result())),
    "running results": ask(GO, model(tool_use()), *[human(RUNNING), model("a")] * 2, human(tool_result())),
    "one id in two turns": ask(GO, *[model(tool_use()), human(tool_result())] * 2),
    "a search that found the search tool": ask(GO, model(*searched(SEARCH_TOOL["name"]), "a"), NEXT, tools=TOOLS),
    "an empty final assistant message": ask(GO, model()),
    "a thread continuation": ask(human(tool_result("t1", [refers("Gone")])), thread={"type": "continue"}),
}  # fmt: skip


@pytest.mark.parametrize(
    ("rule", "before", "after"),
    [pytest.param(rule, *case, id=f"{rule}: {name}") for rule, cases in MENDS.items() for name, case in cases.items()],
)
def test_the_mend(rule, before, after):
    damaged = ask(*before, tools=TOOLS)
    assert refusal(damaged) is not None
    assert sent(damaged) == ask(*after, tools=TOOLS)
    assert plan(damaged)[0].reasons == [rule]
    assert refusal(sent(damaged)) is None


@pytest.mark.parametrize("request_", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_shape_is_left_alone(request_):
    body = dump(request_)
    assert plan(body)[1] is body


def test_the_stand_in_never_changes():
    assert STAND_IN.raw == dump(GAP), "it is part of users' cached prefixes"


def test_search_history_needs_a_search_tool():
    assert sent(ask(GO, model(*searched("Bash"), "a"), NEXT))["messages"][1] == model("a")


def test_a_reference_inside_tools_is_dead():
    assert sent(ask(tools=[marked(refers("Bash"))]))["tools"] == [marked(function("Bash"))]


def test_a_pending_call_needs_the_declaration():
    assert sent(ask(GO, model(asks(), tool_use()), human(tool_result())))["messages"][1] == model(tool_use())


@pytest.mark.parametrize("ids", [("a.b", "a:b"), ("same", "same")])
def test_ids_are_renamed_in_call_and_result_alike(ids):
    damaged = ask(GO, model(*map(tool_use, ids)), human(*map(tool_result, ids, ("first", "second"))))
    _, calls, results = (message["content"] for message in sent(damaged)["messages"])
    assert [(r["tool_use_id"], r["content"]) for r in results] == [
        (calls[0]["id"], "first"),
        (calls[1]["id"], "second"),
    ]
    assert refusal(sent(damaged)) is None and plan(damaged)[0].repairs.keys() == {"tool-id"}


def test_a_gateway_keeps_its_own_ids_and_unsigned_thinking():
    body = dump(ask(GO, model(thought(""), *browsed("ws.1"), tool_use("a.b")), human(tool_result("a.b"))))
    assert plan(body, GATEWAY)[1] is body
    assert kinds(sent(ask(GO, model(thought("seamline.v9.x"), "a"), NEXT), GATEWAY)["messages"][1]["content"]) == [
        "text"
    ]


def test_markers_outside_the_messages_count():
    request = ask(
        human(marked(say("a")), marked(say("b"))),
        tools=[marked(function("T"))],
        system=[say(""), marked(say("s"), "1h")],
        cache_control={"type": "ephemeral", "ttl": "1h"},
    )
    mended = sent(request)
    assert mended["messages"] == [human("a", marked(say("b")))]
    assert (mended["system"], mended["cache_control"]["ttl"]) == ([marked(say("s"), "5m")], "5m")


def test_markers_inside_a_result_count():
    parts = [marked(say(text)) for text in "abcdef"]
    mended = sent(ask(GO, model(tool_use()), human(tool_result("t1", parts))))
    assert mended["messages"][2] == human(tool_result("t1", [say("a"), say("b"), *parts[2:]]))


def test_the_beta_is_added_without_touching_the_body():
    body = dump(ask(GO, model(asks(), advises()), NEXT))
    made, out = plan(body, betas=("other",))
    assert out is body and made.request.betas == ("other", BETA) and made.reasons == ["advisor-beta"]


def test_a_lone_surrogate_keeps_its_length():
    body = dump(ask(human("CUT"))).replace(b"CUT", rb"\ud83d")
    made, out = plan(body)
    assert out == body.replace(b"d83d", b"fffd") and made.repairs == {"lone-surrogate": 1}


def test_work_grows_in_step_with_the_damage(monkeypatch):
    passes = []
    draft = type(plan(ask())[0].draft)
    original = draft.set_messages
    monkeypatch.setattr(draft, "set_messages", lambda self, messages: passes.append(1) or original(self, messages))
    damage = [message for cases in MENDS.values() for before, _ in cases.values() for message in (*before, model("a"))]

    def passes_for(copies):
        passes.clear()
        assert set(plan(ask(*damage * copies, NEXT, tools=TOOLS))[0].repairs) >= set(MENDS)
        return len(passes)

    assert passes_for(20) == passes_for(2) < 3 * len(rules.RULES)
