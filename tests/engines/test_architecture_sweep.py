"""Tiny models of many architectures load with the bits of an unsharded load, and train as it does."""

import contextlib
import functools

import pytest
import torch
import transformers as tf

from tests.support import fsdp, jobs, zero3
from tests.support.checks import assert_trains_alike
from tests.support.ranks import ranks, require, scratch

CAUSAL = """
    arcee biogpt bloom codegen cohere cohere2 ernie4_5 exaone4 gemma gemma2 gemma3_text glm glm4 gpt_bigcode
    gpt_neox gptj granite granitemoe helium mistral mpt nemotron olmo olmo2 olmoe persimmon phi phi3 qwen2 qwen2_moe
    qwen3 qwen3_moe seed_oss smollm3 stablelm starcoder2 xglm
"""
TASKS = {
    "AutoModelForCausalLM": CAUSAL.split(),
    "AutoModelForMaskedLM": ["albert", "deberta-v2", "distilbert", "electra", "modernbert", "xlm-roberta"],
    "AutoModelForSeq2SeqLM": ["m2m_100", "mbart", "mt5", "pegasus"],
}
# Each setting goes to the configs that have it, under whichever of its names they use.
SMALL = {
    101: "vocab_size",
    64: "hidden_size n_embd d_model dim embedding_size pooler_hidden_size",
    96: """intermediate_size ffn_dim n_inner d_ff hidden_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim
        moe_intermediate_size shared_expert_intermediate_size""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers
        num_experts_per_tok eos_token_id sep_token_id""",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_experts num_local_experts""",
    16: "head_dim d_kv rotary_dim",
    0: "pad_token_id decoder_start_token_id",
    1: "bos_token_id cls_token_id",
}


@functools.cache
def tiny(auto, model_type):
    present = vars(tf.AutoConfig.for_model(model_type))
    settings = {name: value for value, names in SMALL.items() for name in names.split() if name in present}
    torch.manual_seed(0)
    model = getattr(tf, auto).from_config(tf.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for parameter in model.parameters():  # Constant norms and biases would hide a misplaced shard.
            parameter += 0.02 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder := scratch())
    return folder


def load_and_train(path, auto, engine):
    def load():
        return jobs.load(path, auto=auto, dtype="float32", storage="uint8", double=True)

    def adapt(model):
        first = next(name for name, layer in model.named_modules() if type(layer).__name__ == "Linear4bit")
        return jobs.add_lora(model, "float32", target_modules=[first]).eval()  # No dropout.

    reference = load()
    bits, expected = jobs.bits_of(reference), jobs.train_plainly(adapt(reference), 1)
    accelerator = fsdp.accelerator(2) if engine == "fsdp2" else None
    with contextlib.nullcontext() if accelerator else zero3.configured(dtype="float32") as config:
        model = load()
        assert all("<share" in repr(parameter) for parameter in model.parameters())
        assert {key: jobs.digest(value) for key, value in model.state_dict().items()} == bits
        if accelerator:
            model, optimizer = fsdp.prepare(accelerator, adapt(model))
            return jobs.train_plainly(model, 1, optimizer), expected
        return zero3.train(zero3.initialize(adapt(model), config), 1), expected


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
@pytest.mark.parametrize(("model_type", "auto"), [(each, auto) for auto, types in TASKS.items() for each in types])
def test_an_architecture(model_type, auto, engine):
    require("deepspeed", "transformers>=5")
    assert_trains_alike(ranks().run(load_and_train, tiny(auto, model_type), auto, engine, seconds=60))
