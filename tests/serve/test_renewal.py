"""Keeping caches warm, against the simulator's cache. The tests move the clock, so five minutes take no time."""

import asyncio
import contextlib
import json
import math
import sqlite3
import time

import pytest

from proxy.config.schema import MB
from proxy.money.ledger import savings
from proxy.money.ledger.store import Store
from proxy.money.units import DAY, micros
from proxy.simulator.cache import PromptCache
from tests.app.cli.test_commands import seamline
from tests.support.blocks import SONNET, WEB_TOOL, human, marked, model, say, server_use, tool_result, tool_use
from tests.support.events import message
from tests.support.proxies import eventually
from tests.support.turns import TOOLS, step, with_message
from tests.support.upstream import STALL, refuses, whole

LONG = [marked(say("src " * 30_000))]
INPUT, WRITE, READ, N = 3e-6, 3.75e-6, 0.3e-6, 40_000
COLD, WARM = whole(message("Ok", cache_creation_input_tokens=N)), whole(message(cache_read_input_tokens=N))


class Team:
    """Proxies and a simulator that share a clock, which stands still unless it is moved."""

    def __init__(self, serve):
        self.now, self.proxies, self._serve = time.time() - 4 * 3600, [], serve

    async def start(self, upstream, mode="on", *, key="", cache="", provider="first_party = true", **settings):
        config = f"""
        default_provider = "first"
        providers.first = {{base_url = "${{UP}}", api_key = "provider-secret", {provider}}}
        keys.ben = {{key = "ben"}}
        [keys.ana]
        key = "ana"
        {key}
        [cache]
        keep_warm = "{mode}"
        {cache}
        """
        self.proxies.append(proxy := await self._serve(upstream, config=config, **settings))
        proxy.runtime.clock = lambda: self.now
        return proxy

    async def turn(self, number, session="s", proxy=0, headers=(), **changes):
        self.now += 1
        headers = {"x_api_key": "ana", "x_claude_code_session_id": session, **dict(headers)}
        got = await self.proxies[proxy].post(step(number, system=LONG) | changes, **headers)
        await eventually(lambda: not self.proxies[proxy].runtime.open)
        return got

    async def pause(self, seconds):
        until = self.now + seconds
        while True:
            await eventually(lambda: math.inf not in self._times())
            if not self._times() or min(self._times()) > until:
                break
            due_at = min(self._times())
            for proxy in self.proxies:  # in real time, their rows would long be in
                await proxy.runtime.recorder.ledger.flush()
            self.now = max(self.now, due_at)
            await asyncio.gather(*(proxy.runtime.renewer.renew_due() for proxy in self.proxies))
        self.now = until

    async def account(self, lever="keep-warm"):
        (row,) = (await self.proxies[0].admin("GET", f"savings?lever={lever}")).json["rows"]
        return row["savedUsd"], row["couldSaveUsd"]

    def _times(self):
        return [held.due_at for proxy in self.proxies for held in proxy.runtime.renewer.held.values()]


@pytest.fixture
def team(serve, monkeypatch):
    monkeypatch.setattr(savings, "_LONGEST_TURN", DAY)  # or conversations would be forgotten, since the clock is behind
    return Team(serve)


@pytest.fixture
async def api(simulate, team):
    return await simulate(cache=PromptCache(lambda: team.now))


def renewals(upstream):
    seen = upstream.received if hasattr(upstream, "received") else upstream.seen
    return [one.body for one in seen if b'"max_tokens":0' in one.body]


