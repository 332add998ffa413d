"""`merge --format same` keeps the base's format, its untouched bytes and its scales, and yet has the update."""

import functools
import json
from pathlib import Path

import peft
import pytest
import torch

from tests.support import formats, oracles, packers
from tests.support.cases import cases
from tests.support.checkpoints import VOCABULARY, checkpoint, prequantized
from tests.support.families.releases import RELEASES
from tests.support.families.writing import auto_class, released
from tests.support.merging import load, lora, merged, refusal, tensors_in, trained
from tests.support.ranks import require
from tests.support.updates import changed_keys, in_float32, reported, scaled, share, share_in

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("small_blocks")]

SAME = "--format", "same"
TARGETS = ["gate_proj", "down_proj", "q_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
CODES = (".weight", ".qweight", ".weight_packed", "_blocks")
LINEAR = [name for name in packers.VARIANTS if name != "mxfp4"]
SMALL, LARGE = 0.01, 10
"""Factors for an update that is far below a step, and for one that is as large as the weights."""


def is_4bit(name):
    return name.startswith(("awq", "gptq", "int4", "nvfp4", "mxfp4")) and "8bit" not in name


@functools.cache
def adapter_for(name, factor):
    return scaled(trained(f"{formats.published(name)}/twin", lora(TARGETS)), factor)


def each_variant(test):
    fast = ["awq", "gptq", "fp8", "int4-zeros", "nvfp4", "eetq-saved"]
    return cases("name", fast=fast, slow=[name for name in LINEAR if name not in fast])(test)


@each_variant
def test_a_small_update_changes_only_codes_and_is_kept(name, capsys):
    base, adapter = (
        formats.published(name),
        adapter_for(name, SMALL * (5 if is_4bit(name) else 1 if "f" in name else 0.3)),
    )
    out = merged(base, adapter, *SAME)
    said, found = reported(capsys), share_in(out, base, adapter)
    changed = changed_keys(base, out)
    assert {key.split(".")[-2] for key in changed} == set(TARGETS)
    assert all(key.endswith(CODES) for key in changed)
    assert found.kept == pytest.approx(1, abs=0.2)
    assert said[0] == pytest.approx(found.kept, abs=0.05)
    configs = [json.loads(Path(each, "config.json").read_text()) for each in (base, out)]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


@each_variant
def test_a_large_update_gets_larger_scales(name):
    base, adapter = formats.published(name), adapter_for(name, LARGE)
    out = merged(base, adapter, *SAME)
    found = share_in(out, base, adapter)
    assert any("scale" in key for key in changed_keys(base, out))
    assert found.kept == pytest.approx(1, abs=0.02)
    assert found.noise < (0.35 if is_4bit(name) else 0.06)


@cases("name", fast=["awq", "mxfp6-compressed"], among=LINEAR)
def test_no_update_changes_no_byte(name):
    base = formats.published(name)
    assert not changed_keys(base, merged(base, adapter_for(name, 0), *SAME))


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_the_nearest_values_drop_a_small_update_and_merge_says_so(name, capsys):
    base, adapter = formats.published(name), adapter_for(name, SMALL)
    out = merged(base, adapter, *SAME, "--rounding", "nearest")
    assert reported(capsys)[0] == share_in(out, base, adapter).kept == 0


def layer_in(folder, path="model.layers.1.mlp.down_proj."):
    return {key.removeprefix(path): each for key, each in tensors_in(folder).items() if key.startswith(path)}


@pytest.mark.slow
@pytest.mark.parametrize("methods", ["awq gptq", "modelopt", "compressed-tensors", "fp8", "mxfp8 fbgemm_fp8"])
def test_each_formats_oracle_finds_the_update(methods, tmp_path):
    names = [name for name in LINEAR if packers.VARIANTS[name][0]["quant_method"] in methods.split()]
    names = [name for name in names if name not in ("awq-128", "fp8-modelopt-block")]  # Those need whole blocks.
    outs = {name: merged(formats.published(name), adapter_for(name, LARGE), *SAME) for name in names}
    layers = {name: (packers.VARIANTS[name][0], layer_in(out)) for name, out in outs.items()}
    if maker := {"awq gptq": "decode_with_gptqmodel", "modelopt": "decode_with_modelopt"}.get(methods):
        decoded = oracles.from_makers(maker, layers, tmp_path)
    else:
        decode = {"compressed-tensors": oracles.from_compressed_tensors, "fp8": oracles.from_ml_dtypes}.get(methods)
        decode = decode or (lambda config, tensors: oracles.from_transformers_fp8(tensors))
        decoded = {name: decode(*layer) for name, layer in layers.items()}
    for name, matrix in decoded.items():
        key = "model.layers.1.mlp.down_proj.weight"
        before, exact = ({key: in_float32(formats.published(name), adapter_for(name, LARGE), k)[key]} for k in (0, 1))
        found = share(before, exact, {key: matrix})
        assert found.kept == pytest.approx(1, abs=0.02) and found.noise < (0.35 if is_4bit(name) else 0.06), name


@pytest.mark.parametrize("name", ["int4", "float8"])
def test_stock_transformers_opens_the_result(name):
    pytest.importorskip("compressed_tensors")
    base, adapter, tokens = formats.published(name), adapter_for(name, 1), torch.arange(1, 20)[None]
    expected = peft.PeftModel.from_pretrained(load(f"{base}/twin"), adapter)(tokens).logits.float()
    untrained, found = (load(each)(tokens).logits.float() for each in (base, merged(base, adapter, *SAME)))
    assert (found - expected).norm() < (0.9 if is_4bit(name) else 0.4) * (untrained - expected).norm()


def test_the_zero_points_of_symmetric_weights_stay():
    """Marlin does not read them."""
    base = formats.published("gptq-128")
    assert not [
        key for key in changed_keys(base, merged(base, adapter_for("gptq-128", LARGE), *SAME)) if "zero" in key
    ]


def test_four_bits_in_a_byte_stay_in_their_range():
    def narrow(tensors):
        tensors.update({key: each >> 4 for key, each in tensors.items() if each.dtype == torch.int8})

    group = packers.VARIANTS["int8"][0]["config_groups"]["group_0"]
    groups = {"group_0": group | {"weights": group["weights"] | {"num_bits": 4}}}
    base = formats.edited(formats.published("int8"), narrow, config_groups=groups)
    codes = layer_in(merged(base, adapter_for("int8", 1), *SAME))["weight"]
    assert (codes.min(), codes.max()) == (-8, 7)


@pytest.mark.parametrize("name, suffix", [("nvfp4", "weight_global_scale"), ("nvfp4-modelopt", "weight_scale_2")])
def test_layers_that_servers_fuse_keep_one_global_scale(name, suffix):
    gate, up = (f"model.layers.0.mlp.{each}_proj.{suffix}" for each in ("gate", "up"))
    base = formats.edited(formats.published(name), lambda tensors: tensors.update({up: tensors[gate]}))
    out = merged(base, adapter := adapter_for(name, 1000), *SAME)
    assert tensors_in(out)[gate] == tensors_in(out)[up] != tensors_in(base)[gate]
    assert share_in(out, base, adapter).kept == pytest.approx(1, abs=0.02)
    key = "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(in_float32(out, adapter, 0)[key], in_float32(base, adapter, 0)[key], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["awq", "nvfp4", "mxfp4-compressed", "float8"])
def test_a_scale_of_zero_takes_an_update(name):
    def kill(tensors):
        for key in (key for key in tensors if key.endswith(("down_proj.scales", "down_proj.weight_scale"))):
            tensors[key].view(torch.uint8).zero_()

    base, adapter = formats.edited(formats.published(name), kill), adapter_for(name, 1)
    found = [in_float32(*each) for each in ((base, adapter, 0), (base, adapter, 1))]
    found.append(in_float32(merged(base, adapter, *SAME), adapter, 0))
    assert share(*({key: each[key] for key in each if "down_proj" in key} for each in found)).error < 0.35


@cases(
    "name, kind, experts",
    fast=[("mxfp4", "small_gpt_oss", None), ("awq", "small_mixtral", None)],
    slow=[
        ("fp8", "small_llama4_text", None),
        ("fp8", "small_qwen3_moe", "fused"),
        ("mixed", "small_qwen3_moe", None),
        ("int4", "small_llama4_text", "apart"),
    ],
)
def test_experts(name, kind, experts):
    require("peft>=0.22")
    base = formats.published(name, kind, experts)
    for factor, margin in [(0.05, 0.15), (LARGE, 0.02)]:
        adapter = scaled(trained(f"{base}/twin", lora(["o_proj"], target_parameters=STACKS)), factor)
        out = merged(base, adapter, *SAME)
        assert any("experts" in key for key in changed_keys(base, out))
        found = [in_float32(*each) for each in ((base, adapter, 0), (base, adapter, 1), (out, adapter, 0))]
        kept = share(*({key: each[key] for key in each if "experts" in key} for each in found)).kept
        assert kept == pytest.approx(1, abs=margin)


def test_untouched_experts_are_copied_without_being_decoded():
    """Decoding would refuse these scales, which are NaN."""
    require("peft>=0.22")
    published = formats.published("mxfp4", "small_gpt_oss")
    adapter = trained(f"{published}/twin", lora(["q_proj"]))
    base = formats.edited(published, lambda tensors: tensors["model.layers.0.mlp.experts.down_proj_scales"].fill_(255))
    assert "NaN" in refusal(base, adapter)
    assert {key.split(".")[-2] for key in changed_keys(base, merged(base, adapter, *SAME))} == {"q_proj"}


FAST = ["DeepSeek-V4", "MiMo-V2-Flash", "Nemotron-3.5-NVFP4"]


@cases("name", fast=FAST, slow=[name for name in RELEASES if name not in FAST])
def test_each_published_model(name):
    base = released(name)
    stacks = ["experts.up_proj" if "Nemotron-3" in name else "experts.gate_up_proj", "experts.down_proj"]
    has_experts = any("experts" in key or ".moe." in key for key in tensors_in(base))
    config = lora(r"(?!.*(vis|audio)).*\.(k|v|o|o_b|down)_proj", target_parameters=stacks * has_experts or None)
    adapter = scaled(trained(f"{base}/twin", config, auto=auto_class(base)), 0.05)
    out = merged(base, adapter, *SAME)
    assert changed_keys(base, out)
    assert share_in(out, base, adapter).kept == pytest.approx(1, abs=0.1)
    for file in Path(base).glob("*.json"):
        before, after = (json.loads(Path(each, file.name).read_text()) for each in (base, out))
        for fields in (before, after, before.get("text_config", {}), after.get("text_config", {})):
            for field in ("model_type", "dtype", "torch_dtype"):
                fields.pop(field, None)
        assert before.items() <= after.items()


def test_scales_that_two_layers_share_cannot_grow():
    base = released("MiMo-V2-Flash")
    adapter = scaled(trained(f"{base}/twin", lora(["k_proj"]), auto=auto_class(base)), 100)
    assert "k_proj.weight cannot stay in its format" in refusal(base, adapter, options=SAME)


@cases(
    "kind, settings",
    fast=[("odd", {"double": True, "quant_type": "fp4", "storage": "uint8"}), ("whole_blocks", {"bits": 8})],
    slow=[("whole_blocks", {}), ("whole_blocks", {"double": True}), ("gpt2", {"storage": "uint8"})],
)
def test_a_stored_bitsandbytes_checkpoint(kind, settings):
    require("bitsandbytes>=0.49", "transformers>=4.57")
    base = prequantized(kind, **settings)
    for factor, margin in [(0.003 if kind == "gpt2" or "bits" in settings else 0.03, 0.2), (LARGE, 0.03)]:
        adapter = scaled(trained(checkpoint(kind), lora("all-linear")), factor)
        out = merged(base, adapter, *SAME)
        assert all(key.endswith(".weight") for key in changed_keys(base, out)) == (factor < 1)
        assert share_in(out, base, adapter).kept == pytest.approx(1, abs=margin)


@pytest.mark.parametrize("name", ["int4", "fp8-modelopt"])
def test_a_new_head_is_listed_as_unquantized(name):
    base = formats.published(name)
    options = {"auto": "AutoModelForSequenceClassification", "num_labels": 3}
    out = merged(base, adapter := trained(f"{base}/twin", lora(task_type="SEQ_CLS"), **options), *SAME)
    assert json.loads((out / "config.json").read_text())["quantization_config"]["ignore"] == ["lm_head", "score"]
    if name == "int4":
        pytest.importorskip("compressed_tensors")
        assert torch.allclose(
            load(out).score.weight.float(), tensors_in(adapter)["base_model.model.score.weight"].float()
        )


def test_a_resized_layer_that_is_quantized_is_refused():
    def quantize_head(tensors):
        parts = packers.VARIANTS["float8"][1](*tensors["lm_head.weight"].shape, 0.1)[0]
        tensors.update({f"lm_head.{suffix}": each for suffix, each in parts.items()})

    published = formats.published("float8")
    adapter = trained(f"{published}/twin", lora(), {"save_embedding_layers": True}, vocabulary=VOCABULARY + 5)
    assert "resized lm_head.weight" in refusal(
        formats.edited(published, quantize_head, ignore=[]), adapter, options=SAME
    )


def test_the_same_format_of_a_16_bit_base_is_16_bits():
    adapter = trained(checkpoint(), lora())
    assert not changed_keys(merged(checkpoint(), adapter), merged(checkpoint(), adapter, *SAME))
