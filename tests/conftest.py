import collections
import re

import pytest
import torch

from tests.support import ranks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if thinned := item.get_closest_marker("thinned"):
            test = item.path, re.sub(r"_\d+(_.*)?$", "", item.originalname)  # `parameterized` numbers its cases.
            if seen[test] % thinned.args[0]:
                item.add_marker(pytest.mark.rest)
            seen[test] += 1
        if item.get_closest_marker("rest") or item.get_closest_marker("trainer"):
            item.add_marker(pytest.mark.slow)


def pytest_sessionfinish():
    ranks.shut_down()