async def test_the_account_is_the_difference_between_the_bills(team, api, location):
    """One conversation comes back in time, one too late, and one with an edit. They are run off, observed and on."""
    bills, accounts = {}, {}
    proxy = await team.start(api, "off", ledger=location)
    for mode in "off", "observe", "on":
        assert (await proxy.admin("PATCH", "keys/ana", {"keepWarm": mode})).status == 200
        for name, seconds in ("back", 700), ("late", 1300), ("edited", 400):
            system = [marked(say(f"{mode:8}{name:8}" + "src " * 30_000))]
            await team.turn(1, mode + name, system=system)
            await team.pause(seconds)
            await team.turn(2, mode + name, system=system, **{"tools": TOOLS[:2]} if name == "edited" else {})
            await team.turn(0, mode + name, system="Compacted.")
        (total,) = (await proxy.admin("GET", "usage")).json["rows"]
        bills[mode], accounts[mode] = total["costUsd"] - sum(bills.values()), await team.account()
        assert len(renewals(api)) == (6 if mode == "on" else 0)
    gain = pytest.approx(bills["off"] - bills["on"], abs=1e-6)
    assert accounts == {"off": (0, 0), "observe": (0, gain), "on": (gain, gain)} and bills["on"] < bills["off"]
    assert total["requests"] == 27 and await proxy.metric("renewals_total", outcome="read") == 6
    assert await proxy.metric("cache_saved_usd_total") - await proxy.metric("renewal_cost_usd_total") == gain
    misses = [miss for row in await proxy.logged(15) if (miss := row.get("cacheMiss"))]
    assert [miss["cause"] for miss in misses] == ["tools-changed", "expired"]
    assert "since the last renewal" in misses[1]["where"]


async def test_a_renewal_is_the_turn_again_and_a_row_that_is_no_turn(team, upstream):
    proxy = await team.start(upstream, key="requests_per_minute = 1")
    upstream.will(COLD, WARM, refuses(529))
    await team.turn(1, stream=True, thinking={"type": "adaptive"})
    await team.pause(3600)
    turn, renewal, _ = upstream.seen
    assert renewal.body == turn.body.replace(b'"max_tokens":64', b'"max_tokens":0').replace(b',"stream":true', b"")
    assert renewal.headers | {"content-length": ""} == turn.headers | {"content-length": ""}
    rows = await proxy.logged(3)
    assert [(row.get("renewal"), row["status"]) for row in rows] == [(True, 529), (True, 200), (None, 200)]
    (session,) = (await proxy.admin("GET", "sessions")).json["sessions"]
    assert (session["turns"], session["errors"], session["lastOutcome"]) == (1, 0, "ok")
    assert session["costUsd"] == pytest.approx(sum(row["costUsd"] for row in rows))


async def test_a_cloud_that_may_be_renewed_is_not_asked_for_a_stream(team, api):
    await team.start(api, provider='format = "bedrock", region = "us-east-1", capabilities = {renew = true}')
    await team.turn(1, stream=True, headers={"anthropic_beta": None})
    await team.pause(600)
    assert [seen.path.rpartition("/")[2] for seen in api.received] == ["invoke-with-response-stream", *["invoke"] * 2]


PENDING = [human("Look"), model(server_use("web_search", "srvtoolu_1"), tool_use()), human(marked(tool_result()))]
NEVER = {
    "thinking": {"thinking": {"type": "enabled", "budget_tokens": 1024}},
    "format": {"output_config": {"format": {"type": "json_schema"}}},
    "forced": {"tool_choice": {"type": "any"}},
    "compaction edit": {"context_management": {"edits": [{"type": "compact_20260112"}]}},
    "compaction": {"compaction": {"type": "summarize"}},
    "thread": {"thread": {"type": "create"}},
    "pending call": {"messages": PENDING, "tools": [*TOOLS, WEB_TOOL]},
    "hour": {"system": [marked(say("Hi"), "1h")], "messages": [human(marked(say("Go"), "1h"))]},
    "hook": {"tools": []},
    "search": {"tools": [WEB_TOOL]},
    "auxiliary": {"headers": {"x_claude_code_request_class": "auxiliary"}},
    "summary": {"headers": {"x_claude_code_request_class": "compaction"}},
    "finished subagent": {"headers": {"x_claude_code_agent_id": "a1"}},
    "own credential": {"headers": {"x_api_key": "mine", "seamline_key": "ana"}},
}


async def test_what_is_never_renewed(team, upstream):
    proxy = await team.start(upstream, key="own_credential = true")
    upstream.will(*[COLD] * (len(NEVER) + 1), WARM)
    for name, changes in (NEVER | {"ordinary": {}}).items():
        headers = {"x_api_key": "ben"} | changes.get("headers", {})
        assert (await team.turn(1, name, **changes | {"headers": headers})).status == 200
    await team.pause(300)
    assert [row["session"] for row in await proxy.logged(100) if row.get("renewal")] == ["ordinary"]


