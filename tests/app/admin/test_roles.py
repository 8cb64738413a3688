"""What the viewer token and a client key may see."""

import pytest

from tests.support.blocks import ask
from tests.support.proxies import eventually
from tests.support.upstream import streams

NAMES = {"ana": "ana", "twin": "Ana", "longer": "ana2", "full": "n" * 200, "over": "n" * 201}
CONFIG = """
server.viewer_token = "viewer-secret"
providers.home = { base_url = "${UP}", api_key = "home-secret" }
prices."*" = { input = 0, output = 10 }

[keys]
own = { key = "own", own_credential = true }
off = { key = "off", disabled = true }
old = { key = "old", expires = 2020-01-01 }
""" + "".join(f'{name} = {{ key = "{secret}", team = "one" }}\n' for secret, name in NAMES.items())


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=CONFIG)


def call(proxy, secret, path, method="GET"):
    return proxy.post(None if method == "GET" else {}, path, method, authorization=f"Bearer {secret}", x_api_key=None)


async def test_the_viewer_token_alone_turns_on_an_api_that_only_reads(serve, upstream):
    proxy = await serve(upstream, config=CONFIG, environ={"SEAMLINE_ADMIN_TOKEN": ""})
    for path in "keys", "keys/ana", "providers", "targets", "usage", "requests", "sessions", "events", "savings":
        assert (await call(proxy, "viewer-secret", f"/api/{path}")).status == 200
    assert (await call(proxy, "viewer-secret", "/api/me")).json == {"role": "viewer", "needsKey": True, "issuers": []}
    for write in "PUT keys/new", "DELETE keys/ana", "POST keys/ana/rotate", "PATCH providers/home", "POST explain":
        method, path = write.split()
        assert (await call(proxy, "viewer-secret", f"/api/{path}", method)).status == 403
    assert proxy.config.read_text() == CONFIG and (await proxy.post(ask(), x_api_key="viewer-secret")).status == 401


async def test_a_key_reaches_its_own_routes_while_it_is_good(proxy):
    assert (await proxy.get("/api/me", seamline_key="own", x_api_key=None)).json["name"] == "own"
    assert [(await call(proxy, secret, "/api/me")).status for secret in ("off", "old", "none")] == [401] * 3
    for path in "keys/ana", "usage", "savings", "me/events", "me/keys", "me/usage/x", "me/%2e%2e/usage", "nothing":
        assert (await call(proxy, "ana", f"/api/{path}")).status == 401, path
    assert (await call(proxy, "ana", "/api/me", "PUT")).status == 405
    assert (await call(proxy, "over", "/api/me/requests")).status == 403


async def test_without_keys_nobody_has_rows_of_their_own(serve, upstream):
    assert (await call(await serve(upstream), "anything", "/api/me/requests")).status == 401


async def test_no_parameter_shows_a_key_anothers_rows(proxy, upstream):
    upstream.will(*[streams("OK", output_tokens=tokens) for tokens in (1000, 777_000, 777_000, 777_000)])
    for secret, session in ("ana", "shared"), ("twin", "shared"), ("twin", "theirs"), ("longer", "theirs"):
        await proxy.post(ask(stream=True), x_api_key=secret, x_claude_code_session_id=session)
    *theirs, mine = [row["id"] for row in await proxy.logged(4)]
    cursor = (await proxy.admin("GET", "sessions?limit=1")).json["next"]
    queries = [
        "",
        "key=Ana",
        "key=",
        "key=ana&key=Ana",
        "KEY=Ana",
        "key%00=Ana",
        "team=one",
        "by=key,session",
        "by=team",
    ]
    queries += ["by=key&format=csv", "session=shared", "session=theirs", "prefix=t", "prefix=s", f"before={cursor}"]
    queries += [f"{name}={value}" for name in ("id", "prefix", "before") for value in theirs]
    queries += [
        "name=ANA",
        "name=Ana",
        "name=2",
        "sort=cost",
        "sort=cost&name=a",
        "by=key&format=excel",
        "failed=false",
    ]
    queries += ["missed=false", "provider=home", "failover=home", "reason=%25", "where=%25", "since=2020-01-01"]
    for route in "requests", "sessions", "usage", "savings":
        for query in queries:
            got = await call(proxy, "ana", f"/api/me/{route}?{query}")
            leaks = [word for word in ("Ana", "ana2", "theirs", "7.77", "7.78", *theirs) if word.encode() in got.body]
            assert got.status == 400 or (got.status, leaks) == (200, []), (route, query)
    found = await call(proxy, "ana", "/api/me/requests?key=Ana")
    assert [row["id"] for row in found.json["requests"]] == [mine]
    assert (await call(proxy, "ana", "/api/me/usage?key=a&key=b")).json["rows"][0]["costUsd"] == 0.01


async def test_a_browser_at_the_root_is_led_to_the_console_if_that_is_on(proxy, serve, upstream):
    root, icon = await proxy.get("/"), await proxy.get("/favicon.ico")
    assert (root.status, root.headers["location"], icon.status, await proxy.logged()) == (302, "console/", 204, [])
    closed = await serve(upstream, environ={"SEAMLINE_ADMIN_TOKEN": ""})
    await closed.get("/")
    assert [seen.target for seen in upstream.seen] == ["/"]


async def test_a_console_whose_link_cannot_be_shown_says_how_to_get_in(spawn):
    proxy = await spawn("--simulate", "--console", environ={"SEAMLINE_ADMIN_TOKEN": ""})
    await eventually(lambda: "set server.admin_token" in proxy.log.read_text())
    assert "token=" not in proxy.log.read_text()
