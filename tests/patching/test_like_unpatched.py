"""A job that works unpatched gives the same numbers patched, but for the last bits of a fused LoRA layer."""

from pathlib import Path

import pytest
import torch
from parameterized import parameterized

from tests.support import commands, fsdp, jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike, our_warnings
from tests.support.ranks import UNFUSED, fresh_cpu_ranks, have, ranks, require, scratch


def train(path, folder, engine):
    def build():
        return jobs.add_lora(jobs.load(path))

    if engine == "zero3":
        return zero3.train_both(build)
    if engine is None:
        return jobs.train_plainly(build())
    accelerator = fsdp.accelerator(1, efficient=False, state_dict_type="FULL_STATE_DICT")
    model, optimizer = fsdp.prepare(accelerator, build())
    losses = jobs.train_plainly(model, 2, optimizer)
    jobs.on_rank0(model.save_pretrained, folder, state_dict=accelerator.get_state_dict(model))
    return losses


@parameterized.expand([(None,), ("zero3",), ("fsdp1",)])
def test_the_losses_are_those_of_the_stock_libraries(engine):
    require("deepspeed" if engine == "zero3" else "bitsandbytes>=0.47" if engine else "accelerate")
    path = checkpoint("plain")  # Its rows are whole blocks, which stock decodes rightly on every CPU.
    stock, patched = (ranks(way).run(train, path, scratch(), engine, patches=UNFUSED) for way in ("stock", "patched"))
    assert patched == stock
    torch.testing.assert_close(ranks().run(train, path, scratch(), engine), stock, atol=0.01, rtol=0)


def train_under_an_old_fsdp2(path, **options):
    """The only way that works unpatched there: all in one dtype, and accelerate's loading flag off."""
    with our_warnings() as messages:
        accelerator = fsdp.accelerator(2, efficient=False, below_the_floor=True, **options)
        model, optimizer = fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path)))
    return (jobs.train_plainly(model, 2, optimizer), jobs.train_plainly(jobs.add_lora(jobs.load(path)))), messages


def test_fsdp2_below_its_floor_trains_and_names_the_floor():
    require("torch>=2.7,<2.8", "accelerate>=1.6")  # Before 2.7, FSDP2 does not run on the CPU.
    patched = ranks().run(train_under_an_old_fsdp2, checkpoint())
    assert_trains_alike(losses for losses, _ in patched)
    assert ["needs torch>=2.8" in message for _, messages in patched for message in messages] == [True]


def test_fsdp2_below_its_floor_may_not_cast_packed_weights():
    require("torch>=2.7,<2.8", "accelerate>=1.6")
    from torch.distributed.fsdp import MixedPrecisionPolicy

    policy = MixedPrecisionPolicy(param_dtype=torch.float16)
    for error in ranks().errors(train_under_an_old_fsdp2, checkpoint(), mixed_precision_policy=policy):
        assert "would cast this model's packed bytes" in error


def warnings_of_a_zero3_job(path):
    with our_warnings() as messages:
        train(path, None, "zero3")
    return messages


def test_below_the_floors_the_first_rank_and_status_name_them():
    floors = [f"needs {floor}" for floor in ("torch>=2.4", "bitsandbytes>=0.46.1") if not have(floor)]
    if not floors:
        pytest.skip("these releases are above the floors")
    (warning,), others = ranks().run(warnings_of_a_zero3_job, checkpoint())
    assert others == []
    status = commands.run(f"{commands.QUANTSHARD} status", scratch()).stdout.splitlines()
    assert all(floor in line for floor in floors for line in (warning, *status[-3:-1]))
    assert (
        "no load would be sharded" in commands.attempt(f"{commands.QUANTSHARD} run --strict -m this", scratch()).stderr
    )


def save_under_tensor_parallelism(path, folder):
    from transformers.distributed import DistributedConfig

    model = jobs.add_lora(jobs.load(path, bits=None, distributed_config=DistributedConfig(tp_size=2)))
    model.save_pretrained(folder, state_dict=None)  # As Trainer calls it.
    torch.distributed.barrier()
    return Path(folder, "adapter_model.safetensors").read_bytes()


def test_an_adapter_under_tensor_parallelism_is_saved_as_unpatched():
    require("transformers>=5.27")
    with fresh_cpu_ranks("stock") as stock, fresh_cpu_ranks() as patched:
        saved = [group.run(save_under_tensor_parallelism, checkpoint(), scratch()) for group in (stock, patched)]
    assert saved[0] == saved[1]
