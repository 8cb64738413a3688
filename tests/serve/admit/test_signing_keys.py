"""How an issuer's keys are fetched, renewed and kept."""

import asyncio
import ssl
import time
from types import SimpleNamespace

import pytest
import trustme

from proxy.serve.admit import issuers, signing_keys
from tests.support.blocks import ask
from tests.support.issuer import DISCOVERY, Issuer, public_key
from tests.support.proxies import eventually


@pytest.fixture
def clock(monkeypatch):
    """Moves only the time by which keys are fetched."""
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(signing_keys, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(issuers, "_LOOK_SECONDS", 0.01)
    return clock


async def status(proxy, token):
    return (await proxy.post(ask(), x_api_key=token)).status


async def problem_with(issuer_url, jwks_url=None):
    problems = []
    assert await signing_keys.SigningKeys(issuer_url, jwks_url, problems.append).find("one") is None
    return problems[0]


async def test_a_new_key_is_fetched_at_most_once_a_minute(company, issuer, clock):
    proxy, old = await company(), issuer.token()
    assert await status(proxy, old) == 200
    issuer.keys, issuer.asked = [public_key("two")], []
    assert await asyncio.gather(*(status(proxy, issuer.token(kid="two")) for _ in range(5))) == [200] * 5
    issuer.keys = [public_key("three")]
    assert [await status(proxy, token) for token in (old, issuer.token(kid="three"))] == [401, 401]
    assert issuer.asked.count("/keys") == 1
    clock.now += 60
    assert await status(proxy, issuer.token(kid="three")) == 200


async def test_a_withdrawn_key_stops_working_after_ten_minutes_on_an_open_connection(company, issuer, clock):
    proxy, token = await company(), issuer.token()
    assert await status(proxy, token) == 200
    issuer.keys, issuer.asked = [public_key("two")], []
    clock.now += 599
    await asyncio.sleep(0.1)
    assert await status(proxy, token) == 200 and not issuer.asked
    clock.now += 1
    (keys,) = proxy.runtime.limits.issuers._keys.values()
    await eventually(lambda: "two" in keys.by_id)
    assert await status(proxy, token) == 401


async def test_an_outage_delays_the_first_token_and_no_later_one(company, issuer, clock, capfd):
    issuer.is_up = False
    proxy, token = await company('[keys.ci]\nkey = "ci"'), issuer.token()
    early = await proxy.post(ask(), x_api_key=token)
    assert (early.status, await status(proxy, "ci")) == (503, 200) and "x-should-retry" not in early.headers
    assert "answered 503" in await proxy.lines(capfd)
    issuer.is_up = True
    clock.now += 5
    await eventually(lambda: "/keys" in issuer.asked)
    assert await status(proxy, token) == 200
    issuer.is_up = False
    clock.now += 86_400
    assert [await status(proxy, issuer.token(kid=kid)) for kid in ("two", "one")] == [401, 200]


async def test_only_an_unknown_key_waits_for_an_issuer_that_hangs(company, issuer, monkeypatch):
    proxy = await company()
    assert await status(proxy, issuer.token()) == 200
    issuer.may_answer.clear()
    issuer.keys, issuer.asked = [public_key("one"), public_key("two")], []
    waiting = asyncio.create_task(status(proxy, issuer.token(kid="two")))
    await eventually(lambda: issuer.asked)
    monkeypatch.setattr(signing_keys, "_WAIT_SECONDS", 0.01)
    assert [await status(proxy, issuer.token(kid=kid)) for kid in ("one", "three")] == [200, 401]
    assert not waiting.done()
    issuer.may_answer.set()
    assert await waiting == 200


async def test_a_reload_keeps_the_keys_and_jwks_url_needs_no_discovery(company, issuer):
    proxy = await company('jwks_url = "${ISSUER}/keys"')
    assert await status(proxy, issuer.token()) == 200
    assert (await proxy.admin("PUT", "keys/ci", {})).status == 201
    assert await status(proxy, issuer.token(kid=None, signer="one")) == 200 and issuer.asked == ["/keys"]


@pytest.mark.parametrize("path", [DISCOVERY, "/keys"])
async def test_no_redirect_is_followed(issuer, path):
    issuer.redirects[path] = "/elsewhere"
    assert "answered 302" in await problem_with(issuer.url) and "/elsewhere" not in issuer.asked


async def test_discovery_cannot_lead_to_plain_http_or_speak_for_another_issuer(issuer, monkeypatch):
    issuer.discovery = {"issuer": "https://other.invalid"}
    assert "https://other.invalid" in await problem_with(issuer.url)
    # Only one of this machine's two names counts as loopback here, so that the other stands for a remote host.
    monkeypatch.setattr("proxy.config.urls.is_loopback", lambda host: host == "127.0.0.1")
    issuer.discovery = {"jwks_uri": f"{issuer.url.replace('127.0.0.1', 'localhost')}/keys"}
    assert "https://" in await problem_with(issuer.url) and "/keys" not in issuer.asked


async def test_keys_come_over_https_only_with_a_trusted_certificate(stack, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    issuer = await stack.enter_async_context(Issuer().serving(tls))
    assert "CERTIFICATE_VERIFY_FAILED" in await problem_with(issuer.url)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert await signing_keys.SigningKeys(issuer.url, None, pytest.fail).find("one") is not None


@pytest.mark.parametrize(
    "entry",
    [
        {"kty": "oct", "kid": "one", "k": "c2VjcmV0"},
        public_key("one") | {"use": "enc"},
        public_key("one") | {"key_ops": ["deriveKey"]},
        public_key("one") | {"alg": "none"},
        public_key("one") | {"x": 1},
        "text",
    ],
)
async def test_a_key_that_is_not_for_signatures_is_skipped(issuer, entry):
    issuer.keys = [entry]
    assert "no asymmetric signing key" in await problem_with(issuer.url)
    issuer.keys = [entry, public_key("two")]
    assert await signing_keys.SigningKeys(issuer.url, None, pytest.fail).find("two") is not None


async def test_a_refusing_https_proxy_is_reported_without_its_password(monkeypatch):
    heads = []

    async def refuse(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 407 Who\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as hop:
        monkeypatch.setenv("https_proxy", f"http://ana:hunter2@127.0.0.1:{hop.sockets[0].getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "localhost")
        problem = await problem_with("https://issuer.invalid")
    assert "407" in problem and "hunter2" not in problem
    assert heads[0].startswith(b"CONNECT issuer.invalid:443") and b"Basic YW5hOmh1bnRlcjI=" in heads[0]
