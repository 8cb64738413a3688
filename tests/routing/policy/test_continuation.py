"""The body of a turn's next leg."""

import pytest

from tests.support.blocks import FALLBACK, WEB_TOOL, ask, browsed, human, model, say, thought, tool_use
from tests.support.mending import refusal, sent

GO = human("Go")
CALL = browsed()[0]
ENABLED = {"type": "enabled"}


def stopped(*blocks, token=None, **fields):
    details = token and {"type": "pause_turn", "resumption": {"type": "available", "token": token}}
    return model(*blocks) | {"stop_details": details, **fields}


@pytest.mark.parametrize(
    ("asked", "expected"),
    [({}, "new"), ({"container": "old"}, "new"), ({"container": {"skills": [1]}}, {"skills": [1], "id": "new"})],
)
def test_the_container_is_carried_over(asked, expected):
    assert sent(ask(**asked), so_far=stopped(CALL, container={"id": "new"}))["container"] == expected


def test_with_neither_container_nor_token_only_the_messages_change():
    assert sent(ask(GO), so_far=stopped(CALL, container=None)) == ask(GO, model(CALL))


def test_a_token_goes_with_all_the_blocks_in_the_last_message():
    request = ask(GO, model("a"), resumption=ENABLED | {"token": "old"})
    expected = ask(GO, model("a", "b", thought()), resumption=ENABLED | {"token": "new"})
    assert sent(request, so_far=stopped("b", thought(), token="new")) == expected


def test_a_spent_token_is_not_sent_again():
    assert (
        sent(ask(GO, model("a"), resumption=ENABLED | {"token": "old"}), so_far=stopped(CALL))["resumption"] == ENABLED
    )


UNFINISHED = [
    thought(),
    say("a"),
    *browsed("srvtoolu_a"),
    browsed("srvtoolu_b")[0],
    {"type": "connector_text"},
    tool_use(),
]
HISTORY = [GO, model(thought(), "Earlier."), GO]


def test_what_the_last_model_left_unfinished_is_omitted():
    leg = sent(
        ask(*HISTORY, tools=[WEB_TOOL]), so_far=stopped(thought(), FALLBACK, *UNFINISHED, FALLBACK, thought(), CALL)
    )
    assert leg["messages"] == [*HISTORY, model(FALLBACK, "a", *browsed("srvtoolu_a"), FALLBACK, thought(), CALL)]
    assert refusal(leg) is None


def test_with_resumption_the_turn_goes_back_whole():
    leg = sent(ask(GO, resumption=ENABLED), so_far=stopped(*UNFINISHED, FALLBACK, CALL, token="t"))
    assert leg["messages"] == [GO, model(*UNFINISHED, FALLBACK, CALL)] and refusal(leg) is None


def test_a_credit_token_goes_on_the_first_leg_only():
    request = ask(GO, tools=[WEB_TOOL], fallback_credit_token="token")
    later = sent(request, so_far={"content": [CALL]})
    assert sent(request) == request and refusal(later) is None
    assert "fallback_credit_token" in refusal(later | {"fallback_credit_token": "token"})
