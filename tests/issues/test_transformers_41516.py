"""https://github.com/huggingface/transformers/issues/41516 and #30770: a published checkpoint under an engine."""

import pytest
import torch
import transformers as tf
from parameterized import parameterized

from tests.support import formats, memory, zero3
from tests.support.ranks import each_way, ranks, shows_fault

pytest.importorskip("deepspeed")


def held_after_the_load(path):
    before = memory.live_bytes()
    with zero3.configured():
        model = tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    assert all(parameter.numel() for parameter in model.parameters())
    return memory.live_bytes() - before + sum(p.nbytes for p in model.parameters() if _is_mapped(p))


def _is_mapped(parameter):
    return not parameter.untyped_storage().resizable()


@parameterized.expand(each_way())
def test_an_fp8_checkpoint_is_sharded_as_it_is_packed(way):
    path = formats.published("fp8-128", "wide")
    for held in ranks(way).run(held_after_the_load, path):
        if shows_fault(way, "shard_quantized_checkpoints"):
            assert held >= 0.99 * formats.stored_bytes(path)
        else:
            assert held == pytest.approx(formats.stored_bytes(path) / 2, rel=0.02)
