"""People who sign in with a token, and the teams that they share budgets with."""

import asyncio
import json
import re
import time
from types import SimpleNamespace

import pytest

from proxy.money.ledger import ledger
from proxy.serve.admit import keys
from tests.support.blocks import SONNET, ask, tool_use
from tests.support.claude import ANSWER, answered
from tests.support.issuer import ANA, BO
from tests.support.proxies import eventually, program
from tests.support.upstream import STALL, streams

COSTLY = ask(model=SONNET, max_tokens=30_000, stream=True)
TEAM = '[keys.ci]\nkey = "ci"\nteam = "payments"\n[teams.payments]\nbudget_usd = 1\nbudget_period = "week"\n'


def billed(gate=None):
    first, *rest = streams("OK", output_tokens=30_000)
    return [first, *([gate] if gate else []), *rest]


async def status(proxy, token, body=COSTLY):
    return (await proxy.post(body, x_api_key=token)).status


async def me(proxy, token):
    return (await proxy.get("/api/me", x_api_key=token)).json


async def test_a_token_counts_as_a_key_and_goes_no_further(company, issuer, upstream, capfd):
    proxy, token = await company("budget_usd = 9"), issuer.token(iat=time.time() + 30, nbf=time.time() + 30)
    upstream.will(*[billed()] * 3)
    for headers in {"x_api_key": token}, {"authorization": f"Bearer {token}"}, {"seamline_key": token}:
        assert (await proxy.post(COSTLY, x_copy=token, **{"x_api_key": None} | headers)).status == 200
    assert {(row["key"], row["team"]) for row in await proxy.logged(3)} == {(f"okta:{ANA}", "payments")}
    assert token.split(".")[1] not in str(upstream.seen) + await proxy.lines(capfd)
    assert await proxy.metric("cost_usd_total", key="okta") == pytest.approx(0.9)
    assert ANA not in (await proxy.scrape()).body.decode() and await status(proxy, "a-stranger") == 401


async def test_a_bad_token_is_told_why_and_recorded_under_no_name(company, issuer, upstream):
    proxy = await company()
    flaws = [
        ({"exp": None}, "no expiry"),
        ({"exp": "9999999999"}, "no expiry"),
        ({"nbf": time.time() + 120}, "not valid yet"),
        ({"iat": [1]}, "malformed"),
        ({"aud": "wiki"}, "audience"),
        ({"groups": "former-claude-users"}, '"groups"'),
        ({"groups": None, "exp": 1}, '"groups"'),
        ({"email": "a\nb"}, '"email"'),
        ({"email": "a" * 196}, '"email"'),
        ({"email": 7}, '"email"'),
        ({"email_verified": False}, "not verified"),
        ({"email_verified": "false"}, "not verified"),
        ({"signer": "two"}, "signature"),
        ({"signer": "two", "exp": 1}, "signature"),
        ({"kid": "two"}, "does not list"),
    ]
    for claims, words in flaws:
        got = await proxy.post(ask(), x_api_key=issuer.token(**claims))
        assert (got.status, got.headers["x-should-retry"]) == (401, "false") and words in got.error, claims
    assert not upstream.seen and [row.get("key") for row in await proxy.logged(99)] == [None] * len(flaws)
    assert await status(proxy, issuer.token("a" * 195, aud=["wiki", "seamline"])) == 200


async def test_the_first_issuer_that_fits_decides_and_a_boolean_is_not_a_number(company, issuer):
    table = '[issuers.%s]\nissuer = "${ISSUER}"\naudience = "jobs"\nrequire = %s\n'
    proxy = await company(table % ("ci", "{ protected = true }") + table % ("late", "{}"))
    tokens = [issuer.token(aud="jobs", sub="job", protected=value) for value in (True, 1, "true")]
    assert [await status(proxy, token) for token in tokens] == [200, 401, 401]
    assert (await me(proxy, tokens[0]))["name"] == "ci:job"


async def test_only_a_jwt_that_is_not_ours_is_the_callers_own_credential(company, issuer, upstream):
    proxy = await company('[keys.own]\nkey = "own"\nown_credential = true')
    theirs = issuer.token(aud="the-provider")
    for token in issuer.token(), issuer.token(exp=1), issuer.token() + "!":
        got = await proxy.post(ask(), seamline_key="own", x_api_key=token, authorization=f"Bearer {theirs}")
        headers = upstream.seen[-1].headers
        assert got.status == 200 and "x-api-key" not in headers and headers["authorization"] == f"Bearer {theirs}"


