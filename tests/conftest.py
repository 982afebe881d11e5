import pytest

from harness.browser import browse, chromium  # noqa: F401
from harness.fixtures import *  # noqa: F403
from harness.flaky import own_home, pauses, proxy, sdk  # noqa: F401
from tunery_runtime.task import importing


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)
