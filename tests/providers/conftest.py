import pytest

from tests.support.claude import claude  # noqa: F401
from tests.support.clouds import cloud_environment  # noqa: F401


@pytest.fixture(autouse=True)
def environment(cloud_environment):  # noqa: F811
    return cloud_environment
