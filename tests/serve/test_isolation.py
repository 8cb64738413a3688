"""One caller's trouble stays its own, and every token is counted."""

import asyncio
import threading

import pytest

from proxy.routing.state.table import Table
from proxy.serve.admit.capacity import Capacity, Lease
from tests.support.blocks import SONNET, ask, dump, function, human, model, thought
from tests.support.events import OVERLOADED, message, stream
from tests.support.proxies import eventually, raw_request
from tests.support.upstream import HANG_UP, STALL, refuses, sse, whole

OPEN = f"""
default_provider = "a"
providers.a = {{base_url = "${{UP}}/a", first_party = true}}
providers.b.base_url = "${{UP}}/b"
combos.pair.targets = ["a/{SONNET}", "b/{SONNET}"]
"""
KEYED = OPEN.replace("first_party", 'api_key = "a-secret", first_party') + 'keys = {one.key = "one", two.key = "two"}'
PAIR = ask(model="pair", stream=True)
COUNT = "/v1/messages/count_tokens"
MANY = ask(tools=[function(f"mcp_{n}") for n in range(12)])


async def first_choice(proxy, upstream, key, path="/v1/messages"):
    upstream.will()
    await proxy.post(PAIR | {"messages": [human(f"New, from {key}")]}, path, x_api_key=key)
    return upstream.seen[0].provider


@pytest.mark.parametrize(
    ("config", "reply", "cools_for_others"),
    [
        *[(OPEN, refuses(status), False) for status in (401, 402, 403, 404, 408, 429)],
        *[(KEYED, refuses(status), False) for status in (403, 404, 408)],
        *[(KEYED, refuses(status), True) for status in (401, 402, 429)],
        (OPEN, sse([OVERLOADED.replace(b"overloaded_error", b"rate_limit_error")]), False),
        (OPEN, refuses(500), True),
        (OPEN, [HANG_UP], True),
    ],
)
async def test_whom_a_failure_cools_a_target_for(serve, upstream, config, reply, cools_for_others):
    proxy = await serve(upstream, config=config)
    upstream.will(reply)
    await proxy.post(PAIR, x_api_key="one")
    assert await first_choice(proxy, upstream, "one") == "b"
    assert await first_choice(proxy, upstream, "two") == ("b" if cools_for_others else "a")
    assert await first_choice(proxy, upstream, "one", COUNT) == "a"
    cooling = (await proxy.admin("GET", "targets")).json["targets"][0]["coolingSeconds"]
    assert (cooling > 0) == cools_for_others


async def test_a_lost_thread_cools_nothing(serve, upstream):
    proxy = await serve(upstream, config=KEYED)
    upstream.will(refuses(404))
    assert (await proxy.post(PAIR | {"thread": {"type": "continue"}}, x_api_key="one")).status == 404
    assert await first_choice(proxy, upstream, "one") == "a"


async def test_a_refused_injection_is_undone_for_that_conversation_alone(serve, upstream):
    proxy = await serve(upstream, config=KEYED)
    upstream.will(refuses(400, "Blocked by a filter."))
    for key, session in ("one", "s"), ("one", "s"), ("one", "other"), ("two", "s"):
        await proxy.post(MANY, x_api_key=key, x_claude_code_session_id=session)
    assert [b"defer_loading" in seen.body for seen in upstream.seen] == [True, False, False, True, True]


async def test_tool_search_can_be_declined_by_header_or_key(serve, upstream):
    proxy = await serve(upstream, config=KEYED.replace('two.key = "two"', 'two = {key = "two", tool_search = false}'))
    await proxy.post(MANY, x_api_key="one", seamline_tool_search="OFF")
    await proxy.post(MANY, x_api_key="two")
    await proxy.post(MANY, COUNT, x_api_key="one")
    assert [seen.body for seen in upstream.seen] == [dump(MANY)] * 3
    assert "seamline-tool-search" not in upstream.seen[0].headers


@pytest.mark.parametrize(
    ("replies", "status", "provider"),
    [
        ([refuses(429), refuses(401)], 429, "a"),
        ([refuses(529), [HANG_UP], [HANG_UP]], 529, "a"),
        ([[HANG_UP], refuses(404)], 502, "a"),
        ([refuses(403), refuses(404)], 404, "b"),
    ],
)
async def test_when_all_fail_an_error_that_is_retried_wins(serve, upstream, replies, status, provider):
    proxy = await serve(upstream, config=OPEN)
    upstream.will(*replies)
    assert (await proxy.post(PAIR)).status == status and (await proxy.logged())[0]["provider"] == provider


