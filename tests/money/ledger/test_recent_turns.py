import gzip
import itertools
import json
import os
import time
from collections import defaultdict

import pytest

from proxy.config.load import Source
from proxy.messages.stream.message import assemble
from proxy.messages.stream.usage import LegUsage
from proxy.messages.wire.sse import each_data
from proxy.money.ledger import recent_turns
from proxy.money.ledger.rows import Miss, Row
from proxy.money.ledger.writing import write_rows
from proxy.money.prices import Prices
from proxy.money.units import DAY, micros
from proxy.routing.table import RoutingTable
from tests.support.blocks import SONNET, human, marked, model, notice, say
from tests.support.ledgers import bill
from tests.support.turns import TOOLS, step, turn_of, with_message

CONFIG = Source().load(f"""
default_provider = "first"
providers.first = {{base_url = "http://127.0.0.1:1", first_party = true}}
providers.chat = {{base_url = "http://127.0.0.1:2/v1", format = "openai-chat"}}
prices."{SONNET}" = {{input = 2, output = 10, cache_read = 0.2, cache_write = 2.5, cache_write_1h = 4}}
""")
TABLE, PRICES = RoutingTable(CONFIG), Prices(CONFIG)
N = 40_000


def usage(read=0, write=0, hour=0, uncached=10, **more):
    counts = {"input_tokens": uncached, "cache_read_input_tokens": read, "cache_creation_input_tokens": write + hour}
    return counts | {"cache_creation": {"ephemeral_1h_input_tokens": hour}} | more


WRITES, MISSES = usage(write=N), usage(write=N + 500)


class Agent:
    """Each turn is a batch of its own, as after a restart or on another replica."""

    def __init__(self, db):
        self.db, self.now, self._ids = db, 1_000_000.0, itertools.count()

    def row(self, request, *legs, opening=None, after=2, headers=None, **fields):
        self.now += after
        turn = turn_of(request, TABLE, headers=headers)
        provider = turn.provider if turn else "first"
        spends = [LegUsage(provider, SONNET, leg, opening=opening or leg, is_final=True) for leg in legs]
        fields = {"fingerprint": turn, "bill": bill(PRICES, spends), "first_byte": 1.0} | fields
        return Row(micros(self.now), str(next(self._ids)), **fields)

    def write(self, *rows):
        with self.db.transaction():
            recent_turns.find_misses(self.db, rows)
            write_rows(self.db, [row for row in rows if not row.waits])
        return [row.miss for row in rows]

    def send(self, *arguments, **options):
        return self.write(self.row(*arguments, **options))[0]

    def grow(self, turns, **changes):
        """Healthy turns that each add 5,000 tokens."""
        for number in turns:
            assert self.send(step(number, **changes), usage(read=N + 5000 * (number - 1), write=5000)) is None

    def kept(self):
        return self.db.query("SELECT COUNT(*) FROM turns")[0][0]


@pytest.fixture
def agent(db):
    return Agent(db)


def branch(number, words):
    return with_message(step(number), -1, human(marked(say(words))))


def test_a_miss_is_named_and_priced(agent):
    assert agent.send(step(2), WRITES) is None
    miss = agent.send(step(3, tools=TOOLS[:2]), MISSES)
    assert miss == Miss("tools-changed", "client", "tools.Fetch", N, N * 2300)


def test_a_predecessor_in_the_same_batch(agent):
    misses = agent.write(agent.row(step(2), WRITES), agent.row(step(3), MISSES), agent.row(step(4), usage(read=N)))
    assert [miss and miss.cause for miss in misses] == [None, "unexplained", None]


def test_lost_tokens_and_their_price(agent):
    cases = [
        (N, usage(read=10_000, hour=5000, write=20_000, uncached=9000), 30_000, 5 * 3.8 + 20 * 2.3 + 5 * 1.8),
        (N, usage(write=7000, uncached=0), 7000, 7 * 2.3),
        (N, usage(read=N - 2000, write=9000), None, None),
        (N, usage(read=N - 2001, write=9000), 2001, 2.001 * 2.3),
        (3000, usage(read=3000 - 1024, write=9000), None, None),
    ]
    for number, (left, second, tokens, thousandths) in enumerate(cases):
        headers = {"session-id": str(number)}
        agent.send(step(2), usage(write=left), headers=headers)
        miss = agent.send(step(3), second, headers=headers)
        assert (miss and (miss.lost_tokens, miss.lost)) == (tokens and (tokens, round(thousandths * 1e6)))


def test_idleness_counts_from_the_start_of_the_last_turn(agent):
    agent.send(step(2), WRITES, first_byte=200.0)
    miss = agent.send(step(3), MISSES, after=372)
    assert (miss.cause, miss.where) == ("expired", "6m 12s since the last turn, TTL 5m")


