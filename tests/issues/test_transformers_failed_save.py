"""No report is known for these: a save that fails part of the way destroys the earlier one in its folder."""

import torch
import torch.distributed as dist
from accelerate import Accelerator
from parameterized import parameterized

from tests.support import jobs
from tests.support.checkpoints import checkpoint
from tests.support.failures import contents, fail_to
from tests.support.ranks import each_way, ranks, scratch, shows_fault


def keeps_the_earlier_files(path, folder, kind):
    model = jobs.load(path, bits=None)
    model = jobs.add_lora(model, r=32) if kind == "adapter" else model
    # The embeddings come first, and are smaller than a later shard.
    options = {"safe_serialization": False} if kind == "adapter" else {"max_shard_size": "15KB"}
    model.save_pretrained(folder, **options)
    before = contents(folder)
    with torch.no_grad():
        torch._foreach_add_(list(model.parameters()), 1)
    fail_to(model.save_pretrained, folder, at_bytes=16_000, **options)
    return contents(folder) == before


@parameterized.expand(each_way("model", "adapter"))
def test_a_full_disk_leaves_the_earlier_save(way, kind):
    is_kept, _ = ranks(way).run(jobs.on_rank0, keeps_the_earlier_files, checkpoint(), scratch(), kind)
    assert is_kept != shows_fault(way, "atomic_save_pretrained")


def keeps_the_earlier_state(folder):
    accelerator, model = Accelerator(cpu=jobs.DEVICE == "cpu"), torch.nn.Linear(2, 2)
    model, _ = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.save_state(folder)
    dist.barrier()
    before = contents(folder)
    dist.barrier()
    torch.nn.init.ones_(model.module.weight)
    if dist.get_rank() == 0:
        fail_to(accelerator.save_state, folder, at_bytes=500)  # The model fits, but not the optimizer.
    dist.barrier()
    return contents(folder) == before


@parameterized.expand(each_way())
def test_a_failed_save_state_leaves_the_earlier_one(way):
    for is_kept in ranks(way).run(keeps_the_earlier_state, scratch()):
        assert is_kept != shows_fault(way, "atomic_checkpoints")
