import pytest

from proxy.messages.outline.advisor_shape import BETA
from proxy.messages.outline.read import read_request
from proxy.routing.policy.plan import Ask, plan_attempt
from proxy.routing.table import UNLIMITED
from tests.support.blocks import (
    ADVISOR_TOOL,
    SEARCH_TOOL,
    WEB_TOOL,
    ask,
    change,
    defines,
    dump,
    function,
    human,
    marked,
    model,
    notice,
    refers,
    say,
    searched,
    tool_result,
    tool_use,
)
from tests.support.mending import plan, refusal, sent, table_for

MANY = [function(f"mcp_{n}") for n in range(11)]
EXPAND = table_for('providers.gateway = {base_url = "http://127.0.0.1:1", tool_search = "expand"}')
LATE, UNUSED = function("Late", defer_loading=True), function("Unused", defer_loading=True)


def loaded(request):
    return [tool["name"] for tool in request["tools"] if not tool.get("defer_loading")]


def test_the_rest_are_deferred_in_the_clients_order():
    tools = [function("rEaD"), WEB_TOOL, *MANY, marked(function("last", type="custom", defer_loading=False), "1h")]
    out = sent(ask(tools=tools, tool_choice={"type": "tool", "name": "mcp_3"}))
    assert [tool["name"] for tool in out["tools"][1:-1]] == [tool["name"] for tool in tools]
    assert loaded(out) == ["Bash", "rEaD", "web_search", "mcp_3", "tool_search_tool_regex"]
    assert out["tools"][-1]["cache_control"]["ttl"] == "1h" and refusal(out) is None


@pytest.mark.parametrize(
    ("request_", "config"),
    [
        (ask(tools=MANY[1:]), ""),
        (ask(tools=[*MANY, LATE]), ""),
        (ask(tools=[*MANY, SEARCH_TOOL]), ""),
        (ask(tools=MANY, thread={"type": "continue"}), ""),
        (ask(tools=MANY), "server.tool_search = false"),
        (ask(tools=MANY), "server.tool_search_threshold = 13"),
        (ask(tools=[function("Mine")]), 'server = {tool_search_threshold = 2, tool_search_core = ["bash", "mine"]}'),
        (ask(tools=MANY), 'providers.gateway.base_url = "http://127.0.0.1:1"'),
    ],
)
def test_injection_stands_down(request_, config):
    body = dump(request_)
    assert plan(body, table_for(config))[1] is body


def test_repairs_see_the_injected_tool_and_run_without_it():
    request = ask(human("Go"), model(*searched("mcp_1"), "a"), human("More"), tools=MANY)
    assert plan(request)[0].reasons == ["tool-search-injected"]
    assert plan(request, table_for("server.tool_search = false"))[0].reasons == ["tool-search-pair"]


def test_expanding_sends_what_history_has_referenced():
    history = human("Go"), model(tool_use()), human(tool_result("t1", [refers("Late")]))
    out = sent(ask(*history, tools=[LATE, UNUSED]), EXPAND)
    assert out["tools"] == [function("Bash"), function("Late")]
    assert out["messages"][2] == human(tool_result("t1", [say("Tool loaded: Late")]))


def test_expanding_sends_all_when_nothing_else_could_load_them():
    request = ask(human("Go"), model(*searched("Late")), human("More"), tools=[LATE, UNUSED, marked(SEARCH_TOOL)])
    assert sent(request, EXPAND)["tools"] == [function("Bash"), function("Late"), marked(function("Unused"))]
    assert sent(request, EXPAND)["messages"][1] == model("Tools found: Late")
    request["tools"].append(function("ToolSearch"))
    assert loaded(sent(request, EXPAND)) == ["Bash", "Late", "ToolSearch"]


def test_expanding_applies_tool_changes():
    out = sent(ask(human("Go"), notice(defines(function("New")), change("removal", "Bash"))), EXPAND)
    assert out["tools"] == [function("New")] and out["messages"][1] == notice("Tool loaded: New", "Tool removed: Bash")


def test_a_remembered_injection_equals_a_fresh_one_whatever_the_config():
    body = dump(ask(tools=[*MANY, ADVISOR_TOOL, function("Mine")]))
    outline, _ = read_request(body)
    without_advisor = 'providers.a = {base_url = "http://127.0.0.1:1", tool_search = "inject"}'
    sent_bodies = set()
    for table in map(table_for, ("", "", 'server.tool_search_core = ["mine"]', without_advisor, "")):
        target = table.resolve(outline.envelope.model).targets[0]
        reused = plan_attempt(Ask(body, outline, 0, (BETA,), UNLIMITED, "native"), table, target)
        assert b"".join(reused.request.body) == plan(body, table)[1] and reused.injected
        sent_bodies.add(b"".join(reused.request.body))
    assert len(sent_bodies) == 3


def replayed_without_its_call(*tools):
    """As pydantic-ai starts its next run: the found tool has moved to the end, and is marked deferred."""
    tools = [*(function(f"op{n}") for n in range(12)), function("Found", defer_loading=True), *tools]
    return ask(human("Go"), model(searched("Found")[1], "a"), human("More"), tools=tools)


def test_a_client_that_defers_what_was_found_keeps_its_search():
    assert plan(replayed_without_its_call())[0].reasons == ["tool-search-injected", "tool-search-orphan-result"]
    assert not plan(replayed_without_its_call(function("Own", defer_loading=True)))[0].injected


def test_without_injection_what_was_found_is_loaded():
    mended = sent(replayed_without_its_call(), table_for("server.tool_search = false"))
    assert mended["tools"][-1] == function("Found") and mended["messages"][1] == model("a")


@pytest.mark.parametrize(
    ("agent", "is_injected"), [(b"ai/6.0.347 ai-sdk/provider-utils/4.0.69", False), (b"Anthropic/Python 2.25", True)]
)
def test_the_vercel_ai_sdk_is_left_alone(agent, is_injected):
    assert plan(ask(tools=[function(f"op{n}") for n in range(12)]), user_agent=agent)[0].injected == is_injected


def test_tools_that_must_be_chosen_from_stay_in_sight():
    request = ask(tools=MANY, tool_choice={"type": "any"})
    assert sent(request) == request and plan(request | {"tool_choice": {"type": "auto"}})[0].injected


def test_a_deferred_advisor_is_no_sign_of_the_clients_own_search():
    advisor = ADVISOR_TOOL | {"defer_loading": True}
    made, body = plan(ask(tools=[*MANY, advisor]))
    assert made.injected and dump(advisor) in body
    assert not plan(ask(tools=[*MANY, advisor, function("Late", defer_loading=True)]))[0].injected
