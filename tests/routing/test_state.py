"""Soft state and shared rates, on a real Redis."""

import asyncio

import pytest
from redis.asyncio import Redis

from proxy.routing.state.memory import Memory
from proxy.routing.state.mirror import Mirror
from tests.support.proxies import eventually, program


@pytest.fixture
async def url(stack, unused_tcp_port, tmp_path):
    arguments = f"--bind 127.0.0.1 --port {unused_tcp_port} --dir {tmp_path} --appendonly no".split()
    redis = await asyncio.create_subprocess_exec(program("redis-server"), *arguments, stdout=asyncio.subprocess.PIPE)
    stack.push_async_callback(redis.wait)
    stack.callback(redis.kill)
    await redis.stdout.readuntil(b"Ready to accept")
    return f"redis://127.0.0.1:{unused_tcp_port}"


@pytest.fixture
def background(stack):
    def start(job):
        task = asyncio.create_task(job)
        stack.push_async_callback(asyncio.wait, [task])
        stack.callback(task.cancel)

    return start


async def test_deployments_on_other_databases_hear_nothing(url, background):
    memories = one, its_replica, other, others_replica = [Memory() for _ in range(4)]
    for memory, database in zip(memories, ("/1", "?db=1", "/0", ""), strict=True):
        mirror = Mirror(url + database, memory, lambda problem: None)
        background(mirror.run())
        await mirror.first_try.wait()
    one.cooldowns.put("first", b"1", 60)
    await eventually(lambda: its_replica.cooling_seconds("first"))
    other.cooldowns.put("second", b"1", 60)
    await eventually(lambda: others_replica.cooling_seconds("second"))
    assert [list(memory.cooldowns.entries) for memory in memories] == [["first"], ["first"], ["second"], ["second"]]


async def test_a_refused_script_is_counted_until_it_is_taken(url, serve, upstream):
    config = """
    providers.first = {base_url = "${UP}", api_key = "made-up"}
    keys.ana = {key = "client-secret", requests_per_minute = 5}
    """

    async def gauge_is(value):
        return await proxy.metric("state_disconnected") == value

    async with Redis.from_url(url) as redis:
        await redis.execute_command("ACL SETUSER default -@scripting")
        proxy = await serve(upstream, config=config, state=url)
        await eventually(lambda: gauge_is(1))
        await redis.execute_command("ACL SETUSER default +@scripting")
        await eventually(lambda: gauge_is(0))
