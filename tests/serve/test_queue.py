"""Waiting out a provider's rate limit, through sockets."""

import asyncio
import time

import pytest

from proxy.messages.wire.sse import frame
from proxy.serve.relay import place
from tests.support.blocks import SONNET, ask, dump, human, marked, say
from tests.support.claude import ANSWER, answered
from tests.support.events import message, stream
from tests.support.mending import table_for
from tests.support.proxies import eventually, raw_request
from tests.support.turns import TOOLS, step
from tests.support.upstream import refuses, sse, streams, whole

CONFIG = f"""
default_provider = "home"
providers.home = {{ base_url = "${{UP}}/home", api_key = "secret-1", first_party = true, queue_seconds = 30 }}
providers.away = {{ base_url = "${{UP}}/away", api_key = "secret-2", first_party = true, queue_seconds = 30 }}
providers.brief = {{ base_url = "${{UP}}/brief", api_key = "secret-3", queue_seconds = 0.2 }}
providers.plain = {{ base_url = "${{UP}}/plain", api_key = "secret-4" }}
providers.chat = {{ base_url = "${{UP}}/chat", api_key = "secret-5", format = "openai-chat", queue_seconds = 30 }}
combos.pair.targets = ["home/{SONNET}", "away/{SONNET}"]
combos.spill.targets = ["home/{SONNET}", "plain/{SONNET}"]
combos."claude-opus-*".targets = ["away/*", "plain/*"]
combos."claude-opus-4*".targets = ["plain/*"]
combos."claude-opus-4-1".targets = ["brief/exact"]
keys.ann = {{ key = "ann", budget_usd = 2 }}
keys.ci = {{ key = "ci", priority = "low" }}
keys.own = {{ key = "own", own_credential = true }}
"""
CACHED = whole(message("OK", cache_read_input_tokens=5000))
OWN = {"x_api_key": None, "seamline_key": "own", "authorization": "Bearer sk-ant-oat01-mine"}


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=CONFIG)


def limited(seconds=0.01, code=None, kind="rate_limit_error", **headers):
    error = {"type": kind, "message": "Slow down.", "details": {"error_code": code}}
    return whole({"type": "error", "error": error}, 429, retry_after=seconds, **headers)


def room(remaining, limit=60):
    return {"anthropic_ratelimit_requests_remaining": remaining, "anthropic_ratelimit_requests_limit": limit}


def post(proxy, model=SONNET, *where, max_tokens=100, **headers):
    body = ask(human("Hi"), model=model, max_tokens=max_tokens)
    return asyncio.ensure_future(proxy.post(body, *where, **{"x_api_key": "ann"} | headers))


def providers(upstream):
    return [seen.provider for seen in upstream.seen]


async def waiting(proxy):
    targets = (await proxy.admin("GET", "targets")).json["targets"]
    return {target["name"]: target["waiting"] for target in targets if target["waiting"]}


async def test_429s_are_waited_out_on_one_reservation_and_are_no_heals(proxy, upstream):
    upstream.will(*[limited()] * 4)
    got = await post(proxy, max_tokens=100_000)  # which reserves $1.50 of the key's $2
    assert got.status == 200 and "retry-after" not in got.headers
    assert len(upstream.seen) == 5 and len({seen.body for seen in upstream.seen}) == 1
    [row] = await proxy.logged()
    assert [(one["status"], one["purpose"]) for one in row["attempts"]] == [(429, "request")] * 4 + [(200, "request")]
    assert row["reasons"] == ["queued"] and 0 < row["queuedMs"] <= row["totalMs"]
    assert await proxy.metric("queue_seconds_count", provider="home", priority="normal") == 1
    assert await proxy.metric("queue_waiting") == 0


