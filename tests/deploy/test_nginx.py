"""deploy/nginx.conf, in a real nginx in front of the proxy."""

import asyncio
import socket
import ssl
from pathlib import Path

import pytest
import trustme

from tests.support.blocks import ask, dump, human
from tests.support.events import stream
from tests.support.proxies import ADMIN_TOKEN, Client, eventually, new_session, program
from tests.support.upstream import sse

RECIPE = Path(__file__).parents[2] / "deploy/nginx.conf"
AROUND_THE_RECIPE = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off; client_body_temp_path temp; proxy_temp_path temp;
  fastcgi_temp_path temp; scgi_temp_path temp; uwsgi_temp_path temp;
  include seamline.conf;
}
"""
SPELLINGS = (
    "{} {}/ /{} /.{} {}?x=1 {}?/../v1/ {}#/../v1/ {};/v1/ /v1/..{} /v1/%2e%2e{} /v1%2f..{} /v1//..{} /v1/x/../..{} "
    "{}/../v1/models {}/../../v1/models {}%2f..%2fv1/models https://localhost{} https://localhost/v1/..{}"
)


@pytest.fixture
async def behind_nginx(tmp_path):
    """Gives a client of an nginx in front of some proxy. Only names, ports and paths differ from the recipe."""
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    (tmp_path / "nginx.conf").write_text(AROUND_THE_RECIPE)
    started = []

    async def start(proxy):
        with socket.create_server(("127.0.0.1", 0)) as sock:
            port = sock.getsockname()[1]
        recipe = RECIPE.read_text().replace(":8790", f":{proxy.port}").replace(" 443 ", f" 127.0.0.1:{port} ")
        (tmp_path / "seamline.conf").write_text(recipe.replace("/etc/ssl/seamline", str(tmp_path)))
        command = program("nginx"), "-e", "stderr", "-p", tmp_path, "-c", tmp_path / "nginx.conf"
        started.append(await asyncio.create_subprocess_exec(*command))
        await eventually((tmp_path / "nginx.pid").exists)
        client = Client(session, f"https://127.0.0.1:{port}")
        client.tls = context
        return client

    async with new_session(ssl=context) as session:
        yield start
    for nginx in started:
        nginx.kill()
        await nginx.wait()


async def status_of(front, target):
    """By hand, since a client library would tidy the path."""
    reader, writer = await asyncio.open_connection("127.0.0.1", front.port, ssl=front.tls)
    writer.write(f"GET {target} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {ADMIN_TOKEN}\r\n\r\n".encode())
    head = await reader.readuntil(b"\r\n\r\n")
    writer.transport.abort()
    return int(head.split()[1])


async def test_events_arrive_before_the_stream_ends(behind_nginx, proxy, upstream):
    front, events, may_end = await behind_nginx(proxy), stream("one two"), asyncio.Event()
    steps = sse(events)
    upstream.will([*steps[:4], may_end, *steps[4:]])
    async with front.open(ask(human("Hi"), stream=True)) as response:
        early = await response.content.readexactly(len(b"".join(events[:3])))
        may_end.set()
        assert early + await response.read() == b"".join(events)


async def test_a_large_body_passes_unchanged_and_stays_off_the_disk(behind_nginx, proxy, upstream, tmp_path):
    front, body = await behind_nginx(proxy), dump(ask(human("x" * 40_000_000), stream=True))
    (tmp_path / "temp").rmdir()
    upstream.will(sse(stream("Read.")))
    assert (await front.post(body)).status == 200 and upstream.seen[0].body == body


async def test_an_oversized_body_gets_the_proxys_own_error(behind_nginx, serve, upstream):
    front = await behind_nginx(await serve(upstream, max_body_mb=1))
    reader, writer = await asyncio.open_connection("127.0.0.1", front.port, ssl=front.tls)
    writer.write(b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: 200000000\r\n\r\n{")
    assert (await reader.readuntil(b"request_too_large")).startswith(b"HTTP/1.1 413")
    writer.transport.abort()


@pytest.mark.parametrize("path", ["/metrics", "/%6detrics", "/METRICS", "/api/requests", "/console/"])
async def test_no_spelling_reaches_a_private_page(behind_nginx, proxy, upstream, path):
    front = await behind_nginx(proxy)
    statuses = {target: await status_of(front, target) for target in (form.format(path) for form in SPELLINGS.split())}
    assert set(statuses.values()) <= {400, 404}, statuses
    assert not upstream.seen and not await proxy.logged()
    assert (await proxy.get("/metrics")).status == 200


async def test_a_remote_caller_cannot_pass_for_a_local_one(behind_nginx, serve, upstream):
    proxy = await serve(upstream, config='providers.anthropic = {base_url = "${UP}", api_key = "provider-key"}')
    front = await behind_nginx(proxy)
    assert (await front.post(ask(human("Hi")), host="localhost")).status == 403 and not upstream.seen
