import time
from collections import Counter
from email.utils import formatdate

import pytest

from proxy.messages.outline.read import read_request
from proxy.routing.choice import by_rendezvous, retry_after
from proxy.routing.conversation import conversation_id, digest
from proxy.routing.state.table import Table
from tests.support.blocks import ask, dump, human, marked, model, say
from tests.support.mending import table_for


def test_balance_follows_the_weights_and_moves_only_a_lost_targets_share():
    config = """
    [combos.c]
    targets = ["anthropic/a", "anthropic/b", "anthropic/c"]
    strategy = "balance"
    weights = [6, 3, 1]
    """
    targets = table_for(config).combos["c"].targets
    conversations = [digest(b"%d" % n) for n in range(3000)]
    homes = [by_rendezvous(targets, conversation)[0] for conversation in conversations]
    assert [Counter(homes)[target] / 3000 for target in targets] == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    for conversation, home in zip(conversations, homes, strict=True):
        assert home == targets[2] or by_rendezvous(targets[:2], conversation)[0] == home


def test_a_conversation_keeps_its_id_as_it_grows():
    def identify(request, session=b"", agent=b""):
        return conversation_id(read_request(dump(request))[0], session, agent)

    first, later = ask(human(marked(say("Go")))), ask({"role": "user", "content": "Go"}, model("a"), human("b"))
    assert identify(first) == identify(later) != identify(ask(human("Other")))
    assert (
        identify(first | {"metadata": {"user_id": "u"}}) == identify(ask(metadata={"user_id": "u"})) != identify(first)
    )
    assert identify(first, b"s") == identify(ask(), b"s") != identify(first, b"s", b"subagent")


def test_retry_after_is_seconds_or_a_date():
    values = [b"7", formatdate(time.time() + 600, usegmt=True).encode(), b"soon", b"nan"]
    assert [retry_after([(b"retry-after", value)], 30) for value in values] == [7, pytest.approx(600, abs=60), 30, 30]


def test_soft_state_expires_and_is_bounded():
    table = Table("test")
    table.put("old", b"x", -1)
    assert table.get("old") == b""
    for n in range(40):
        table.put(str(n), b"x" * 1_000_000, 60)
    assert table.get("39") and not table.get("0") and len(table.entries) < 20
