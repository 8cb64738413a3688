"""Client keys: what they let in, whose credential goes upstream, and what happens when they are taken away."""

import json

import pytest

from tests.support.blocks import OPUS, SONNET, ask
from tests.support.proxies import eventually
from tests.support.upstream import refuses, streams, whole

PROVIDERS = f"""
default_provider = "home"
providers.home = {{base_url = "${{UP}}/home", first_party = true, api_key = "home-secret"}}
providers.side = {{base_url = "${{UP}}/side", api_key = "side-secret"}}
combos.wise.targets = ["side/{OPUS}"]
"""
CONFIG = f"""{PROVIDERS}
keys.plain.key = "plain-key"
keys.own = {{key = "own-key", own_credential = true}}
keys.old = {{key = "old-key", expires = 2020-01-01}}
keys.young = {{key = "young-key", expires = 2999-01-01T12:00:00Z}}
keys.files = {{key = "files-key", paths = ["/v1/*"]}}
keys.sonnet = {{key = "sonnet-key", models = ["claude-sonnet-*"]}}
"""


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=CONFIG)


@pytest.mark.parametrize(("key", "words"), [("wrong", "client keys"), ("old-key", "expired"), ("own-key", "HEADERS")])
async def test_a_401_says_why_and_not_to_retry(proxy, upstream, key, words):
    got = await proxy.post(ask(), x_api_key=key)
    assert (got.status, got.headers["x-should-retry"]) == (401, "false") and words in got.error and not upstream.seen
    assert (await proxy.post(ask(), x_api_key="young-key")).status == 200


async def test_a_403_lists_what_the_key_may_use(proxy):
    assert "claude-sonnet-*" in (await proxy.post(ask(), x_api_key="sonnet-key")).error


@pytest.mark.parametrize("header", ["seamline_key", "x_api_key"])
async def test_an_own_credential_goes_to_the_default_provider_alone(proxy, upstream, header):
    headers = {"x_api_key": None, "authorization": "Bearer mine", "x_copy": "own-key", header: "own-key"}
    for name in SONNET, "wise":
        assert not (await proxy.post(ask(model=name), **headers)).reasons
    home, side = (seen.headers for seen in upstream.seen)
    assert home["authorization"] == "Bearer mine" and "x-api-key" not in home
    assert side["x-api-key"] == "side-secret" and "mine" not in str(side) and "own-key" not in str([home, side])


async def test_an_own_credential_never_pays_for_the_proxys_advisor(serve, upstream):
    proxy = await serve(upstream, config=CONFIG + f'advisor = {{mode = "always", model = "{OPUS}", undeclared = true}}')
    upstream.will(streams({"type": "tool_use", "id": "x", "name": "advisor", "input": {}}, stop="tool_use"))
    await proxy.post(ask(stream=True), x_api_key="mine", seamline_key="own-key")
    assert [seen.headers["x-api-key"] for seen in upstream.seen] == ["mine", "home-secret", "mine"]


async def test_a_second_credential_that_is_replaced_is_disclosed(proxy, upstream):
    got = await proxy.post(ask(), x_api_key=None, seamline_key="plain-key", authorization="Bearer mine")
    assert got.reasons == ["caller-credential-replaced"] and "mine" not in str(upstream.seen[0].headers)


@pytest.mark.parametrize(
    ("key", "path", "status"),
    [
        ("files-key", "/v1/files/1?x=1", 200),
        ("files-key", "/v1/messages/batches", 200),
        ("plain-key", "/v1/files", 404),
        ("files-key", "/v2/files", 404),
        *[("files-key", path, 404) for path in ("/v1/messages/", "/v1//messages", "/v1/%6Dessages", "/v1/Messages;a")],
        *[("files-key", f"/v1/files/{dots}/messages", 400) for dots in ("..", "%2e%2E", "%252e.", "a%2F..")],
    ],
)
async def test_other_paths(proxy, upstream, key, path, status):
    reader, writer = await proxy.raw(f"POST {path} HTTP/1.1\r\nhost: x\r\nx-api-key: {key}\r\n\r\n".encode())
    assert int((await reader.readline()).split()[1]) == status
    sent = [(seen.target, seen.headers["x-api-key"]) for seen in upstream.seen]
    assert sent == ([(f"/home{path}", "home-secret")] if status == 200 else [])
    writer.close()


async def test_a_relayed_error_does_not_give_the_providers_key_away(proxy, upstream):
    upstream.will(refuses(401, "Bad key home-secret"))
    assert (await proxy.get("/v1/files", x_api_key="files-key")).error == "Bad key ***"


async def test_one_model_can_be_looked_up_with_any_key(proxy, upstream):
    upstream.will(whole({"id": SONNET}))
    assert (await proxy.get(f"/v1/models/{SONNET}?beta=true", x_api_key="sonnet-key")).json == {"id": SONNET}
    assert (await proxy.get("/v1/models/wise", x_api_key="plain-key")).json["lifecycle"] == "active"
    for name in OPUS, "wise":
        assert (await proxy.get(f"/v1/models/{name}", x_api_key="sonnet-key")).status == 404
    assert [seen.target for seen in upstream.seen] == [f"/home/v1/models/{SONNET}?beta=true"]


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
async def test_removing_the_last_key_lets_nobody_in(serve, upstream, host, capfd):
    proxy = await serve(upstream, config=PROVIDERS + 'keys.last.key = "last-secret"', host=host)
    proxy.config.write_text(PROVIDERS)
    await eventually(lambda: proxy.metric("config_reloads_total", outcome="ok"))
    assert [(await proxy.post(ask(), x_api_key=key)).status for key in ("last-secret", None)] == [401, 401]
    lines = [json.loads(line) for line in (await proxy.lines(capfd)).splitlines()]
    assert "keys.last removed" in lines[0]["changes"] and "secret" not in str(lines)


async def test_require_key_holds_with_no_keys(serve, upstream):
    assert (await (await serve(upstream, config=PROVIDERS, require_key=True)).post(ask())).status == 401


async def test_a_key_file_is_read_again_when_it_changes(serve, upstream, tmp_path):
    (tmp_path / "key").write_text("first\r\n", "utf-8-sig")
    proxy = await serve(upstream, config='providers.a = {base_url = "${UP}", api_key_file = "key"}')
    await proxy.post(ask())
    (tmp_path / "key").unlink()
    await eventually(lambda: proxy.metric("config_reloads_total", outcome="failed"))
    await proxy.post(ask())
    (tmp_path / "key").write_text("second")
    await eventually(lambda: proxy.metric("config_reloads_total", outcome="ok"))
    await proxy.post(ask())
    assert [seen.headers["x-api-key"] for seen in upstream.seen] == ["first", "first", "second"]


async def test_a_callers_credential_that_an_upstream_quotes_is_not_recorded(serve, upstream):
    proxy = await serve(upstream)
    upstream.will(refuses(401, "Bad key caller-secret"))
    await proxy.post(ask())
    assert (await proxy.logged())[0]["upstreamError"]["message"] == "Bad key ***"


@pytest.mark.parametrize(("path", "words"), [("/messages", "Add /v1"), ("/v1/v1/messages", "Take /v1 off")])
async def test_a_wrong_base_url_is_named(proxy, path, words):
    assert words in (await proxy.post(ask(), path, x_api_key="plain-key")).error