def test_a_turn_sent_before_the_last_was_answered_is_no_miss(agent):
    agent.send(step(2), WRITES)
    assert agent.send(step(2), WRITES, after=0.5) is None


def test_a_turn_that_was_not_answered_is_no_predecessor(agent):
    agent.send(step(2), WRITES, bill=bill(PRICES, [LegUsage("first", SONNET, WRITES)]))
    assert agent.send(step(2), WRITES) is None


def test_calls_on_the_side_raise_no_alarm(agent):
    agent.grow([1])
    for words in "Judge this", "Judge that":
        assert agent.send(branch(2, words) | {"tools": []}, WRITES) is None
    assert agent.send(step(1, system="A helper"), WRITES, headers={"agent-id": "a"}) is None
    assert agent.send(branch(2, "Suggest a prompt"), usage(read=N + 5000, write=9000)) is None
    agent.grow([2, 3])


def test_a_conversation_without_tools_can_miss(agent):
    agent.send(step(2, tools=[]), WRITES)
    assert agent.send(step(3, tools=[], system="Other"), MISSES).where == "system.0"


def test_an_edit_in_a_long_conversation_is_not_taken_for_a_return_to_an_earlier_turn(agent):
    agent.grow(range(1, 13))
    assert agent.kept() == 8
    miss = agent.send(with_message(step(13), 19, model("Trimmed")), usage(read=N + 45_000, write=20_000))
    assert (miss.cause, miss.where, miss.lost_tokens) == ("history-changed", "messages.19", 15_000)


