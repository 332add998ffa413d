"""No report is known for these: transformers loads quantized tensors wrongly, without an error."""

import torch
import transformers as tf
from parameterized import parameterized

from tests.support import formats, jobs
from tests.support.ranks import each_way, ranks, require, shows_fault


def largest_weight(path):
    return jobs.load(path, bits=None).model.layers[0].mlp.up_proj.weight.float().abs().max().item()


@parameterized.expand(each_way())
def test_fp8_codes_are_not_taken_for_weights(way):
    for outcome in ranks(way).attempt(largest_weight, formats.undeclared("modelopt")):
        if shows_fault(way, "refuse_undecoded_weights"):
            assert outcome == 448
        else:
            assert "_proj.weight_scale would be ignored" in str(outcome)


def error_of_dequantizing(path):
    config = tf.FineGrainedFP8Config(dequantize=True)
    model = tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, quantization_config=config)
    twin = tf.AutoModelForCausalLM.from_pretrained(f"{path}/twin", dtype=torch.float32)
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    return max((ours.cpu() - theirs).abs().max().item() for ours, theirs in pairs)


@parameterized.expand(each_way())
def test_fp8_with_a_partial_block_is_dequantized(way):
    require("transformers>=5.8")
    for error in ranks(way).run(error_of_dequantizing, formats.published("fp8-128")):  # It has 192 rows.
        assert error > 0.01 if shows_fault(way, "fp8_partial_blocks") else error == 0
