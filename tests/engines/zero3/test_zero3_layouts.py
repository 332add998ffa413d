"""ZeRO-3's other ways to lay out a model: hpZ, MiCS and NVMe offload."""

from pathlib import Path

import pytest
import torch

from tests.support import jobs, nvme, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike, only_rank0_warns
from tests.support.ranks import UNFUSED, fresh_cpu_ranks, ranks, require, scratch

deepspeed = pytest.importorskip("deepspeed")


def train_beside_a_reference(path, zero, reference_bits=4, **settings):
    with zero3.configured(**zero) as config:
        policy = jobs.add_lora(jobs.load(path, **settings))
        reference = jobs.load(path, **{**settings, "bits": reference_bits})
        assert all(hasattr(model.lm_head.weight, "ds_id") for model in (policy, reference))
        frozen = deepspeed.initialize(model=reference, config=config)[0]
        losses = zero3.train(zero3.initialize(policy, config))
        with torch.no_grad():
            loss = jobs.loss_of(frozen).item()
    unsharded = jobs.load(path, **{**settings, "bits": reference_bits}, device_map={"": jobs.DEVICE})
    assert loss == jobs.loss_of(zero3.cast_as_configured(unsharded)).item()
    return losses, jobs.train_plainly(zero3.cast_as_configured(jobs.add_lora(jobs.load(path, **settings))))


@pytest.mark.parametrize("reference_bits", [4, None])
@pytest.mark.rest
def test_hpz_with_a_second_model(reference_bits):
    if reference_bits is None:
        require("deepspeed>=0.18.4")  # Before, hpZ gets a 16-bit model wrong, unpatched too.
    with fresh_cpu_ranks(world=4) as group:  # DeepSpeed never forgets its hpZ group.
        zero = {"zero_hpz_partition_size": 2}
        assert_trains_alike(group.run(train_beside_a_reference, checkpoint(), zero, reference_bits))


def train_with_mics(path):
    deepspeed.comm.has_coalescing_manager = lambda: False  # gloo cannot, and MiCS has a gather for such backends.
    with only_rank0_warns("with MiCS every rank loads the whole model"):
        return zero3.train_both(lambda: jobs.add_lora(jobs.load(path)), mics_shard_size=2)


def test_mics_loads_the_stock_way():
    require("deepspeed>=0.17,<0.20")
    with fresh_cpu_ranks() as group:
        assert_trains_alike(group.run(train_with_mics, checkpoint()))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"storage": "uint8", "double": True}, {"storage": "bfloat16"}, {"bits": 8}])
def test_nvme_with_a_second_model(settings):
    nvme.require()
    zero, bits = nvme.settings(scratch()), settings.get("bits", 4)
    assert_trains_alike(
        ranks().run(
            train_beside_a_reference, checkpoint("swapped"), zero, bits, seconds=600, patches=UNFUSED, **settings
        )
    )


def save_from_nvme(path, folder):
    jobs.load(path, storage="uint8").save_pretrained(f"{folder}/whole{torch.distributed.get_rank()}")
    with zero3.configured(**nvme.settings(folder)):
        jobs.load(path, storage="uint8").save_pretrained(f"{folder}/sharded")


@pytest.mark.slow
def test_a_model_on_nvme_is_saved_unsharded():
    nvme.require()
    folder = Path(scratch())
    ranks().run(save_from_nvme, checkpoint("swapped"), str(folder), seconds=600)
    assert (folder / "sharded/model.safetensors").read_bytes() == (folder / "whole0/model.safetensors").read_bytes()


def gather_each_layer_with_its_bias(path):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path, storage="uint8"))
        zero3.initialize(model, config)
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear) and module.bias is not None]
    assert torch.uint8 in {layer.weight.dtype for layer in layers}
    for layer in layers:
        alone = []
        for parameter in layer.parameters():
            with jobs.gathered([parameter]):
                alone.append(jobs.digest(parameter))
        with jobs.gathered(layer.parameters()):
            assert list(map(jobs.digest, layer.parameters())) == alone


def test_packed_bytes_are_gathered_beside_another_dtype():
    ranks().run(gather_each_layer_with_its_bias, checkpoint("biased"))
