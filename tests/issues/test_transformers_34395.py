"""https://github.com/huggingface/transformers/pull/34395: a composite model's sub-models enter `zero.Init`."""

import pytest
import transformers as tf
from parameterized import parameterized

from tests.support import jobs, memory, zero3
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, shows_fault

pytest.importorskip("deepspeed")


def load_llava(path):
    expected = jobs.bits_of(jobs.load(path, auto="LlavaForConditionalGeneration"))
    with zero3.configured():
        model = jobs.load(path, auto="LlavaForConditionalGeneration")
        later = tf.AutoModel.from_config(tf.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=8))
    is_sharded = all(memory.is_shard(parameter) for parameter in model.parameters() if parameter.ndim > 1)
    assert all(hasattr(parameter, "ds_id") for parameter in later.parameters())
    return jobs.bits_of(model) == expected, is_sharded, all(hasattr(p, "ds_id") for p in model.parameters())


@parameterized.expand(each_way())
def test_quantized_llava_loads(way):
    if shows_fault(way, "zero3_init_skip"):
        for error in ranks(way).errors(load_llava, checkpoint("llava")):
            assert "Cannot copy out of meta tensor" in error
        ranks(way).close()  # The failed zero.Init has left torch patched.
    else:
        for is_identical, is_sharded, is_partitioned in ranks(way).run(load_llava, checkpoint("llava")):
            assert is_identical and is_sharded == (way != "stock")
            if way in ("stock", "patched"):  # The diff's shards have none of ZeRO-3's attributes.
                assert is_partitioned == is_sharded
