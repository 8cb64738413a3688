"""With nothing set, spend is kept, nothing real is reached by a simulation, and nobody's spend is on show."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.money.ledger.database import UnavailableError
from proxy.money.ledger.store import Store
from tests.app.cli.test_commands import seamline
from tests.support.blocks import SONNET, ask
from tests.support.proxies import Client, eventually
from tests.support.upstream import streams

HOME = 'providers.home = { base_url = "${UP}", api_key = "home-secret" }\nprices."*" = { input = 0, output = 10 }\n'
ANA = 'keys.ana = { key = "ana-secret", budget_usd = 5 }\n'


async def spend(proxy, upstream, key="ana-secret"):
    upstream.will(streams("OK", output_tokens=30_000))
    assert (await proxy.post(ask(stream=True), x_api_key=key)).status == 200


async def stop(proxy):
    proxy.process.terminate()
    await proxy.process.wait()


def test_where_the_ledger_lies(monkeypatch, tmp_path):
    def folder():
        return str(Path(Source().load().server.ledger).parent)

    monkeypatch.setenv("HOME", "/home/ana")
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/seamline:/var/lib/other")
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert folder() == "/state/seamline"
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert folder() == "/var/lib/seamline"
    monkeypatch.delenv("STATE_DIRECTORY")
    assert folder() == "/home/ana/.local/state/seamline"


def test_each_path_of_a_config_has_one_ledger(monkeypatch, tmp_path):
    def ledger(path, **flags):
        return Source(path, flags=flags).load("").server.ledger

    monkeypatch.chdir(tmp_path)
    Path("link.toml").symlink_to("a.toml")
    assert ledger(Path("a.toml")) == ledger(tmp_path / "a.toml", port=1)
    assert len({ledger(path) for path in (None, Path("a.toml"), Path("link.toml"), Path("b/a.toml"))}) == 4


def test_a_budget_needs_a_named_ledger_only_beside_shared_state():
    source, state = Source(environ={"UP": "http://127.0.0.1:1"}), 'server.state = "redis://127.0.0.1:1"\n'
    assert source.load(HOME + ANA + state + 'server.ledger = "a.db"').keys
    with pytest.raises(ConfigError, match=r"budget_usd.*server\.ledger"):
        source.load(HOME + ANA + state)


async def test_spend_outlives_the_server_and_needs_no_secret_to_read(spawn, upstream, state_folder):
    proxy = await spawn(config=HOME + ANA + 'server.port = "${PORT}"', environ={"UP": upstream.url})
    await spend(proxy, upstream)
    await stop(proxy)
    (ledger,) = state_folder.glob("seamline/*.db")
    assert ledger.stat().st_mode & 0o777 == 0o600 and str(ledger) in proxy.log.read_text()
    assert json.loads(seamline("usage", "--config", proxy.config, "--json")[1])["rows"][0]["costUsd"] == 0.3
    assert json.loads(seamline("keys", "--config", proxy.config, "--json")[1])["keys"][0]["spentUsd"] == 0.3
    status, _, error = seamline("usage")
    assert status == 2 and "--config" in error


def test_a_state_folder_that_cannot_be_made_stops_the_start(tmp_path):
    (file := tmp_path / "file").touch()
    status, _, error = seamline("serve", "--port", 0, "--upstream", "http://127.0.0.1:1", XDG_STATE_HOME=str(file))
    assert status == 2 and "server.ledger" in error and "XDG_STATE_HOME" in error


async def test_a_simulation_reaches_nothing_real_and_keeps_nothing(spawn, upstream, tmp_path, state_folder):
    config = f"""
    default_provider = "chat"
    server = {{ ledger = "real.db", state = "redis://127.0.0.1:1" }}
    [providers]
    chat = {{ base_url = "${{UP}}/x/v1", format = "openai-chat" }}
    responses = {{ base_url = "${{UP}}/v1", format = "openai-responses" }}
    gateway = {{ base_url = "${{UP}}/api" }}
    aws = {{ base_url = "${{UP}}", format = "bedrock", region = "us-east-1" }}
    google = {{ base_url = "${{UP}}/v1", format = "vertex", region = "global", project = "p" }}
    [combos]
    all.targets = ["gateway/{SONNET}"]
    """
    (temporary := tmp_path / "tmp").mkdir()
    environ = {"UP": upstream.url, "SEAMLINE_LEDGER": str(tmp_path / "named.db"), "TMPDIR": str(temporary)}
    # This is checked first, since a provider that kept its `auth` would look for the machine's cloud credentials.
    simulated = Source(environ=environ, simulator="http://127.0.0.1:1").load(config)
    assert simulated.server.state is None and {provider.auth for provider in simulated.providers.values()} == {None}
    proxy = await spawn("--simulate", config=config, environ=environ)
    for name in "gpt-5.4", "responses/gpt-5.4", "all", f"aws/{SONNET}", f"google/{SONNET}":
        assert (await proxy.post(ask(model=name, stream=True))).message["content"]
    assert len(await proxy.logged(10)) == 5
    await stop(proxy)
    assert not upstream.seen and not [*tmp_path.rglob("*.db"), *state_folder.iterdir(), *temporary.iterdir()]


async def test_a_simulation_keeps_the_ledger_that_the_flag_names(spawn, tmp_path):
    proxy = await spawn("--simulate", "--ledger", tmp_path / "kept.db")
    await proxy.post(ask())
    await stop(proxy)
    assert json.loads(seamline("usage", "--ledger", tmp_path / "kept.db", "--json")[1])["rows"][0]["requests"] == 1


def test_the_demo_keeps_nothing(state_folder):
    assert seamline("demo")[0] == 0 and not list(state_folder.iterdir())


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_only_a_scrape_with_the_token_names_keys(spawn, upstream, workers):
    config = HOME + ANA + 'keys.ben.key = "ben-secret"\nkeys.idle.key = "idle-secret"\n'
    proxy = await spawn("--workers", workers, config=config, environ={"UP": upstream.url})
    await spend(proxy, upstream)
    await spend(proxy, upstream, "ben-secret")

    async def all_are_counted():
        return await proxy.metric("cost_usd_total") == pytest.approx(0.6)

    await eventually(all_are_counted)
    page = await eventually(lambda: full_page(proxy))
    assert set(re.findall(r'seamline_limited_total{key="(\w+)".* 0.0', page)) == {"ana", "ben", "other"}
    assert "# TYPE seamline_cost_usd_total counter" in page
    for token in None, "Bearer ana-secret":
        page = (await proxy.get("/metrics", authorization=token)).body.decode()
        assert set(re.findall(r'key="(\w+)"', page)) == {"other"} and "seamline_budget" not in page
        assert sum(map(float, re.findall(r"^seamline_cost_usd_total.* (.*)", page, re.M))) == pytest.approx(0.6)


async def full_page(proxy):
    page = (await proxy.scrape()).body.decode()
    return 'seamline_budget_usd{key="ana"} 5.0' in page and page


async def test_the_metrics_port_names_keys_to_anyone(spawn, upstream, unused_tcp_port):
    proxy = await spawn("--metrics-port", unused_tcp_port, config=HOME + ANA, environ={"UP": upstream.url})
    await spend(proxy, upstream)
    assert b'key="ana"' in (await Client(proxy.session, f"http://127.0.0.1:{unused_tcp_port}").get("/metrics")).body


@pytest.mark.parametrize(
    ("was_used", "setting", "status"), [(True, {}, 401), (True, {"require_key": False}, 200), (False, {}, 200)]
)
async def test_a_restart_with_the_last_key_gone(serve, upstream, tmp_path, was_used, setting, status):
    first = await serve(upstream, config=HOME + ANA, ledger=(ledger := str(tmp_path / "spend.db")))
    await first.post(ask(), x_api_key="ana-secret" if was_used else "wrong")
    await first.logged()
    with closing(sqlite3.connect(ledger)) as db, db:
        db.execute("DELETE FROM requests")  # as happens past ledger_days
    second = await serve(upstream, config=HOME, ledger=ledger, **setting)
    assert (await second.post(ask(), x_api_key="ana-secret")).status == status


async def test_a_replacement_stays_closed_before_any_row_is_written(spawn, upstream):
    old = await spawn(config=HOME + ANA, environ={"UP": upstream.url})
    new = await spawn("--replace", "--port", old.port, config=HOME, environ={"UP": upstream.url})
    await old.process.wait()
    assert (await new.post(ask())).status == 401


@pytest.mark.parametrize(("had_keys", "status"), [(True, 401), (False, 200)])
async def test_a_providers_key_is_not_spent_until_the_ledger_is_read(serve, upstream, monkeypatch, had_keys, status):
    def down(_):
        raise UnavailableError("down")

    monkeypatch.setattr(Store, "has_keyed_request", down)
    proxy, keyless = await serve(upstream, config=HOME), await serve(upstream)
    waiting = await proxy.post(ask())
    assert (waiting.status, waiting.headers["retry-after"]) == (503, "1") and not upstream.seen
    assert (await keyless.post(ask())).status == (await proxy.admin("GET", "providers")).status == 200
    monkeypatch.setattr(Store, "has_keyed_request", lambda _: had_keys)

    async def first_decision():
        return (answer := await proxy.post(ask())).status != 503 and answer

    assert (await eventually(first_decision)).status == status
