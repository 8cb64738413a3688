"""Budgets and rates as callers meet them: through real workers, stores and Redis."""

import asyncio
import math
import shutil
import signal
import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime

import psutil
import pytest

from proxy.money import budgets
from tests.support.blocks import ADVISOR_TOOL, SONNET, ask, tool_use
from tests.support.events import stream
from tests.support.proxies import eventually, program
from tests.support.upstream import STALL, refuses, sse, streams, whole

# Only output has a price, so that a request of `COSTLY` reserves and costs exactly $0.30.
CONFIG = """
default_provider = "paid"
server.ledger = "${LEDGER}"
providers.paid = { base_url = "${UP}/paid", api_key = "paid-secret", first_party = true }
providers.local = { base_url = "${UP}/local", api_key = "local-secret" }
providers.chat = { base_url = "${UP}/chat", api_key = "chat-secret", format = "openai-chat" }
combos.thrifty.targets = ["local/m", "paid/m"]
advisor = { mode = "fallback", model = "paid/m" }
prices."paid/*" = { input = 0, output = 10 }
prices."chat/m" = { input = 0, output = 1000 }
prices."local/*" = { input = 0, output = 0 }

[keys]
open = { key = "open" }
daily = { key = "daily", budget_usd = 1, budget_period = "day" }
rich = { key = "rich", budget_usd = 10000 }
none = { key = "none", budget_usd = 0 }
own = { key = "own", budget_usd = 0.1, own_credential = true }
runaway = { key = "runaway", session_budget_usd = 0.5 }
twin = { key = "twin", session_budget_usd = 0.5 }
slow = { key = "slow", requests_per_minute = 2 }
wordy = { key = "wordy", tokens_per_minute = 100 }
narrow = { key = "narrow", max_streams = 2 }
"""
COSTLY = ask(model=SONNET, max_tokens=30_000, stream=True)
HUGE = COSTLY | {"max_tokens": 10**6}  # more than any process can have to spare
UNIFIED = "anthropic-ratelimit-unified-"


def billed(gate=None, **options):
    """With a gate, the answer stays open until it is set."""
    first, *rest = sse(stream("OK", output_tokens=30_000, **options))
    return [first, *([gate] if gate else []), *rest]


def kind(got):
    return "ok" if got.status == 200 else got.json["error"]["type"]


async def send(proxy, key, body=COSTLY, **headers):
    return kind(await proxy.post(body, x_api_key=key, **headers))


async def comes_to(expected, proxy, key, **headers):
    async def check():
        return await send(proxy, key, **headers) == expected

    await eventually(check)


@pytest.fixture
def start(serve, spawn, upstream, tmp_path):
    def start(ledger=str(tmp_path / "ledger.db"), workers=0, **environ):
        options = {"config": CONFIG, "environ": {"UP": upstream.url, "LEDGER": ledger} | environ}
        return spawn("--workers", workers, **options) if workers else serve(upstream, **options)

    return start


