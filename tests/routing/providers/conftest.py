import pytest


@pytest.fixture(autouse=True)
def environment(cloud_environment):
    return cloud_environment
