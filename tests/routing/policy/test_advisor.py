import pytest

from proxy.config.schema import Key
from proxy.messages import signatures
from proxy.messages.errors import ApiError
from proxy.messages.outline.advisor_shape import BETA
from proxy.messages.reasons import ADVISOR_FORWARDED, ADVISOR_OUTSIDE_SCOPE, ADVISOR_SHADOWED, ADVISOR_UNSUPPORTED
from proxy.routing.table import Scope
from tests.support.blocks import (
    ADVISOR_TOOL,
    OPUS,
    SONNET,
    advises,
    advisor_error,
    ask,
    asks,
    change,
    defines,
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
from tests.support.mending import plan, refusal, sent, table_for

PROVIDERS = """
default_provider = "anthropic"
providers.gateway.base_url = "http://127.0.0.1:1"
providers.willing = {base_url = "http://127.0.0.1:1", forward_advisor_tool = true}
providers.relay = {base_url = "https://api.anthropic.com", forwardAdvisorTool = false}
providers.chat = {base_url = "http://127.0.0.1:1/v1", format = "openai-chat", forward_advisor_tool = true}
"""
TABLE = table_for(PROVIDERS)
FALLBACK, ALWAYS = (
    table_for(f'{PROVIDERS}[advisor]\nmode = "{mode}"\nmodel = "anthropic/{OPUS}"') for mode in ("fallback", "always")
)
SONNET_ONLY = Scope("ci", Key(models=("claude-sonnet-*",)))


def advised(name):
    history = (
        human("Go"),
        notice("n", marked(change("addition", "advisor"))),
        model(asks(), advises(), "a"),
        human("More"),
    )
    return ask(*history, tools=[ADVISOR_TOOL], model=name, tool_choice={"type": "tool", "name": "advisor"})


@pytest.mark.parametrize(
    ("table", "name", "decision"),
    [
        (TABLE, SONNET, ADVISOR_FORWARDED),
        (TABLE, "willing/m", ADVISOR_FORWARDED),
        (TABLE, "gateway/m", ADVISOR_UNSUPPORTED),
        (TABLE, "relay/m", ADVISOR_UNSUPPORTED),
        (TABLE, "chat/m", ADVISOR_UNSUPPORTED),
        (FALLBACK, SONNET, ADVISOR_FORWARDED),
        (FALLBACK, "gateway/m", ADVISOR_SHADOWED),
        (ALWAYS, SONNET, ADVISOR_SHADOWED),
    ],
)
def test_every_part_goes_or_stays_together(table, name, decision):
    made, out = plan(advised(name), table, betas=("other", BETA))
    stays = decision == ADVISOR_FORWARDED
    assert made.ruling.decision == decision
    assert [part in out for part in (b"advisor_20260301", b"tool_addition", b"srvtoolu_1")] == [stays] * 3
    assert made.draft.betas == (("other", BETA) if stays else ("other",))
    assert (b"tool_choice" in out) == (decision != ADVISOR_UNSUPPORTED)


def test_withholding_leaves_the_rest_as_it_was():
    expected = ask(human("Go"), notice(marked(say("n"))), model("a"), human("More"), model="m")
    assert plan(advised("gateway/m"), TABLE)[1] == dump(expected)


def test_withholding_the_only_tool_leaves_a_valid_request():
    for others in ([], [function("Late", defer_loading=True)]):
        request = ask(model=f"gateway/{OPUS}", tool_choice={"type": "any"}) | {"tools": [ADVISOR_TOOL, *others]}
        assert refusal(sent(request, TABLE), is_gateway=True) is None


def test_an_inline_declaration_of_any_date_is_withheld():
    request = ask(human("Go"), notice(defines(ADVISOR_TOOL | {"type": "advisor_20270101"})), model="gateway/m")
    assert sent(request, TABLE)["messages"] == [human("Go")]


def test_a_client_function_named_advisor_is_not_the_advisor():
    body = dump(ask(human("Go"), notice(change("addition", "advisor")), tools=[function("advisor")]))
    assert plan(body, ALWAYS)[1] is body


@pytest.mark.parametrize("declaration", [ADVISOR_TOOL, {"type": "advisor_20260301", "name": "advisor"}])
def test_outside_the_scope_it_is_refused_or_withheld(declaration):
    with pytest.raises(ApiError) as refused:
        plan(ask(tools=[declaration], model=SONNET), TABLE, scope=SONNET_ONLY)
    assert refused.value.status == 403
    made, out = plan(ask(tools=[declaration], model=f"anthropic/{SONNET}"), TABLE, scope=SONNET_ONLY)
    assert made.reasons == [ADVISOR_OUTSIDE_SCOPE] and b"advisor" not in out


def test_the_proxys_advisor_stands_down_outside_the_scope():
    assert plan(advised("gateway/m"), FALLBACK, scope=SONNET_ONLY)[0].ruling.decision == ADVISOR_UNSUPPORTED


def test_a_provider_prefix_is_checked_and_sent_without():
    prefixed, bare = (ADVISOR_TOOL | {"model": name} for name in (f"anthropic/{SONNET}", SONNET))
    out = sent(ask(human("Go"), notice(defines(prefixed)), tools=[prefixed], model=SONNET), TABLE, scope=SONNET_ONLY)
    assert out["tools"][1] == bare and out["messages"][1] == notice(defines(bare))


def test_the_translated_lane_keeps_documented_variants_and_fields():
    sealed = {"type": "advisor_redacted_result", "encrypted_content": "a/b", "stop_reason": "end_turn"}
    padded = asks() | {"x": 1}, marked(advises(content=sealed | {"y": 2})) | {"z": 3}
    unknown = asks("srvtoolu_2"), advises("srvtoolu_2", content={"type": "advisor_future"})
    body = dump(ask(human("Go"), model(*padded, *unknown, "a"), human("More"), model="willing/m")).replace(
        b"a/b", rb"a\/b"
    )
    assert sent(body, TABLE)["messages"][1] == model(asks(), marked(advises(content=sealed)), "a")
    assert rb'"a\/b"' in plan(body, TABLE)[1]


def test_ids_of_the_first_format_unfold_into_what_the_executor_saw():
    first, second, third = (f"srvtoolu_seamline1_{n:020x}{flag}" for n, flag in enumerate("jrj"))
    pairs = [(asks(call), advises(call)) for call in (first, third)]
    answer = model("a", *pairs[0], asks(second), advisor_error("overloaded", second), "b", *pairs[1], tool_use())
    out = sent(ask(human("Go"), answer, human(tool_result()), tools=[ADVISOR_TOOL]), ALWAYS)
    calls = [tool_use(call.removeprefix("srv"), "advisor") for call in (first, second, third)]
    failure = tool_result(calls[1]["id"], "The advisor gave no advice (overloaded). Go on without it.", is_error=True)
    assert out["messages"][1:] == [
        model("a", calls[0], calls[1]),
        human(tool_result(calls[0]["id"], "Measure first."), failure),
        model("b", calls[2], tool_use()),
        human(tool_result(calls[2]["id"], "Measure first."), tool_result()),
    ]


def test_uses_are_counted_for_the_turn_against_the_lower_limit():
    call = signatures.mint_consultation_id(resumes=True)
    loop = model(asks(call), advises(call), tool_use()), human(tool_result())

    def uses_left(*messages, **declared):
        return plan(ask(*messages, tools=[ADVISOR_TOOL | declared]), ALWAYS)[0].ruling.allowance.uses_left

    assert uses_left(human("Go"), *loop, max_uses=9) == 2
    assert uses_left(human("Go"), *loop, max_uses=1) == 0
    assert uses_left(human("Go"), *loop, model("a"), human("New turn")) == 3


def test_a_withdrawn_advisor_is_not_offered():
    made, out = plan(ask(human("Go"), notice(change("removal", "advisor")), tools=[ADVISOR_TOOL]), ALWAYS)
    assert b"advisor" not in out and not made.watch.intercepts
