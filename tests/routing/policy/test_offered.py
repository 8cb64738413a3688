"""Who is offered the proxy's Advisor without declaring one."""

import pytest

from proxy.messages.reasons import ADVISOR_OFFERED, ADVISOR_SHADOWED
from tests.support.blocks import ADVISOR_TOOL, OPUS, WEB_TOOL, ask, dump, function
from tests.support.mending import plan, sent, table_for

ALWAYS = table_for(f'advisor = {{mode = "always", model = "{OPUS}", undeclared = true}}')
SCHEMA = {"type": "json_schema", "schema": {}}


@pytest.mark.parametrize(
    "fields", [{}, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, {"output_config": {"format": None}}]
)
def test_an_agents_turn_is_offered_it(fields):
    request = ask() | fields
    assert [tool["name"] for tool in sent(request, ALWAYS)["tools"][1:]] == ["advisor"]
    made = plan(request, ALWAYS)[0]
    assert made.reasons == [ADVISOR_OFFERED] and made.watch.intercepts


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": []},
        {"tools": [WEB_TOOL]},
        {"tools": [function("advisor")]},
        {"tool_choice": {"type": "any"}},
        {"tool_choice": {"type": "tool", "name": "Bash"}},
        {"output_config": {"format": SCHEMA}},
        {"output_format": SCHEMA},
        {"thread": {"type": "create"}},
    ],
)
def test_other_requests_are_left_alone(fields):
    body = dump(ask() | fields)
    assert plan(body, ALWAYS)[1] is body


@pytest.mark.parametrize("settings", ['mode = "always"', 'mode = "fallback", undeclared = true'])
def test_it_needs_the_setting_and_follows_the_mode(settings):
    assert not plan(ask(), table_for(f'advisor = {{model = "{OPUS}", {settings}}}'))[0].reasons


def test_a_client_that_declares_it_is_not_offered_a_second():
    assert plan(ask(tools=[ADVISOR_TOOL]), ALWAYS)[0].reasons == [ADVISOR_SHADOWED]
