"""The scheduler, on simulated time."""

import heapq
import math
import random
from collections import Counter
from itertools import count

import pytest

from proxy.routing.queue.buckets import read_limits
from proxy.routing.queue.line import Line, Waiter


def jammed(*waiters, retry_after=3):
    """A line whose first waiter has met a 429 at time 0."""
    line = Line()
    line.note_sent(waiters[0], 0)
    line.note_refusal(waiters[0], retry_after, 0)
    for waiter in waiters:
        line.join(waiter)
    return line


def let_out(line):
    """When each waiter goes."""
    now, gone = 0, []
    while line.waiting:
        now = max(now, line.due_at)
        gone += [(now, waiter)] if (waiter := line.release(now)) else []
    return gone


def callers(line):
    return "".join(waiter.caller for _, waiter in let_out(line))


def test_nothing_waits_until_a_limit_is_in_sight():
    line = Line()
    for waiter in [Waiter("a", is_low) for is_low in (False, True) * 500]:
        assert line.has_room(waiter, 0)
        line.note_sent(waiter, 0)


def test_a_429_stops_the_line_which_is_then_let_out_gradually():
    line = jammed(*(Waiter("a") for _ in range(40)))
    times = [at for at, _ in let_out(line)]
    assert times[0] == 3 and sum(at < 4 for at in times) <= 4 and times[-1] < 13
    assert line.pace.rate(60) == math.inf


def test_requests_that_were_under_way_together_halve_the_rate_once():
    line, waiters = Line(), [Waiter("a") for _ in range(40)]
    for waiter in waiters:
        line.note_sent(waiter, 0)
    for waiter in waiters:
        line.note_refusal(waiter, 1, 0)
    assert line.pace.rate(1) == 20
    line.note_sent(waiters[0], 1)
    line.note_refusal(waiters[0], 1, 1)
    assert line.pace.rate(2) == 20
    line.note_sent(later := Waiter("a"), 2)
    line.note_refusal(later, 1, 2)
    assert line.pace.rate(3) <= 10


def test_without_retry_after_the_pause_doubles():
    line, waiter, pauses = Line(), Waiter("a"), []
    for now in range(3):
        line.note_refusal(waiter, 0, now * 100)
        pauses.append(waiter.not_before - now * 100)
    assert pauses == [0.5, 1, 2]


def test_one_request_holds_the_others_up_for_ten_seconds_and_then_waits_alone():
    huge, small = Waiter("a"), Waiter("a", deadline=1)
    line = jammed(huge, small, retry_after=60)
    assert let_out(line) == [(10, small), (60, huge)]
    line.note_refusal(huge, 60, 60)
    assert line.has_room(small, 60.1) and not line.has_room(huge, 119)


def test_a_limit_on_one_request_delays_no_other():
    line, waiter = Line(), Waiter("a")
    line.note_refusal(waiter, 5, 0, is_alone=True)
    assert line.has_room(Waiter("a"), 0) and not line.has_room(waiter, 4)


def test_low_gets_one_place_in_ten():
    line = jammed(*(Waiter("l", is_low=True) for _ in range(4)), *(Waiter("n") for _ in range(20)))
    assert callers(line) == "n" * 9 + "l" + "n" * 9 + "l" + "nnll"


def test_keys_take_turns_and_a_refused_request_keeps_its_place():
    refused = Waiter("c")
    line = jammed(refused, *(Waiter("a") for _ in range(4)), Waiter("b"), Waiter("b"))
    assert callers(line) == "cababaa"


def test_within_a_key_the_earliest_deadline_goes_first():
    line = jammed(*(Waiter("a", deadline=deadline) for deadline in (30, 31, 12, 32)))
    assert [waiter.deadline for _, waiter in let_out(line)] == [12, 30, 31, 32]


