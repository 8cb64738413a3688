import asyncio
import contextlib
import hashlib

import pytest

from proxy.app.process.system import listen
from proxy.simulator.server import Simulator
from tests.support.blocks import (
    ADVISOR_TOOL,
    OPUS,
    SONNET,
    WEB_TOOL,
    ask,
    dump,
    human,
    model,
    say,
    tool_result,
    tool_use,
)
from tests.support.events import OVERLOADED, parse, stream
from tests.support.proxies import eventually
from tests.support.upstream import HANG_UP, refuses, sse, whole

PROVIDERS = f"""
default_provider = "home"
providers.home = {{base_url = "${{UP}}/home", first_party = true, api_key = "home-secret"}}
providers.gateway = {{base_url = "${{UP}}/gateway", api_key = "gateway-secret", auth = "bearer"}}
providers.open = {{base_url = "${{UP}}/open"}}
providers.chat = {{base_url = "${{UP}}/chat/v1", format = "openai-chat"}}
combos.pair.targets = ["gateway/{SONNET}", "home/{SONNET}"]
combos.mixed.targets = ["chat/gpt", "gateway/{OPUS}", "home/{SONNET}"]
combos.wise.targets = ["gateway/{OPUS}"]
"""
KEYED = f"""{PROVIDERS}
keys.all.key_sha256 = "{hashlib.sha256(b"caller-secret").hexdigest()}"
keys.sonnet = {{key = "sonnet-key", models = ["claude-sonnet-*"]}}
keys.outside = {{key = "outside-key", providers = ["gateway"]}}
"""
PAIR = ask(model="pair", stream=True)


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=KEYED)


def visited(upstream):
    providers = [seen.provider for seen in upstream.seen]
    upstream.will()
    return providers


@pytest.mark.parametrize(
    ("cause", "reply"),
    [
        *[("auth", refuses(status)) for status in (401, 402, 403)],
        ("not-found", refuses(404)),
        ("timeout", refuses(408)),
        ("rate-limit", refuses(429)),
        ("server-error", refuses(503)),
        ("overloaded", refuses(529)),
        ("connect", [HANG_UP]),
        ("cut", sse(stream("a")[:2], HANG_UP)),
        ("error-event", sse([*stream("a")[:2], OVERLOADED])),
        ("error-event", whole({"type": "error", "error": {"type": "api_error"}})),
    ],
)
async def test_a_failure_before_content_fails_over_and_cools(proxy, upstream, cause, reply):
    upstream.will(reply)
    assert (await proxy.post(PAIR)).body == b"".join(stream("OK"))
    assert [attempt["provider"] for attempt in (await proxy.logged())[0]["attempts"]] == ["gateway", "home"]
    await proxy.post(PAIR)
    assert visited(upstream) == ["gateway", "home", "home"]
    assert await proxy.metric("failovers_total", provider="gateway", cause=cause) == 1


@pytest.mark.parametrize("reply", [refuses(400), sse([*stream("a")[:3], OVERLOADED]), sse(stream("a")[:3], HANG_UP)])
async def test_a_400_or_a_failure_after_content_does_not(proxy, upstream, reply):
    upstream.will(reply)
    assert b'"type":"error"' in (await proxy.post(PAIR)).body
    await proxy.post(PAIR)
    assert visited(upstream) == ["gateway", "gateway"]


async def test_each_attempt_starts_from_the_original(proxy, upstream):
    upstream.will(refuses(500))
    assert not (await proxy.post(PAIR | {"tools": [ADVISOR_TOOL]})).reasons
    assert b"advisor" not in upstream.seen[0].body and "anthropic-beta" not in upstream.seen[0].headers
    assert upstream.seen[1].body == dump(PAIR | {"model": SONNET, "tools": [ADVISOR_TOOL]})


async def test_when_all_fail_the_client_gets_the_last_real_error_and_all_are_tried_again(proxy, upstream):
    upstream.will(refuses(429, "Real.", retry_after="60"), [HANG_UP], [HANG_UP])
    got = await proxy.post(PAIR)
    assert (got.status, got.error, got.headers["retry-after"]) == (429, "Real.", "60")
    upstream.will(refuses(500))
    assert (await proxy.post(PAIR)).message and visited(upstream) == ["gateway", "home"]


async def test_a_conversation_stays_where_it_failed_over_until_its_tool_loop_ends(proxy, upstream):
    looping = [human("Hi"), model(tool_use()), human(tool_result())]
    upstream.will(refuses(529, retry_after="0"))
    for messages in looping[:1], looping, [*looping, model("a"), human("New")], looping:
        await proxy.post(PAIR | {"messages": messages})
    assert visited(upstream) == ["gateway", "home", "home", "gateway", "gateway"]


async def test_a_thread_does_not_fail_over(proxy, upstream):
    upstream.will(refuses(529))
    assert (await proxy.post(PAIR | {"thread": {"type": "continue"}})).status == 529 and visited(upstream) == [
        "gateway"
    ]


async def test_required_tools_skip_targets_and_optional_ones_do_not(proxy, upstream):
    for tool in ADVISOR_TOOL, {"type": "bash_20250124", "name": "bash"}, WEB_TOOL:
        upstream.will(refuses(400))
        await proxy.post(ask(model="mixed", tools=[tool]))
        assert visited(upstream) == [{"advisor": "chat", "bash": "gateway", "web_search": "home"}[tool["name"]]]
    got = await proxy.post(ask(model="wise", tools=[WEB_TOOL]))
    assert got.status == 400 and "web_search" in got.error


