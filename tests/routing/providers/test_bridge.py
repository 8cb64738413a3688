"""Betas and fields that a cloud refuses."""

import json

import pytest

from proxy.messages.outline.advisor_shape import BETA
from tests.support.blocks import (
    ADVISOR_TOOL,
    OPUS,
    ask,
    change,
    dump,
    function,
    human,
    marked,
    model,
    notice,
    say,
    tool_result,
    tool_use,
)
from tests.support.clouds import BEDROCK, BOTH, KEY
from tests.support.frames import aws_refuses

EDITS, SEARCH = "context-management-2025-06-27", "tool-search-tool-2025-10-19"
BETAS = (
    f"claude-code-20250219,{EDITS},per-turn-control-2026-07-01,mid-conversation-tool-changes-2026-07-01,"
    "advanced-tool-use-2025-11-20,thinking-display-updates-2026-08-18,dangerous-tool-use-2026-09-03,new-2099-01-01"
)
EFFORT = {"output_config": {"effort": "low"}}
AGENT = {
    "tools": [function("Late", defer_loading=True)],
    "thinking": {"type": "adaptive", "display": "updates"},
    "context_management": {"edits": []},
    "safeguards": {},
}


def invalid(words):
    return aws_refuses(400, "ValidationException", words)


def extra(path):
    return invalid(f"{path}: Extra inputs are not permitted")


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=BEDROCK + KEY)


@pytest.mark.parametrize("cloud", ["aws", "google"])
async def test_two_resends_are_enough_and_the_next_turn_needs_none(serve, simulator, cloud):
    proxy = await serve(simulator, config=BOTH)
    history = [human("Go"), notice("Note") | EFFORT]
    for turn, attempts in (history, 3), ([*history, model("A"), human("More")], 1):
        simulator.received.clear()
        got = await proxy.post(ask(*turn, model=f"{cloud}/{OPUS}", novel=1, newer=2, **AGENT), anthropic_beta=BETAS)
        assert got.status == 200 and len(simulator.received) == attempts
        assert {"healed-beta-refused", "healed-field-refused"} <= set(got.reasons)
        last = simulator.received[-1]
        body = json.loads(last.body)
        assert {EDITS, SEARCH} <= set(last.betas) and body["tools"][1]["defer_loading"] and "context_management" in body


async def test_a_model_that_takes_no_beta_gets_none_of_their_fields(proxy, upstream):
    upstream.will(invalid("invalid beta flag"), invalid("invalid beta flag"))
    request = ask(human("Go"), notice() | EFFORT, model("A"), human("More"), **AGENT)
    assert (await proxy.post(request, anthropic_beta=BETAS)).status == 200
    _, second, third = (seen.json for seen in upstream.seen)
    assert second["anthropic_beta"] == [EDITS, SEARCH] and second["thinking"] == {"type": "adaptive"}
    assert third.keys() == {"anthropic_version", "max_tokens", "messages", "tools", "thinking"}
    assert third["tools"] == [function("Bash")] and third["messages"] == [human("Go"), model("A"), human("More")]


async def test_tool_changes_go_with_their_beta(proxy, upstream):
    upstream.will(
        invalid("Unexpected value(s) `mid-conversation-tool-changes-2026-07-01` for the `anthropic-beta` header.")
    )
    await proxy.post(ask(human("Go"), notice(change("addition", "Late")), **AGENT), anthropic_beta=BETAS)
    resent = upstream.seen[1]
    assert b"tool_addition" not in resent.body and resent.json["tools"][1] == function("Late")
    assert "new-2099-01-01" in resent.json["anthropic_beta"]


LOOP = [human("Go"), model(tool_use() | {"caller": {"type": "direct"}}), human(marked(tool_result(), "1h"))]


