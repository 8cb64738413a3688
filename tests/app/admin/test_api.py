"""The management API, and the config file under it."""

import asyncio
import os

import pytest

from proxy.config.load import Source
from tests.support.blocks import ADVISOR_TOOL, ask, dump, human
from tests.support.proxies import eventually

CONFIG = """# Kept by hand.
[providers.home]
base_url = "${UP}/home"  # near

[providers.side]
base_url = "${UP}/side"
api_key = "${SIDE_KEY}"
forwardAdvisorTool = true
first_party = true
tool_search = "keep"

[combos.alias]
targets = ["home/m"]
"""
CARRIED = {"forwardAdvisorTool": True, "firstParty": True, "toolSearch": "keep", "hasApiKey": True}


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=CONFIG, environ={"SIDE_KEY": "side-secret"})


async def test_it_needs_the_token_and_is_absent_without_one(proxy, serve, upstream):
    for authorization in None, "Bearer wrong", "Basic admin-secret":
        assert (await proxy.get("/api/providers", authorization=authorization)).status == 401
    closed = await serve(upstream, environ={"SEAMLINE_ADMIN_TOKEN": ""})
    assert (await closed.admin("GET", "providers")).status == 404 and not upstream.seen


async def test_secrets_read_back_as_a_flag(proxy, upstream):
    listed = (await proxy.admin("GET", "providers")).json["providers"]
    assert listed[1] == {"name": "side", "baseUrl": f"{upstream.url}/side", "format": "anthropic", **CARRIED}


async def test_a_patch_sets_and_clears_and_applies_to_the_next_request(proxy, upstream):
    for value in False, None, True:
        saved = await proxy.admin("PATCH", "providers/side", {"forwardAdvisorTool": value, "firstParty": None})
        assert saved.json.get("forwardAdvisorTool") is value
        await proxy.post(ask(model="side/m", tools=[ADVISOR_TOOL]))
    assert [b"advisor" in seen.body for seen in upstream.seen] == [False, False, True]


async def test_a_save_to_the_same_destination_carries_everything_and_keeps_the_files_form(proxy, upstream):
    saved = await proxy.admin("PUT", "providers/side", {"baseUrl": f"{upstream.url.upper()}/side/"})
    assert saved.status == 200 and CARRIED.items() <= saved.json.items()
    assert proxy.config.read_text() == CONFIG


@pytest.mark.parametrize(
    ("method", "move"), [("PUT", {"baseUrl": "http://127.0.0.1:1"}), ("PATCH", {"format": "openai-chat"})]
)
async def test_a_move_carries_nothing(proxy, method, move):
    assert (await proxy.admin(method, "providers/side", move)).status == 400
    saved = await proxy.admin(method, "providers/side", move | {"apiKey": "new"})
    assert CARRIED.keys() & saved.json.keys() == {"hasApiKey"} and "SIDE_KEY" not in proxy.config.read_text()


@pytest.mark.parametrize(
    ("method", "name", "body", "status"),
    [
        ("PATCH", "side", {"forwardAdvisorTool": "true"}, 400),
        ("PATCH", "side", {"forwardAdvisor": True}, 400),
        ("PATCH", "side", {"apiKey": "${HOME}"}, 400),
        ("PATCH", "side", {"baseUrl": None}, 400),
        ("PATCH", "side", b"[]", 400),
        ("PUT", "new", {"baseUrl": "ftp://x"}, 400),
        ("PUT", "new", {}, 400),
        ("PUT", "a%20b", {"baseUrl": "http://127.0.0.1:1"}, 400),
        ("PATCH", "new", {}, 404),
        ("DELETE", "new", None, 404),
        ("DELETE", "home", None, 409),
        ("POST", "side", {}, 405),
    ],
)
async def test_a_refused_write_changes_nothing(proxy, method, name, body, status):
    assert (await proxy.admin(method, f"providers/{name}", body)).status == status
    assert proxy.config.read_text() == CONFIG


