"""What `plan` accepts is loaded in shards, at the planned size. What it refuses, a strict load refuses."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf

from quantshard.cli.plan.planner import Planner
from quantshard.cli.plan.setup import Quantization
from quantshard.errors import CommandError
from tests.support import experts, formats, merging, packers, zero3
from tests.support.formats import edited, published
from tests.support.ranks import ranks, require, require_engine, scratch

BF16 = Quantization(4, False, "bfloat16", "bfloat16", False)


def without_weights(path):
    """As `plan` sees a model on the hub."""
    shutil.copy(Path(path, "config.json"), folder := scratch())
    return folder


def planned_bytes(path):
    """The size of the model's parameters, or the refusal."""
    try:
        return Planner(str(path), None, False, False)._footprint(BF16).patched_bytes
    except CommandError as refusal:
        return str(refusal)


def loaded_bytes(path, auto):
    try:
        with zero3.configured():
            model = getattr(tf, auto).from_pretrained(path, dtype=torch.bfloat16)
    except Exception as error:
        return str(error)
    return sum(parameter.nbytes for parameter in model.parameters())


def load(path, auto="AutoModelForCausalLM"):
    require_engine("zero3")
    return ranks().run(loaded_bytes, path, auto, patches={"strict": True})[0]


def leave_in_16_bits(tensors):
    """The config does not say so, as often."""
    for key in [key for key in tensors if "layers.0.mlp.up_proj" in key]:
        del tensors[key]
    tensors["model.layers.0.mlp.up_proj.weight"] = torch.zeros(192, 64, dtype=torch.bfloat16)


ACCEPTED = {
    "dense": lambda: published("gptq"),
    "several schemes": lambda: published("mixed"),
    "per expert": lambda: experts.source("awq", "mixtral"),
    "fused and transposed": lambda: experts.source("mxfp4", "gpt_oss"),
    "a layer that the config omits": lambda: edited(published("awq"), leave_in_16_bits),
}


@pytest.mark.parametrize("case", ACCEPTED)
def test_what_plan_accepts_loads_at_that_size(case):
    path = ACCEPTED[case]()
    assert planned_bytes(path) == load(path)


def partly_in_16_bits(path, part, **settings):
    """A copy in which the tensors with `part` in their keys are those of the 16-bit twin."""
    twin = formats.load_file(f"{path}/twin/model.safetensors")

    def replace(tensors):
        for key in [key for key in tensors if part in key]:
            del tensors[key]
        tensors |= {key: value.bfloat16() for key, value in twin.items() if part in key}

    return edited(path, replace, **settings)


def test_from_a_config_alone_plan_knows_a_layer_by_its_name_in_the_checkpoint():
    """transformers calls Mixtral's `block_sparse_moe` `mlp`."""
    source = published("fp8", "small_mixtral")
    path = partly_in_16_bits(source, ".experts.", modules_to_not_convert=["block_sparse_moe"])
    assert planned_bytes(without_weights(path)) == pytest.approx(load(path), rel=0.01)


def test_from_a_config_alone_plan_knows_which_blocks_gptq_quantized():
    path = partly_in_16_bits(published("gptq"), ".layers.1.", block_name_to_quantize="model.layers.0")
    assert planned_bytes(without_weights(path)) == pytest.approx(load(path), rel=0.03)


def quantize_the_norm(tensors):
    tensors["model.norm.weight"] = tensors["model.norm.weight"].to(packers.E4M3)


def drop_a_layer(tensors):
    for key in [key for key in tensors if "layers.1.mlp.up_proj" in key]:
        del tensors[key]


def shorten_the_norm(tensors):
    tensors["model.norm.weight"] = tensors["model.norm.weight"][:7].clone()


REFUSED = {
    "up_proj.weight would be left at random values": lambda: edited(published("gptq"), drop_a_layer),
    "with dequantize=True": lambda: edited(published("fp8"), dequantize=True),
    "3-bit GPTQ": lambda: edited(published("gptq"), bits=3),
    "does not know": lambda: edited(published("awq"), rotate=True),
    "scales has shape": lambda: edited(published("awq"), group_size=64),
    "has no such layer": lambda: edited(published("eetq"), **packers.VARIANTS["awq"][0]),
    "outside plain linear layers": lambda: edited(published("fp8"), quantize_the_norm),
    "weight_scale would be ignored": lambda: formats.undeclared("modelopt"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_plan_refuses_is_refused_for_the_same_cause(cause):
    path = REFUSED[cause]()
    assert cause in planned_bytes(path)
    assert cause in load(path)


def without(key, architectures):
    path = edited(published("awq"), lambda tensors: tensors.pop(key))
    merging.edit_json(Path(path, "config.json"), architectures=architectures)
    return path


@pytest.mark.parametrize(
    "key, architectures, auto",
    [
        ("lm_head.weight", None, "AutoModelForCausalLM"),
        ("lm_head.weight", ["LLaMAForCausalLM"], "AutoModelForCausalLM"),
        ("model.norm.weight", ["LlamaForCausalLM"], "AutoModel"),
    ],
)
def test_a_missing_weight_is_refused_whatever_the_class(key, architectures, auto):
    path, cause = without(key, architectures), f"{key.removeprefix('model.')} would be left at random values"
    assert cause in planned_bytes(path)
    assert cause in load(path, auto)


def test_a_checkpoint_of_a_model_without_a_head_may_get_a_new_one():
    assert load(without("lm_head.weight", ["LlamaModel"])) == planned_bytes(published("awq"))


def test_a_partial_download_is_refused_by_both():
    path = shutil.copytree(formats.in_files(published("awq"), "sharded"), Path(scratch(), "copy"))
    (lost := min(path.glob("*.safetensors"))).unlink()
    assert lost.name in planned_bytes(path)
    assert lost.name in load(str(path))


EXPERT = "model.layers.0.block_sparse_moe.experts.1.w2"
DAMAGE = {
    "is missing from the checkpoint": lambda tensors: tensors.pop(f"{EXPERT}.weight"),
    "has shape": lambda tensors: tensors.update({f"{EXPERT}.weight": tensors[f"{EXPERT}.weight"][1:]}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_16_bit_experts_are_refused_by_both(cause):
    path = edited(partly_in_16_bits(published("fp8", "small_mixtral"), ".experts."), DAMAGE[cause])
    assert EXPERT in (refusal := planned_bytes(path))
    assert cause in refusal
    assert re.search("ignore_mismatched_sizes|experts.down_proj could not be converted", load(path))


def test_a_16_bit_tensor_of_the_wrong_shape_is_refused_by_both():
    path = edited(published("gptq"), shorten_the_norm)
    assert "model.norm.weight has shape (7,)" in planned_bytes(path)
    assert "ignore_mismatched_sizes" in load(path)


def test_from_a_config_alone_plan_knows_that_gptq_quantizes_conv1d():
    require("transformers>=5")
    config = tf.GPT2Config(vocab_size=101, n_embd=64, n_layer=2, n_head=2)
    tf.GPT2LMHeadModel(config).save_pretrained(path := Path(scratch()))
    (settings, packer), tensors = packers.VARIANTS["gptq"], formats.load_file(path / "model.safetensors")
    for key in [key for key in tensors if key.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))]:
        parts, _ = packer(*reversed(tensors.pop(key).shape), 0.1)
        tensors |= {key.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    formats._save(tensors, path)
    formats.configure(path, settings)
    assert "GPTQ outside plain linear layers" in planned_bytes(without_weights(path))
    assert "GPTQ outside plain linear layers" in load(str(path))
