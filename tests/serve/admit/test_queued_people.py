"""People who sign in share a provider's limit as keys do."""

import asyncio

from tests.support.blocks import ask
from tests.support.issuer import ANA, BO, COMPANY
from tests.support.proxies import eventually
from tests.support.upstream import refuses


async def test_each_person_waits_under_their_own_name_and_priority_through_a_reload(serve, upstream, issuer):
    config = COMPANY.replace('"home-secret"', '"home-secret"\nqueue_seconds = 30')
    config += f'priority = "low"\n[keys."okta:{BO}"]\npriority = "normal"\n'
    proxy = await serve(upstream, config=config, environ={"UP": upstream.url, "ISSUER": issuer.url})
    upstream.will(refuses(429, retry_after=1))
    held = []
    for person in ANA, BO:
        held.append(asyncio.ensure_future(proxy.post(ask(system=person), x_api_key=issuer.token(person))))
        await eventually(
            lambda: sum(len(queue.waiting) for queue in proxy.runtime.queues.by_name.values()) == len(held)
        )
    proxy.runtime.use(proxy.runtime.table.config)
    assert [got.status for got in await asyncio.gather(*held)] == [200, 200]
    assert [seen.json["system"] for seen in upstream.seen] == [ANA, BO, ANA]
