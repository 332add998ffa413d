"""A job that works unpatched gives the same numbers patched, whichever patches these releases take."""

from pathlib import Path

import torch
from parameterized import parameterized

from tests.support import fsdp, jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import fresh_cpu_ranks, ranks, require, scratch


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
    require("deepspeed" if engine == "zero3" else "accelerate")
    stock, patched = (ranks(way).run(train, checkpoint(), scratch(), engine) for way in ("stock", "patched"))
    assert patched == stock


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