@pytest.mark.parametrize(
    ("reply", "sent", "gone"),
    [
        (extra("speed"), ask(speed="fast"), b"speed"),
        (
            extra("tools.1.custom.strict"),
            ask(tools=[function("A", strict=True), function("B", strict=True)]),
            b"strict",
        ),
        (extra("tools.1.custom.defer_loading"), ask(tools=AGENT["tools"]), b"defer_loading"),
        (extra("messages.1.output_config"), ask(human("Go"), notice("Note") | EFFORT), b"output_config"),
        (extra("messages.1.content.0.tool_use.caller"), ask(*LOOP), b"caller"),
        (extra("system.0.cache_control.ephemeral.ttl"), ask(*LOOP, system=[marked(say("S"), "1h")]), b"ttl"),
        (extra("thinking.adaptive.display"), ask(thinking={"type": "adaptive", "display": "omitted"}), b"display"),
        (invalid("thinking.adaptive.display: Input should be 'omitted'"), ask(thinking=AGENT["thinking"]), b"display"),
        (extra("output_config.effort"), ask(**EFFORT), b"effort"),
        (invalid("metadata.user_id: fails the pattern"), ask(metadata={"user_id": "{}"}), b"user_id"),
        (
            invalid("x-anthropic-billing-header is a reserved keyword and may not be used in the system prompt."),
            ask(system=[say("x-anthropic-billing-header: a"), say("S")]),
            b"billing",
        ),
    ],
)
async def test_a_refused_field_goes_everywhere(proxy, upstream, reply, sent, gone):
    upstream.will(reply)
    assert (await proxy.post(sent)).status == 200
    first, second = upstream.seen
    assert gone in first.body and gone not in second.body
    assert len(second.json["messages"]) == len(sent["messages"])
    assert second.body.count(b"cache_control") == dump(sent).count(b"cache_control")


async def test_a_refused_marker_on_the_request_moves_to_its_last_block(proxy, upstream):
    upstream.will(extra("cache_control"))
    await proxy.post(marked(ask(human("Go"))))
    assert "cache_control" not in upstream.seen[1].json
    assert upstream.seen[1].json["messages"] == [human(marked(say("Go")))]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("output_config.format", {"output_config": {"format": {}}}),
        ("output_config", {"output_config": {"format": {}}}),
        ("inference_geo", {"inference_geo": "us"}),
        ("absent", {}),
    ],
)
async def test_a_field_that_the_answer_depends_on_is_the_clients_to_drop(proxy, upstream, path, fields):
    upstream.will(extra(path))
    got = await proxy.post(ask(**fields))
    assert got.status == 400 and got.error.startswith(path) and len(upstream.seen) == 1


async def test_an_advisor_that_was_wrongly_vouched_for_is_withheld(serve, upstream):
    proxy = await serve(upstream, config=BEDROCK + KEY + "capabilities = { advisor = true }")
    upstream.will(invalid("tool type 'advisor_20260301' is not supported for this model"))
    assert (await proxy.post(ask(tools=[ADVISOR_TOOL]))).status == 200
    assert [b"advisor" in seen.body for seen in upstream.seen] == [True, False]


async def test_a_new_beta_on_a_later_turn_costs_only_itself(proxy, upstream):
    for betas in BETAS, f"{BETAS},newer-2099-02-02":
        upstream.will(invalid("invalid beta flag"))
        await proxy.post(ask(**AGENT), anthropic_beta=betas)
        assert upstream.seen[1].json["anthropic_beta"] == [EDITS, SEARCH]


async def test_thinking_that_a_move_has_unbound_is_healed_beside_the_betas(serve, simulator):
    home = '[providers.home]\nbase_url = "${UP}"\nfirst_party = true\napi_key = "cloud-secret"\n'
    proxy = await serve(simulator, config=home + BOTH)
    messages = [human("[sim: think tool=Bash tool=Bash]")]
    for provider in "home", "aws", "home":
        request = ask(
            *messages, tools=[ADVISOR_TOOL | {"model": "claude-opus-5-5"}], model=f"{provider}/claude-opus-5-5"
        )
        content = (await proxy.post(request, anthropic_beta=f"{BETA},new-2099-01-01")).message["content"]
        messages += [model(*content), human(tool_result(content[-1].get("id")))]
    refused = [seen.path[:7] for seen in simulator.received if "signature" in (seen.refusal or "")]
    assert refused == ["/model/", "/v1/mes"] and content[-1]["type"] == "text"


LINE = 'x-anthropic-billing-header: cc_version=2; cch="a";'


@pytest.mark.parametrize(
    ("system", "left"),
    [
        (LINE, None),
        ([say(LINE)], None),
        (f"{LINE}\n\nBe brief.\nVery.", "Be brief.\nVery."),
        ([say(f"{LINE}\nBe brief."), say("S")], [say("Be brief."), say("S")]),
    ],
)
async def test_a_refused_attribution_line_takes_none_of_the_prompt(proxy, upstream, system, left):
    upstream.will(invalid("x-anthropic-billing-header is a reserved keyword and may not be used in the system prompt."))
    assert (await proxy.post(ask(system=system))).status == 200
    assert upstream.seen[1].json.get("system") == left