async def test_a_stale_token_beside_a_good_credential_does_no_harm(company, issuer):
    proxy = await company('[keys.ci]\nkey = "ci"')
    for good in issuer.token(), "ci":
        assert (await proxy.post(ask(), seamline_key=issuer.token(exp=1), x_api_key=good)).status == 200


async def test_expiry_is_exact_on_an_open_connection_and_its_rows_are_rationed(company, issuer, upstream, monkeypatch):
    monkeypatch.setattr(ledger, "_REFUSALS_AT_ONCE", 3)
    proxy, gate = await company(), asyncio.Event()
    token = issuer.token(exp=(expiry := time.time() + 1000))
    upstream.will(billed(gate))
    running = asyncio.create_task(status(proxy, token))
    await eventually(lambda: upstream.seen)
    assert await status(proxy, token) == 200
    monkeypatch.setattr("proxy.serve.admit.keys.time", type("Clock", (), {"time": lambda: expiry}))
    for _ in range(6):
        assert "expired" in (await proxy.post(COSTLY, x_api_key=token)).error
    gate.set()
    assert await running == 200
    rows = [(row["key"], row["status"]) for row in await proxy.logged(99)]
    assert rows == [(f"okta:{ANA}", 401)] * 3 + [(f"okta:{ANA}", 200)] * 2


async def test_an_override_beats_the_issuer_and_the_claim_in_what_it_writes(company, issuer):
    settings = 'budget_usd = 1\nbudget_period = "day"\npriority = "low"\nteam = "others"\n'
    proxy = await company(f'{settings}[keys."okta:{ANA}"]\nbudget_period = "month"\nteam = "search"')

    async def applied(token):
        shown = await me(proxy, token)
        return [shown[name] for name in ("budgetUsd", "budgetPeriod", "priority", "team")]

    assert await applied(issuer.token(ANA)) == [1, "month", "low", "search"]
    assert await applied(issuer.token(BO)) == [1, "day", "low", "payments"]
    assert await applied(issuer.token(BO, department=["a", "b"])) == [1, "day", "low", "others"]
    before, shown = proxy.config.read_text(), (await proxy.admin("GET", f"keys/okta:{ANA}")).json
    assert (await proxy.admin("PUT", f"keys/okta:{ANA}", shown)).status == 200 and proxy.config.read_text() == before


async def test_disabling_shuts_a_person_out_and_deleting_their_override_does_not(company, issuer):
    proxy, token, path = await company(), issuer.token(), f"keys/okta:{ANA}"
    assert proxy.runtime.table.scope_named(f"okta:{ANA}", "payments").key.team == "payments"
    made = await proxy.admin("PUT", path, {"disabled": True})
    assert made.status == 201 and "key" not in made.json and (await proxy.admin("POST", f"{path}/rotate")).status == 400
    refused = await proxy.post(ask(), x_api_key=token)
    assert refused.status == 401 and "disabled" in refused.error and ANA not in refused.error
    assert (await proxy.logged())[0]["key"] == f"okta:{ANA}" and proxy.runtime.table.scope_named(f"okta:{ANA}") is None
    assert "disabled" in (await proxy.admin("DELETE", path)).json["note"]
    assert await status(proxy, token) == 200 and "require_key" not in proxy.config.read_text()


async def test_a_disabled_issuer_beats_an_override(company, issuer):
    proxy = await company(f'disabled = true\n[keys."okta:{ANA}"]\ndisabled = false')
    assert await status(proxy, issuer.token()) == 401


async def test_each_person_has_their_own_rates_and_budget(company, issuer, upstream):
    proxy = await company("requests_per_minute = 2\nbudget_usd = 0.2")
    upstream.will(billed(), billed())
    kinds = [(await proxy.post(COSTLY, x_api_key=issuer.token())).body for _ in range(3)]
    assert b"billing_error" in kinds[1] and b"2 requests a minute" in kinds[2]
    assert await status(proxy, issuer.token(BO)) == 200
    assert await proxy.metric("limited_total", key="okta") == 2 and ANA not in (await proxy.scrape()).body.decode()


