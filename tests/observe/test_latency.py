"""Whose time a request's delay was."""

import asyncio
import socket
import sys
import time

import pytest
from prometheus_client import CollectorRegistry, Histogram, generate_latest

from proxy.observe.latency import WAITS, Latency, Wait
from proxy.observe.record import Attempt, Record
from proxy.serve.runtime import TICK_SECONDS
from tests.support.ledgers import ANA, CONFIG, HELLO
from tests.support.proxies import eventually
from tests.support.upstream import refuses, streams


def request(*attempts, started=100.0, first_byte=1.0):
    attempts = list(attempts or [Attempt("a", "", "request", 200, ms=5000)])
    return Record("", "/", started, 0, first_byte=first_byte, overhead=0.001, seconds=9.0, attempts=attempts)


def sums(records, *samples):
    """The seconds in each histogram, and for the providers' in each series."""
    registry = CollectorRegistry()
    latency = Latency(registry)
    for since, wait in samples:
        latency.note_wait(since, wait)
    latency.observe(records)
    totals = [one for family in registry.collect() for one in family.samples if one.name.endswith("_sum")]
    return {one.labels.get("provider", one.name[9:-12]): round(one.value, 3) for one in totals}


def test_a_batch_of_durations_counts_as_the_library_would_count_each():
    durations = [0.0, 0.1, 0.125, 0.25, 0.25, 3.0, 1e6]
    ours, theirs = CollectorRegistry(), CollectorRegistry()
    expected = Histogram("seamline_request_seconds", "", buckets=WAITS, registry=theirs)
    for seconds in durations:
        expected.observe(seconds)
    Latency(ours).observe([Record("", "/", 0, 0, seconds=seconds) for seconds in reversed(durations)])
    lines = {line for line in generate_latest(theirs).splitlines() if b"#" not in line and b"_created" not in line}
    assert len(lines) > 10 and lines <= set(generate_latest(ours).splitlines())


def test_the_wait_for_a_busy_loop_is_seamlines_in_both_directions():
    found = sums([request()], (99, Wait(0.3)), (100.5, Wait(0.2)), (102, Wait(7)))
    assert found == {"overhead": 0.501, "a": 0.8, "first_byte": 1.3, "request": 9.3}


def test_a_provider_is_excused_no_more_than_it_took():
    found = sums([request(first_byte=0.1)], (99, Wait(0.3)))
    assert (found["overhead"], found["a"]) == (0.401, 0)


def test_neither_an_old_stall_nor_the_timers_own_error_is_charged():
    found = sums([request()], (50, Wait(3)), (53.5, Wait(0.001)))
    assert found == {"overhead": 0.001, "a": 1, "first_byte": 1, "request": 9}


def test_only_new_connections_are_charged_the_wait_to_be_accepted():
    assert sums([request()] * 10, (99, Wait(0, 0.5, newcomers=2)))["overhead"] == 1.01


def test_each_provider_is_timed_from_its_own_send():
    attempts = [
        Attempt("unreachable", "", "request", failure="connect", ms=1000),
        Attempt("silent", "", "request", failure="timeout", at_ms=1000, ms=2000),
        Attempt("limited", "", "request", 429, at_ms=3000, ms=100),
        Attempt("limited", "", "request", 200, at_ms=7000, ms=900),  # after a wait in the queue
        Attempt("wise", "", "advisor", 200, at_ms=7900, ms=500),
        Attempt("limited", "", "continuation", 200, at_ms=8400, ms=600),
    ]
    found = sums([request(*attempts, first_byte=7.5)])
    assert found == {"silent": 2, "limited": 0.6, "overhead": 0.001, "first_byte": 7.5, "request": 9}


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_latency_is_told_by_provider(serve, upstream, is_streamed):
    proxy = await serve(upstream, config=CONFIG)
    assert await proxy.metric("upstream_first_byte_seconds_count") == 0
    upstream.will(refuses(529), streams("OK"))
    for model in ("pair", "second/claude-opus-4-8"):
        await proxy.post(HELLO | {"model": model, "stream": is_streamed}, **ANA)
    counts = [await proxy.metric("upstream_first_byte_seconds_count", provider=name) for name in ("first", "second")]
    assert counts == [1, 2]


async def test_a_stall_before_a_request_is_read_shows_as_overhead(proxy):
    await proxy.get("/healthz")
    time.sleep(TICK_SECONDS + 0.3)  # the proxy shares this loop
    await proxy.post(HELLO)
    assert await proxy.metric("overhead_seconds_sum") >= 0.25


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
async def test_the_timer_sees_connections_that_wait_to_be_accepted(proxy, stack, monkeypatch):
    waits = []
    monkeypatch.setattr(proxy.runtime.metrics.latency, "note_wait", lambda _, wait: waits.append(wait))
    await eventually(lambda: waits)
    for _ in range(50):
        stack.enter_context(socket.create_connection(("127.0.0.1", proxy.port)))
    waits.clear()
    time.sleep(TICK_SECONDS + 0.01)
    await asyncio.sleep(0)
    await eventually(lambda: waits)
    assert waits[0].newcomers > 0 and waits[0].for_accept > 0
