"""Stores for the ledger: a SQLite file, and a real PostgreSQL."""

import atexit
import contextlib
import functools
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path

import pytest

from proxy.money.bills import Bill
from proxy.money.ledger.rows import Row
from proxy.money.ledger.store import Store
from proxy.money.units import micros, new_id
from proxy.money.usage import Pass, read_usage
from tests.support.blocks import ask, human
from tests.support.proxies import program

CONFIG = """
default_provider = "first"
providers.first = {base_url = "${UP}", api_key = "provider-secret", first_party = true}
providers.second = {base_url = "${UP}", api_key = "provider-secret", first_party = true}
combos.pair.targets = ["first/claude-opus-4-8", "second/claude-opus-4-8"]
keys.ana = {key = "client-secret", team = "payments"}
prices."claude-sonnet-*" = {input = 2, output = 10}
"""
ANA = {"x_api_key": "client-secret", "x_claude_code_session_id": "s-1"}
HELLO = ask(human("Hello"), stream=True)


class PostgresServer:
    def __init__(self):
        # Debian keeps the server's programs off the path.
        installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self._programs = Path(program(str(installed[-1]) if installed else "initdb", " (PostgreSQL)")).parent
        self._folder = Path(tempfile.mkdtemp(prefix="seamline-postgres-"))
        self._user = "nobody" if os.getuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._run("initdb", "--auth=trust", "--username=seamline", "--encoding=UTF8", "--no-locale", "--no-sync")

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log", "--options", options)

    def stop(self, mode="fast"):
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    @contextlib.contextmanager
    def stopped(self, mode="fast"):
        self.stop(mode)
        try:
            yield
        finally:
            self.start()

    def remove(self):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.stop("immediate")
        shutil.rmtree(self._folder)

    def url(self, database):
        return f"postgresql://seamline@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test_{secrets.token_hex(6)}"
        self._run("createdb", "--maintenance-db", self.url("postgres"), name)
        return self.url(name)

    def _run(self, name, *arguments):
        environment = {"PGDATA": str(self._folder / "data"), "PATH": os.environ["PATH"]}
        command = [self._programs / name, *arguments]
        subprocess.run(command, check=True, capture_output=True, user=self._user, cwd=self._folder, env=environment)


@functools.cache
def postgres_server():
    """One for the whole run."""
    pytest.importorskip("psycopg")
    server = PostgresServer()
    atexit.register(server.remove)
    server.start()
    return server


@pytest.fixture
def postgres():
    return postgres_server()


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """An empty store of each kind, as `server.ledger` takes it."""
    return str(tmp_path / "ledger.db") if request.param == "sqlite" else postgres_server().new_database()


@pytest.fixture
def db(location):
    with contextlib.closing(Store(location).open()) as db:
        yield db


class Witness:
    def __init__(self):
        self.rows, self.troubles, self.faults, self.drops = [], [], [], 0

    def written(self, rows):
        self.rows += rows

    def dropped(self, count):
        self.drops += count

    def trouble(self, problem):
        self.troubles.append(problem)

    def fault(self, stage, error):
        self.faults.append(error)


def row(when=None, *, cost=1_000_000, unpriced=0, model="claude-sonnet-4-6", **fields):
    """A request of 10 tokens in and 20 out. `when` is a time in UTC, such as `2026-03-01 12:00`."""
    seconds = datetime.fromisoformat(f"{when}Z").timestamp() if when else time.time()
    request_id = new_id(seconds)
    one = Pass("first", model, 10, 20, cost=cost, unpriced=unpriced, is_own=fields.get("is_own", False))
    usual = {
        "provider": "first",
        "model": model,
        "bill": Bill([one], cost, unpriced),
        "entry": b'{"id":"%b"}' % request_id.encode(),
    }
    return Row(micros(seconds), request_id, **usual | fields)


def bill(prices, legs):
    total = Bill()
    for leg in legs:
        total.add(read_usage(leg), prices)
    return total