async def test_a_read_only_or_absent_file_is_a_409(proxy, serve, upstream):
    proxy.config.chmod(0o444)
    for client in proxy, await serve(upstream):
        assert (await client.admin("PUT", "providers/new", {"baseUrl": upstream.url})).status == 409


async def test_adding_and_deleting_providers_does_not_move_the_default(serve, upstream):
    proxy = await serve(upstream, config='[providers.only]\nbase_url = "${UP}/only"\n')
    assert (await proxy.admin("PUT", "providers/anthropic", {"baseUrl": f"{upstream.url}/new"})).status == 201
    await proxy.post(ask())
    assert upstream.seen[0].provider == "only"
    assert (await proxy.admin("DELETE", "providers/anthropic")).status == 200
    assert (await proxy.admin("GET", "providers/anthropic")).status == 404


async def test_the_first_provider_can_be_added_behind_an_upstream_flag(spawn, upstream):
    proxy = await spawn("--upstream", f"{upstream.url}/flag", config="# Nothing yet.")
    assert (await proxy.admin("PUT", "providers/new", {"baseUrl": f"{upstream.url}/new"})).status == 201
    await proxy.post(ask())
    assert upstream.seen[0].provider == "flag"


@pytest.mark.parametrize(
    "text", ['providers.a.base_url = "${UP}"\n', 'providers = {a = {base_url = "${UP}"}}\n', CONFIG]
)
async def test_concurrent_writes_lose_nothing_in_any_toml_style(serve, upstream, text):
    proxy = await serve(upstream, config=text, environ={"SIDE_KEY": "k"})
    before = set(proxy.runtime.table.config.providers)
    names = {f"p{n}" for n in range(12)}
    await asyncio.gather(*(proxy.admin("PUT", f"providers/{name}", {"baseUrl": upstream.url}) for name in names))
    assert set(Source(proxy.config, {"UP": upstream.url, "SIDE_KEY": "k"}).load().providers) == before | names


async def test_a_write_that_dies_half_way_leaves_the_whole_file(proxy, monkeypatch):
    def die(descriptor):
        assert proxy.config.read_text() == CONFIG
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", die)
    assert (await proxy.admin("PATCH", "providers/side", {"toolSearch": None})).status == 409
    assert proxy.config.read_text() == CONFIG and os.listdir(proxy.config.parent) == [proxy.config.name]


@pytest.mark.parametrize("mistake", [CONFIG + "nonsense", ""])
async def test_an_edit_is_reloaded_and_a_bad_one_is_not(proxy, upstream, mistake):
    proxy.config.write_text(mistake)
    await eventually(lambda: proxy.metric("config_reloads_total", outcome="failed"))
    await proxy.post(ask(model="alias"))
    proxy.config.write_text(CONFIG.replace("home/m", "side/m"))
    await eventually(lambda: proxy.metric("config_reloads_total", outcome="ok"))
    await proxy.post(ask(model="alias"))
    assert [seen.provider for seen in upstream.seen] == ["home", "side"]


async def test_the_request_log_is_newest_first(proxy):
    for name in "home/a", "home/b", "home/c":
        await proxy.post(ask(model=name))
    assert [entry["model"] for entry in await proxy.logged(2)] == ["home/c", "home/b"]
    assert (await proxy.admin("GET", "requests?limit=x")).status == 400


async def test_explain_sends_nothing(proxy, upstream):
    report = (await proxy.admin("POST", "explain", dump(ask(human("", "Go"), model="alias")))).json
    assert (report["healthy"], report["target"], report["findings"][0]["rule"]) == (False, "home/m", "empty-content")
    assert not upstream.seen


async def test_a_simulated_provider_that_is_written_back_does_not_replace_the_real_one(spawn):
    proxy = await spawn("--simulate", config=(config := 'providers.real.base_url = "http://127.0.0.1:9"\n'))
    got = await proxy.admin("PUT", "providers/real", (await proxy.admin("GET", "providers/real")).json)
    assert got.status == 400 and b"--simulate" in got.body and proxy.config.read_text() == config
    assert (await proxy.admin("PATCH", "providers/real", {"forwardAdvisorTool": True})).status == 200
