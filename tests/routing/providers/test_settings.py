"""Cloud settings in the config file, in `seamline check` and in the management API."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

from proxy.app.cli.check import check
from proxy.config.load import Source
from proxy.config.problems import ConfigError
from tests.support.clouds import AWS_KEYS

BEDROCK = 'format = "bedrock"\nregion = "eu-west-1"\n'
VERTEX = 'format = "vertex"\nregion = "global"\nproject = "demo"\n'
GATEWAY = 'base_url = "http://127.0.0.1:1"\n'
MANTLE = 'base_url = "https://bedrock-mantle.us-west-2.api.aws/anthropic"\n'
FOUNDRY = 'base_url = "https://mine.services.ai.azure.com/anthropic"\nauth = "azure"\n'
ELSEWHERE = "http://127.0.0.1:2"


def load(settings, before=""):
    return Source().load(f"{before}[providers.p]\n{settings}").providers["p"]


def test_the_clouds_credentials_are_the_default_without_a_key():
    assert (load(BEDROCK).auth, load(VERTEX).auth, load(BEDROCK + 'api_key = "k"').auth) == ("aws", "google", None)
    spare = load(MANTLE, 'default_provider = "anthropic"\n')
    assert (spare.auth, spare.region, spare.aws_service) == ("aws", "us-west-2", "bedrock-mantle")
    assert load(MANTLE).auth is None  # the default provider, which gets the caller's key


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ('format = "bedrock"', "region"),
        ('format = "bedrock"\nregion = "example.com/"', "region"),
        ('format = "bedrock"\nregion = "us-east5"', "region"),
        ('format = "vertex"\nregion = "us-east-1"\nproject = "demo"', "region"),
        ('format = "vertex"\nregion = "global"', "project"),
        ('format = "vertex"\nregion = "global"\nproject = "a/../b"', "project"),
        (BEDROCK + 'project = "demo"', "project"),
        (BEDROCK + 'auth = "google"', "auth"),
        (BEDROCK + 'auth = "aws"\napi_key = "k"', "auth"),
        (BEDROCK + 'auth = "bearer"', "api_key"),
        (BEDROCK + "first_party = true", "first_party"),
        (MANTLE + 'region = "eu-west-1"', "region"),
        (GATEWAY + 'auth = "aws"\naws_service = "bedrock"', "region"),
        (GATEWAY + 'auth = "aws"\nregion = "eu-west-1"', "aws_service"),
        (GATEWAY + 'aws_service = "bedrock"', "aws_service"),
        (GATEWAY + 'headers = { "a b" = "c" }', "headers"),
        (GATEWAY + 'headers = { a = "b\\r\\nc: d" }', "headers.a"),
        (GATEWAY + 'headers = { Host = "a" }', "headers.Host"),
        (GATEWAY + 'api_key = "k"\nheaders = { X-Api-Key = "a" }', "headers.x-api-key"),
        (GATEWAY + "capabilities = { web_serch = true }", "capabilities.web_serch"),
        ('base_url = "https://api.anthropic.com"\nauth = "google"', "auth"),
    ],
)
def test_a_wrong_setting_is_named(settings, key):
    with pytest.raises(ConfigError, match=rf"^providers\.p\.{key}: "):
        load(settings)


def test_the_manuals_configs_load():
    blocks = re.findall(r"```toml\n(.*?)```", (Path(__file__).parents[3] / "docs/clouds.md").read_text(), re.S)
    text = "\n".join(blocks)
    config = Source(environ=dict.fromkeys(re.findall(r"\$\{(\w+)", text), "made-up")).load(text)
    assert len(config.providers) >= 7 and all(provider.has_credential for provider in config.providers.values())


@pytest.fixture
def checked(tmp_path, capsys):
    def run(settings):
        (tmp_path / "seamline.toml").write_text(f"[providers.p]\n{settings}")
        check(tmp_path / "seamline.toml")
        return capsys.readouterr().out

    return run


def test_check_says_where_a_credential_would_come_from(checked, environment, tmp_path):
    assert "no Google credential found" in checked(VERTEX) and "AZURE_CLIENT_SECRET" in checked(FOUNDRY)
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[default]\ncredential_process = /bin/false\n")
    assert 'from the profile "default"' in checked(BEDROCK)
    environment(**AWS_KEYS)
    shown = checked(BEDROCK)
    assert "from AWS_ACCESS_KEY_ID" in shown and not any(secret in shown for secret in AWS_KEYS.values())


@pytest.mark.parametrize(
    ("settings", "variables", "words"),
    [
        (BEDROCK, {}, "none was found. Set AWS_ACCESS_KEY_ID"),
        (BEDROCK, {"AWS_ACCESS_KEY_ID": "a"}, "AWS_SECRET_ACCESS_KEY is not set"),
        (BEDROCK, {"AWS_PROFILE": "absent"}, '"absent", which does not exist'),
        (VERTEX, {"GOOGLE_APPLICATION_CREDENTIALS": "absent.json"}, "does not name a file"),
        (VERTEX, {"GOOGLE_APPLICATION_CREDENTIALS": __file__}, "not a whole JSON key"),
        (FOUNDRY, {"AZURE_CLIENT_SECRET": "a"}, "AZURE_TENANT_ID is not set"),
    ],
)
def test_check_names_a_missing_credential(checked, environment, settings, variables, words):
    environment(**variables)
    with pytest.raises(ConfigError, match=rf"providers\.p\.auth: .*{words}"):
        checked(settings)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n# nothing yet\n", "is empty"),
        ("[server]\nrequire_key = true", "every caller gets 401"),
        ('providers.p.base_url = "http://127.0.0.1:1"\ncombos."p/*".targets = ["p/*"]', "never used"),
    ],
)
def test_check_points_out_a_config_that_may_not_be_meant(tmp_path, capsys, text, words):
    (tmp_path / "seamline.toml").write_text(text)
    check(tmp_path / "seamline.toml")
    assert words in capsys.readouterr().out


def test_check_names_a_missing_extra(checked, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(ConfigError, match=r"the google extra"):
        checked(VERTEX)


@pytest.fixture
def write(serve, tmp_path):
    """Sends one change. Returns the answer, and the provider's table as the file then has it."""
    (tmp_path / "key").write_text("filed-secret\n")

    async def send(settings, method, body):
        proxy = await serve(config=f"[providers.p]\n{settings}")
        body = (await proxy.admin("GET", "providers/p")).json | {"priceFactor": 2} if body is None else body
        got = await proxy.admin(method, "providers/p", body)
        assert b"secret" not in got.body
        return got, tomllib.loads(proxy.config.read_text())["providers"]["p"]

    return send


