"""An upgrade on one host fails no request."""

import asyncio
import contextlib
import os
import signal
import socket

import psutil
import pytest

from tests.support.blocks import SONNET, ask, human
from tests.support.proxies import Client, eventually, new_session
from tests.support.upstream import STALL, streams

TURN = ask(human("[sim: words=20]"), model=SONNET, stream=True)


@contextlib.asynccontextmanager
async def under_load(url):
    """Agents that never retry, half of them with a new connection for each turn. Gives their answers so far."""
    answers, is_over = [], False

    async def agent(is_fresh):
        async with new_session(force_close=is_fresh) as session:
            while not is_over:
                answers.append((await Client(session, url).post(TURN)).message)

    agents = asyncio.gather(*(agent(number % 2 == 0) for number in range(20)))
    await eventually(lambda: len(answers) >= 20 or agents.done())
    try:
        yield answers
        seen = len(answers)
        await eventually(lambda: len(answers) >= seen + 40 or agents.done())
    finally:
        is_over = True
        await agents


@pytest.mark.parametrize(("before", "after"), [("1", "1"), ("3", "2"), ("1", "2")])
async def test_a_replacement_under_load(spawn, simulate, unused_tcp_port, before, after):
    flags = "--upstream", (await simulate(pace=0.01)).url, "--metrics-port", str(unused_tcp_port)
    old = await spawn(*flags, "--workers", before)
    async with under_load(old.url):
        new = await spawn(*flags, "--workers", after, "--port", str(old.port), "--replace")
        assert await asyncio.wait_for(old.process.wait(), 60) == 0
    new.url = f"http://127.0.0.1:{unused_tcp_port}"
    assert await eventually(lambda: new.metric("requests_total", outcome="ok"))


async def test_a_stream_outlasts_a_handover_whatever_the_drain_time(spawn, upstream):
    old, go_on, steps = await spawn("--upstream", upstream.url), asyncio.Event(), streams("a")
    upstream.will([*steps[:4], go_on, *steps[4:]])
    posting = asyncio.create_task(old.post(TURN))
    await eventually(lambda: upstream.seen)
    await spawn("--upstream", upstream.url, "--port", str(old.port), "--replace")
    await eventually(lambda: "Handed over" in old.log.read_text())
    assert (await old.post(TURN)).message
    go_on.set()
    assert (await posting).message and await old.process.wait() == 0


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_a_new_instance_takes_the_port_of_one_that_is_draining(spawn, upstream, workers):
    flags = "--upstream", upstream.url, "--workers", workers
    old = await spawn(*flags, environ={"SEAMLINE_DRAIN_SECONDS": "600"})
    upstream.will([*streams("a")[:4], STALL])
    async with old.open(TURN):
        old.process.terminate()
        await eventually(lambda: "Draining" in old.log.read_text())
        new = await spawn(*flags, "--port", str(old.port))
        await eventually(lambda: "Handed over" in old.log.read_text())
        assert all([(await new.post(TURN)).message for _ in range(10)])


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_a_signal_upgrades_in_place_and_tells_systemd(spawn, simulate, stack, tmp_path, workers):
    systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(str(tmp_path / "notify"))
    systemd.settimeout(60)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = f'providers.a.base_url = "{(await simulate(pace=0.01)).url}"'
    environ = {"NOTIFY_SOCKET": str(tmp_path / "notify")}
    old = await spawn("--workers", workers, "--port", str(port), config=config, environ=environ)
    assert await asyncio.to_thread(systemd.recv, 100) == b"MAINPID=%d\nREADY=1" % old.process.pid
    async with under_load(old.url):
        old.config.write_text("a mistake, so the new instance cannot start")
        old.process.send_signal(signal.SIGUSR2)
        await eventually(lambda: "upgrade has ended" in old.log.read_text())
        old.config.write_text(config)
        old.process.send_signal(signal.SIGUSR2)
        heir = int((await asyncio.to_thread(systemd.recv, 100)).split()[0].removeprefix(b"MAINPID="))
        stack.callback(os.kill, heir, signal.SIGTERM)
        assert await asyncio.wait_for(old.process.wait(), 60) == 0
    assert psutil.Process(heir).is_running()