async def test_a_rate_limit_that_comes_as_an_event_is_waited_out_before_the_answer_begins(proxy, upstream):
    event = frame("error", dump({"type": "error", "error": {"type": "rate_limit_error", "message": "Slow down."}}))
    legs = streams("One", stop="pause_turn", input_tokens=20), streams("Two", input_tokens=300)
    upstream.will(whole(message("OK", cache_read_input_tokens=5000)), sse([stream("Lost")[0], event]), *legs)
    await post(proxy, "pair", x_claude_code_session_id="s")
    got = await proxy.post(ask(human("Hi"), model="pair", stream=True), x_api_key="ann", x_claude_code_session_id="s")
    assert [block["text"] for block in got.message["content"]] == ["One", "Two"]
    assert got.message["usage"]["input_tokens"] == 320 and providers(upstream) == ["home"] * 4


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        (limited(20, "enforced_spend_limit_reached"), {}),
        (limited(20, "contract_spend_limit_reached"), {}),
        (limited(20, kind="billing_error"), {}),
        (limited(20, x_should_retry="false", **room(0)), {}),
        (refuses(529, retry_after=20), {}),
        (limited(20, **room(0)), OWN),
        (limited(20, **room(0)), {"path": "/v1/messages/count_tokens"}),
        (whole({"error": {"message": "No quota.", "code": "insufficient_quota"}}, 429), {"model": "chat/gpt-5"}),
    ],
)
async def test_what_will_not_pass_or_is_not_ours_is_relayed_and_teaches_nothing(proxy, upstream, reply, options):
    options, queues = dict(options), proxy.runtime.queues
    upstream.will(reply)
    got = await post(proxy, options.pop("model", SONNET), options.pop("path", "/v1/messages"), **options)
    assert got.status == int(reply[0][9:12]) and len(upstream.seen) == 1
    queues.read_headroom()
    assert not queues.headroom and all(queue.pace.opens_at < 0 for queue in queues.by_name.values())


async def test_past_its_time_the_client_gets_a_429_that_it_will_retry(proxy, upstream):
    upstream.will(limited(500))
    got = await post(proxy, f"brief/{SONNET}")
    assert (got.status, got.json["error"]["type"], got.headers["retry-after"]) == (429, "rate_limit_error", "60")
    assert '"brief" is at its rate limit' in got.error and len(upstream.seen) == 1


async def test_a_waiter_is_shown_delays_no_other_model_and_gives_up_its_place_by_leaving(proxy, upstream):
    upstream.will(limited(20))
    _, writer = await proxy.raw(raw_request(dump(ask(human("Hi"), model=SONNET)), more=b"x-api-key: ci\r\n"))
    shown = await eventually(lambda: waiting(proxy))
    assert shown == {f"home/{SONNET}": [{"key": "ci", "priority": "low", "requests": 1}]}
    assert await proxy.metric("queue_waiting", provider="home", priority="low") == 1
    assert (await post(proxy, "claude-haiku-4-5")).status == (await post(proxy, **OWN)).status == 200
    writer.close()
    await eventually(lambda: not proxy.runtime.queues.waiters())
    assert await proxy.metric("queue_waiting") == 0 and len(upstream.seen) == 3


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (("DELETE", "keys/ci"), 401),
        (("POST", "keys/ci/rotate"), 401),
        (("PATCH", "keys/ci", {"models": ["claude-haiku-*"]}), 403),
        (("PATCH", "keys/ci", {"models": ["claude-*"]}), 200),
    ],
)
async def test_a_key_that_loses_its_right_while_it_waits_is_not_sent(proxy, upstream, change, status):
    upstream.will(limited(1))
    held = post(proxy, x_api_key="ci")
    await eventually(lambda: waiting(proxy))
    assert (await proxy.admin(*change)).status < 300
    assert (await held).status == status and len(upstream.seen) == 1 + (status == 200)


async def test_a_providers_new_key_does_not_wait_for_the_old_ones_limit(proxy, upstream):
    upstream.will(limited(2))
    held = post(proxy)
    await eventually(lambda: waiting(proxy))
    assert (await proxy.admin("PATCH", "providers/home", {"apiKey": "secret-9"})).status == 200
    assert (await post(proxy)).status == 200 and not held.done()
    assert (await held).status == 200
    assert [seen.headers["x-api-key"] for seen in upstream.seen] == ["secret-1", "secret-9", "secret-1"]


async def test_the_old_keys_waiters_are_shown_and_its_later_legs_do_not_stop_the_new_keys_queue(proxy, upstream):
    upstream.will([release := asyncio.Event(), *streams("One", stop="pause_turn")], limited(20), CACHED, limited(20))
    body = ask(human("Hi"), model=SONNET, stream=True)
    paused = asyncio.ensure_future(proxy.post(body, x_api_key="ann", x_claude_code_session_id="s"))
    await eventually(lambda: upstream.seen)
    held = post(proxy)
    shown = await eventually(lambda: waiting(proxy))
    assert (await proxy.admin("PATCH", "providers/home", {"apiKey": "secret-9"})).status == 200
    await post(proxy)
    release.set()
    await paused
    await post(proxy)
    assert [seen.headers["x-api-key"][-1] for seen in upstream.seen] == list("11919")
    assert "queuedMs" not in (await proxy.logged())[0] and await waiting(proxy) == shown
    held.cancel()


