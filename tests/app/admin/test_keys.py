"""`/api/keys`."""

import asyncio
from urllib.parse import quote

import pytest

from tests.support.blocks import SONNET, ask
from tests.support.proxies import ADMIN_TOKEN
from tests.support.upstream import streams

CONFIG = """[server]
ledger = "ledger.db"

[keys.ana]
key = "${ANA_KEY}"
team = "${TEAM}"  # from the environment
expires = 2099-03-01

# The one that we pay for.
[providers.home]
base_url = "${UP}"
api_key = "home-secret"

[prices."*"]
input = 0
output = 10
"""


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream, config=CONFIG, environ={"ANA_KEY": "ana-secret", "TEAM": "payments"})


async def test_keys_are_listed_with_their_spend_and_no_secret(proxy, upstream):
    upstream.will(streams("OK", output_tokens=30_000))
    await proxy.post(ask(stream=True), x_api_key="ana-secret")
    (shown,) = (await proxy.admin("GET", "keys")).json["keys"]
    assert shown.pop("resetsAt").endswith("-01T00:00:00Z")
    assert shown == {
        "disabled": False,
        "priority": "normal",
        "name": "ana",
        "team": "payments",
        "budgetPeriod": "month",
        "expires": "2099-03-01",
        "ownCredential": False,
        "toolSearch": True,
        "spentUsd": 0.3,
    }


@pytest.mark.parametrize("name", ["ci", 'night "build"', "a/b.c", "100%25 é"])
async def test_a_key_is_made_limited_and_revoked(proxy, name):
    path = f"keys/{quote(name, safe='')}"
    made = await proxy.admin("PUT", path, {"budgetUsd": 5})
    secret = made.json["key"]
    assert (made.status, made.json["name"]) == (201, name) and secret not in proxy.config.read_text()
    assert (await proxy.post(ask(), x_api_key=secret)).status == 200
    patched = (await proxy.admin("PATCH", path, {"models": [SONNET]})).json
    assert patched["budgetUsd"] == 5 and "key" not in patched
    assert (await proxy.post(ask(), x_api_key=secret)).status == 403
    replaced = await proxy.admin("PUT", path, {"team": "night"})
    assert replaced.status == 200 and not {"key", "budgetUsd", "models"} & replaced.json.keys()
    assert (await proxy.post(ask(), x_api_key=secret)).status == 200
    assert (await proxy.admin("DELETE", path)).json == {"name": name, "deleted": True}
    assert (await proxy.post(ask(), x_api_key=secret)).status == 401 and proxy.config.read_text() == CONFIG


async def test_saving_what_was_read_keeps_the_files_form(proxy):
    shown = (await proxy.admin("GET", "keys/ana")).json
    assert (await proxy.admin("PUT", "keys/ana", shown)).json == shown
    assert set(CONFIG.splitlines()) <= set(proxy.config.read_text().splitlines())
    assert "pay for.\n[providers.home]" in proxy.config.read_text()


async def test_of_two_calls_that_create_one_key_only_one_gets_a_secret(proxy):
    answers = await asyncio.gather(*(proxy.admin("PUT", "keys/ci", {}) for _ in range(4)))
    (secret,) = (answer.json["key"] for answer in answers if "key" in answer.json)
    assert (await proxy.post(ask(), x_api_key=secret)).status == 200
    careful = await proxy.post({}, "/api/keys/ci", "PUT", authorization=f"Bearer {ADMIN_TOKEN}", if_none_match="*")
    assert careful.status == 412


async def test_a_write_needs_the_etag_of_the_present_settings_and_secret(proxy):
    async def write(method, etag, path="", body=None):
        headers = {"authorization": f"Bearer {ADMIN_TOKEN}", "if_match": etag}
        return await proxy.post(body, f"/api/keys/ana{path}", method, **headers)

    first = (await proxy.admin("GET", "keys/ana")).headers["etag"]
    await proxy.post(ask(), x_api_key="ana-secret")
    assert (await proxy.admin("GET", "keys?etags=true")).json["etags"] == {"ana": first}
    second = (await write("PATCH", f'"other", W/{first}', body={"budgetUsd": 900})).headers["etag"]
    assert [(await write(method, first, body={})).status for method in ("PUT", "PATCH", "DELETE")] == [412] * 3
    assert [(await write("POST", second, "/rotate")).status for _ in range(2)] == [200, 412]
    assert (await write("DELETE", "*")).json["requireKey"] and "require_key = true" in proxy.config.read_text()
    assert (await write("PUT", second, body={})).status == 412


