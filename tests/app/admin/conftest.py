import pytest

from tests.support.browser import browser_page
from tests.support.console import TEAM


@pytest.fixture
async def team(serve, simulator):
    return await serve(simulator, config=TEAM)


@pytest.fixture
async def page(stack):
    return await stack.enter_async_context(browser_page(timezone_id="Asia/Tokyo"))
