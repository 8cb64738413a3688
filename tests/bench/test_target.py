"""The bench against a running deployment."""

import asyncio
import json
import signal
import socket

import aiohttp
import pytest

from bench.agents import Agent
from bench.client import BadReplyError, Endpoint
from bench.fleet import Fleet
from bench.subjects import Lab, Running
from proxy.config.urls import parse_url
from tests.bench.running import bench, start

LOAD = ("--agents", 3, "--transcript-kb", "20,60", "--events", 5, "--pace-ms", 2)
CONFIG = """
providers.bench = {base_url = "%s", first_party = true, api_key = "made-up"}
keys.free.key = "bench-key"
keys.slow = {key = "slow-key", requests_per_minute = 6}
"""


@pytest.fixture
async def provider(stack):
    return (await stack.enter_async_context(Lab.open())).upstream.endpoint.url.shown


@pytest.fixture
async def target(serve, provider):
    return "--target", (await serve(config=CONFIG % provider)).url


async def served(provider):
    async with aiohttp.request("GET", provider) as response:
        return await response.json()


def saved(folder, scenario):
    return json.loads((folder / "results.json").read_text())["scenarios"][scenario]


async def test_refusals_are_counted_and_the_load_is_what_the_provider_saw(target, provider, tmp_path):
    before = await served(provider)
    options = "--key", "slow-key", "--seconds", 1, "--threshold", "error_percent<1", "--output", tmp_path
    status, output, _ = await bench("run", *target, *LOAD, *options)
    (row,), after = saved(tmp_path, "turn"), await served(provider)
    assert status == 1 and "FAILED" in output and "not the load asked for" in output
    # The first request is the probe, of seven events.
    assert row["turns"] == after["requests"] - before["requests"] - 1 == 5
    assert row["events"] == after["output_tokens"] - before["output_tokens"] - 7 == 25
    assert row["failures"] == {"429": 3} and row["refused_percent"] == row["error_percent"] == 37.5
    assert row["event_p50_ms"] is not None and 20 < row["request_kb"] < 65


async def test_capacity_stops_at_the_first_fleet_past_the_delay(target, tmp_path):
    options = "--only", "capacity", "--fleets", "20,40", "--delay-ms", 0, "--events", 100, "--seconds", 0.5
    status, output, _ = await bench("run", *target, *LOAD, *options, "--output", tmp_path)
    assert [(row["agents"], row["carried"]) for row in saved(tmp_path, "capacity")] == [(20, "no")]
    assert status == 1 and "carries the smallest fleet" in output


async def test_a_trace_is_replayed_with_its_sizes_and_its_cache_reads(target, tmp_path):
    turns = [[100, 10_000, 0, 4], [101, 12_000, 10_000, 0], [102, 8000, 5000, 6], [900, 9000, 8000, 1]]
    (tmp_path / "trace").write_text(json.dumps({"turns": turns}))
    options = "--trace", tmp_path / "trace", "--speed", 10, "--seconds", 1, "--threshold", "turns>=3"
    status, _, errors = await bench("run", *target, *options, "--output", tmp_path)
    (row,) = saved(tmp_path, "replay")
    assert (status, row["turns"], row["events"], row["cached_percent"]) == (0, 3, 10, 50), errors
    assert row["request_kb"] == pytest.approx(40, rel=0.05) and row["seconds"] > 0.19


async def test_an_interrupted_run_keeps_what_it_measured(target, provider, tmp_path):
    before = (await served(provider))["requests"]
    process = await start("run", *target, *LOAD, "--seconds", 600, "--output", tmp_path)
    while process.returncode is None and (await served(provider))["requests"] < before + 20:
        await asyncio.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    output, _ = await process.communicate()
    assert process.returncode == 130 and b"ended early" in output and saved(tmp_path, "turn")[0]["turns"] >= 15


async def test_another_provider_gets_a_warning_and_the_report_says_what_was_run(serve, simulator, tmp_path):
    proxy = await serve(simulator)
    options = "--events", 1000, "--pace-ms", 50, "--seconds", 0.1, "--damaged", 0.5, "--output", tmp_path
    status, _, errors = await bench("run", "--target", proxy.url, *LOAD, *options)
    (row,) = saved(tmp_path, "turn")
    assert status == 0 and "bills" in errors and "events, not 1,000" in row["unlike"] and row["event_p50_ms"] is None
    assert await proxy.metric("repairs_total") > 0 and not any(seen.refusal for seen in simulator.received)


async def test_a_wrong_key_or_a_closed_port_is_one_clear_line(target, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = "--target", f"http://127.0.0.1:{closed.getsockname()[1]}"
        for options, words in ((*target, "--key", "wrong"), "Check --key"), (nowhere, "gave no answer"):
            status, _, errors = await bench("run", *options, "--output", tmp_path)
            assert status == 2 and words in errors and len(errors.splitlines()) == 1


@pytest.mark.parametrize(
    ("reply", "counted"),
    [
        (b"HTTP/1.1 502 Bad\r\ncontent-length: 6\r\n\r\n<html>", "502"),
        (b"", "no answer"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 14\r\n\r\nevent: error\n\n", "error event"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\nevent: ping\n\n", None),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 21\r\n\r\nevent: message_stop\n\n", None),
    ],
)
async def test_an_error_is_counted_and_a_torn_or_short_answer_fails(reply, counted):
    async def answer(reader, writer):
        await reader.readuntil(b'"stream":true}')
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        fleet = Fleet(Running(Endpoint(parse_url(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"))))
        asking = fleet.ask(agent := Agent(1, 1000), *agent.small_request(2, 0))
        if counted:
            assert await asking and fleet.tally.failures == {counted: 1}
        else:
            with pytest.raises(BadReplyError):
                await asking
        fleet.close()
