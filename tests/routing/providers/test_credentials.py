"""Made-up keys, and token services on loopback."""

import asyncio
import json
import logging
import ssl
import sys
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from proxy.routing.providers import cloud_auth, credentials
from proxy.routing.providers.credentials import credential_for
from tests.support.blocks import OPUS, ask, human
from tests.support.clouds import AWS_KEYS, BEDROCK, KEY, VERTEX
from tests.support.frames import aws_refuses, google_refuses
from tests.support.proxies import eventually
from tests.support.upstream import ScriptedUpstream, whole

PRIVATE_KEY = rsa.generate_private_key(65537, 2048).private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
)
SPARE = f'{BEDROCK}{KEY}[combos.both]\ntargets = ["google/{OPUS}", "aws/{OPUS}"]\n'


def issues(token):
    return whole({"access_token": token, "expires_in": 3600, "token_type": "Bearer"}, connection="close")


def bearers(upstream):
    return [seen.headers["authorization"].removeprefix("Bearer ") for seen in upstream.seen]


@pytest.fixture
async def tokens(stack, environment, tmp_path):
    """Google's token service, and a key file that names it."""
    service = await stack.enter_async_context(ScriptedUpstream().serving())
    account = {"type": "service_account", "client_email": "made-up@example.com", "token_uri": f"{service.url}/token"}
    (tmp_path / "key.json").write_text(json.dumps(account | {"private_key": PRIVATE_KEY.decode()}))
    environment(GOOGLE_APPLICATION_CREDENTIALS=tmp_path / "key.json")
    return service


@pytest.fixture
def skip_ahead(monkeypatch):
    return lambda seconds: monkeypatch.setattr(credentials, "time", lambda: time.time() + seconds)


async def test_one_token_serves_all_who_wait_and_outlives_a_reload(serve, upstream, tokens):
    proxy, release = await serve(upstream, config=VERTEX), asyncio.Event()
    tokens.will([release, *issues("first-token")])
    waiting = [asyncio.create_task(proxy.post(ask())) for _ in range(6)]
    await eventually(lambda: tokens.seen)
    assert (await proxy.get("/healthz")).status == 200
    waiting.pop(0).cancel()
    release.set()
    assert {got.status for got in await asyncio.gather(*waiting)} == {200}
    assert (await proxy.admin("PATCH", "providers/google", {"priceFactor": 1.1})).status == 200
    await proxy.post(ask())
    assert set(bearers(upstream)) == {"first-token"} and len(tokens.seen) == 1
    assert "x-api-key" not in upstream.seen[-1].headers


async def test_a_token_is_renewed_ahead_of_expiry_while_requests_go_on(serve, upstream, tokens, skip_ahead):
    proxy, release = await serve(upstream, config=VERTEX), asyncio.Event()
    tokens.will(issues("first-token"), [release, *issues("second-token")])
    await proxy.post(ask())
    skip_ahead(2000)
    await proxy.post(ask())
    await eventually(lambda: len(tokens.seen) == 2)
    release.set()
    await eventually(lambda: "second-token" in credential_for("google").secrets)
    upstream.replies = [google_refuses(401, "UNAUTHENTICATED", "Not first-token, not second-token.")]
    assert (await proxy.post(ask())).error == "Not ***, not ***."
    assert bearers(upstream) == ["first-token", "first-token", "second-token"]


async def test_a_token_serves_through_failed_renewals_until_it_expires(serve, upstream, tokens, skip_ahead):
    proxy = await serve(upstream, config=VERTEX)
    tokens.will(issues("first-token"), *[whole({"error": "invalid_grant"}, 400)] * 9)
    await proxy.post(ask())
    skip_ahead(2000)
    assert (await proxy.post(ask())).status == 200
    await eventually(lambda: credential_for("google")._renewal.done())
    assert (await proxy.post(ask())).status == 200
    skip_ahead(3600)
    assert (await proxy.post(ask())).status == 502


async def test_a_refused_renewal_is_a_clear_error_that_fails_over(serve, upstream, tokens, skip_ahead, caplog):
    caplog.set_level(logging.DEBUG)
    proxy = await serve(upstream, config=VERTEX + SPARE)
    tokens.will(whole({"error": "invalid_grant", "error_description": "It was quoted-secret."}, 400), issues("at-last"))
    got = await proxy.post(ask(model=f"google/{OPUS}"))
    assert got.status == 502 and '"google" has no Google credential' in got.error and "invalid_grant" in got.error
    assert (await proxy.post(ask(model="both"))).status == 200 and bearers(upstream)[-1] != "caller-secret"
    assert "quoted-secret" not in f"{got.body}{await proxy.logged(2)}{caplog.text}"
    skip_ahead(5)
    assert (await proxy.post(ask(model=f"google/{OPUS}"))).status == 200 and bearers(upstream)[-1] == "at-last"


