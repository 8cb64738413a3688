import contextlib
import os

import pytest
import uvloop
from hypothesis import settings

from proxy.app.process.system import listen
from proxy.net import compiled
from proxy.observe import stderr
from proxy.simulator.server import Simulator
from tests.support.claude import claude
from tests.support.clouds import cloud_environment
from tests.support.ledgers import db, location, postgres
from tests.support.proxies import child_proxy, in_process_proxy
from tests.support.upstream import ScriptedUpstream

__all__ = ["claude", "cloud_environment", "db", "location", "postgres"]

settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.register_profile("long", max_examples=10_000, deadline=None, database=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """The log is written by a thread, so its last lines would reach the terminal once pytest stops capturing."""
    try:
        return (yield)
    finally:
        stderr.flush()


pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


@pytest.fixture(autouse=True)
def state_folder(monkeypatch, tmp_path_factory):
    """The suite's ledgers must stay out of the user's own state folder."""
    monkeypatch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
    return folder


@pytest.fixture(params=["compiled", "python"])
def relay(request, monkeypatch):
    """Runs a test twice: with the pump, and as an install that had no compiler."""
    if request.param == "python":
        monkeypatch.setattr(compiled, "pump", None)
    elif compiled.pump is None:
        is_required = os.environ.get("REQUIRE_ALL_TESTS") and not os.environ.get("SEAMLINE_NO_EXTENSIONS")
        (pytest.fail if is_required else pytest.skip)("needs the compiled pump")
    return request.param


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
async def upstream(stack):
    return await stack.enter_async_context(ScriptedUpstream().serving())


@pytest.fixture
def simulate(stack):
    async def start(**options):
        simulator = Simulator(remembers=1000, **options)
        simulator.url = await stack.enter_async_context(simulator.serving(listen("127.0.0.1", 0)[0]))
        return simulator

    return start


@pytest.fixture
async def simulator(simulate):
    return await simulate()


@pytest.fixture
def serve(stack, tmp_path):
    """Starts a proxy in this process, on a real socket: in front of `upstream`, or with a config's text."""
    return lambda upstream=None, **options: stack.enter_async_context(in_process_proxy(tmp_path, upstream, **options))


@pytest.fixture
def spawn(stack, tmp_path):
    """Starts `seamline serve` as its own process."""
    return lambda *flags, **options: stack.enter_async_context(child_proxy(tmp_path, *flags, **options))


@pytest.fixture
async def proxy(serve, upstream):
    return await serve(upstream)