async def test_replicas_share_a_persons_streams(company, issuer, upstream, stack, unused_tcp_port, tmp_path):
    arguments = f"--bind 127.0.0.1 --port {unused_tcp_port} --dir {tmp_path} --appendonly no".split()
    redis = await asyncio.create_subprocess_exec(program("redis-server"), *arguments, stdout=asyncio.subprocess.DEVNULL)
    stack.push_async_callback(redis.wait)
    stack.callback(redis.kill)
    state = f"redis://127.0.0.1:{unused_tcp_port}/0"
    one, two = [await company("max_streams = 1", SEAMLINE_STATE=state) for _ in range(2)]
    upstream.will([STALL])
    stack.callback(asyncio.create_task(status(one, issuer.token())).cancel)
    await eventually(lambda: upstream.seen)

    async def is_refused():
        return await status(two, issuer.token()) == 429

    await eventually(is_refused)
    assert await status(two, issuer.token(BO)) == 200


async def test_a_teams_budget_counts_its_keys_and_people_and_follows_edits(company, issuer, upstream):
    proxy = await company(f'paths = ["/v1/messages/batches*"]\n{TEAM}')
    upstream.will(*[billed()] * 4)
    assert [await status(proxy, token) for token in ("ci", issuer.token(), "ci", issuer.token(BO))] == [200] * 4
    refused = await proxy.post(COSTLY, x_api_key="ci")
    assert refused.status == 429 and 'The team "payments" has spent its weekly budget of $1.00' in refused.error
    assert (await me(proxy, "ci"))["teamBudget"]["spentUsd"] == 1.2
    assert await status(proxy, issuer.token(), b"not JSON") == 400 and len(upstream.seen) == 4
    for team, expected in ("payments", 404), ("search", 200):
        got = await proxy.post({}, "/v1/messages/batches", x_api_key=issuer.token(department=team))
        assert got.status == expected
    proxy.config.write_text(proxy.config.read_text().replace("budget_usd = 1", "budget_usd = 2"))
    await proxy.worker.reloader.reload_now()
    assert await status(proxy, "ci") == 200


async def test_a_teams_budget_has_gauges_as_a_keys_has(company, issuer, upstream):
    proxy = await company(f"budget_usd = 9\n{TEAM}")

    async def show(*expected):
        page = (await proxy.scrape()).body.decode()
        return re.findall(r'seamline_budget_\w+{key="(.*)"} (.*)', page) == [("team:payments", one) for one in expected]

    await eventually(lambda: show("1.0", "1.0"))
    upstream.will(billed())
    assert await status(proxy, issuer.token()) == 200
    await eventually(lambda: show("0.7", "1.0"))


async def test_a_teams_budget_holds_in_a_rush_on_replicas_with_workers(company, issuer, upstream, location):
    replicas = [await company(TEAM, workers=2, SEAMLINE_LEDGER=location) for _ in range(2)]
    gate, tokens = asyncio.Event(), [issuer.token(f"{number}@example.com") for number in range(20)]
    upstream.will(*[billed(gate)] * 40)
    rush = [asyncio.create_task(status(replica, token)) for replica in replicas for token in tokens]
    await eventually(lambda: sum(task.done() for task in rush) + len(upstream.seen) == 40)
    assert 1 <= len(upstream.seen) <= 3 + 4 and {task.result() for task in rush if task.done()} == {429}
    gate.set()
    await asyncio.gather(*rush)

    async def is_spent():
        return all([b"billing_error" in (await one.post(COSTLY, x_api_key="ci")).body for one in replicas])

    await eventually(is_spent)
    assert 4 <= len(upstream.seen) <= 3 + 4


async def test_claude_code_runs_its_helper_again_when_its_token_expires_in_a_tool_loop(
    company, issuer, upstream, claude, tmp_path, monkeypatch
):
    proxy, expires_at = await company(), time.time() + 600
    (tmp_path / "token").write_text(issuer.token(exp=expires_at))
    (tmp_path / "next").write_text(issuer.token())
    settings = json.dumps({"apiKeyHelper": f"cat {tmp_path}/token && cp {tmp_path}/next {tmp_path}/token"})
    reading = tool_use(name="Read") | {"input": {"file_path": str(tmp_path / "work/notes.txt")}}
    upstream.will([expired := asyncio.Event(), *streams(reading, stop="tool_use")], streams(ANSWER))
    run = asyncio.ensure_future(claude(proxy, "Hello", "--settings", settings, ANTHROPIC_API_KEY=""))
    await eventually(lambda: upstream.seen)
    monkeypatch.setattr(keys, "time", SimpleNamespace(time=lambda: expires_at))
    expired.set()
    assert answered(await run) and b"swordfish" in upstream.seen[1].body
    rows = [(row["key"], row["status"]) for row in await proxy.logged(10)]
    assert rows == [(f"okta:{ANA}", status) for status in (200, 401, 200)]
