"""https://github.com/pytorch/pytorch/issues/114299: without expert parallelism, every rank gathers every expert."""

import pytest
import torch
from parameterized import parameterized

from tests.support import experts, jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, shows_fault
from tests.support.traffic import Collectives

pytest.importorskip("deepspeed")
pytest.importorskip("bitsandbytes")


def gathered_in_a_step(path):
    """The bytes that a step gathers, over those of the experts."""
    with zero3.configured() as config:
        engine = zero3.initialize(model := jobs.add_lora(jobs.load(path, storage="uint8")), config)
    stacks = [each for name, each in model.named_parameters() if ".experts." in name]
    with Collectives() as seen:
        [loss] = zero3.train(engine, 1)
    assert torch.tensor(loss).isfinite()
    return sum(seen.gathers) / sum(each.ds_numel * each.element_size() for each in stacks)


@parameterized.expand(each_way())
def test_a_step_gathers_no_expert(way):
    require("transformers>=5.23")
    for gathered in ranks(way).run(gathered_in_a_step, checkpoint("qwen3_moe"), patches=experts.OPT_IN):
        assert gathered >= 2 if shows_fault(way, "expert_parallel") else gathered < 0.5
