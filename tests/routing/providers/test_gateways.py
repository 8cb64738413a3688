"""Fields that a gateway refuses."""

import json

import pytest

from tests.support.blocks import ask, defines, function, human, marked, notice, say
from tests.support.upstream import refuses

GATEWAY = '[providers.gateway]\nbase_url = "${UP}"\n'
PICKY = human("[sim: picky]")
SCOPED = say("Be brief.") | {"cache_control": {"type": "ephemeral", "scope": "global"}}


@pytest.mark.parametrize(
    ("fields", "healed"),
    [
        ({"system": [SCOPED]}, {"system": [marked(say("Be brief."))]}),
        ({"tools": [function("A", eager_input_streaming=True)]}, {"tools": [function("A")]}),
        ({"tools": [function("A", strict=True)]}, {"tools": [function("A")]}),
        (
            {"messages": [PICKY, notice(defines(function("A", strict=True)))]},
            {"messages": [PICKY, notice(defines(function("A")))]},
        ),
    ],
)
async def test_a_refused_field_is_left_out_from_then_on(serve, simulator, fields, healed):
    proxy = await serve(simulator, config=GATEWAY)
    for requests in 2, 3:
        got = await proxy.post(ask(PICKY) | fields)
        assert (got.status, got.reasons, len(simulator.received)) == (200, ["healed-field-refused"], requests)
        assert json.loads(simulator.received[-1].body) == ask(PICKY) | healed


async def test_a_request_for_an_output_format_gets_the_workspaces_refusal(serve, simulator):
    proxy, wanted = await serve(simulator, config=GATEWAY), {"format": {"type": "json_schema", "schema": {}}}
    got = await proxy.post(ask(PICKY, tools=[function("A", strict=True)], output_config=wanted))
    assert got.error.startswith("structured_outputs not supported") and len(simulator.received) == 1


async def test_anthropics_own_refusal_of_a_field_is_the_clients_to_mend(proxy, upstream):
    upstream.will(refuses(400, "temperatur: Extra inputs are not permitted"))
    assert (await proxy.post(ask(temperatur=1))).status == 400 and len(upstream.seen) == 1


async def test_an_earlier_heal_does_not_take_a_later_requests_output_format(serve, upstream):
    proxy, wanted = await serve(upstream, config=GATEWAY), {"format": {"type": "json_schema", "schema": {}}}
    upstream.will(refuses(400, "output_config: Extra inputs are not permitted"))
    await proxy.post(ask(output_config={"effort": "low"}))
    await proxy.post(ask(output_config=wanted))
    assert [seen.json.get("output_config") for seen in upstream.seen[1:]] == [None, wanted]
