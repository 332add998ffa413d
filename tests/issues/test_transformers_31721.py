"""https://github.com/huggingface/transformers/issues/31721: under FSDP every rank loads the whole model."""

import pytest
from parameterized import parameterized

from tests.support import fsdp, jobs, memory
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint, for_peaks
from tests.support.checks import assert_trains_alike
from tests.support.ranks import each_way, have, ranks, require_engine, shows_fault

ON_FIRST_RANK_ALONE = "transformers>=4.45,<5"


def load_and_measure(path):
    size = memory.model_bytes(jobs.load(path))
    before = memory.live_bytes()
    fsdp.configure(1)
    model = jobs.load(path)
    held = (memory.live_bytes() - before) / size
    del model
    return held


@parameterized.expand(each_way())
def test_the_ranks_do_not_keep_a_copy_each(way):
    held = ranks(way).run(load_and_measure, checkpoint("deep"))
    if not shows_fault(way, "fsdp_shard_on_load"):
        assert max(held) < 0.56  # Half, even if the scales were to stay unsharded.
    elif have(ON_FIRST_RANK_ALONE):
        assert held[0] > 0.8
        assert held[1] < 0.2
    else:
        assert min(held) > 0.9


def train_and_measure(path, version):
    model = jobs.add_lora(jobs.load(path))
    size, reference = memory.model_bytes(model), jobs.train_plainly(model)
    del model
    before = memory.live_bytes()
    accelerator = fsdp.accelerator(version)
    with memory.peak_bytes(every=100_000) as samples:
        model, optimizer = fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path)))
    return (max(samples) - before) / size, (jobs.train_plainly(model, 2, optimizer), reference)


@cases("way, version", fast=each_way(2), rest=each_way(1))
def test_no_rank_holds_the_model_until_prepare_returns(way, version):
    if way == "stock" and have(ON_FIRST_RANK_ALONE):
        pytest.skip("these releases keep the model on the first rank")
    require_engine(f"fsdp{version}")
    outcomes = ranks(way).run(train_and_measure, for_peaks(way, "deeper"), version)
    if way == "stock":
        assert min(peak for peak, _ in outcomes) > 0.9
    else:
        assert max(peak for peak, _ in outcomes) < 0.85
        assert_trains_alike(losses for _, losses in outcomes)
