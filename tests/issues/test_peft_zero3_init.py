"""Adapter initialisations that rewrite a partitioned quantized weight. No public report; see the draft."""

import pytest
from parameterized import parameterized

from tests.support import jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, require_8bit, require_peft_to_dequantize, shows_fault

deepspeed = pytest.importorskip("deepspeed")


def olora_on_partitioned_weights(path):
    expected = jobs.bits_of(jobs.add_lora(jobs.load(path), init_lora_weights="olora"))
    model = jobs.load(path)
    with zero3.configured() as config:
        deepspeed.zero.Init(module=model, config_dict_or_path=config)
        model = jobs.add_lora(model, init_lora_weights="olora")
    partitioned = all(hasattr(parameter, "ds_id") for parameter in model.parameters() if not parameter.requires_grad)
    return partitioned, jobs.bits_of(model) == expected


@parameterized.expand(each_way())
def test_olora_leaves_the_base_partitioned(way):
    require("peft>=0.13")
    require_peft_to_dequantize()
    for partitioned, identical in ranks(way).run(olora_on_partitioned_weights, checkpoint()):
        if shows_fault(way, "gather_for_adapter_init"):
            assert not partitioned
        else:
            assert partitioned
            assert identical


def losses_after_8bit_olora(path):
    reference, model = jobs.add_lora(jobs.load(path, bits=8), init_lora_weights="olora"), jobs.load(path, bits=8)
    with zero3.configured() as config:
        deepspeed.zero.Init(module=model, config_dict_or_path=config)
        engine = zero3.initialize(jobs.add_lora(model, init_lora_weights="olora"), config)
        return jobs.loss_of(engine).item(), jobs.loss_of(zero3.cast_as_configured(reference)).item()


@parameterized.expand(each_way())
def test_olora_packs_an_8bit_weight_again(way):
    require_8bit(8)
    if way == "stock":
        pytest.skip("the test above shows the symptom")
    for loss, expected in ranks(way).run(losses_after_8bit_olora, checkpoint()):
        assert loss == expected
