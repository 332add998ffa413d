"""https://github.com/huggingface/trl/issues/5975: merging an adapter into a sharded quantized model."""

import pytest
import torch
from parameterized import parameterized

from tests.support import fsdp, jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, require_8bit, require_peft_to_dequantize, shows_fault


def merge_under_zero3(path, **settings):
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path, **settings))
        zero3.initialize(model, config)
        merged = model.merge_and_unload()
        assert all(parameter.numel() == 0 for parameter in merged.parameters())
        with torch.no_grad():
            loss = jobs.loss_of(merged).item()
    unsharded = jobs.load(path, device_map={"": jobs.DEVICE}, **settings)  # A 16-bit model would stay on the CPU.
    reference = zero3.cast_as_configured(jobs.add_lora(unsharded).merge_and_unload())
    with torch.no_grad():
        return (jobs.bits_of(merged), loss), (jobs.bits_of(reference), jobs.loss_of(reference).item())


@parameterized.expand(each_way((None, False), (4, False), (4, True), (8, False)))
def test_zero3_merges_like_one_process(way, bits, double):
    pytest.importorskip("deepspeed")
    require_8bit(bits)
    if bits:
        require_peft_to_dequantize()
    if shows_fault(way, "merge_sharded_adapter"):
        if bits:
            pytest.skip("unpatched, this reads past the end of an empty tensor")
        for merged, expected in ranks(way).run(merge_under_zero3, checkpoint(), bits=bits):
            assert merged[0] != expected[0]  # With 16-bit weights, empty is added to empty without a word.
    else:
        for merged, expected in ranks(way).run(merge_under_zero3, checkpoint(), bits=bits, double=double):
            assert merged == expected


def merge_while_the_engine_keeps_parameters_gathered(path):
    with zero3.configured() as config:
        engine = zero3.initialize(jobs.add_lora(jobs.load(path, bits=None)), config)
        for parameter in engine.parameters():  # An evaluation leaves them so, within `stage3_max_live_parameters`.
            parameter.all_gather()
        merged = engine.module.merge_and_unload()
        engine.empty_partition_cache()
    unsharded = jobs.load(path, bits=None, device_map={"": jobs.DEVICE})
    return jobs.bits_of(merged) == jobs.bits_of(jobs.add_lora(unsharded).merge_and_unload())


@parameterized.expand(each_way())
def test_a_merge_survives_emptying_the_partition_cache(way):
    require("deepspeed>=0.20")
    kept = ranks(way).run(merge_while_the_engine_keeps_parameters_gathered, checkpoint())
    assert kept == [not shows_fault(way, "merge_sharded_adapter")] * 2


def merge_under_fsdp2(path):
    accelerator = fsdp.accelerator(2, efficient=False)
    fsdp.prepare(accelerator, jobs.add_lora(jobs.load(path)))[0].merge_and_unload()


@parameterized.expand(each_way())
def test_fsdp2_points_to_the_16_bit_base(way):
    require("accelerate>=1.6")
    for error in ranks(way).errors(merge_under_fsdp2, checkpoint()):
        assert ("quant_state" if shows_fault(way, "merge_sharded_adapter") else "16-bit base") in error