async def test_a_rotated_keys_old_secret_ends_its_session_under_its_name(proxy):
    session = {"x_claude_code_session_id": "s"}
    await proxy.post(ask(), x_api_key="ana-secret", **session)
    secret = (await proxy.admin("POST", "keys/ana/rotate")).json["key"]
    assert "${ANA_KEY}" not in proxy.config.read_text() and "# from the environment" in proxy.config.read_text()
    assert [(await proxy.post(ask(), x_api_key=key, **session)).status for key in (secret, "ana-secret")] == [200, 401]
    (found,) = (await proxy.admin("GET", "sessions")).json["sessions"]
    assert (found["key"], found["team"], found["lastStatus"]) == ("ana", "payments", 401)
    await proxy.post(ask(), x_api_key="a-stranger", **session)
    assert (await proxy.logged())[0]["key"] is None


async def test_editing_a_list_or_a_table_keeps_its_comments_and_variables(serve, upstream):
    models = 'models = [\n  # The usual\n  "${MODEL}",  # by stage\n  "b",  # goes\n  "c",  # stays\n]\n'
    text = CONFIG.replace("expires", models + "expires").replace("api_key", 'models = { a = "${MODEL}" }\napi_key')
    proxy = await serve(upstream, config=text, environ={"ANA_KEY": "k", "TEAM": "t", "MODEL": "m"})
    assert (await proxy.admin("PATCH", "keys/ana", {"models": ["m", "c", "d"]})).json["models"] == ["m", "c", "d"]
    text = text.replace('  "b",  # goes\n', "").replace("# stays\n", '# stays\n  "d",\n')
    assert proxy.config.read_text() == text
    for order in ["d", "m", "c"], ["x", "c", "y", "m"]:
        assert (await proxy.admin("PATCH", "keys/ana", {"models": order})).json["models"] == order
    patched = await proxy.admin("PATCH", "providers/home", {"models": {"a": "m", "b": "n"}})
    assert patched.json["models"] == {"a": "m", "b": "n"} and proxy.config.read_text().count("${MODEL}") == 2


async def test_revoking_the_only_key_in_the_file_shuts_everyone_out(spawn, upstream):
    proxy = await spawn("--upstream", upstream.url, config='[keys.own]\nkey = "own"\nown_credential = true\n')
    assert (await proxy.admin("DELETE", "keys/own")).status == 200
    assert (await proxy.admin("GET", "keys")).json == {"keys": []}
    assert (await proxy.get("/v1/models", seamline_key="own")).status == 401


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("PATCH", "keys/absent", {}, 404, "No key is named"),
        ("DELETE", "keys/absent", None, 404, "No key is named"),
        ("GET", "keys?team=a", None, 400, "team: unknown parameter"),
        ("PUT", "keys/%0A", {}, 400, "printable name"),
        ("PUT", "keys/ci", {"budget": 5}, 400, 'Did you mean "budgetUsd"'),
        ("PUT", "keys/ci", {"budgetUsd": "5"}, 400, "budgetUsd: must be"),
        ("PUT", "keys/ci", {"budgetUsd": 1e11}, 400, "budgetUsd: must be a number from 0 to 1,000,000,000"),
        ("PUT", "keys/ci", {"models": []}, 400, "models: is empty"),
        ("PATCH", "keys/ana", {"models": ["a", " "]}, 400, "models: has a blank entry"),
        ("PATCH", "keys/ana", {"providers": []}, 400, "providers: is empty"),
        ("PUT", f"keys/{'n' * 201}", {}, 400, "NAME: may have at most 200"),
        ("POST", "keys/absent/rotate", None, 404, "No key is named"),
        ("GET", "keys/ana/rotate", None, 405, "Use POST"),
        ("PUT", "keys/ci", {"key": "chosen"}, 400, "key: cannot be written"),
        ("PATCH", "keys/ana", {"keySha256": None}, 400, "keySha256: cannot be written"),
        ("PATCH", "keys/ana", {"models": ["${ANA_KEY}"]}, 400, "may not contain ${"),
        ("PATCH", "keys/ana", {"expires": "2027-02-30"}, 400, "expires: is not a date"),
        ("PATCH", "keys/ana", {"providers": ["absent"]}, 400, "no provider is named"),
        ("PATCH", "keys/ana", {"budgetUsd": 1, "paths": ["/v1/*"]}, 400, "batches"),
        ("PATCH", "keys/ana", {"budgetUsd": 1, "paths": ["/v1/messages/batches/*"]}, 400, "batches"),
        ("PATCH", "keys/ana", {"zzz": 1}, 400, "Choose from: models, "),
        ("GET", "targets?key=ana", None, 400, "key: unknown parameter"),
        ("GET", "usage?key=ana&key=bo", None, 400, "key: is given 2 times"),
    ],
)
async def test_a_mistake_is_named_and_changes_nothing(proxy, method, path, body, status, words):
    got = await proxy.admin(method, path, body)
    assert (got.status, proxy.config.read_text()) == (status, CONFIG) and words in got.error
