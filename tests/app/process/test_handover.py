"""An upgrade on one host fails no request."""

import asyncio
import contextlib
import os
import signal
import socket
from types import SimpleNamespace

import psutil
import pytest

from proxy.app.process import handover
from proxy.app.process.system import listen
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


@pytest.mark.parametrize("workers", ["1", "2"])
async def test_upgrades_in_a_row_leave_one_instance_however_often_each_is_asked_for(spawn, stack, tmp_path, workers):
    systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(str(tmp_path / "notify"))
    systemd.settimeout(60)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environ = {"NOTIFY_SOCKET": str(tmp_path / "notify")}
    proxy = await spawn("--simulate", "--workers", workers, "--port", port, environ=environ)

    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    async def next_instance():
        process = psutil.Process(int((await asyncio.to_thread(systemd.recv, 100)).split()[0].partition(b"=")[2]))
        stack.callback(lambda: has_ended(process) or process.terminate())
        return process

    old = await next_instance()
    for _ in range(2):
        for _ in range(2):
            old.send_signal(signal.SIGUSR2)
            await asyncio.sleep(0.05)
        new = await next_instance()
        await eventually(lambda old=old: has_ended(old))
        old = new
    assert (await proxy.post(ask())).status == 200 and proxy.log.read_text().count("Starting a new instance") == 2


async def test_of_several_replacements_at_once_one_is_left(spawn):
    first = await spawn("--simulate")
    others = await asyncio.gather(*(spawn("--simulate", "--port", first.port, "--replace") for _ in range(3)))
    await eventually(lambda: sorted(str(p.process.returncode) for p in (first, *others)) == ["0", "0", "0", "None"])
    assert (await first.post(ask())).status == 200


def test_another_user_is_lent_nothing(monkeypatch):
    listeners = handover.Listeners(listen("127.0.0.1", 0), [])
    address = listeners.public[0].getsockname()
    handover.Lender(address[0], listeners, lambda: False, SimpleNamespace(had_keys=False), is_heir=False).ready()
    while not (lent := handover.borrow(*address, replaces=True)):
        pass
    lent.close()
    # Each side now takes the other for another user. The borrower would drop any sockets, so it is asked by hand.
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
        channel.bind("")
        channel.sendto(b"1 replace", handover._name(*address))
        assert socket.recv_fds(channel, 64, 10)[:2] == (b"0", [])
    listeners.close()