async def test_a_heal_that_failed_is_not_called_healed(proxy, upstream):
    upstream.will(*[refuses(400, "Invalid `signature` in `thinking` block")] * 2)
    got = await proxy.post(ask(human("Go"), model(thought(), "a"), human("More")))
    assert got.reasons == (await proxy.logged())[0]["reasons"] == ["heal-failed-thinking-refused"]


@pytest.mark.parametrize("ending", [[OVERLOADED], []])
async def test_the_tokens_of_an_attempt_that_failed_over_are_counted(serve, upstream, ending):
    proxy = await serve(upstream, config=OPEN)
    upstream.will(sse([stream(input_tokens=700)[0], *ending], HANG_UP))
    assert (await proxy.post(PAIR)).message["usage"]["input_tokens"] == 50
    assert [await proxy.metric("tokens_total", provider=name, kind="input") for name in "ab"] == [700, 50]


async def test_the_tokens_of_a_cancelled_attempt_are_counted(serve, upstream):
    proxy = await serve(upstream, config=OPEN)
    upstream.will(sse(stream(input_tokens=700)[:2], STALL))
    _, writer = await proxy.raw(raw_request(dump(PAIR)))
    await eventually(lambda: any(leg.joiner.spends for e in proxy.runtime.open for leg in e.timed[1:]))
    writer.close()
    assert await eventually(lambda: proxy.metric("tokens_total", provider="a", kind="input")) == 700


async def test_invented_model_names_leave_labels_for_others(serve, upstream):
    proxy = await serve(upstream, config=KEYED)
    answered = [*((f"made-up-{n}", "one") for n in range(105)), (SONNET, "one"), ("local", "two")]
    upstream.will(*(whole(message() | {"model": name}) for name, _ in answered))
    for _, key in answered:
        await proxy.post(ask(), x_api_key=key)
    counted = [await proxy.metric("tokens_total", model=name, kind="input") for name in (SONNET, "local", "other")]
    assert counted == [50, 50, 85 * 50]


@pytest.mark.parametrize("limit", [{"max_streams": 4}, {"max_inflight_mb": 1}])
async def test_a_key_that_fills_a_budget_leaves_room_for_another(serve, upstream, limit):
    proxy, go_on = await serve(upstream, config=KEYED, **limit), asyncio.Event()
    request = ask(human("x" * 250_000))
    upstream.will(*[[go_on, *whole(message())]] * 4)
    hogs = asyncio.gather(*(proxy.post(request, x_api_key="one") for _ in range(4)))
    await eventually(lambda: len(upstream.seen) == 4)
    assert [(await proxy.post(request, x_api_key=key)).status for key in ("one", "two")] == [529, 200]
    go_on.set()
    assert [got.status for got in await hogs] == [200] * 4


def test_the_spare_room_is_bounded_and_never_all_one_callers():
    budget, taken = Capacity(1000), []
    for owner in range(50):
        lease = Lease(budget, owner)
        while lease.resize(lease.size + 1):
            pass
        taken.append(lease.size)
    assert taken[:4] == [1000, 125, 63, 31] and budget.used == 1250


def test_one_callers_lessons_do_not_push_out_anothers():
    table = Table("test")
    table.put("aaa:quiet", b"x", 60)
    for n in range(40):
        table.put(f"bbb:{n}", b"x" * 1_000_000, 60)
    assert table.get("aaa:quiet") and table.get("bbb:39") and not table.get("bbb:0")


async def test_one_callers_long_jobs_do_not_queue_anothers(proxy):
    release = threading.Event()
    blocked = asyncio.gather(*(proxy.runtime.off_loop(1, release.wait) for _ in range(10)))
    assert await asyncio.wait_for(proxy.runtime.off_loop(2, lambda: "done"), 30) == "done"
    release.set()
    await blocked


@pytest.mark.parametrize("reply", [whole(message("x" * 2_000_000)), [STALL]], ids=["large", "slow"])
async def test_an_answer_too_large_or_slow_for_one_caller_cools_nothing_for_another(serve, upstream, reply):
    proxy = await serve(upstream, config=KEYED, max_event_mb=1, upstream_timeout_seconds=0.5)
    upstream.will(reply)
    assert (await proxy.post(PAIR | {"stream": False}, x_api_key="one")).message
    assert [await first_choice(proxy, upstream, key) for key in ("one", "two")] == ["b", "a"]


async def test_a_refusal_whose_body_is_cut_costs_no_tokens(proxy, upstream):
    upstream.will([refuses(429)[0][:-5], HANG_UP])
    assert (await proxy.post(ask())).status == 502 and not (await proxy.logged())[0]["usage"]


def test_an_answer_that_overdraws_the_budget_leaves_the_spare_room():
    budget = Capacity(1000)
    Lease(budget, 1).resize(5000, by_force=True)
    assert Lease(budget, 2).resize(200) and not Lease(budget, 1).resize(1)
