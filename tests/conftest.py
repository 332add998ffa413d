"""Starts and stops the ranks, skips GPU tests without a GPU, and makes `rest` and `trainer` imply `slow`."""

import gc

import pytest
import torch

from tests.support import ranks


def pytest_sessionstart(session):
    if not (session.config.option.collectonly or torch.cuda.is_available()):
        ranks.start_fork_server()  # Its imports then overlap with those of the collection.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("rest") or item.get_closest_marker("trainer"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Later garbage collections then skip the libraries' objects.


def pytest_sessionfinish():
    ranks.shut_down()