async def test_a_side_call_with_added_markers_ends_nothing(team, upstream):
    await team.start(upstream, cache='add_markers = "on"')
    upstream.will(COLD, COLD, WARM)
    await team.turn(1)
    history = [human("Go"), model(tool_use()), human(tool_result())]
    assert (await team.turn(0, system="Judge.", messages=history, tools=[])).reasons == ["markers-added"]
    await team.pause(300)
    assert len(renewals(upstream)) == 1 and b"Judge." not in renewals(upstream)[0]


async def test_a_long_tail_after_the_last_marker_makes_renewals_too_dear(team, upstream):
    await team.start(upstream)
    upstream.will(whole(message("Ok", cache_creation_input_tokens=N, input_tokens=N)))
    await team.turn(1)
    await team.pause(3600)
    assert not renewals(upstream)


@pytest.mark.parametrize("reply", [refuses(400), refuses(429, retry_after=600), [STALL], COLD, whole(b"{")])
async def test_a_renewal_that_goes_wrong_is_the_last_and_touches_no_turn(team, upstream, reply, tmp_path):
    proxy = await team.start(upstream, upstream_timeout_seconds=1, capture=str(tmp_path / "captures"))
    upstream.will(COLD, reply)
    await team.turn(1)
    await team.pause(3600)
    got = await asyncio.wait_for(team.turn(2), 20)
    assert len(renewals(upstream)) == 1 and got.status == 200 and "queued" not in got.reasons
    assert await proxy.metric("renewals_total", outcome="wrote" if reply is COLD else "failed") == 1
    assert not proxy.runtime.renewer.room.used and not list(tmp_path.glob("captures/*"))
    assert reply is COLD or await proxy.metric("renewal_cost_usd_total") < 1.1 * N * READ


async def test_a_turn_does_not_wait_for_a_renewal(team, upstream):
    proxy = await team.start(upstream)
    upstream.will(COLD, [release := asyncio.Event(), *WARM])
    await team.turn(1)
    team.now += 290
    await eventually(lambda: renewals(upstream))
    assert (await team.turn(2)).status == 200
    release.set()
    await eventually(lambda: not proxy.runtime.renewer.room.used)
    assert await proxy.metric("renewals_total", outcome="read") == 1


@pytest.mark.parametrize("budget", ["budget_usd", "session_budget_usd", 'team = "a"\n[teams.a]\nbudget_usd'])
async def test_a_renewal_that_would_pass_a_budget_is_not_sent(team, upstream, budget):
    await team.start(upstream, key=f"{budget} = {N * (WRITE + 1.5 * READ)}")
    upstream.will(COLD, WARM, WARM)
    await team.turn(1)
    await team.pause(3600)
    assert len(renewals(upstream)) == 1


async def test_replicas_do_not_both_spend_a_budgets_last_renewal(team, upstream, location):
    budget = f"budget_usd = {N * (2 * WRITE + 1.8 * READ)}"
    proxies = [await team.start(upstream, key=budget, ledger=location) for _ in range(2)]
    upstream.will(COLD, COLD, *[[release := asyncio.Event(), *WARM]] * 2)
    for number in 0, 1:
        assert (await team.turn(1, f"s{number}", proxy=number, system=[marked(say("Rules."))])).status == 200
    accounts = [account for proxy in proxies for account in proxy.runtime.limits.budgets._accounts.values()]
    await eventually(lambda: all(one.heard.spent > 1e9 * N * 2 * WRITE and one.heard.unheld > 0 for one in accounts))
    team.now += 290
    await eventually(lambda: len(renewals(upstream)) == sum(len(proxy.runtime.renewer.held) for proxy in proxies))
    release.set()
    assert len(renewals(upstream)) == 1


async def test_a_renewal_that_is_late_once_its_budget_answers_is_not_sent(team, upstream):
    proxy = await team.start(upstream, key="budget_usd = 9")
    upstream.will(COLD)
    await team.turn(1)
    budgets = proxy.runtime.limits.budgets
    open_reservation = budgets.open

    def open_slowly(*arguments):
        team.now += 20
        return open_reservation(*arguments)

    budgets.open = open_slowly
    await team.pause(3600)
    assert not renewals(upstream) and not any(account.reserved for account in budgets._accounts.values())