async def test_a_spent_budget_is_a_final_refusal_that_says_when_it_resets(start, upstream):
    proxy = await start()
    upstream.will(*[billed()] * 4)
    assert [await send(proxy, "daily") for _ in range(4)] == ["ok"] * 4
    refused = await proxy.post(COSTLY, x_api_key="daily")
    midnight = (int(time.time()) // 86400 + 1) * 86400
    assert (refused.status, kind(refused), len(upstream.seen)) == (429, "billing_error", 4)
    assert f"daily budget of $1.00. It resets on {datetime.fromtimestamp(midnight, UTC):%Y-%m-%d}" in refused.error
    assert refused.headers["x-should-retry"] == "false"
    assert int(refused.headers["retry-after"]) == pytest.approx(midnight - time.time(), abs=30)
    assert {name.removeprefix(UNIFIED): value for name, value in refused.headers.items() if UNIFIED in name} == {
        "status": "rejected",
        "reset": str(midnight),
        "overage-reset": str(midnight),
        "overage-utilization": "1",
        "overage-surpassed-threshold": "1",
        "overage-period": "daily",
        "overage-disabled-reason": "org_spend_cap_reached",
    }
    assert await proxy.metric("limited_total", key="daily", limit="budget") == 1

    async def gauges_agree():
        return [await proxy.metric(name, key="daily") for name in ("budget_usd", "budget_remaining_usd")] == [1, 0]

    await eventually(gauges_agree)
    assert await send(proxy, "rich") == "ok"
    await proxy.admin("DELETE", "keys/daily")
    assert math.isnan(await proxy.metric("budget_remaining_usd", key="daily"))


async def test_a_budget_counts_earlier_spend_and_follows_edits_and_the_calendar(start, upstream):
    proxy = await start()
    upstream.will(billed())
    assert await send(proxy, "open") == "ok"
    for usd, expected in (0.3, "billing_error"), (0.31, "ok"), (0.1, "billing_error"), (None, "ok"):
        assert (await proxy.admin("PATCH", "keys/open", {"budgetUsd": usd})).status == 200
        assert await send(proxy, "open") == expected
    upstream.will(*[billed()] * 4)
    assert [await send(proxy, "daily") for _ in range(5)][3:] == ["ok", "billing_error"]
    proxy.runtime.clock = lambda: time.time() + 86400
    assert await send(proxy, "daily") == "ok"


async def test_what_costs_the_operator_nothing_is_never_blocked(start, upstream):
    proxy = await start()
    assert await send(proxy, "none") == "billing_error"
    assert await send(proxy, "none", ask(model="local/m")) == "ok"
    assert (await proxy.post(ask(), "/v1/messages/count_tokens", x_api_key="none")).status == 200
    assert (await proxy.get("/v1/models", x_api_key="none")).status == 200
    upstream.will(billed(), billed())
    own = {"seamline_key": "own", "authorization": "Bearer mine"}
    assert [await send(proxy, None, **own) for _ in range(2)] == ["ok", "ok"]
    assert (await proxy.admin("GET", "keys/own")).json["spentUsd"] == 0


async def test_a_free_target_does_not_fail_over_to_a_paid_one_past_the_budget(start, upstream):
    proxy = await start()
    upstream.will(refuses(529))
    assert await send(proxy, "none", ask(model="thrifty")) != "ok"
    assert [seen.provider for seen in upstream.seen] == ["local"]


async def test_a_turn_that_has_begun_is_continued_past_the_budget(start, upstream):
    proxy = await start()
    upstream.will(billed(stop="pause_turn"), billed(stop="pause_turn"), billed())
    got = await proxy.post(COSTLY, x_api_key="runaway", x_claude_code_session_id="s")
    assert got.message["stop_reason"] == "end_turn" and len(upstream.seen) == 3


async def test_a_free_model_does_not_consult_a_paid_advisor_past_the_budget(start, upstream):
    proxy = await start()
    upstream.will(streams(tool_use(name="advisor"), stop="tool_use"), streams("Unadvised"))
    got = await proxy.post(ask(model="local/m", tools=[ADVISOR_TOOL], stream=True), x_api_key="none")
    assert got.message["content"][-1]["text"] == "Unadvised"
    assert [seen.provider for seen in upstream.seen] == ["local", "local"]


async def test_a_consultation_reserves_by_its_own_max_tokens(start, upstream):
    proxy = await start()
    upstream.will(streams(tool_use(name="advisor"), stop="tool_use"), [STALL])
    consulting = asyncio.create_task(send(proxy, "daily", HUGE | {"model": "local/m", "tools": [ADVISOR_TOOL]}))
    await eventually(lambda: len(upstream.seen) == 2)
    upstream.will(billed())
    assert await send(proxy, "daily") == "ok"
    consulting.cancel()


async def test_a_server_that_reports_no_usage_and_renames_the_model_is_billed_by_estimate(start, upstream):
    proxy = await start()
    choice = {"message": {"content": "word " * 1000}, "finish_reason": "stop"}
    upstream.will(whole({"model": "m.gguf", "choices": [choice]}))
    assert await send(proxy, "daily", ask(model="chat/m")) == "ok"
    assert await send(proxy, "daily") == "billing_error"


async def test_a_reserved_budget_is_a_retryable_refusal_until_it_is_given_back(start, upstream):
    proxy = await start()
    upstream.will([STALL])
    greedy = asyncio.create_task(send(proxy, "daily", HUGE))
    await eventually(lambda: upstream.seen)
    refused = await proxy.post(COSTLY, x_api_key="daily")
    assert kind(refused) == "rate_limit_error" and "reserved" in refused.error
    assert "retry-after" in refused.headers and "x-should-retry" not in refused.headers
    greedy.cancel()
    await comes_to("ok", proxy, "daily")


async def test_a_session_budget_stops_that_session_of_that_key_on_every_replica(start, upstream, location):
    one, two = await start(location), await start(location)
    session = {"x_claude_code_session_id": "s" * 300}
    upstream.will(billed(), billed())
    assert await send(one, "runaway", **session) == "ok"
    await comes_to("ok", two, "runaway", **session)
    await comes_to("billing_error", one, "runaway", **session)
    refused = await (await start(location)).post(COSTLY, x_api_key="runaway", **session)
    assert "session budget of $0.50" in refused.error and refused.headers["x-should-retry"] == "false"
    assert len(upstream.seen) == 2
    assert await send(one, "runaway", x_claude_code_session_id="another") == await send(one, "twin", **session) == "ok"


async def test_a_rush_on_replicas_with_workers_stays_within_bounds_and_outlives_them(start, upstream, location):
    replicas, gate = [await start(location, workers=2) for _ in range(2)], asyncio.Event()
    upstream.will(*[billed(gate)] * 40)
    rush = [asyncio.create_task(send(replica, "daily")) for replica in replicas * 20]
    await eventually(lambda: sum(task.done() for task in rush) + len(upstream.seen) == 40)
    assert 1 <= len(upstream.seen) <= 3 + 4 and {task.result() for task in rush if task.done()} == {"rate_limit_error"}
    gate.set()
    await asyncio.gather(*rush)
    await comes_to("billing_error", replicas[0], "daily")
    assert 4 <= len(upstream.seen) <= 3 + 4
    for replica in replicas:
        replica.process.terminate()
        await replica.process.wait()
    assert await send(await start(location), "daily") == "billing_error"


async def test_what_a_killed_replica_reserved_lapses(start, upstream):
    doomed, survivor = await start(workers=1), await start()
    upstream.will([STALL])
    greedy = asyncio.create_task(send(doomed, "daily", HUGE))
    await eventually(lambda: upstream.seen)
    doomed.process.kill()
    await asyncio.gather(greedy, return_exceptions=True)
    assert await send(survivor, "daily", HUGE) == "rate_limit_error"
    await comes_to("ok", survivor, "daily")


async def test_others_reservations_still_count_when_the_ledger_stalls(start, upstream, tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "LAPSE_SECONDS", math.inf)
    one, two = await start(), await start()
    upstream.will([STALL])
    greedy = asyncio.create_task(send(one, "daily", HUGE))
    await eventually(lambda: upstream.seen)
    assert await send(two, "daily", HUGE) == "rate_limit_error"
    with closing(sqlite3.connect(tmp_path / "ledger.db", timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert await send(two, "daily", HUGE) == "rate_limit_error"
    greedy.cancel()


async def test_a_key_far_from_its_budget_does_not_wait_for_a_locked_ledger(start, tmp_path, monkeypatch):
    proxy = await start()
    assert await send(proxy, "rich") == "ok"
    await eventually(lambda: proxy.metric("budget_remaining_usd", key="rich"))
    monkeypatch.delattr(budgets.Budgets, "_ask")
    with closing(sqlite3.connect(tmp_path / "ledger.db", timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert await asyncio.gather(*(send(proxy, "rich") for _ in range(20))) == ["ok"] * 20


async def test_an_outage_fails_no_request_and_forgets_no_spend(start, upstream, postgres):
    url = postgres.new_database()
    proxy = await start(url)
    upstream.will(*[billed()] * 4)
    assert await send(proxy, "daily") == "ok"
    with postgres.stopped():
        assert [await send(proxy, "daily") for _ in range(4)] == ["ok"] * 3 + ["billing_error"]
        assert await send(proxy, "runaway") == "ok"
        assert (await proxy.admin("GET", "keys/daily")).json["spentUsd"] is None

    async def is_stored():
        return (await proxy.admin("GET", "keys/daily")).json["spentUsd"] == 1.2

    await eventually(is_stored)
    assert await send(await start(url), "daily") == "billing_error"


async def test_tokens_count_but_for_cache_reads(start, upstream):
    proxy = await start()
    upstream.will(streams("OK", cache_read_input_tokens=10**6), streams("OK", cache_creation_input_tokens=1000))
    assert [await send(proxy, "wordy") for _ in range(3)] == ["ok", "ok", "rate_limit_error"]
    assert await proxy.metric("limited_total", key="wordy", limit="tokens") == 1


async def test_rates_hold_for_all_workers_through_reloads_and_kills(start, upstream):
    proxy = await start(workers=3)
    assert (await asyncio.gather(*(send(proxy, "slow") for _ in range(12)))).count("ok") == 2
    secret = (await proxy.admin("PUT", "keys/new", {"requestsPerMinute": 1})).json["key"]
    assert [await send(proxy, secret) for _ in range(6)].count("ok") == 1
    upstream.will([STALL], [STALL])
    held = [asyncio.create_task(send(proxy, "narrow")) for _ in range(2)]
    await eventually(lambda: len(upstream.seen) == 2)
    assert {await send(proxy, "narrow") for _ in range(6)} == {"rate_limit_error"}
    for worker in psutil.Process(proxy.process.pid).children():
        worker.kill()
    await asyncio.gather(*held, return_exceptions=True)
    await comes_to("ok", proxy, "narrow")
    assert await send(proxy, secret) == "rate_limit_error"


async def test_limits_do_not_need_the_temporary_directory(spawn, upstream, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    environ = {"UP": upstream.url, "LEDGER": str(tmp_path / "ledger.db"), "TMPDIR": str(scratch)}
    proxy = await spawn("--workers", 2, config=CONFIG.partition("daily =")[0], environ=environ)
    await eventually(lambda: len(list(scratch.rglob("counter_*"))) == 2)
    shutil.rmtree(scratch)
    await proxy.admin("PATCH", "keys/open", {"budgetUsd": 0.5, "maxStreams": 3})
    upstream.will(billed(), billed())
    await comes_to("billing_error", proxy, "open")
    assert len(upstream.seen) in (2, 3)
    assert "Internal fault" not in proxy.log.read_text()


async def test_replicas_share_rates_through_redis_and_do_not_need_it(start, upstream, stack, unused_tcp_port, tmp_path):
    arguments = f"--bind 127.0.0.1 --port {unused_tcp_port} --dir {tmp_path} --appendonly no".split()
    redis = await asyncio.create_subprocess_exec(program("redis-server"), *arguments, stdout=asyncio.subprocess.DEVNULL)
    stack.push_async_callback(redis.wait)
    stack.callback(redis.kill)
    one, two = [await start(SEAMLINE_STATE=f"redis://127.0.0.1:{unused_tcp_port}/0") for _ in range(2)]
    upstream.will([STALL], [STALL], billed())
    held = [asyncio.create_task(send(one, "narrow")) for _ in range(2)]
    await eventually(lambda: len(upstream.seen) == 2)
    assert [await send(one, key) for key in ("wordy", "slow", "slow")] == ["ok"] * 3

    def has_heard(key):
        """Asked of the tally, since a request would itself use the rate up."""
        rates, settings = two.runtime.limits.rates, two.runtime.table.config.keys[key]
        slot = rates._find(key, settings)[1]
        return slot.requests > 1.5 or slot.tokens > 0 or slot.streams_elsewhere == 2

    await eventually(lambda: all(map(has_heard, ("wordy", "slow", "narrow"))))
    assert {await send(two, key) for key in ("wordy", "slow", "narrow")} == {"rate_limit_error"}
    for task in held:
        task.cancel()
    await comes_to("ok", two, "narrow")
    redis.send_signal(signal.SIGSTOP)
    assert [await send(two, key) for key in ("narrow", "wordy")] == ["ok", "rate_limit_error"]


async def test_claude_code_asks_once_and_prints_the_message(start, upstream, claude):
    proxy = await start()
    result = await claude(proxy, "Hello", ANTHROPIC_API_KEY="none")
    assert result["is_error"] and 'The key "none" has spent its monthly budget of $0.00.' in result["result"]
    assert [entry["status"] for entry in await proxy.logged(10)] == [429] and not upstream.seen
