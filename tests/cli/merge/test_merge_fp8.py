"""`merge --format fp8` writes any base at half the 16-bit size, under the keys and settings that servers read."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch

from tests.support import formats, oracles
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.families.releases import RELEASES
from tests.support.families.writing import auto_class, released
from tests.support.merging import copy_of, edit_json, load, lora, merged, refusal, tensors_in, trained
from tests.support.ranks import require
from tests.support.updates import changed_keys, in_float32, reported, scaled, share, share_in

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_blocks")]

FP8 = "--format", "fp8"
TOKENS = torch.arange(1, 20)[None]


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def in_fp8(folder):
    return {key for key, each in tensors_in(folder).items() if each.dtype == torch.float8_e4m3fn}


def assert_config_describes_tensors(folder):
    """By vLLM's rule: a linear layer has a `weight_scale` for each output, unless `ignore` names it."""
    tensors, quantized, ignored = (
        tensors_in(folder),
        in_fp8(folder),
        config_of(folder)["quantization_config"]["ignore"],
    )
    for key in (key for key, each in tensors.items() if key.endswith(".weight") and each.ndim == 2):
        path = key.removesuffix(".weight")
        is_ignored = any(re.match(each[3:], path) if each.startswith("re:") else each == path for each in ignored)
        assert is_ignored != (key in quantized), key
    for key in quantized:
        scales = tensors[f"{key}_scale"]
        assert (scales.dtype, scales.shape) == (torch.float32, (*tensors[key].shape[:-1], 1))


@cases(
    "kind",
    fast=["tied", "small_mixtral"],
    slow=["odd", "llava", "opt", "bert", "t5", "small_deepseek_v3", "small_llama4_text", "small_qwen3_moe"],
)
def test_stock_transformers_opens_it_and_has_the_trained_model(kind):
    require("transformers>=5")
    pytest.importorskip("compressed_tensors")
    targets = {"bert": ["query", "value"], "t5": ["q", "v"], "small_deepseek_v3": ["o_proj"]}.get(kind, ["v_proj"])
    base = checkpoint(kind)
    out = merged(base, adapter := scaled(trained(base, lora(targets)), 10), *FP8)
    assert_config_describes_tensors(out)
    batch = {"input_ids": TOKENS} | ({"labels": TOKENS} if kind == "t5" else {})
    models = peft.PeftModel.from_pretrained(load(base), adapter), load(base), load(out)
    expected, untrained, found = (each(**batch).logits.float() for each in models)
    assert (found - expected).norm() < 0.35 * (untrained - expected).norm()


def test_the_oracle_decodes_it_and_it_has_half_the_size():
    base = checkpoint("deep")
    out = merged(base, adapter := trained(base, lora("all-linear")), *FP8)
    tensors, exact = tensors_in(out), in_float32(base, adapter, 1)
    assert sum(each.nbytes for each in tensors.values()) < 0.52 * sum(
        each.nbytes for each in tensors_in(base).values()
    )
    assert in_fp8(out) == {key for key in exact if key.endswith("_proj.weight")}
    for key in in_fp8(out):
        layer = {"weight": tensors[key], "weight_scale": tensors[f"{key}_scale"]}
        decoded = oracles.from_compressed_tensors(config_of(out)["quantization_config"], layer)
        assert (decoded - exact[key]).norm() < 0.035 * exact[key].norm()


@pytest.mark.parametrize("name", ["mxfp4-compressed", "awq"])
def test_a_small_update_is_kept_where_the_base_has_few_distinct_values(name, capsys):
    base = formats.published(name)
    adapter = trained(f"{base}/twin", lora("all-linear"))
    plain, out = (merged(base, scaled(adapter, factor), *FP8) for factor in (0, 0.02))
    assert 0.005 < reported(capsys)[1] < 0.04
    start, before, exact = in_float32(plain, adapter, 0), in_float32(base, adapter, 0), in_float32(base, adapter, 0.02)
    wanted = {key: start[key] + (exact[key] - before[key]) for key in start}
    assert share(start, wanted, in_float32(out, adapter, 0)).kept == pytest.approx(1, abs=0.15)


def test_a_base_in_fp8_keeps_its_layout():
    base = formats.published("fp8-128")
    adapter = trained(f"{base}/twin", lora())
    assert not changed_keys(merged(base, adapter, *FP8), merged(base, adapter, "--format", "same"))


def test_a_layer_for_multi_token_prediction_is_quantized_like_the_others():
    edit_json(Path(base := copy_of(checkpoint()), "config.json"), num_hidden_layers=1)
    out = merged(base, trained(checkpoint(), lora(layers_to_transform=[0])), *FP8)
    assert "model.layers.1.mlp.up_proj.weight" in in_fp8(out)


FAST = ["DeepSeek-V4", "Kimi-K2-Thinking"]


@cases("name", fast=FAST, slow=[name for name in RELEASES if name not in FAST and "gpt-oss" not in name])
def test_each_published_model_and_its_16_bit_original(name, capsys):
    twin = f"{released(name)}/twin"
    adapter = trained(twin, lora(r"(?!.*(vis|audio)).*\.(o|o_b|down)_proj"), auto=auto_class(twin))
    for base in (released(name), twin)[: 1 if name.startswith("DeepSeek-V4") else 2]:
        out = merged(base, adapter, *FP8)
        is_only_for_servers = "for vLLM or SGLang only" in capsys.readouterr().out
        assert base != twin or is_only_for_servers == name.startswith(("Gemma-4-MoE", "Step"))
        assert share_in(out, base, adapter).kept == pytest.approx(1, abs=0.05)
        tensors, config = tensors_in(out), config_of(out)
        experts = [key for key in tensors if re.search(r"experts\.\d+\.\w+\.weight$", key)]
        assert set(experts) <= in_fp8(out)
        assert not [key for key in in_fp8(out) if re.search(r"vis|router|\.gate\.|lm_head", key)]
        if config.get("quantization_config", {}).get("ignore") and base == twin:
            assert_config_describes_tensors(out)
        if name.startswith("DeepSeek-V4"):
            assert config.get("expert_dtype", "fp8") == "fp8" and not Path(out, "hf_quant_config.json").exists()
            assert all(key.removesuffix("weight") + "scale" in tensors for key in experts)


@pytest.mark.parametrize("kind, message", [("small_gpt_oss", "do not load the experts"), ("gpt2", "no linear layers")])
def test_what_no_server_would_load_is_refused(kind, message):
    require("transformers>=5")
    adapter = trained(checkpoint(kind), lora(["c_attn", "q_proj"]))
    assert message in refusal(checkpoint(kind), adapter, options=FP8)
