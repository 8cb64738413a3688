import json
import random
import re

from hypothesis import given
from hypothesis import strategies as st

from proxy.messages.outline.read import read_request
from proxy.messages.repairs.healing import CITATION
from tests.support.blocks import dump
from tests.support.mending import healed, plan, refusal, sent, table_for
from tests.support.transcripts import damaged_turns, healthy, odd_json, refused_turns

seeded = given(st.integers(0, 2**32).map(random.Random))
GATEWAY = table_for('[providers.gateway]\nbase_url = "http://127.0.0.1:1"\ntool_search = "expand"')


def unmarked(request):
    return [
        (message["role"], [{k: v for k, v in block.items() if k != "cache_control"} for block in message["content"]])
        for message in request["messages"]
    ]


@seeded
def test_a_healthy_body_comes_back_as_the_same_object(rng):
    request = healthy(rng)
    assert refusal(request) is None
    body = odd_json(request, rng)
    made, out = plan(body)
    assert out is body and not made.reasons


@seeded
def test_the_simulator_accepts_the_result(rng):
    for request in damaged_turns(rng):
        assert healed(request)[1].keys() <= {CITATION}  # which of several searches was lost shows only in a refusal


@seeded
def test_a_gateway_accepts_the_result(rng):
    request = sent(damaged_turns(rng)[-1], GATEWAY)
    problem = refusal(request | {"tools": [t for t in request["tools"] if "type" not in t]}, (), is_gateway=True)
    # Foreign ids and unsigned thinking are mended for first-party only, since gateways issue them.
    assert problem is None or re.search("should match pattern|`thinking`|for citation index", problem)
    assert "advisor" not in json.dumps(request)


@seeded
def test_mending_twice_equals_mending_once(rng):
    once = plan(odd_json(damaged_turns(rng)[-1], rng))[1]
    assert plan(once)[1] is once


@seeded
def test_each_turn_is_a_prefix_of_the_next(rng):
    *earlier, last = (unmarked(sent(request)) for request in damaged_turns(rng))
    for messages in earlier:
        assert last[: len(messages)] == messages


@seeded
def test_no_user_text_tool_output_or_advice_is_lost(rng):
    request = damaged_turns(rng)[-1]
    assert sorted(re.findall(r"KEEP\d+", json.dumps(sent(request)))) == sorted(
        re.findall(r"KEEP\d+", json.dumps(request))
    )


@seeded
def test_bytes_outside_an_edit_are_unchanged(rng):
    request = damaged_turns(rng)[-1]
    body = odd_json(request, rng)
    made, out = plan(body)
    assert json.loads(out) == sent(request)
    array = made.draft.outline.members["messages"]
    if made.draft.tools is made.draft.envelope.tools:
        assert out.startswith(body[: array.start]) and out.endswith(body[array.end :])
    original = type(made.draft)(read_request(body)[0])
    survivors = [dump(block) for message in sent(request)["messages"] for block in message["content"]]
    for message, value in zip(original.messages, request["messages"], strict=True):
        for block, block_value in zip(original.open(message), value["content"], strict=True):
            if "KEEP" in str(block_value) and dump(block_value) in survivors:
                assert block.raw in out


@seeded
def test_a_heal_is_learned_once_keeps_the_prefix_and_loses_no_text(rng):
    first, second = refused_turns(rng)
    accepted, lessons, _ = healed(first)
    later, _, resends = healed(second, lessons=lessons)
    assert resends == 0 and later["messages"][: len(accepted["messages"])] == accepted["messages"]
    assert sorted(re.findall(r"KEEP\d+", json.dumps(accepted))) == sorted(re.findall(r"KEEP\d+", json.dumps(first)))
    assert sent(accepted, lessons=lessons) == accepted