@pytest.mark.parametrize(
    ("edit", "goes_on"),
    [
        ({"queueSeconds": 60, "priceFactor": 0.9, "models": {"small": "claude-haiku-4-5"}}, True),
        ({"apiKey": "another-account"}, False),
        ({"headers": {"anthropic-workspace-id": "another"}}, False),
        ({"models": {SONNET: "claude-haiku-4-5"}}, False),
        ({"cacheTtlSeconds": 60}, False),
        ({"capabilities": {"renew": False}}, False),
    ],
)
async def test_an_edit_of_the_provider_ends_renewals_only_if_it_concerns_the_entry(team, api, edit, goes_on):
    proxy = await team.start(api)
    await team.turn(1, model=SONNET)
    assert (await proxy.admin("PATCH", "providers/first", edit)).status == 200
    await team.pause(290)
    assert len(renewals(api)) == goes_on


@pytest.mark.parametrize("ending", ["off", "revoked", "leaving", "stalled"])
async def test_what_ends_the_renewals(team, api, ending):
    proxy = await team.start(api)
    await team.turn(1)
    await team.pause(290)
    if ending == "off":
        await proxy.admin("PATCH", "keys/ana", {"keepWarm": "off"})
    elif ending == "revoked":
        await proxy.admin("DELETE", "keys/ana")
    proxy.runtime.is_leaving = ending == "leaving"
    team.now += 300 * (ending == "stalled")
    await team.pause(3600)
    assert len(renewals(api)) == 1 and not proxy.runtime.renewer.room.used


