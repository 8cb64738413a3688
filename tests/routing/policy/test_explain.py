"""`explain` asks the simulator about what would be sent."""

import subprocess
import sys

import pytest

from proxy.messages import signatures
from proxy.messages.reasons import WHY
from proxy.routing.policy.explain import explain
from proxy.routing.providers.formats import HEAL_CAUSES
from proxy.simulator.messages import refusal_of
from proxy.simulator.seals import encrypt
from tests.support.blocks import advises, ask, asks, dump, human, model, thought, tool_result, tool_use
from tests.support.mending import FIRST_PARTY, table_for

GATEWAY = table_for('providers.gateway.base_url = "http://127.0.0.1:1"')
PREFILL = ask(human("Go"), model("Well"))


def report(request, table=FIRST_PARTY):
    return explain(dump(request), table, judge=refusal_of).report()


@pytest.mark.parametrize("table", [FIRST_PARTY, GATEWAY])
def test_a_refusal_with_no_mend_is_not_healthy(table):
    found = report(PREFILL, table)
    assert (found["healthy"], found["findings"], found["heals"]) == (False, [], [])
    assert found["refusal"].startswith("This model does not support assistant message prefill")


def test_a_refusal_that_would_be_healed_says_so():
    assert report(ask(human("Go"), model(thought()), human("Well?")))["heals"] == ["final-thinking"]


def test_what_a_saved_body_cannot_show_is_not_held_against_it():
    sealed = advises(content={"type": "advisor_redacted_result", "encrypted_content": encrypt("a", "some key")})
    binding = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    assert report(ask(human("Go"), model(asks(), sealed), human("More"), thinking=binding))["healthy"]


def test_a_gateway_may_take_its_own_models_and_ids():
    history = human("Go"), model(thought(""), tool_use("a.b")), human(tool_result("a.b"))
    assert report(ask(*history), GATEWAY)["healthy"] and report(ask(model="glm"), GATEWAY)["healthy"]
    assert report(ask(model="glm"))["refusal"] == "model: glm"


def test_markers_are_shown_where_they_would_be_added_and_are_no_damage():
    marking, loop = table_for('cache.add_markers = "on"'), (human("Go"), model(tool_use()), human(tool_result()))
    found = report(ask(*loop, system="Rules."), marking)
    assert found["healthy"] and {finding.rule for finding in found["findings"]} == {"markers-added"}
    assert [finding.path.partition(".")[0] for finding in found["findings"]] == ["system", "messages"]
    assert not report(ask(*loop))["findings"] and not report(ask(human("Go"), system="Rules."), marking)["findings"]


def test_the_command_quotes_the_refusal_and_exits_with_1():
    done = subprocess.run([sys.executable, "-m", "proxy", "explain", "-"], input=dump(PREFILL), capture_output=True)
    assert done.returncode == 1 and b"must end with a user message" in done.stdout and b"Healthy" not in done.stdout


def test_every_heal_can_be_explained():
    assert {f"healed-{cause}" for cause in HEAL_CAUSES} <= WHY.keys()


def test_an_openai_style_host_is_asked_too():
    table = table_for('providers.chat = {base_url = "http://127.0.0.1:1", format = "openai-chat"}')
    history = human("Go"), model(tool_use("toolu_1")), human(tool_result("toolu_1"))
    found = report(ask(*history, model="chat/gemini-3"), table)
    assert not found["healthy"] and "thought_signature" in found["refusal"] and found["heals"] == ["call-unsigned"]
    assert report(ask(*history, model="chat/llama"), table)["healthy"]
    signed = thought(signatures.mint_signature(signatures.Reasoning("chat", call_signature="from the real host")))
    history = human("Go"), model(signed, tool_use("toolu_1")), human(tool_result("toolu_1"))
    assert report(ask(*history, model="chat/gemini-3"), table)["healthy"]


@pytest.mark.parametrize("name", ["claude-opus-4-8", "arn:aws:bedrock:us-east-1:1:application-inference-profile/a"])
@pytest.mark.parametrize(
    "settings", ['format = "bedrock", region = "us-east-1"', 'format = "vertex", region = "eu", project = "demo"']
)
def test_a_cloud_route_is_explained(settings, name):
    table = table_for(f'providers.cloud = {{{settings}, api_key = "made-up"}}')
    found = report(ask(model=name), table)
    assert found["healthy"] and not found["findings"]
    found = report(ask(model=name, fallbacks=[{"model": "claude-opus-4-7"}]), table)
    assert [(finding.path, finding.rule) for finding in found["findings"]] == [("fallbacks", "cloud-bridged")]