@pytest.mark.parametrize(("combo", "other"), [("pair", "away"), ("spill", "plain")])
async def test_a_new_conversation_finds_room_and_keeps_that_account(proxy, upstream, combo, other):
    upstream.will(limited(0.5), whole(message("OK", cache_creation_input_tokens=5000)))
    assert (await post(proxy, combo)).status == 200
    assert not proxy.runtime.memory.cooldowns.entries and "queuedMs" not in (await proxy.logged())[0]
    assert await proxy.metric("failovers_total", provider="home", cause="rate-limit") == 1
    assert (await post(proxy)).status == (await post(proxy, combo)).status == 200
    # That answer used no cache, so nothing holds the conversation there.
    queue = proxy.runtime.queues.of(proxy.runtime.table.default, SONNET)
    await eventually(lambda: queue.pace.opens_at < time.monotonic())
    assert (await post(proxy, combo)).status == 200
    assert providers(upstream) == ["home", other, "home", other, "home"]


@pytest.mark.parametrize(("loyal_seconds", "last"), [(15, "home"), (0.05, "away")])
async def test_a_warm_conversation_waits_for_its_account_for_a_while(proxy, upstream, monkeypatch, loyal_seconds, last):
    monkeypatch.setattr(place, "_LOYAL_SECONDS", loyal_seconds)
    upstream.will(whole(message("OK", cache_read_input_tokens=5000)), limited(1.5))
    assert (await post(proxy, "pair")).status == (await post(proxy, "pair")).status == 200
    assert providers(upstream) == ["home", "home", last]


async def test_a_conversation_stays_warm_when_it_loads_a_tool_and_a_hook_has_its_own_account(proxy, upstream):
    async def turn(**members):
        body = ask(human("Hi"), model="pair", **members)
        assert (await proxy.post(body, x_api_key="ann", x_claude_code_session_id="s")).status == 200

    upstream.will(CACHED, limited(0.3), CACHED, limited(0.3))
    await turn(tools=TOOLS[:1])
    await turn(system="A hook.")
    await turn(tools=[TOOLS[0], TOOLS[1] | {"defer_loading": True}])
    assert providers(upstream) == ["home", "home", "away", "home", "home"]


async def test_one_users_new_conversation_is_not_taken_for_their_warm_one(proxy, upstream):
    upstream.will(CACHED, limited(1))
    for opening in "One", "Two":
        await proxy.post(ask(human(opening), model="pair", metadata={"user_id": "u"}), x_api_key="ann")
    assert providers(upstream) == ["home", "home", "away"]


async def test_a_conversation_whose_cache_runs_out_as_it_waits_takes_any_account(serve, upstream):
    proxy = await serve(upstream, config=CONFIG.replace('"secret-1",', '"secret-1", cache_ttl_seconds = 1,'))
    upstream.will(CACHED, limited(3))
    assert (await post(proxy, "pair")).status == (await post(proxy, "pair")).status == 200
    assert providers(upstream) == ["home", "home", "away"]


async def test_a_request_with_added_markers_is_sent_again_as_it_was(serve, upstream):
    proxy = await serve(upstream, config=f'{CONFIG}cache.add_markers = "on"')
    for is_marked in False, True:
        upstream.will(limited())
        await proxy.post(ask(human("Hi"), model=SONNET, system="Rules."), x_api_key="ann")
        refused, accepted = (seen.body for seen in upstream.seen[-2:])
        assert refused == accepted and (b"cache_control" in accepted) == is_marked


async def test_the_advisors_model_may_match_a_glob(serve, upstream):
    config = CONFIG.replace('default_provider = "home"', 'advisor = { mode = "always", model = "claude-opus-9" }')
    proxy = await serve(upstream, config=config)
    assert [target.name for target in proxy.runtime.table.advisor.targets] == [
        "away/claude-opus-9",
        "plain/claude-opus-9",
    ]


async def test_a_request_that_finds_no_room_takes_the_first_that_comes(proxy, upstream):
    upstream.will(limited(20), limited(0.1))
    assert (await post(proxy, "pair")).status == 200
    assert providers(upstream) == ["home", "away", "away"] and await proxy.metric("queue_waiting") == 0