HEADERS = GATEWAY + 'headers = { x-token = "header-secret" }\n'
FILED = GATEWAY + 'api_key_file = "key"\n'
SIGNED = GATEWAY + 'auth = "aws"\nregion = "eu-west-1"\naws_service = "bedrock"\n'


@pytest.mark.parametrize("settings", [HEADERS, FILED, SIGNED, VERTEX + "capabilities = { web_search = false }"])
async def test_what_was_read_can_be_put_back(write, settings):
    got, table = await write(settings, "PUT", None)
    assert got.json["hasApiKey"] and tomllib.loads(settings).items() <= table.items()
    assert ("base_url" in table) == ("base_url" in settings)


async def test_a_put_that_keeps_the_destination_keeps_its_auth(write):
    got, table = await write(SIGNED, "PUT", {"baseUrl": "http://127.0.0.1:1/", "region": "eu-west-1"})
    assert got.status == 200 and table == tomllib.loads(SIGNED)


@pytest.mark.parametrize(
    ("settings", "change", "field"),
    [
        (HEADERS, {"baseUrl": ELSEWHERE}, "headers"),
        (FILED, {"baseUrl": ELSEWHERE, "headers": {"x-team": "a"}}, "apiKey"),
        (SIGNED, {"baseUrl": ELSEWHERE}, "auth"),
        (BEDROCK, {"baseUrl": ELSEWHERE}, "auth"),
        (BEDROCK + 'api_key = "k"', {"region": "us-east-1"}, "apiKey"),
        (VERTEX, {"project": "other"}, "auth"),
        (VERTEX, {"region": "example.com/", "auth": "google"}, "region"),
        (GATEWAY, {"apiKeyFile": "key"}, "apiKeyFile"),
        (GATEWAY, {"headers": {"a": "${HOME}"}}, "headers"),
        (GATEWAY, {"baseUrl": None}, "baseUrl"),
    ],
)
async def test_a_credential_does_not_follow_a_move_and_no_file_is_read(write, settings, change, field):
    got, table = await write(settings, "PATCH", change)
    assert got.status == 400 and got.error.startswith(f"{field}: ") and table == tomllib.loads(settings)


@pytest.mark.parametrize(
    ("settings", "change", "keys"),
    [
        (HEADERS + 'api_key = "k"', {"baseUrl": ELSEWHERE, "apiKey": "new"}, "base_url api_key"),
        (FILED, {"apiKey": "new"}, "base_url api_key"),
        (SIGNED, {"apiKey": "new"}, "base_url region api_key"),
        (VERTEX + 'api_key = "k"', {"auth": "google"}, "format region project auth"),
        (BEDROCK, {"region": "us-east-1", "auth": "aws"}, "format region auth"),
    ],
)
async def test_a_new_credential_takes_the_old_ones_place(write, settings, change, keys):
    got, table = await write(settings, "PATCH", change)
    assert got.status == 200 and table.keys() == set(keys.split())