async def test_a_renewal_that_hangs_fails_over(serve, upstream, tokens, monkeypatch):
    monkeypatch.setattr(credentials, "_PATIENCE_SECONDS", 0.2)
    proxy, release = await serve(upstream, config=VERTEX + SPARE), asyncio.Event()
    tokens.will(*[[release, *issues("late-token")]] * 4)
    assert (await proxy.post(ask(model="both"))).status == 200 and bearers(upstream) == ["cloud-secret"]
    assert "did not answer within" in (await proxy.post(ask(model=f"google/{OPUS}"))).error
    release.set()
    await eventually(lambda: not any(thread.name == "credential" for thread in threading.enumerate()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_key_file_works_as_windows_saves_it(serve, upstream, tokens, tmp_path, encoding):
    (tmp_path / "key.json").write_text((tmp_path / "key.json").read_text() + "\r\n", encoding)
    tokens.will(issues("first-token"))
    assert (await (await serve(upstream, config=VERTEX)).post(ask())).status == 200


async def test_an_openai_style_provider_can_use_a_clouds_credential(serve, upstream, tokens):
    tokens.will(issues("first-token"))
    proxy = await serve(upstream, config='[providers.p]\nformat = "openai-chat"\nbase_url = "${UP}"\nauth = "google"')
    await proxy.post(ask())
    assert bearers(upstream) == ["first-token"] and upstream.seen[0].target == "/chat/completions"


async def test_a_missing_extra_is_named(serve, upstream, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    got = await (await serve(upstream, config=BEDROCK)).post(ask())
    assert got.status == 502 and "pip install '.[aws]'" in got.error and not upstream.seen


async def test_entra_issues_foundrys_token(serve, upstream, stack, environment, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    entra = await stack.enter_async_context(ScriptedUpstream().serving(context))
    # For this one tenant, the library does not ask Microsoft whether the host is one of its own.
    environment(AZURE_TENANT_ID="adfs", AZURE_AUTHORITY_HOST=entra.url, REQUESTS_CA_BUNDLE=tmp_path / "ca.pem")
    environment(AZURE_CLIENT_ID="made-up", AZURE_CLIENT_SECRET="made-up-secret")
    places = dict.fromkeys(("authorization_endpoint", "token_endpoint", "issuer"), f"{entra.url}/adfs")
    entra.will(whole(places), issues("entra-token"))
    proxy = await serve(upstream, config='[providers.foundry]\nbase_url = "${UP}/anthropic"\nauth = "azure"')
    got = await proxy.post(ask())
    assert got.status == 200, got.body
    assert bearers(upstream) == ["entra-token"] and b"ai.azure.com" in entra.seen[-1].body


async def test_aws_keys_that_a_refusal_quotes_are_masked(serve, upstream, environment):
    environment(**AWS_KEYS)
    upstream.will(aws_refuses(403, "InvalidSignatureException", " ".join(AWS_KEYS.values())))
    assert (await (await serve(upstream, config=BEDROCK)).post(ask())).error == "*** *** ***"


async def test_aws_keys_are_not_used_past_their_expiry(serve, upstream, environment, skip_ahead):
    environment(**AWS_KEYS, AWS_CREDENTIAL_EXPIRATION=(datetime.now(UTC) + timedelta(minutes=30)).isoformat())
    proxy = await serve(upstream, config=BEDROCK)
    await proxy.post(ask())
    environment(AWS_SESSION_TOKEN="the-next-one")
    await proxy.post(ask())
    skip_ahead(1800)
    await proxy.post(ask())
    first = AWS_KEYS["AWS_SESSION_TOKEN"]
    assert [seen.headers["x-amz-security-token"] for seen in upstream.seen] == [first, first, "the-next-one"]


async def test_a_large_body_is_hashed_off_the_loop(serve, upstream, environment, monkeypatch):
    environment(**AWS_KEYS)
    threads, digest = [], cloud_auth._digest
    monkeypatch.setattr(cloud_auth, "_digest", lambda body: threads.append(threading.current_thread()) or digest(body))
    proxy = await serve(upstream, config=BEDROCK)
    for size in 10, 1_000_000:
        assert (await proxy.post(ask(human("x" * size)))).status == 200
    assert [thread is threading.current_thread() for thread in threads] == [True, False]


async def test_a_refused_token_is_replaced_early_but_not_at_every_refusal(serve, upstream, tokens, skip_ahead):
    proxy, refusal = await serve(upstream, config=VERTEX), google_refuses(401, "UNAUTHENTICATED", "Revoked.")
    tokens.will(issues("first-token"), issues("second-token"), whole({"error": "invalid_grant"}, 400))
    upstream.will(refusal, refusal, refusal)
    assert [(await proxy.post(ask())).status for _ in range(2)] == [401, 401]
    skip_ahead(40)
    assert [(await proxy.post(ask())).status for _ in range(2)] == [401, 200]
    assert bearers(upstream) == ["first-token", *["second-token"] * 3] and len(tokens.seen) == 3
