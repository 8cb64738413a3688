"""`seamline serve` as operators run it: workers, signals and replicas."""

import asyncio
import json
import resource
import shutil
import signal
import sys
import threading

import aiohttp
import psutil
import pytest

from proxy.config.load import Source
from proxy.config.problems import ConfigError
from proxy.observe import stderr
from tests.support.blocks import SONNET, ask, human, model, thought, tool_result, tool_use
from tests.support.events import parse
from tests.support.proxies import eventually, program
from tests.support.upstream import STALL, refuses, streams

STREAMED = ask(stream=True)
CONFIG = """
default_provider = "a"
[providers.a]
base_url = "${UP}/a"
[providers.b]
base_url = "${UP}/b"
[combos.pair]
targets = ["a/m", "b/m"]
"""


@pytest.fixture
def start(spawn, upstream):
    return lambda *flags, **environ: spawn(*flags, config=CONFIG, environ={"UP": upstream.url} | environ)


def workers(proxy):
    return psutil.Process(proxy.process.pid).children()


async def test_metrics_the_log_and_the_config_cover_all_workers(start, upstream):
    proxy, bystander = await start("--workers", "3"), await start("--workers", "2")
    for _ in range(30):
        await proxy.post(STREAMED)

    async def all_are_counted():
        return await proxy.metric("requests_total") == len(await proxy.logged(100)) == 30

    await eventually(all_are_counted)
    assert await bystander.metric("requests_total") == 0
    await proxy.admin("PATCH", "providers/a", {"baseUrl": f"{upstream.url}/moved"})
    upstream.will()
    await asyncio.gather(*(proxy.post(STREAMED) for _ in range(20)))
    assert {seen.provider for seen in upstream.seen} == {"moved"}


async def test_a_crashed_worker_is_replaced_and_its_counts_stay(start, upstream):
    proxy = await start("--workers", "2")
    await proxy.admin("PATCH", "providers/a", {"baseUrl": f"{upstream.url}/moved"})
    await proxy.post(STREAMED)
    await eventually(lambda: proxy.metric("requests_total"))
    proxy.config.write_text("a mistake, so that the file cannot say what the config is")
    for worker in (crashed := workers(proxy)):
        worker.kill()
    await eventually(lambda: len(set(workers(proxy)) - set(crashed)) == 2)
    assert await proxy.metric("requests_total") == 1
    assert all(got.message for got in await asyncio.gather(*(proxy.post(STREAMED) for _ in range(10))))
    assert {seen.provider for seen in upstream.seen} == {"moved"}


async def test_workers_end_with_their_supervisor(start, tmp_path):
    proxy = await start("--workers", "2", TMPDIR=str(tmp_path))
    orphans = workers(proxy)
    proxy.process.kill()
    await eventually(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in orphans))


@pytest.mark.parametrize("count", ["1", "2"])
async def test_sigterm_lets_streams_finish_and_a_second_ends_the_rest(start, upstream, count):
    proxy, go_on = await start("--workers", count, SEAMLINE_DRAIN_SECONDS="600"), asyncio.Event()
    steps = streams("a")
    upstream.will([*steps[:4], go_on, *steps[4:]], *[[*steps[:4], STALL]] * 12)
    async with proxy.open(STREAMED) as finishing:
        stuck = [await proxy.open(STREAMED) for _ in range(12)]
        proxy.process.terminate()

        async def is_unready():
            try:
                return (await proxy.get("/readyz")).status == 503
            except aiohttp.ClientConnectionError:  # a worker with nothing open ends at once
                return False

        await eventually(is_unready)
        go_on.set()
        assert parse(await finishing.read())[-1]["type"] == "message_stop"
    proxy.process.terminate()
    assert [parse(await response.read())[-1]["type"] for response in stuck] == ["error"] * 12
    assert await proxy.process.wait() == 0


async def test_streams_left_at_the_drains_end_get_an_error_event(start, upstream):
    proxy = await start(SEAMLINE_DRAIN_SECONDS="0.1")
    upstream.will([*streams("a")[:4], STALL])
    async with proxy.open(STREAMED) as response:
        proxy.process.terminate()
        assert parse(await response.read())[-1]["error"]["type"] == "overloaded_error"
    assert (
        await proxy.process.wait() == 0
        and json.loads(proxy.log.read_text().splitlines()[-1])["outcome"] == "overloaded"
    )


@pytest.mark.parametrize("count", ["1", "2"])
async def test_sighup_reloads(start, count):
    proxy = await start("--workers", count)
    proxy.config.write_text("nonsense")
    await eventually(lambda: proxy.log.read_text().count("not reloaded") == int(count))
    proxy.process.send_signal(signal.SIGHUP)
    await eventually(lambda: proxy.log.read_text().count("not reloaded") == 2 * int(count))


async def test_a_save_that_begins_during_a_reload_is_not_taken_half_done(serve, upstream, monkeypatch, capfd):
    proxy, read = await serve(upstream, config=CONFIG), Source.read
    await proxy.get("/healthz")
    whole = CONFIG.replace("a/m", "a/second")

    def read_during_a_save(source):
        monkeypatch.setattr(Source, "read", read)
        proxy.config.write_text(whole[: whole.index("[combos")])
        try:
            return read(source)
        finally:
            proxy.config.write_text(whole)

    monkeypatch.setattr(Source, "read", read_during_a_save)
    proxy.config.write_text(CONFIG.replace("a/m", "a/first"))
    await eventually(lambda: "a/second" in proxy.runtime.table.config.combos["pair"].targets)
    assert "removed" not in await proxy.lines(capfd)


