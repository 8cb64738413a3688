"""Starts and stops what is measured, and the upstream behind it. Everything listens on loopback."""

import asyncio
import contextlib
import os
import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import trustme

from bench.agents import MODEL, Agent
from bench.client import BadReplyError, Connection, Endpoint
from proxy.config.urls import parse_url

_PYTHON = shlex.quote(sys.executable)
_SEAMLINE = f"{_PYTHON} -m proxy serve --port {{port}}"
_NGINX_CONFIG = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr crit;
events { worker_connections 30000; }
http {
  access_log off; keepalive_requests 1000000; client_max_body_size 128m; client_body_buffer_size 1m;
  client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; scgi_temp_path {folder}; uwsgi_temp_path {folder};
  upstream bench { server 127.0.0.1:{upstream_port}; keepalive 512; keepalive_requests 1000000; }
  server {
    listen 127.0.0.1:{port} backlog=4096;
    location / {
      proxy_pass {scheme}://bench; proxy_buffering off; proxy_http_version 1.1; proxy_set_header Connection "";
      proxy_read_timeout 600s; {verify}
    }
  }
}
"""
_NGINX_VERIFY = (
    "proxy_ssl_verify on; proxy_ssl_protocols TLSv1.3; proxy_ssl_name localhost; proxy_ssl_trusted_certificate {};"
)
_ROUTED_CONFIG = f"""
default_provider = "first"
providers.first = {{base_url = "{{upstream}}", first_party = true, api_key = "provider-key"}}
providers.second = {{base_url = "{{upstream}}", first_party = true, api_key = "provider-key"}}
providers.chat = {{base_url = "{{upstream}}/v1", format = "openai-chat", api_key = "provider-key"}}
combos.pair.targets = ["first/{MODEL}", "second/{MODEL}"]
keys.bench = {{key = "bench-key", models = ["claude-*", "gpt"]}}
"""
_TEAM_CONFIG = """
server.ledger = "{folder}/team-{port}.db"
providers.anthropic = {base_url = "{upstream}", first_party = true, api_key = "provider-key"}
keys.bench = {key = "bench-key", team = "bench", budget_usd = 1_000_000}
"""
_VERTEX_CONFIG = """
providers.cloud = {format = "vertex", base_url = "{upstream}/v1", region = "global", project = "bench", api_key = "x"}
"""
_BEDROCK_CONFIG = 'providers.cloud = {format = "bedrock", base_url = "{upstream}", region = "us-east-1", auth = "aws"}'
# Made up, and static, so that nothing looks for real ones.
_AWS = {"AWS_ACCESS_KEY_ID": "AKIABENCH", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_EC2_METADATA_DISABLED": "true"}
# Settings of yours that would change what is measured, or send it elsewhere.
_NOT_INHERITED = re.compile("(?i)SEAMLINE_(?!NO_EXTENSIONS)|HTTPS?_PROXY|OTEL_|AWS_|GOOGLE_|AZURE_")


class BenchError(Exception):
    pass


@dataclass(frozen=True)
class Subject:
    """A proxy to measure. With no command, requests go straight to the upstream."""

    name: str
    command: str = ""
    config: str = ""
    model: str = MODEL
    environ: Mapping[str, str] = field(default_factory=dict)


DIRECT = Subject("direct")
NATIVE = Subject("seamline", f"{_SEAMLINE} --upstream {{upstream}} --first-party")
COMBO = Subject("seamline, key and combo", f"{_SEAMLINE} --config {{config}}", _ROUTED_CONFIG, "pair")
TEAM = Subject(NATIVE.name, COMBO.command, _TEAM_CONFIG)
TRANSLATED = Subject("seamline, to openai-chat", COMBO.command, _ROUTED_CONFIG, "chat/gpt")
VERTEX = Subject("seamline, to Vertex", COMBO.command, _VERTEX_CONFIG)
BEDROCK = Subject("seamline, to Bedrock, signed", COMBO.command, _BEDROCK_CONFIG, environ=_AWS)
ROUTED = (COMBO, VERTEX, BEDROCK, TRANSLATED)
SIMULATOR = Subject("the simulator", f"{_PYTHON} -m proxy simulate --port {{port}} --pace 0")


def nginx() -> list[Subject]:
    path = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
    return [Subject("nginx", f"{path} -e stderr -p {{folder}} -c {{config}}", _NGINX_CONFIG)] if path else []


@dataclass
class Running:
    endpoint: Endpoint
    process: psutil.Process | None = None

    def _tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)] if self.process else []

    def cpu_seconds(self) -> float:
        """psutil counts in ticks of 10 ms; Linux has an exact clock, see clock_getcpuclockid(3)."""
        if sys.platform != "linux":
            return sum(sum(process.cpu_times()[:2]) for process in self._tree())
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._tree())

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._tree())

    def peak_bytes(self) -> int:
        """The most that has been resident. Only Linux keeps that; elsewhere this is what is resident now."""
        if sys.platform != "linux":
            return self.resident_bytes()
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._tree())
        return sum(int(status.partition("VmHWM:")[2].split()[0]) * 1024 for status in statuses)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


class Lab:
    upstream: Running

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._environ = {name: value for name, value in os.environ.items() if not _NOT_INHERITED.match(name)}

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, *, tls: bool = False) -> AsyncIterator["Lab"]:
        with tempfile.TemporaryDirectory(prefix="seamline-bench-") as folder:
            lab, port = cls(Path(folder)), _free_port()
            command, context = [sys.executable, "-m", "bench.upstream", str(port)], None
            if tls:
                authority, context = trustme.CA(), ssl.create_default_context()
                authority.configure_trust(context)
                authority.cert_pem.write_to_path(f"{folder}/ca.pem")
                authority.issue_cert("127.0.0.1", "localhost").private_key_and_cert_chain_pem.write_to_path(
                    f"{folder}/server.pem"
                )
                command.append(f"{folder}/server.pem")
                lab._environ["SSL_CERT_FILE"] = f"{folder}/ca.pem"
            endpoint = Endpoint(parse_url(f"{'https' if tls else 'http'}://127.0.0.1:{port}"), tls=context)
            async with lab._start("the upstream", command, {}, endpoint) as lab.upstream:
                yield lab

    @contextlib.asynccontextmanager
    async def run(self, subject: Subject, behind: Running | None = None) -> AsyncIterator[Running]:
        """Run the subject in front of the bench's own upstream, or of `behind` if that is given."""
        target = (behind or self.upstream).endpoint
        if not subject.command:
            yield Running(target)
            return
        port, upstream = _free_port(), target.url
        values = {
            "port": port,
            "upstream": upstream.shown,
            "upstream_port": upstream.origin.port,
            "scheme": "https" if upstream.origin.tls else "http",
            "verify": _NGINX_VERIFY.format(self.folder / "ca.pem") if upstream.origin.tls else "",
            "folder": self.folder,
            "config": self.folder / f"{port}.conf",
        }

        def fill(text: str) -> str:
            return re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), text)

        Path(str(values["config"])).write_text(fill(subject.config))
        endpoint = Endpoint(
            parse_url(f"http://127.0.0.1:{port}"), subject.model, echoes=target.echoes and subject != SIMULATOR
        )
        command = list(map(fill, shlex.split(subject.command)))
        async with self._start(subject.name, command, subject.environ, endpoint) as running:
            yield running

    @contextlib.asynccontextmanager
    async def _start(
        self, name: str, command: list[str], environ: Mapping[str, str], endpoint: Endpoint
    ) -> AsyncIterator[Running]:
        log = self.folder / f"{time.monotonic_ns()}.log"
        # A proxy keeps its ledger in the state folder, where it would meet the user's own or another subject's.
        environ = {**self._environ, "XDG_STATE_HOME": str(log.with_suffix(".state")), **environ}
        try:
            with log.open("wb") as output:
                child = subprocess.Popen(command, stdout=output, stderr=output, env=environ)
        except OSError as error:
            raise BenchError(f"{name} cannot be started: {command[0]}: {error.strerror}.") from None
        process = psutil.Process(child.pid)
        try:
            deadline = time.monotonic() + 60
            while not await _answers(endpoint):
                if child.poll() is not None or time.monotonic() > deadline:
                    raise BenchError(f"{name} never answered. Its output ends: {log.read_text()[-500:]}")
                await asyncio.sleep(0.05)
            yield Running(endpoint, process)
        except (BadReplyError, OSError) as error:
            raise BenchError(f"{name} failed: {error}") from None
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in (process, *process.children(recursive=True)):
                    member.kill()
            child.wait()


async def _answers(endpoint: Endpoint) -> bool:
    """Show that the subject works with a few whole turns, which also warm it up."""
    try:
        connection = await Connection.open(endpoint)
    except OSError:
        return False
    with contextlib.closing(connection):
        agent = Agent(10**9, 20_000, endpoint.model, thinks=endpoint.echoes)
        for _ in range(10):
            await connection.turn(*agent.request(5, 0))
    return True
