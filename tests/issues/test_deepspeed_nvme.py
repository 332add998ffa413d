"""NVMe offload keeps packed weights in buffers of the engine's dtype. No public report."""

from pathlib import Path

import pytest
from parameterized import parameterized

from tests.support import jobs, nvme, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import UNFUSED, Failure, each_way, ranks, scratch, shows_fault

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow


def train(path, folder, **settings):
    outcome = zero3.train_both(lambda: jobs.add_lora(jobs.load(path, **settings)), **nvme.settings(folder))
    assert len(list(Path(folder).rglob("*.swp"))) >= 3
    return outcome


def engine_casts_float_storage(way):
    return shows_fault(way, "keep_packed_bytes")


@parameterized.expand(each_way("uint8", "float32"))
def test_packed_weights_come_back_from_nvme(way, storage):
    nvme.require()
    if storage == "float32" and engine_casts_float_storage(way):
        pytest.skip("the engine's cast corrupts these weights before they reach NVMe")
    outcomes = ranks(way).attempt(
        train, checkpoint("swapped"), scratch(), storage=storage, seconds=600, patches=UNFUSED
    )
    if shows_fault(way, "nvme_packed_weights"):
        assert all(isinstance(each, Failure) and "is invalid for input of size" in each.error for each in outcomes), (
            outcomes
        )
    else:
        assert not any(isinstance(outcome, Failure) for outcome in outcomes), outcomes
        assert_trains_alike(outcomes)
