"""https://github.com/bitsandbytes-foundation/bitsandbytes/issues/1945: FSDP2 corrupts packed weights.

Also https://github.com/huggingface/accelerate/issues/3983: it leaves uint8 weights unsharded.
"""

import sys

import pytest
import torch
from parameterized import parameterized
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support import fsdp, jobs
from tests.support.checkpoints import checkpoint
from tests.support.ranks import WAYS, each_way, ranks, require, shows_fault


def record_bytes(model):
    seen = {}
    for name, layer in model.named_modules():
        if type(layer).__name__ == "Linear4bit" and not hasattr(layer, "base_layer"):
            layer.register_forward_hook(lambda layer, *_, name=name: seen.update({name: jobs.digest(layer.weight)}))
    return seen


def bytes_that_reach_the_layers(path, storage, mixed_precision):
    reference = jobs.add_lora(jobs.load(path, storage=storage))
    expected = record_bytes(reference)
    jobs.loss_of(reference)
    accelerator = fsdp.accelerator(2, efficient=False, mixed_precision=mixed_precision)
    model = jobs.add_lora(jobs.load(path, storage=storage))
    seen = record_bytes(model)
    model, _ = fsdp.prepare(accelerator, model)
    sharded = hasattr(model.base_model.model.model.layers[0].mlp.up_proj.weight, "placements")
    with torch.no_grad():
        jobs.loss_of(model)
    assert len(expected) == 14
    return {"intact": seen == expected, "sharded": sharded}


@parameterized.expand(each_way())
def test_mixed_precision_does_not_cast_packed_weights(way):
    require("accelerate>=1.6")
    for result in ranks(way).run(bytes_that_reach_the_layers, checkpoint(), "float16", "bf16"):
        assert result == {"intact": not shows_fault(way, "fsdp2_packed_weights"), "sharded": True}


@parameterized.expand(each_way())
def test_uint8_storage_is_sharded(way):
    require("accelerate>=1.15" if way == "stock" else "accelerate>=1.6")
    if way in ("diff", "both"):
        require("torch>=2.13")  # The diffs rely on its integer parameters.
    for result in ranks(way).run(bytes_that_reach_the_layers, checkpoint(), "uint8", "no"):
        assert result == {"intact": True, "sharded": not shows_fault(way, "fsdp2_packed_weights")}


def first_weight_outlives_its_unit(path):
    accelerator = fsdp.accelerator(2, efficient=False)
    model = jobs.add_lora(jobs.load(path))
    weight = StorageWeakRef(model.base_model.model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    is_alive = []

    def record(frame, event, arg):
        if event == "call" and frame.f_code.co_name == "fully_shard":
            is_alive.append(not weight.expired())

    sys.setprofile(record)
    try:
        fsdp.prepare(accelerator, model)
    finally:
        sys.setprofile(None)
    assert is_alive[0]
    return is_alive[-1]


@parameterized.expand(each_way())
def test_prepare_frees_the_old_weights_as_it_goes(way):
    require("accelerate>=1.16")
    outlives = ranks(way).run(first_weight_outlives_its_unit, checkpoint())
    assert outlives == [shows_fault(way, "fsdp2_packed_weights")] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS)
def test_packed_bytes_that_look_like_nan_arrive_intact(way):
    require("accelerate>=1.6")
    for result in ranks(way).run(bytes_that_reach_the_layers, checkpoint(), "bfloat16", "no"):
        assert result == {"intact": not shows_fault(way, "fsdp2_packed_weights"), "sharded": True}
