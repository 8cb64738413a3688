import pytest

from tests.support.issuer import COMPANY, Issuer


@pytest.fixture
async def issuer(stack):
    return await stack.enter_async_context(Issuer().serving())


@pytest.fixture
def company(serve, spawn, upstream, issuer):
    """Starts a proxy that trusts `issuer`. `more` continues the issuer's table."""

    def start(more="", workers=0, **environ):
        options = {"config": COMPANY + more, "environ": {"UP": upstream.url, "ISSUER": issuer.url} | environ}
        return spawn("--workers", workers, **options) if workers else serve(upstream, **options)

    return start