@pytest.mark.parametrize(
    ("key", "request_", "status"),
    [
        (None, ask(), 401),
        ("wrong", ask(), 401),
        ("sonnet-key", ask(model=OPUS), 403),
        ("sonnet-key", ask(model="wise"), 403),
        ("sonnet-key", ask(model=SONNET, tools=[ADVISOR_TOOL]), 403),
        ("sonnet-key", ask(model=SONNET, fallbacks=[{"model": OPUS}]), 403),
        ("sonnet-key", ask(model=SONNET, fallbacks="default"), 403),
        ("sonnet-key", ask(model=SONNET) | {"tools": 1}, 400),
        ("sonnet-key", b'{"model":"%b",' % OPUS.encode() + dump(ask(model=SONNET))[1:], 400),
        ("outside-key", ask(), 403),
        ("outside-key", ask() | {"tools": 1}, 403),
        ("caller-secret", ask(model="pair") | {"tools": 1}, 400),
    ],
)
async def test_what_a_key_may_not_do(proxy, upstream, key, request_, status):
    assert (await proxy.post(request_, x_api_key=key)).status == status and not upstream.seen


async def test_a_combo_skips_targets_outside_the_scope(proxy, upstream):
    await proxy.post(ask(model="mixed"), x_api_key=None, authorization="Bearer sonnet-key")
    assert visited(upstream) == ["home"] and (await proxy.logged())[0]["key"] == "sonnet"


async def test_a_fault_in_the_scope_check_fails_closed(proxy, upstream, monkeypatch):
    monkeypatch.setattr("proxy.routing.policy.advisor.apply_advisor_policy", None)
    assert (await proxy.post(ask(model=SONNET), x_api_key="sonnet-key")).status == 500 and not upstream.seen
    assert (await proxy.post(ask(model=SONNET))).status == 200


async def test_proxy_keys_never_go_upstream(proxy, upstream):
    for name in SONNET, "gateway/m", "open/m", "chat/m":
        await proxy.post(ask(model=name), authorization="Bearer caller-secret", cookie="caller-secret")
    credentials = [{k: v for k, v in seen.headers.items() if "secret" in v} for seen in upstream.seen]
    assert credentials == [{"x-api-key": "home-secret"}, {"authorization": "Bearer gateway-secret"}, {}, {}]
    assert (await proxy.get("/v1/files")).status == 404


async def test_a_callers_credential_goes_to_the_default_provider_alone(serve, upstream):
    proxy = await serve(upstream, config=PROVIDERS.replace(', api_key = "home-secret"', ""))
    for name in SONNET, "home/m", "gateway/m", "open/m", "chat/m":
        await proxy.post(ask(model=name))
    assert ["caller-secret" in str(seen.headers) for seen in upstream.seen] == [True, True, False, False, False]


async def test_a_providers_key_never_comes_back(proxy, upstream, capfd):
    quoting = OVERLOADED.replace(b"Overloaded", b"Bad key home-secret")
    upstream.will(refuses(401, "Bad key home-secret", x_echo="home-secret"), sse([*stream("a")[:3], quoting]))
    for _ in range(2):
        got = await proxy.post(ask(stream=True))
        assert b"Bad key ***" in got.body and "secret" not in str(got.headers)
    assert "secret" not in str(await proxy.logged(2)) + (await proxy.lines(capfd))


async def test_an_unguarded_provider_key_serves_only_local_programs(serve, upstream):
    proxy = await serve(upstream, config=PROVIDERS)
    for headers in {"origin": "https://example.com"}, {"host": "example.com"}, {"host": "127.0.0.1.example.com"}:
        assert (await proxy.post(ask(), **headers)).status == 403
    assert not upstream.seen
    for host in "localhost:1", "[::1]:1":
        assert (await proxy.post(ask(), host=host)).status == 200


async def test_models_lists_what_the_caller_may_use(proxy, upstream):
    async def listed(key):
        upstream.will(whole({"data": [{"id": SONNET}, {"id": OPUS}]}))
        return [entry["id"] for entry in (await proxy.get("/v1/models", x_api_key=key)).json["data"]]

    assert await listed("caller-secret") == ["pair", "mixed", "wise", SONNET, OPUS]
    assert await listed("sonnet-key") == ["pair", "mixed", SONNET]
    assert await listed("outside-key") == ["pair", "mixed", "wise"]
    assert (await proxy.get("/v1/models", x_api_key="wrong")).status == 401


async def test_stopping_the_first_target_under_200_agents_fails_none_that_had_no_content(serve, simulate):
    first, second = Simulator(pace=0.01, remembers=1000), await simulate()
    async with contextlib.AsyncExitStack() as first_is_up:
        url = await first_is_up.enter_async_context(first.serving(listen("127.0.0.1", 0)[0]))
        proxy = await serve(
            config=f'providers = {{a.base_url = "{url}", b.base_url = "{second.url}"}}\n'
            f'combos.pair.targets = ["a/{SONNET}", "b/{SONNET}"]'
        )

        async def agent():
            return [await proxy.post(PAIR) for _ in range(3)]

        agents = asyncio.gather(*(agent() for _ in range(200)))
        await eventually(lambda: len(first.received) >= 200)
    answers = [got for turns in await agents for got in turns]
    for got in answers:
        kinds = [event["type"] for event in parse(got.body)]
        assert got.status == 200 and kinds[-1] in ("message_stop", "error") and "content_block_start" in kinds
    assert second.received and answers[-1].message["content"] == [
        say("The simulator heard you, and this is its answer.")
    ]
