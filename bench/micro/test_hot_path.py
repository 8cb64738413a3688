"""The hot path's pure parts, under pytest-benchmark: `make bench-micro`."""

import pytest

from bench.agents import Agent
from proxy.messages.outline.read import read_request
from proxy.messages.stream.joiner import Joiner
from proxy.messages.stream.pairing import Watch
from tests.support.events import stream
from tests.support.mending import plan

SIZE = 400_000


def test_outline_from_scratch(benchmark):
    body, _ = Agent(1, SIZE).request(1, 0)
    assert benchmark(read_request, body)[0].body is body


def test_outline_from_the_turn_before(benchmark):
    agent = Agent(1, SIZE)
    previous, _ = read_request(agent.request(1, 0)[0])
    assert benchmark(read_request, agent.request(1, 0)[0], previous)[0].envelope is previous.envelope


def test_splice(benchmark):
    made, body = plan(Agent(1, SIZE, damaged=True).request(1, 0)[0])
    assert made.request.kind == "spliced" and b"".join(benchmark(made.draft.render)) == body


@pytest.mark.parametrize("damaged", [False, True])
def test_outline_rules_and_splice(benchmark, damaged):
    assert bool(benchmark(plan, Agent(1, SIZE, damaged=damaged).request(1, 0)[0])[0].repairs) == damaged


@pytest.mark.parametrize("read_size", [50, 1500, 1 << 20])
def test_sse_of_200_deltas(benchmark, read_size):
    source = b"".join(stream("word " * 200))
    reads = [source[start : start + read_size] for start in range(0, len(source), read_size)]

    def relay():
        joiner = Joiner(1 << 20)
        joiner.begin_leg("provider", Watch(checks=True), may_pause=False)
        return b"".join(map(joiner.feed, reads))

    assert benchmark(relay) == source
