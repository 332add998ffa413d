import pytest
import torch

from tests.support import ranks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("rest") or item.get_closest_marker("trainer"):
            item.add_marker(pytest.mark.slow)


def pytest_sessionfinish():
    ranks.shut_down()