ENDINGS = {
    "a block": lambda prompt, note: [human(prompt, marked(say(note)))],
    "a message": lambda prompt, note: [human(prompt), notice(marked(say(note)))],
    "the same text": lambda prompt, note: [human(marked(say(f"{prompt} {note}")))],
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("healthy", [0, 3])
def test_every_turn_that_drops_the_last_ones_reminder_is_a_miss(agent, ending, healthy):
    agent.grow(range(1, healthy + 1))
    misses = []
    for number in range(healthy + 1, healthy + 13):
        messages = step(number)["messages"][:-1] + ENDINGS[ending](f"Step {number}", "Remember")
        misses.append(agent.send(step(number, messages=messages), usage(write=N + 5000 * number)))
    expected = [("history-changed", N + 5000 * number) for number in range(healthy + 1, healthy + 12)]
    assert [miss and (miss.cause, miss.lost_tokens) for miss in misses[1:]] == expected


def test_many_questions_after_one_reply_raise_no_alarm(agent):
    for name in range(12):
        assert agent.send(branch(1, f"Question {name}"), usage(read=N + 5000 * name, write=1000)) is None
    for name in range(12):
        request = with_message(with_message(step(2), 2, human(f"Question {name}")), 3, model(f"Answer {name}"))
        assert agent.send(request, usage(read=N + 5000 * name + 1000, write=2000)) is None


def window(number, dropped, *opening, **changes):
    return step(number, **changes) | {"messages": [*opening, *step(number)["messages"][dropped:]]}


@pytest.mark.parametrize("is_one_batch", [False, True])
@pytest.mark.parametrize("offset", [0, 1, 6])
def test_each_turn_of_a_sliding_window_is_a_miss(agent, is_one_batch, offset):
    rows = [agent.row(window(4 + n, 2 * n + offset), WRITES, session="s") for n in range(12)]
    misses = agent.write(*rows) if is_one_batch else [agent.write(one)[0] for one in rows]
    assert misses == [None, *[Miss("history-changed", "client", "messages.0", N, N * 2300)] * 11]


@pytest.mark.parametrize(
    ("later", "fields"),
    [
        (window(5, 2), {"session": "another"}),
        (window(5, 2), {"agent": "another"}),
        (window(5, 2), {"key": "another"}),
        (window(5, 2, tools=[]), {}),
        (window(5, 7, human("A summary")), {}),
        (window(0, 0, model("Done 3"), human("A summary")), {}),
        (window(0, 0, human("Step 2"), model("Another answer")), {}),
        (window(4, 8), {}),
    ],
)
def test_what_only_resembles_a_sliding_window_is_no_miss(agent, later, fields):
    agent.send(step(4), WRITES, session="s")
    assert agent.send(later, WRITES, **{"session": "s"} | fields) is None


def test_a_return_to_an_earlier_turn_is_no_miss(agent):
    agent.grow(range(1, 6))
    assert agent.send(branch(3, "Try again"), usage(read=N + 10_000, write=9000)) is None


def test_parallel_runs_of_one_task_raise_no_alarm(agent):
    def run(name, number):
        messages = [human("Step 0"), *(one for n in range(number) for one in (model(f"{name}{n}"), human("Go on")))]
        return step(0) | {"messages": [*messages[:-1], human(marked(messages[-1]["content"][0]))]}

    for runs in "ab", "cdefghijklmn":
        headers = {"session-id": runs}
        agent.send(step(0), WRITES, headers=headers)
        for number, name in itertools.product((1, 2, 3), runs):
            counts = usage(read=N + 5000 * (number - 1), write=5000)
            assert agent.send(run(name, number), counts, headers=headers) is None, (name, number)


def test_only_the_first_turn_without_a_marker_is_a_miss(agent):
    agent.send(step(2, system="Hi"), WRITES)
    unmarked = (with_message(step(n, system="Hi"), -1, human(f"Step {n}")) for n in (3, 4))
    misses = [agent.send(request, usage(uncached=N)) for request in unmarked]
    assert misses == [Miss("marker-missing", "client", "no marker", N, N * 1800), None]


def test_a_loop_that_sums_its_passes(agent):
    summed = usage(read=5 * N, write=2 * N, server_tool_use={"web_search_requests": 0})
    agent.send(step(1), summed, opening=WRITES)
    assert agent.send(step(2), summed, opening=usage(write=N + 500)).lost_tokens == N
    assert agent.send(step(3), summed) is None  # as JSON, with no first pass to be seen
    assert agent.send(step(4), usage(read=N, write=N)) is None


def test_iterations_and_legs(agent):
    def passes(*entries):
        return {"iterations": [counts | {"type": kind} for kind, counts in entries]}

    advice = "advisor_message", usage(write=9 * N)
    agent.send(step(1), usage(write=N - 9000), passes(("message", usage(write=1)), ("message", WRITES), advice))
    assert agent.send(step(2), passes(("message", MISSES), advice, ("message", usage(read=N)))).lost_tokens == N
    assert agent.send(step(3), passes(("compaction", usage(read=N)), ("message", usage(write=5000)))) is None
    assert agent.send(step(4), usage(read=5000, write=9000)) is None


def test_an_openai_style_provider_is_judged_once_it_has_reported_a_read(agent):
    def send(number, read=0, **options):
        return agent.send(step(number, model="chat/gpt"), usage(read=read, uncached=N - read), **options)

    assert send(1) is send(2) is send(0, 2000, headers={"session-id": "another"}) is None
    miss = send(3, 1000)
    assert (miss.cause, miss.lost_tokens) == ("unexplained", N - 1000)


def test_a_quick_turn_waits_for_another_workers_batch(agent, monkeypatch):
    first, second = agent.row(step(2), WRITES, can_wait=True), agent.row(step(3), MISSES, can_wait=True)
    healthy = agent.row(step(4), usage(read=N + 500), can_wait=True)
    monkeypatch.setattr(time, "time", lambda: second.at / 1e6 + 0.1)
    assert agent.write(second, healthy) == [None, None] and second.waits and not healthy.waits
    agent.write(first)
    monkeypatch.undo()
    assert agent.write(second)[0].cause == "unexplained" and not second.waits and agent.kept() == 3


def test_what_is_kept_is_bounded_in_age_and_size(agent, monkeypatch):
    for day in range(10):
        agent.send(step(1), WRITES, headers={"session-id": str(day)}, after=DAY / 1e6)
    recent_turns.prune(agent.db, 0)
    assert agent.kept() == 8
    recent_turns.prune(agent.db, micros(agent.now) - 4 * DAY)
    assert agent.kept() == 5
    monkeypatch.setattr(recent_turns, "_MOST_BYTES", agent.db.query("SELECT MAX(size) FROM turns")[0][0] * 2)
    recent_turns.prune(agent.db, 0)
    assert agent.kept() == 2 and agent.send(step(2), MISSES, headers={"session-id": "9"})


def test_no_recorded_conversation_misses(agent):
    if not (path := os.environ.get("RECORDED_EXCHANGES")):
        pytest.skip("needs RECORDED_EXCHANGES: the repository holds no live traffic")
    with gzip.open(path) as lines:
        exchanges = [exchange for exchange in map(json.loads, lines) if exchange["status"] == 200]
    misses, turns = {}, defaultdict(int)
    for exchange in exchanges:
        response, session = exchange["response"].encode(), exchange["name"].partition("#")[0]
        message = assemble(response) if exchange["stream"] else json.loads(response)
        opening = json.loads(next(iter(each_data(response))))["message"] if exchange["stream"] else message
        headers = {"session-id": session}
        row = agent.row(exchange["request"].encode(), message["usage"], opening=opening["usage"], headers=headers)
        turns[row.fingerprint and row.fingerprint.thread] += 1
        if miss := agent.write(row)[0]:
            misses[exchange["name"]] = miss
    assert misses == {} and agent.kept() and sum(count > 1 for count in turns.values()) > 10