async def test_a_metrics_port_takes_metrics_off_the_public_one(start, unused_tcp_port):
    proxy = await start("--metrics-port", str(unused_tcp_port))
    assert (await proxy.get("/metrics")).status == 404
    proxy.url = f"http://127.0.0.1:{unused_tcp_port}"
    assert await proxy.metric("open_streams") == 0 and (await proxy.post(STREAMED)).status == 404


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux to read another process's limits")
async def test_the_descriptor_limit_is_raised(start):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
    try:
        proxy = await start()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert psutil.Process(proxy.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (hard, hard)


@pytest.mark.parametrize("count", ["1", "2"])
async def test_the_simulator_can_be_embedded(spawn, count):
    proxy = await spawn("--simulate", "--workers", count)
    assert (await proxy.post(ask(model=SONNET))).message["stop_reason"] == "end_turn"


async def test_replicas_share_soft_state_and_outlive_redis(serve, upstream, stack, unused_tcp_port, tmp_path):
    async def start_redis():
        arguments = f"--bind 127.0.0.1 --port {unused_tcp_port} --dir {tmp_path} --appendonly no".split()
        process = await asyncio.create_subprocess_exec(
            program("redis-server"), *arguments, stdout=asyncio.subprocess.DEVNULL
        )
        stack.push_async_callback(process.wait)
        stack.callback(lambda: process.returncode is None and process.kill())
        return process

    def replica():
        return serve(upstream, config=CONFIG, state=f"redis://127.0.0.1:{unused_tcp_port}/0")

    async def all_report(disconnected):
        return [await proxy.metric("state_disconnected") for proxy in (one, two)] == [disconnected] * 2

    async def heal_on_one(session):
        upstream.will(refuses(400, "Invalid `signature` in `thinking` block"))
        assert (await one.post(thinking, x_claude_code_session_id=session)).status == 200
        return upstream.seen[1].body

    thinking = ask(human("Go"), model(thought(), "a"), human("More"))
    redis = await start_redis()
    one, two = await replica(), await replica()
    await eventually(lambda: all_report(0))

    healed = await heal_on_one("s")
    upstream.will(refuses(529, retry_after="600"))
    await one.post(ask(model="pair"))
    await eventually(lambda: two.runtime.memory.pins.entries)
    late = await replica()
    await eventually(lambda: late.runtime.memory.pins.entries)
    for proxy in two, late:
        upstream.will()
        await proxy.post(thinking, x_claude_code_session_id="s")
        await proxy.post(ask(human("Another conversation"), model="pair"))
        proxy.runtime.memory.cooldowns.adopt("a/m", b"", 0)
        await proxy.post(ask(human("Hi"), model(tool_use()), human(tool_result()), model="pair"))
        assert upstream.seen[0].body == healed and [seen.provider for seen in upstream.seen[1:]] == ["b", "b"]

    redis.send_signal(signal.SIGSTOP)
    await heal_on_one("while frozen")
    redis.kill()
    await eventually(lambda: all_report(1))
    await heal_on_one("while down")
    assert (await two.post(STREAMED)).message
    await start_redis()
    await eventually(lambda: len(two.runtime.memory.lessons.entries) == 3)


async def test_a_log_that_nobody_reads_costs_lines_and_no_request(serve, upstream, monkeypatch):
    proxy, is_read = await serve(upstream), threading.Event()
    monkeypatch.setattr(stderr, "_write_all", lambda data: is_read.wait())
    monkeypatch.setattr(stderr, "_MOST_WAITING_BYTES", 100)
    try:
        for _ in range(3):
            assert (await proxy.post(STREAMED)).message
            dropped = await proxy.metric("log_dropped_total")
        assert dropped == 2
    finally:
        is_read.set()


async def test_a_revoked_key_stays_revoked_without_the_temporary_directory(spawn, upstream, tmp_path):
    config, folder = 'providers.a = {base_url = "${UP}", api_key = "x"}\n', tmp_path / "temporary"
    folder.mkdir()
    environ = {"UP": upstream.url, "TMPDIR": str(folder)}
    proxy = await spawn("--workers", "2", config=config + 'keys.k.key = "caller-secret"', environ=environ)
    proxy.config.write_text(config)
    await eventually(lambda: proxy.log.read_text().count("Config reloaded") == 2)
    proxy.config.write_text("a mistake")
    shutil.rmtree(folder)
    for worker in (crashed := workers(proxy)):
        worker.kill()
    await eventually(lambda: len(set(workers(proxy)) - set(crashed)) == 2)
    assert {(await proxy.post(STREAMED)).status for _ in range(10)} == {401}
    assert await proxy.metric("open_streams") == 0


async def test_a_background_task_that_dies_is_restarted_and_counted(serve, upstream, monkeypatch):
    proxy = await serve(upstream, upstream_timeout_seconds=0.1)
    monkeypatch.setattr(proxy.runtime.metrics, "vitals", None)
    await eventually(lambda: proxy.metric("task_restarts_total"))
    monkeypatch.undo()
    upstream.will([STALL])
    assert (await proxy.post(STREAMED)).status == 504


async def test_a_reload_that_failed_for_a_passing_reason_is_tried_again(serve, upstream, monkeypatch):
    def no_descriptor(source):
        raise ConfigError("cannot be read: Too many open files.")

    proxy = await serve(upstream, config=CONFIG)
    await proxy.get("/healthz")
    monkeypatch.setattr(Source, "read", no_descriptor)
    proxy.config.write_text(CONFIG.replace("a/m", "a/other"))
    await eventually(lambda: proxy.metric("config_reloads_total", outcome="failed"))
    monkeypatch.undo()
    await eventually(lambda: proxy.metric("config_reloads_total", outcome="ok"))
