"""Running proxies, and a client for them."""

import asyncio
import contextlib
import inspect
import json
import os
import re
import secrets
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from proxy.app.process.launch import serving
from proxy.app.process.system import listen
from proxy.config.load import Source
from proxy.observe import stderr
from tests.support.blocks import HEADERS, dump
from tests.support.events import read

ADMIN_TOKEN = "admin-secret"
SEAMLINE = (sys.executable, "-m", "proxy")


@dataclass
class Got:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def message(self):
        assert self.status == 200, self.body
        return read(self.body) if "event-stream" in self.headers["content-type"] else self.json

    @property
    def error(self):
        return self.json["error"]["message"]

    @property
    def reasons(self):
        return self.headers.get("seamline-reasons", "").split(",") if "seamline-reasons" in self.headers else []


class Client:
    def __init__(self, session, url):
        self.session, self.url = session, url
        self.port = int(url.rpartition(":")[2])

    def open(self, body, path="/v1/messages", method="POST", **headers):
        headers = HEADERS | {name.replace("_", "-"): value for name, value in headers.items()}
        headers = {name: value for name, value in headers.items() if value is not None}
        data = dump(body) if isinstance(body, dict) else body
        return self.session.request(method, self.url + path, data=data, headers=headers, allow_redirects=False)

    async def post(self, body, *where, **headers):
        async with self.open(body, *where, **headers) as response:
            return Got(response.status, {k.lower(): v for k, v in response.headers.items()}, await response.read())

    async def get(self, path, **headers):
        return await self.post(None, path, "GET", **headers)

    async def admin(self, method, path, body=None):
        return await self.post(body, f"/api/{path}", method, authorization=f"Bearer {ADMIN_TOKEN}")

    async def logged(self, limit=1):
        return (await self.admin("GET", f"requests?limit={limit}")).json["requests"]

    async def scrape(self):
        return await self.get("/metrics", authorization=f"Bearer {ADMIN_TOKEN}")

    async def metric(self, name, **labels):
        families = text_string_to_metric_families((await self.scrape()).body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"seamline_{name}"]
        assert samples, f"no metric is named {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def lines(self, capfd):
        """What an in-process proxy has logged since the last call."""
        self.runtime.recorder.flush()
        await asyncio.to_thread(stderr.flush)
        return capfd.readouterr().err

    async def raw(self, data):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(data)
        return reader, writer


def raw_request(body, version=b"1.1", more=b""):
    return b"POST /v1/messages HTTP/%b\r\nhost: localhost\r\ncontent-length: %d\r\n%b\r\n%b" % (
        version,
        len(body),
        more,
        body,
    )


def new_session(**options):
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, **options), timeout=aiohttp.ClientTimeout(60))


async def eventually(check):
    """Waits for a condition. The limit only keeps a failure from hanging the suite."""
    async with asyncio.timeout(30):
        while not (value := await result if inspect.isawaitable(result := check()) else result):
            await asyncio.sleep(0.02)
    return value


def program(name, hint=""):
    """A program's path. Without it the test is skipped, unless all tests are required to run."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(f"needs {name}{hint}")
    return path


def clean_environment(**more):
    kept = {k: v for k, v in os.environ.items() if not re.match(r"SEAMLINE_|(HTTPS?|NO)_PROXY", k, re.IGNORECASE)}
    return kept | more


def _config_file(folder, text):
    path = folder / f"{secrets.token_hex(4)}.toml"
    path.write_text(text)
    return path


@contextlib.asynccontextmanager
async def in_process_proxy(folder, upstream, *, config=None, environ=None, **settings):
    """With both an upstream and a config, `${UP}` in the config is the upstream's URL."""
    assert upstream or config, "a test must never reach the default upstream"
    environ = {"UP": upstream.url if upstream else "", "SEAMLINE_ADMIN_TOKEN": ADMIN_TOKEN} | (environ or {})
    flags = {"drain_seconds": 0} | settings
    if config is None:
        if "SEAMLINE_LEDGER" not in environ:  # proxies with no config would share one
            flags.setdefault("ledger", str(folder / f"{secrets.token_hex(4)}.db"))
        source = Source(None, environ, flags, upstream.url, first_party=True)
    else:
        source = Source(_config_file(folder, config), environ, flags)
    (sock,) = listen("127.0.0.1", 0)
    async with new_session() as session, serving(source, sock) as worker:
        client = Client(session, f"http://127.0.0.1:{sock.getsockname()[1]}")
        client.worker, client.runtime, client.config = worker, worker.runtime, source.path
        yield client


def _is_ready(worker):
    """The port is announced before any worker starts. Each lets signals in once it serves."""
    blocked = re.search(r"SigBlk:\s*(\w+)", Path(f"/proc/{worker.pid}/status").read_text())[1]
    return not int(blocked, 16) & 1 << signal.SIGHUP - 1


@contextlib.asynccontextmanager
async def child_proxy(folder, *flags, config=None, environ=None):
    assert config or {"--simulate", "--upstream"} & set(flags), "a test must never reach the default upstream"
    path = config and _config_file(folder, config)
    log = folder / f"{secrets.token_hex(4)}.log"
    environment = clean_environment(SEAMLINE_ADMIN_TOKEN=ADMIN_TOKEN, SEAMLINE_DRAIN_SECONDS="0") | (environ or {})
    if not path and "XDG_STATE_HOME" not in (environ or {}):  # proxies with no config would share one ledger
        environment["XDG_STATE_HOME"] = str(log.with_suffix(".state"))
    with log.open("wb") as output:
        arguments = [*SEAMLINE, "serve", "--port", "0", *flags, *(("--config", path) if path else ())]
        process = await asyncio.create_subprocess_exec(*map(str, arguments), stderr=output, env=environment)
    try:
        await eventually(lambda: process.returncode is not None or "listening on" in log.read_text())
        assert process.returncode is None, log.read_text()
        if (count := int(re.search(r'workers"?[:=] ?(\d+)', log.read_text())[1])) > 1 and sys.platform == "linux":
            await eventually(lambda: sum(map(_is_ready, psutil.Process(process.pid).children())) == count)
        # A new connection for each request, so that requests spread over the workers.
        async with new_session(force_close=True) as session:
            client = Client(session, re.search(r"listening on (http://[\d.:]+)", log.read_text())[1])
            client.process, client.log, client.config = process, log, path
            await client.get("/healthz")
            yield client
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()
