"""Published models with damaged or unusual files, and unusual ways to use them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf

from quantshard.nn import quantized_weights
from tests.formats.test_releases import load
from tests.mapping.test_plan_agrees import planned_bytes, without_weights
from tests.support import formats, fsdp, jobs, merging, packers, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import our_warnings
from tests.support.families.writing import auto_class, released
from tests.support.ranks import ranks, require, require_engine, scratch


def sharded_load(path):
    with zero3.configured(), our_warnings() as warnings:
        model = load(path)
    return len(list(quantized_weights(model))), warnings


def drop(tensors, key):
    del tensors[key]


def halve(tensors, key):
    tensors[key] = tensors[key][..., ::2]


def as_fp8(tensors, key):
    tensors[key] = tensors[key].view(packers.E4M3)


def add(tensors, key):
    tensors[key] = torch.ones(256)


EXPERT = "model.layers.1.mlp.experts.2.up_proj"
DAMAGE = [
    ("Qwen3-MoE-NVFP4", drop, f"{EXPERT}.weight_scale_2", "is missing"),
    ("Qwen3-MoE-NVFP4", as_fp8, f"{EXPERT}.weight", "is torch.float8_e4m3fn in the checkpoint"),
    ("Llama-3.1-ModelOpt-FP8", add, "model.layers.0.mlp.up_proj.pre_quant_scale", "does not account"),
    ("DeepSeek-V4", halve, "layers.1.ffn.experts.3.w3.scale", "has shape"),
    ("DeepSeek-V4", halve, "layers.1.attn.wo_a.weight", "has shape"),
    ("Llama-3.1-405B-FP8", drop, "model.layers.1.mlp.up_proj.weight_scale", "is missing"),
    ("MiniMax-M3-MXFP8", halve, "language_model.model.layers.0.mlp.up_proj.weight_scale_inv", "has shape"),
    ("Step-3.7-Flash-FP8", halve, "model.layers.1.moe.up_proj.weight_scale_inv", "has shape"),
    ("MiMo-V2-Flash", drop, "model.layers.0.self_attn.k_proj.weight_scale_inv", "is missing"),
]


@pytest.mark.parametrize(("name", "damage", "key", "problem"), DAMAGE)
def test_a_tensor_that_contradicts_the_config_is_named_by_the_load_and_by_plan(name, damage, key, problem):
    require_engine("zero3")
    path = formats.edited(released(name), lambda tensors: damage(tensors, key))
    for error in (*ranks().errors(sharded_load, path), planned_bytes(path)):
        assert re.search(f"{key}.* {problem}", error), error


def test_half_of_a_joined_layer_is_named():
    require_engine("zero3")
    half = "language_model.model.layers.0.mlp.gate_proj"
    path = formats.edited(
        released("MiniMax-M3-MXFP8"), lambda tensors: [tensors.pop(key) for key in list(tensors) if half in key]
    )
    for error in ranks().errors(sharded_load, path):
        assert "has only language_model.model.layers.0.mlp.up_proj of" in error


def test_fp4_experts_under_a_config_that_says_fp8_are_named():
    require_engine("zero3")
    merging.edit_json(Path(path := formats.edited(released("DeepSeek-V4")), "config.json"), expert_dtype="fp8")
    for error in ranks().errors(sharded_load, path):
        assert re.search(r"layers\.0\.ffn\.experts\.0\.w\d\.weight has shape", error), error


def test_deepseek_v4s_first_config_has_no_expert_dtype():
    require_engine("zero3")
    file = Path(path := formats.edited(released("DeepSeek-V4")), "config.json")
    file.write_text(
        json.dumps({key: each for key, each in json.loads(file.read_text()).items() if key != "expert_dtype"})
    )
    expected = [(25 + 3 * 2, [])] * 2  # The linear layers, and two stacks of experts in each of three layers.
    assert ranks().run(sharded_load, path) == ranks().run(sharded_load, released("DeepSeek-V4")) == expected


def with_modelopt_file(path, content):
    Path(folder := shutil.copytree(path, Path(scratch(), "copy")), "hf_quant_config.json").write_bytes(content)
    return str(folder)


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_AWQ", None])
def test_a_16_bit_copy_that_has_kept_modelopts_file_is_taken_for_what_it_is(algorithm):
    require("transformers>=5", "deepspeed")
    path = with_modelopt_file(checkpoint("plain"), json.dumps({"quantization": {"quant_algo": algorithm}}).encode())
    assert ranks().run(sharded_load, path, patches={"strict": True}) == [(0, [])] * 2
    assert planned_bytes(path) == planned_bytes(checkpoint("plain"))


def load_as(path, name, folder=None, **saving):
    with zero3.configured():
        model = getattr(tf, name).from_pretrained(path, dtype=torch.bfloat16)
        if folder:
            model.save_pretrained(folder, **saving)
    return sum(type(module).__name__ == "PackedLinear" for module in model.modules())


def test_modelopts_file_is_found_beside_the_base_that_an_adapter_names():
    require_engine("zero3")
    path = released("Llama-3.1-ModelOpt-FP8")
    adapter = merging.trained(f"{path}/twin", merging.lora())
    merging.edit_json(Path(adapter, "adapter_config.json"), base_model_name_or_path=path)
    assert ranks().run(load_as, adapter, "LlamaForCausalLM") == [14] * 2


def test_a_mixed_model_that_was_saved_without_its_head_loads_again():
    require_engine("zero3")
    counts = ranks().run(load_as, released("Qwen3.6-NVFP4"), "AutoModel", folder := scratch())
    assert ranks().run(load_as, folder, "AutoModel") == counts == [13] * 2


def test_joined_layers_are_not_saved_under_keys_that_would_not_load():
    require_engine("zero3")
    arguments = released("MiniMax-M3-MXFP8"), "AutoModelForImageTextToText", scratch()
    assert all("quantized apart" in each for each in ranks().errors(load_as, *arguments, save_original_format=False))


def test_plan_takes_a_wildcard_among_the_layers_to_skip():
    sizes = [
        planned_bytes(without_weights(formats.edited(released("Qwen3-FP8"), modules_to_not_convert=skipped)))
        for skipped in (["lm_head"], ["*.mlp.up_proj"], ["up_proj"])
    ]
    assert sizes[0] < sizes[1] == sizes[2]


@pytest.mark.parametrize(
    ("name", "source", "extra"),
    [("Step-3.7-Flash-FP8", "model.layers.1.", "model.layers.2."), ("DeepSeek-V4", "layers.2.", "mtp.0.")],
)
def test_layers_for_multi_token_prediction_are_not_loaded_but_are_merged(name, source, extra):
    require_engine("zero3")

    def add_layer(tensors):
        tensors |= {extra + key.removeprefix(source): each for key, each in tensors.items() if key.startswith(source)}

    path = formats.edited(released(name), add_layer)
    assert ranks().run(sharded_load, path) == ranks().run(sharded_load, released(name))
    assert all(packed and not warnings for packed, warnings in ranks().run(sharded_load, path))
    assert planned_bytes(path) == planned_bytes(released(name))
    lora = merging.lora(r".*layers\.0\.self_attn\.(q_a|o)_proj")
    adapter = merging.trained(f"{path}/twin", lora, auto=auto_class(path))
    merged = merging.tensors_in(merging.merged(path, adapter))
    copies = {key: each for key, each in merged.items() if key.startswith(extra)}
    assert len(copies) > 10 and all(
        each.equal(merged[source + key.removeprefix(extra)]) for key, each in copies.items()
    )


def test_a_flat_config_of_step_3_7_describes_its_text_model():
    require_engine("zero3")
    file = Path(path := formats.edited(released("Step-3.7-Flash-FP8")), "config.json")
    fields = json.loads(file.read_text())
    file.write_text(json.dumps(fields.pop("text_config") | fields))
    assert planned_bytes(path) == planned_bytes(released("Step-3.7-Flash-FP8"))
    for losses, expected in ranks().run(train, path, "zero3", auto_class(path), "all-linear"):
        assert losses == pytest.approx(expected, abs=2e-4)
    adapter = merging.trained(f"{path}/twin", merging.lora(), auto=auto_class(path))
    assert merging.load(merging.merged(path, adapter), auto_class(path)).config.text_config.hidden_size == 256


def test_modelopts_file_may_come_from_windows_and_is_named_if_it_is_cut_off():
    require_engine("zero3")
    path = released("Llama-3.1-ModelOpt-FP8")
    text = json.dumps(json.loads(Path(path, "hf_quant_config.json").read_text()), indent=2).replace("\n", "\r\n")
    assert ranks().run(sharded_load, with_modelopt_file(path, text.encode("utf-8-sig"))) == [(14, [])] * 2
    for error in ranks().errors(sharded_load, with_modelopt_file(path, text[:40].encode())):
        assert "hf_quant_config.json is not a JSON object" in error


def test_an_algorithm_of_modelopts_that_is_not_covered_is_refused():
    require_engine("zero3")
    path = with_modelopt_file(released("Qwen3-MoE-NVFP4"), b'{"quantization": {"quant_algo": "NVFP4_AWQ"}}')
    assert all("is quantized" in error for error in ranks().errors(sharded_load, path))
    assert "ModelOpt's NVFP4_AWQ cannot be decoded" in planned_bytes(path)


def test_transformers_may_not_decode_scales_that_go_by_head():
    for error in ranks().errors(load, released("MiMo-V2-Flash")):
        assert "self_attn.k_proj go by attention head" in error


def adapt(path, **options):
    with zero3.configured():
        jobs.add_lora(load(path), **options)


def test_an_adapter_on_the_grouped_layer_is_refused():
    require_engine("zero3")
    for error in ranks().errors(adapt, released("DeepSeek-V4"), target_modules=["o_a_proj"]):
        assert "cannot adapt a grouped linear layer, such as model.layers.0.self_attn.o_a_proj" in error


def train(path, engine, auto, targets):
    def build():
        return jobs.add_lora(jobs.load(path, dtype="float32", auto=auto), "float32", target_modules=targets)

    return zero3.train_both(build, "float32") if engine == "zero3" else fsdp.train_both(build, int(engine[-1]))


@pytest.mark.parametrize(
    ("name", "engine", "auto", "targets"),
    [
        ("DeepSeek-V4", "fsdp1", "AutoModelForCausalLM", ["q_a_proj", "o_b_proj"]),
        ("MiniMax-M3-MXFP8", "fsdp1", "AutoModelForImageTextToText", ["gate_up_proj", "o_proj"]),
        ("Qwen3.6-MoE-NVFP4", "zero3", "AutoModelForCausalLM", ["in_proj_qkv", "lm_head"]),
        ("Qwen3.6-NVFP4", "fsdp2", "AutoModelForCausalLM", "all-linear"),
        ("Kimi-K2", "zero3", "DeepseekV3ForCausalLM", ["gate_proj", "up_proj", "down_proj"]),
    ],
)
def test_under_fsdp1_or_as_another_class(name, engine, auto, targets):
    require_engine(engine)
    for losses, expected in ranks().run(train, released(name), engine, auto, targets):
        assert losses == pytest.approx(expected, abs=2e-4)


def add_rotary_tables(tensors):
    tensors |= {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": torch.ones(56).bfloat16() for layer in "01"}


def widen_routers(tensors):
    tensors |= {key: each.float() for key, each in tensors.items() if key.endswith(".gate.weight")}


@pytest.mark.parametrize(("name", "edit"), [("Kimi-K2", add_rotary_tables), ("MiniMax-M2", widen_routers)])
def test_the_unquantized_tensors_that_the_real_files_have_do_no_harm(name, edit):
    require_engine("zero3")
    path, targets = formats.edited(released(name), edit), ["o_proj"]
    assert ranks().run(sharded_load, path) == ranks().run(sharded_load, released(name))
    assert all(packed and not warnings for packed, warnings in ranks().run(sharded_load, path))
    losses = [ranks().run(train, each, "zero3", "AutoModelForCausalLM", targets) for each in (path, released(name))]
    assert losses[0] == losses[1]
    adapter = merging.trained(f"{path}/twin", merging.lora(targets))
    models = [merging.load(merging.merged(each, adapter)).state_dict() for each in (path, released(name))]
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_modelopts_fused_experts_are_refused():
    require_engine("zero3")

    def quantize(tensors):
        for key in [key for key, each in tensors.items() if each.ndim == 3 and ".experts." in key]:
            tensors |= {key: tensors[key].to(packers.E4M3), f"{key}_weight_scale": torch.tensor(0.5)}

    path = formats.edited(f"{released('Llama-4-FP8')}/twin", quantize)
    path = with_modelopt_file(path, b'{"quantization": {"quant_algo": "FP8"}}')
    assert all("feed_forward.experts." in error for error in ranks().errors(sharded_load, path))
