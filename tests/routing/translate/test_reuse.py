"""What one turn translated serves the next, and never changes what is sent."""

import random
import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.messages import signatures
from proxy.messages.outline.advisor_shape import BETA
from proxy.messages.outline.draft import Draft
from proxy.messages.outline.read import read_request
from proxy.routing.policy.plan import Ask, plan_attempt
from proxy.routing.table import UNLIMITED
from proxy.routing.translate import quirks as q
from proxy.routing.translate.formats import translate_request
from tests.routing.translate.test_requests import IMAGE, LONG_NAME
from tests.support.blocks import ask, dump, human, model, notice, thought, tool_result, tool_use
from tests.support.mending import table_for
from tests.support.transcripts import damaged_turns

PROVIDERS = """
providers.chat = {format = "openai-chat", base_url = "http://127.0.0.1:1/v1"}
providers.other = {format = "openai-chat", base_url = "http://127.0.0.1:1/v1", reasoning_field = "none"}
providers.responses = {format = "openai-responses", base_url = "http://127.0.0.1:1/v1"}
"""
TABLES = [
    table_for(PROVIDERS + more)
    for more in ("", 'server.repair = "off"', 'advisor = {mode = "always", model = "other/expert"}')
]
TARGETS = ["chat/gpt", "other/gpt", "responses/gpt"]
QUIRKS = [q.NOTES_AS_USER, q.BRIDGES, q.NINE_CHARACTER_IDS, q.SIGNED_CALLS, q.REASONED_CALLS, q.NO_IMAGES]


def translated(outline, table=TABLES[0], target="chat/gpt", quirks=()):
    route = table.resolve(target)
    request = Ask(outline.body, outline, 0, (BETA,), UNLIMITED, route.lane)
    made = plan_attempt(request, table, route.targets[0], lessons={"any": frozenset(quirks)} if quirks else {})
    assert not made.faults
    return made.request.body, made.reasons


def later_messages(rng):
    """Those whose translation depends on what is around them."""
    label = signatures.Reasoning(rng.choice(["chat", "responses"]), "reasoning", None, "signed", "commentary")
    call = f"toolu_{rng.randrange(3)}"
    choices = [
        model(thought(signatures.mint_signature(label)), "a", tool_use(call, LONG_NAME)),
        model(thought()),
        model("b"),
        model({"type": "compaction", "content": "Summary"}),
        human(tool_result(call, [IMAGE])),
        human(tool_result(call)),
        human("c"),
        notice("d") | {"clear_at": "next_user_message"},
        notice() | {"output_config": {"effort": "low"}},
    ]
    return rng.choices(choices, k=rng.randint(1, 3))


@settings(max_examples=60)
@given(st.integers(0, 2**32).map(random.Random))
def test_reuse_changes_no_byte(rng):
    requests = damaged_turns(rng)
    for _ in range(5):
        requests.append(requests[-1] | {"messages": [*requests[-1]["messages"], *later_messages(rng)]})
    outline, table, target, quirks = None, TABLES[0], rng.choice(TARGETS), ()
    for request in requests:
        outline, _ = read_request(dump(request), outline)
        for _ in range(2):
            table = rng.choice([table, table, *TABLES])
            target = rng.choice([target] * 9 + TARGETS)
            quirks = rng.choice([quirks] * 4 + [rng.sample(QUIRKS, rng.randint(0, 4))])
            reused, reasons = translated(outline, table, target, quirks)
            fresh, fresh_reasons = translated(read_request(outline.body)[0], table, target, quirks)
            assert (b"".join(reused), reasons) == (b"".join(fresh), fresh_reasons)


def test_a_result_is_translated_again_if_its_call_has_gone():
    outline, _ = read_request(dump(ask(human("Go"), model(tool_use()), human(tool_result()))))
    draft, settings = Draft(outline), TABLES[0].config.providers["chat"]
    assert b"tool_call_id" in b"".join(translate_request(draft, "chat", settings, {}, 1).body)
    draft.set_messages(outline.messages[::2])
    assert b"tool_call_id" not in b"".join(translate_request(draft, "chat", settings, {}, 1).body)


def tool_loop(steps):
    history = [human("Go")]
    for step in range(steps):
        history += model("Next.", tool_use(f"t{step}")), human(tool_result(f"t{step}", "line\n" * 400))
    return dump(ask(*history, system="Be brief."))


def test_a_turn_translates_only_what_is_new():
    first, _ = read_request(tool_loop(10))
    before = {id(piece): piece for piece in translated(first)[0]}
    after, _ = translated(read_request(tool_loop(11), first)[0])
    assert sum(len(piece) > 1000 and id(piece) not in before for piece in after) == 1


def test_what_is_kept_is_counted_and_is_the_only_copy():
    outline, _ = read_request(tool_loop(500))
    tracemalloc.start()
    try:
        translated(outline)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(outline.body) < kept <= outline.envelope.memo.weight and peak < 2 * len(outline.body)
