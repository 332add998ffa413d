"""https://github.com/pytorch/pytorch/issues/186998: FSDP2's mixed precision fails after a frozen first pass."""

import torch
from parameterized import parameterized

from tests.support import fsdp, jobs
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, require_engine, shows_fault


def gradients(path, reference_first):
    """Those of a float32 adapter on a bfloat16 model."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = jobs.add_lora(jobs.load(path, bits=None).to(jobs.DEVICE), "float32", target_modules=["q_proj", "lm_head"])
    fsdp.by_hand(model, 2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert fsdp.is_sharded(model)
    trained = jobs.trainable(model)
    if reference_first:
        with torch.no_grad(), model.disable_adapter():
            jobs.loss_of(model)
    jobs.loss_of(model).backward()
    assert all(each.grad.dtype == torch.float32 for each in trained)
    return [jobs.digest(each.grad.full_tensor()) for each in trained]


@parameterized.expand(each_way())
def test_an_adapter_trains_after_a_pass_without_it(way):
    require_engine("fsdp2")
    require("peft>=0.22")
    job = gradients, checkpoint()
    if shows_fault(way, "fsdp2_frozen_first_pass"):
        assert all("attempting to assign a gradient" in error for error in ranks(way).errors(*job, True))
    else:
        assert ranks(way).run(*job, True) == ranks(way).run(*job, False)
