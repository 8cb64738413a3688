"""A budget holds, and a key's rights end on time, whatever else goes wrong."""

import asyncio
import base64
import sqlite3
from contextlib import closing

import pytest

from tests.serve.admit.test_limits import COSTLY, billed, send, start  # noqa: F401
from tests.support.blocks import SONNET, ask, dump, human
from tests.support.proxies import eventually, raw_request
from tests.support.upstream import STALL, refuses

CONFIG = """
default_provider = "cheap"
providers.cheap = { base_url = "${UP}/cheap", api_key = "cheap-secret" }
providers.dear = { base_url = "${UP}/dear", api_key = "dear-secret" }
providers.free = { base_url = "${UP}/free", api_key = "free-secret" }
combos.upward.targets = ["cheap/m", "dear/m"]
combos.downward.targets = ["dear/m", "free/m"]
prices."cheap/*" = { input = 1, output = 0.1 }
prices."dear/*" = { input = 0, output = 10 }
prices."free/*" = { input = 0, output = 0 }
keys.one = { key = "one", budget_usd = 1 }
keys.none = { key = "none", budget_usd = 0 }
keys.single = { key = "single", max_streams = 1 }
keys.web = { key = "web", paths = ["/v1/files*", "/v1/messages/batches*"] }
keys.ci = { key = "ci", paths = ["/v1/files*"] }
"""


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=CONFIG)


async def admitted_of_a_rush(proxy, upstream, body, first=()):
    """How many of ten requests, sent one after another and left running, reach the dear provider."""
    running = []
    for _ in range(10):
        upstream.replies = [*first, [STALL]]
        seen = len(upstream.seen)
        running.append(task := asyncio.create_task(send(proxy, "one", body)))
        await eventually(lambda task=task, seen=seen: task.done() or len(upstream.seen) > seen + len(first))
    for task in running:
        task.cancel()
    return [seen.provider for seen in upstream.seen].count("dear")


@pytest.mark.parametrize(
    ("changes", "first", "most"),
    [
        ({"model": "upward"}, [refuses(529, retry_after=0)], 4),
        ({"model": "dear/m", "speed": "fast"}, [], 2),
        ({"model": "dear/m", "max_tokens": None}, [], 1),
    ],
)
async def test_a_request_reserves_what_it_may_really_cost(proxy, upstream, changes, first, most):
    body = {name: value for name, value in (COSTLY | changes).items() if value is not None}
    assert await admitted_of_a_rush(proxy, upstream, body, first) == most


async def test_a_refused_attempt_gives_its_reservation_back(proxy, upstream):
    upstream.will(refuses(529), [STALL], billed())
    running = asyncio.create_task(send(proxy, "one", COSTLY | {"model": "downward", "max_tokens": 10**6}))
    await eventually(lambda: len(upstream.seen) == 2)
    assert await send(proxy, "one", COSTLY | {"model": "dear/m"}) == "ok"
    running.cancel()


async def test_a_spent_key_gets_a_combos_free_model_wherever_it_stands(proxy, upstream):
    assert await send(proxy, "none", ask(model="downward")) == "ok"
    assert [seen.provider for seen in upstream.seen] == ["free"]


async def test_a_cancelled_turn_is_not_billed_for_the_bytes_of_its_pictures(proxy, upstream):
    data = base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"\xff" * 600_000).decode()
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    upstream.will([STALL])
    body = dump(ask(human(picture, picture), model=SONNET)).replace(b"//", rb"\/\/")
    running = asyncio.create_task(send(proxy, "one", body))
    await eventually(lambda: upstream.seen)
    running.cancel()
    (row,) = await eventually(proxy.logged)
    assert row["estimated"] and 3200 < row["usage"][0]["counts"]["input"] < 3400


async def test_a_spent_budget_stays_spent_for_a_process_that_finds_the_ledger_locked(start, upstream, tmp_path):  # noqa: F811
    first = await start()
    upstream.will(*[billed()] * 4)
    assert [await send(first, "daily") for _ in range(4)] == ["ok"] * 4
    await first.logged()
    second = await start()
    with closing(sqlite3.connect(tmp_path / "ledger.db", timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert await send(second, "daily") == "billing_error"


async def test_workers_that_cannot_write_keep_to_their_parts_of_a_budget(start, upstream, tmp_path):  # noqa: F811
    proxy = await start(workers=2)
    upstream.will(*[billed()] * 20)
    with closing(sqlite3.connect(tmp_path / "ledger.db", timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert 2 <= [await send(proxy, "daily") for _ in range(20)].count("ok") <= 4


async def test_one_stream_is_enough_for_a_client_that_stops_reading_at_the_last_event(proxy, upstream):
    upstream.will(*[[*billed()[:-1], STALL]] * 3)  # the last chunk never comes
    for _ in range(3):
        reader, _ = await proxy.raw(raw_request(dump(COSTLY), more=b"x-api-key: single\r\n"))
        assert b" 200 " in await reader.readline()
        await reader.readuntil(b"message_stop")


async def test_a_key_that_is_revoked_during_an_upload_is_refused(proxy, upstream):
    wire = raw_request(dump(COSTLY), more=b"x-api-key: single\r\n")
    reader, writer = await proxy.raw(wire[:-10])
    await eventually(lambda: proxy.runtime.open)
    await proxy.admin("DELETE", "keys/single")
    writer.write(wire[-10:])
    assert b" 401 " in await reader.readline() and not upstream.seen


async def test_a_key_cannot_list_what_other_keys_make(proxy):
    async def status(path, method="GET"):
        return (await proxy.post(None, path, method, x_api_key="web")).status

    assert [await status(path) for path in ("/v1/files", "/v1/files/?limit=5", "/v1/files%2f")] == [403] * 3
    assert (
        await status("/v1/files", "POST") == await status("/v1/files/f") == await status("/v1/messages/batches") == 200
    )


@pytest.mark.parametrize("words", ["Your credit balance is too low to access", "You have reached your specified API"])
async def test_an_account_that_is_out_of_money_fails_over_and_cools(proxy, upstream, words):
    upstream.will(refuses(400, f"messages.0: {words}"), refuses(400, words))
    statuses = [(await proxy.post(ask(model="downward"), x_api_key="web")).status for _ in range(3)]
    assert statuses == [400, 200, 200] and [seen.provider for seen in upstream.seen] == ["dear", "dear", "free", "free"]