def test_low_waits_for_half_of_a_bucket_whatever_its_depth_but_is_not_starved():
    line, low = Line(), Waiter("l", is_low=True)
    line.buckets.hear({"requests": (20, 600)}, 0, 0, 0)
    line.buckets.hear({"requests": (0, 600)}, 0, 5, 5)
    assert line.has_room(Waiter("n"), 5) and not line.has_room(low, 5.9) and line.has_room(low, 6)
    line.join(low)
    for _ in range(9):
        assert line.release(5) is None and line.has_room(Waiter("n"), 5)
        line.note_sent(Waiter("n"), 5)
    assert line.release(5) is low


@pytest.mark.parametrize(("remaining", "limit"), [(b"x", b"5"), (b"1", b"0"), (b"nan", b"5"), (b"1", b"inf")])
def test_headers_that_make_no_sense_are_passed_over(remaining, limit):
    headers = {b"anthropic-ratelimit-requests-remaining": remaining, b"anthropic-ratelimit-requests-limit": limit}
    assert read_limits(headers) == {}


class Office:
    """People and CI agents share a provider's bucket of requests, through some workers."""

    RATE, DEPTH, ANSWER_SECONDS = 4, 40, 2

    def __init__(self, workers, sends_headers):
        self.rng, self.lines, self.sends_headers = random.Random(1), [Line() for _ in range(workers)], sends_headers
        self.events, self.order, self.now = [], count(), 0.0
        self.level, self.filled_at = self.DEPTH, 0.0
        self.accepted, self.refused, self.waits = Counter(), 0, []
        self.timers = dict.fromkeys(self.lines, math.inf)
        agents = [("big", True)] * 60 + [("small", True)] * 20 + [(f"person{n}", False) for n in range(8)]
        for number, agent in enumerate(agents):
            self.later(self.rng.uniform(0, 20), self.ask, self.lines[number % workers], *agent)

    def later(self, seconds, *call):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), call))

    def run(self, seconds):
        while self.now < seconds:
            self.now, _, (action, line, *arguments) = heapq.heappop(self.events)
            action(line, *arguments)
            while waiter := line.release(self.now):
                self.send(line, waiter)
            if line.waiting and line.due_at < self.timers[line]:
                self.timers[line] = line.due_at
                self.later(line.due_at - self.now + 0.001, self.wake, line)

    def wake(self, line):
        if self.timers[line] <= self.now:
            self.timers[line] = math.inf

    def ask(self, line, key, is_low):
        line.join(Waiter(key, is_low, deadline=self.now))

    def send(self, line, waiter):
        self.level, self.filled_at = min(self.level + (self.now - self.filled_at) * self.RATE, self.DEPTH), self.now
        if self.level < 1:
            self.refused += 1
            self.later(0.05, self.refuse, line, waiter)
            return
        self.level -= 1
        self.accepted[waiter.caller] += 1
        self.waits += [] if waiter.is_low else [self.now - waiter.deadline]
        self.later(self.ANSWER_SECONDS, self.answer, line, waiter, int(self.level))

    def refuse(self, line, waiter):
        line.note_refusal(waiter, int(self.sends_headers), self.now)
        line.join(waiter)

    def answer(self, line, waiter, remaining):
        if self.sends_headers:
            line.buckets.hear({"requests": (remaining, self.RATE * 60)}, waiter.number, waiter.sent_at, self.now)
        self.later(self.rng.uniform(0, 2 if waiter.is_low else 16), self.ask, line, waiter.caller, waiter.is_low)


@pytest.mark.parametrize(
    ("workers", "sends_headers", "longest_wait", "most_refused"),
    [(1, True, 0.05, 0.01), (2, True, 0.05, 0.01), (1, False, 2, 0.2), (2, False, 4, 0.3)],
)
def test_for_an_hour_people_go_first_and_the_limit_is_used(workers, sends_headers, longest_wait, most_refused):
    office = Office(workers, sends_headers)
    office.run(3600)
    accepted = office.accepted.total()
    assert accepted > 0.95 * 3600 * Office.RATE and office.refused < most_refused * accepted
    assert sorted(office.waits)[len(office.waits) * 95 // 100] < longest_wait
    assert office.accepted["small"] > 0.9 * office.accepted["big"]