async def test_a_request_waits_at_the_one_target_that_works(proxy, upstream):
    upstream.will(limited(0.5), refuses(500))
    assert (await post(proxy, "spill")).status == 200
    assert providers(upstream) == ["home", "plain", "home"]


async def test_headroom_is_shown_with_no_queue(proxy, upstream):
    upstream.will(whole(message("OK"), **room(15)))
    await post(proxy, "plain/claude-haiku-4-5")
    shown = (await proxy.admin("GET", "targets")).json["targets"][-1]
    assert (shown["name"], shown["combos"], shown["headroom"]) == ("plain/claude-haiku-4-5", [], {"requests": 0.25})
    assert await proxy.metric("provider_headroom_ratio", provider="plain", limit="requests") == 0.25


async def test_an_exact_name_wins_then_a_provider_then_the_longest_glob(proxy, upstream):
    asked = "claude-opus-4-1", "home/claude-opus-9", "claude-opus-4-9", "claude-opus-9", "claude-other"
    for model in asked:
        await post(proxy, model, x_api_key="ci")
    sent = [f"{seen.provider}/{seen.json['model']}" for seen in upstream.seen]
    assert sent == ["brief/exact", asked[1], "plain/claude-opus-4-9", "away/claude-opus-9", "home/claude-other"]


def test_a_globs_length_includes_its_stars():
    globs = 'combos."claude-*".targets = ["home/a"]\ncombos."*-sonnet*".targets = ["home/b"]'
    table = table_for(f'providers.home.base_url = "http://127.0.0.1:1"\n{globs}')
    assert table.resolve(SONNET).targets[0].model == "b"


async def test_claude_code_finishes_a_turn_that_is_held_for_a_minute(serve, upstream, claude):
    seconds = 60
    proxy = await serve(upstream, config=CONFIG.replace("queue_seconds = 30", "queue_seconds = 280"))
    upstream.will(limited(seconds), sse(stream(ANSWER)))
    assert answered(await claude(proxy, "Hello", "--model", SONNET, ANTHROPIC_API_KEY="ci"))
    [row] = await proxy.logged(10)
    assert row["queuedMs"] > seconds * 900


async def test_a_renewal_keeps_a_conversation_warm_at_its_account(serve, upstream):
    config = CONFIG.replace('"secret-2",', '"secret-2", cache_ttl_seconds = 2,') + 'cache.keep_warm = "on"'
    proxy = await serve(upstream, config=config)
    large = whole(message("OK", cache_read_input_tokens=40_000))
    upstream.will(limited(), *[large] * 4)
    body = ask(human("Hi"), model="pair", system=[marked(say("Rules."))])
    await proxy.post(body, x_api_key="ci")
    await asyncio.sleep(2.1)  # the turn's own entry has run out by now
    await proxy.post(body, x_api_key="ci")
    assert [seen.provider for seen in upstream.seen if seen.json["max_tokens"]] == ["home", "away", "away"]


async def test_a_cache_that_ran_out_in_the_queue_is_diagnosed_as_expired(serve, upstream):
    proxy = await serve(upstream, config=CONFIG.replace('"secret-1",', '"secret-1", cache_ttl_seconds = 1,'))
    cold = whole(message("OK", cache_creation_input_tokens=40_000))
    upstream.will(cold, limited(1.1), cold, cold)
    for number in 1, 2, 3:
        await proxy.post(step(number, system=[marked(say("Rules."))]), x_api_key="ci")
    causes = [row["cacheMiss"]["cause"] for row in await proxy.logged(3) if "cacheMiss" in row]
    assert causes == ["unexplained", "expired"]  # the newest is first, and its entry was written after the wait


async def test_the_list_of_models_follows_a_glob_to_its_targets(serve, upstream):
    proxy = await serve(upstream, config=f'{CONFIG}keys.local = {{ key = "local", providers = ["home"] }}')
    upstream.will(whole({"data": [{"id": SONNET}, {"id": "claude-opus-9"}]}))
    listed = [one["id"] for one in (await proxy.get("/v1/models", x_api_key="local")).json["data"]]
    assert listed == ["pair", "spill", SONNET]
    assert (await post(proxy, "claude-opus-9", x_api_key="local")).status == 403