async def test_nothing_is_renewed_while_the_ledger_takes_no_rows(team, api, tmp_path):
    proxy = await team.start(api, ledger=str(tmp_path / "ledger.db"))
    await team.turn(1)
    await proxy.logged()
    with contextlib.closing(sqlite3.connect(tmp_path / "ledger.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        await team.pause(3600)
        assert (await team.turn(2)).status == 200 and not renewals(api)


async def test_replicas_renew_only_the_last_turn(team, api, postgres):
    ledger = postgres.new_database()
    first, second = [await team.start(api, ledger=ledger) for _ in range(2)]
    for proxy in 0, 1:
        await team.turn(1 + proxy, proxy=proxy)
    await team.turn(2, proxy=0, tools=[])  # a hook ends nothing
    await team.pause(400)
    (renewal,) = renewals(api)
    assert b"Step 2" in renewal and b"Bash" in renewal and not first.runtime.renewer.held
    await second.logged()
    await team.turn(3, proxy=0)
    await team.turn(0, proxy=0, system="Compacted.")
    await team.pause(3600)
    assert len(renewals(api)) == 1
    assert (await team.account())[0] == pytest.approx(30_000 * (WRITE - 2 * READ), rel=0.02)


async def test_two_workers_renew_each_conversation_once(spawn, simulate, postgres):
    api = await simulate(cache=PromptCache(lifetime=6))
    config = f"""
    default_provider = "first"
    providers.first = {{base_url = "{api.url}", api_key = "made-up", first_party = true, cache_ttl_seconds = 6}}
    server = {{workers = 2, ledger = "{postgres.new_database()}"}}
    cache.keep_warm = "on"
    """
    proxy = await spawn(config=config)
    await asyncio.gather(*(_two_turns(proxy, f"s{number}") for number in range(8)))
    await eventually(lambda: len(renewals(api)) >= 8)
    bodies = renewals(api)[:8]
    assert len(set(bodies)) == 8 and all(b"Step 2" in body for body in bodies)


async def _two_turns(proxy, session):
    for number in 1, 2:
        request = with_message(step(number, system=LONG), 0, human(session))
        assert (await proxy.post(request, x_claude_code_session_id=session)).status == 200


async def test_idle_conversations_stay_within_warm_mb_and_leave_room_for_another_key(team, upstream):
    proxy = await team.start(upstream, cache="warm_mb = 4")
    upstream.will(*[COLD] * 2001)
    request, renewer = step(1, system="src " * 1000), proxy.runtime.renewer
    for start in range(0, 2000, 50):
        sessions = (f"s{number}" for number in range(start, start + 50))
        await asyncio.gather(*(proxy.post(request, x_api_key="ana", x_claude_code_session_id=s) for s in sessions))
    await proxy.post(request, x_api_key="ben")
    bodies = sum(len(piece) for held in renewer.held.values() for piece in held.request.body)
    assert MB < bodies < renewer.room.used <= 4 * MB
    assert {held.turn.key for held in renewer.held.values()} == {"ana", "ben"}


async def test_a_smaller_warm_mb_applies_to_what_is_held_already(team, upstream):
    proxy = await team.start(upstream)
    upstream.will(*[COLD] * 12)
    for number in range(12):
        await team.turn(1, f"s{number}")
    proxy.config.write_text(f"{proxy.config.read_text()}warm_mb = 1")
    await eventually(lambda: proxy.runtime.table.config.cache.warm_mb == 1)
    assert MB / 2 < proxy.runtime.renewer.room.used <= MB


async def test_a_key_that_loses_money_is_only_observed_until_it_gains(team, upstream):
    proxy = await team.start(upstream)
    big = 8_000_000
    cold, warm = (whole(message("Ok", **{f"cache_{kind}_input_tokens": big})) for kind in ("creation", "read"))
    upstream.will(cold, warm, warm, warm, cold, cold)
    await team.turn(1, "job")
    await team.pause(1200)
    assert (await proxy.admin("GET", "savings")).json["losingKeys"] == ["ana"]
    assert (await proxy.admin("GET", "savings?key=ben")).json["losingKeys"] == []
    ledger = proxy.runtime.table.server.ledger
    assert 'does not pay for the key "ana"' in seamline("savings", "--ledger", ledger)[1]
    await eventually(lambda: proxy.runtime.renewer.losing)
    await team.turn(1)
    await team.pause(400)
    await team.turn(2)
    assert len(renewals(upstream)) == 3
    await eventually(lambda: not proxy.runtime.renewer.losing)
    assert 'keep_warm = "on" under [cache] would have saved' in seamline("savings", "--ledger", ledger)[1]


async def test_an_observed_conversation_that_never_comes_back_is_charged_once(team, api, location):
    proxy = await team.start(api, "observe", ledger=location)
    for session, age in ("gone", 1200), ("thinking", 1000):
        team.now = time.time() - age
        await team.turn(1, session)
    charged = 0, pytest.approx(-3 * 30_000 * READ, rel=0.02)
    assert await team.account() == charged and not proxy.runtime.renewer.held
    printed = seamline("savings", "--ledger", location, "--by", "key,day", "--json")
    assert [(row["key"], row["couldSaveUsd"]) for row in json.loads(printed[1])["rows"]] == [("ana", charged[1])]
    assert seamline("savings", "--ledger", location)[1].split()[:4] == ["lever", "saved", "could", "save"]
    with contextlib.closing(Store(location).open()) as db:
        savings.prune(db, micros(time.time()) + DAY)
        assert await team.account() == charged
        savings.prune(db, micros(time.time()) + 2 * DAY)
        assert not db.query("SELECT 1 FROM conversations")


async def test_a_retry_is_credited_like_the_turn_that_failed(team, upstream):
    await team.start(upstream)
    upstream.will(COLD, WARM, refuses(529), WARM)
    await team.turn(1)
    await team.pause(400)
    assert [(await team.turn(2)).status for _ in range(2)] == [529, 200]
    assert (await team.account())[0] == pytest.approx(N * (WRITE - 2 * READ), rel=0.01)


async def test_the_two_levers_add_up_to_the_difference_from_the_full_price(team, api):
    proxy = await team.start(api, cache='add_markers = "on"')
    history = [human("Go")]
    for number in range(3):
        history += [model(tool_use(f"t{number}")), human(tool_result(f"t{number}"))]
        await team.turn(0, system="src " * 30_000, messages=history, model=SONNET)
        await team.pause(400 * (number == 1))
    turns = [row["usage"][0]["counts"] for row in await proxy.logged(9) if not row.get("renewal")]
    full = sum(count * (5 if kind == "output" else 1) for counts in turns for kind, count in counts.items()) * INPUT
    (total,) = (await proxy.admin("GET", "usage")).json["rows"]
    saved = [(await team.account(lever))[0] for lever in ("keep-warm", "markers")]
    assert min(saved) > 0 and sum(saved) == pytest.approx(full - total["costUsd"], abs=1e-6)
