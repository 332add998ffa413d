"""No report is known: saving an adapter takes quadratic time. Function calls are counted, not seconds."""

import cProfile
import pstats

import peft
import torch
import transformers as tf
from parameterized import parameterized
from safetensors.torch import load_file

from tests.support import jobs, zero3
from tests.support.ranks import each_way, ranks, require, scratch, shows_fault


def calls_in_a_save(path, folder):
    with zero3.configured():
        model = peft.get_peft_model(jobs.load(path), peft.LoraConfig(r=2, target_modules="all-linear"))
        model.add_adapter("mlp", peft.LoraConfig(r=2, target_modules=["up_proj"]))  # Also a module's name.
        with cProfile.Profile() as profile:
            model.save_pretrained(folder)
    return pstats.Stats(profile).total_calls


@parameterized.expand(each_way())
def test_eight_times_the_layers_take_at_most_nine_times_the_calls(way):
    require("deepspeed", "transformers>=5", "peft>=0.22")
    calls = []
    for layers in (4, 32):
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 16}
        model = tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=layers, **sizes))
        model.to(torch.bfloat16).save_pretrained(path := scratch())
        calls.append(ranks(way).run(calls_in_a_save, path, folder := scratch())[0])
        saved = [len(load_file(f"{folder}/{name}/adapter_model.safetensors")) for name in (".", "mlp")]
        assert saved == [14 * layers, 2 * layers]
    assert (calls[1] > 9 * calls[0]) == shows_fault(way, "filter_keys_linearly")
