"""The rates' shared memory, on a clock that the test moves."""

import os
import signal

import pytest

from proxy.config.schema import Key
from proxy.messages.errors import Limited
from proxy.serve.admit import rates as module
from proxy.serve.admit.rates import Rates, Tally


class Clock:
    now = 1000.0

    def monotonic(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(module, "time", clock := Clock())
    return clock


def refusal(rates, key, name="k"):
    """The limit and the seconds to wait, or `None` if it was let in."""
    try:
        rates.enter(name, key)
    except Limited as limited:
        return limited.limit, int(dict(limited.headers)[b"retry-after"])
    return None


def test_a_request_is_let_in_exactly_when_it_was_told_to_return(clock):
    rates, key = Rates(Tally(1), 0), Key(requests_per_minute=3)
    assert [refusal(rates, key) for _ in range(5)] == [None] * 3 + [("requests", 20)] * 2
    assert refusal(rates, key, "another") is None
    clock.now += 19
    assert refusal(rates, key) == ("requests", 1)
    clock.now += 1.001
    assert [refusal(rates, key), refusal(rates, key)] == [None, ("requests", 20)]
    clock.now += 3600
    assert [refusal(rates, key) for _ in range(4)].count(None) == 3


def test_tokens_past_the_rate_are_paid_back_and_the_longest_wait_is_told(clock):
    rates, key = Rates(Tally(1), 0), Key(tokens_per_minute=1000, requests_per_minute=1)
    rates.leave(rates.enter("k", key))
    rates.add_tokens("k", key, 2499)
    assert refusal(rates, key) == ("tokens", 90)
    clock.now += 90.001
    assert refusal(rates, key) is None


def test_a_refusal_uses_up_no_other_limit(clock):
    rates, key = Rates(Tally(1), 0), Key(max_streams=1, requests_per_minute=2)
    place = rates.enter("k", key)
    assert [refusal(rates, key) for _ in range(3)] == [("streams", 1)] * 3
    rates.leave(place)
    assert refusal(rates, key) is None


def test_a_changed_rate_keeps_what_was_used(clock):
    rates = Rates(Tally(1), 0)
    assert [refusal(rates, Key(requests_per_minute=2)) for _ in range(3)].count(None) == 2
    assert [refusal(rates, Key(requests_per_minute=3)) for _ in range(3)].count(None) == 1


def test_keys_that_are_long_gone_make_room(clock, monkeypatch):
    monkeypatch.setattr(module, "_SLOTS", 64)
    rates, key = Rates(Tally(1), 0), Key(requests_per_minute=1)
    rates.enter("k", key)
    for number in range(500):
        clock.now += 0.001
        assert refusal(rates, key, f"brief {number}") is None and refusal(rates, key)


def test_processes_that_race_share_one_count(clock):
    tally, key = Tally(3), Key(requests_per_minute=2000)
    children = []
    for worker in range(3):
        if not (child := os.fork()):
            rates = Rates(tally, worker)
            for _ in range(2000):
                refusal(rates, key)
            os._exit(0)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 3
    assert sum(map(sum, tally.streams)) == 2000


def test_a_worker_killed_with_the_lock_and_a_stream_leaves_neither(clock):
    tally, key = Tally(2), Key(max_streams=1)
    if not (child := os.fork()):
        Rates(tally, 1).enter("k", key)
        with tally.locked():
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    survivor = Rates(tally, 0)
    assert refusal(survivor, key) == ("streams", 1)
    Rates(tally, 1)
    assert refusal(survivor, key) is None
