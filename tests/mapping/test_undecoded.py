"""Every stored tensor is decoded by a format that knows all of its settings, or the load is refused."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
import transformers as tf

import quantshard
from tests.support import formats, fsdp, jobs, packers, zero3
from tests.support.checkpoints import checkpoint, prequantized
from tests.support.formats import edited, published, undeclared
from tests.support.ranks import ranks, require, require_engine

UP = "model.layers.1.mlp.up_proj"


def load(path, engine, **options):
    if engine == "fsdp":
        fsdp.accelerator(1)
    with zero3.configured() if engine == "zero3" else contextlib.nullcontext():
        return tf.AutoModelForCausalLM.from_pretrained(path, **options)


def only_load(path, engine, **options):
    load(path, engine, **options)


def assert_refused(path, engine, cause, **options):
    require_engine(engine)
    for error in ranks().errors(only_load, path, engine, **options):
        assert error.startswith("UnsupportedSetupError") and cause in error, error


@pytest.mark.parametrize("engine", [None, "zero3", "fsdp"])
@pytest.mark.parametrize("with_bitsandbytes", [False, True])
def test_modelopt_is_refused(engine, with_bitsandbytes):
    options = {"quantization_config": tf.BitsAndBytesConfig(load_in_4bit=True)} if with_bitsandbytes else {}
    assert_refused(undeclared("modelopt"), engine, "weight_scale would be ignored", **options)


def test_a_scale_in_a_child_of_the_layer_is_found():
    def nest(tensors):
        for key in [key for key in tensors if key.endswith("_scale")]:
            tensors[key.removesuffix("_scale") + "_quantizer._scale"] = tensors.pop(key)

    assert_refused(edited(undeclared("modelopt"), nest), None, "weight_quantizer._scale would be ignored")


def test_a_method_that_transformers_skips_is_refused():
    require("transformers>=5")
    assert_refused(edited(undeclared("modelopt"), quant_method="modelopt"), "zero3", "weight_scale would be ignored")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("awq", "_proj.weight would be left at random values"),
        ("nvfp4", "_proj.weight would be left at random values"),
        ("int8", "weight_scale would be ignored"),
        ("fp8-128", "weight_scale_inv would be ignored"),
    ],
)
def test_tensors_that_the_config_does_not_declare_are_refused(name, cause):
    assert_refused(undeclared(name), None, cause)


@pytest.mark.parametrize("layout", ["bin", "sharded"])
def test_any_kind_of_file_is_checked(layout):
    require("torch>=2.6")
    assert_refused(formats.in_files(undeclared("modelopt"), layout), None, "weight_scale would be ignored")


def without_its_quantization_config(path):
    file = Path(path := edited(path), "config.json")
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "quantization_config"}))
    return path


def test_packed_bitsandbytes_weights_are_not_quantized_again():
    path, config = without_its_quantization_config(prequantized()), tf.BitsAndBytesConfig(load_in_4bit=True)
    assert_refused(path, None, "weight.absmax would be ignored", quantization_config=config)


def test_experts_that_would_stay_random_are_refused():
    path = without_its_quantization_config(published("mxfp4", "small_gpt_oss"))
    assert_refused(path, None, "_proj would be left at random values")


def test_integers_without_scales_are_not_cast():
    path = edited(checkpoint(), lambda tensors: tensors.update({f"{UP}.weight": torch.ones(160, 64).char()}))
    assert_refused(path, None, f"{UP}.weight is quantized (torch.int8), but it would be cast")


def _renamed(tensors):
    tensors[f"{UP}.weight_scale"] = tensors.pop(f"{UP}.weight_scale_inv")


@pytest.mark.parametrize(
    ("name", "kind", "edit", "cause"),
    [
        ("fp8-tensor", "biased", _renamed, f"{UP}.weight_scale would be ignored"),
        ("fp8-tensor", "biased", lambda tensors: tensors.pop(f"{UP}.weight_scale_inv"), UP),
        ("int4-zeros", "biased", lambda tensors: tensors.pop(f"{UP}.weight_zero_point"), f"{UP}.weight_zero_point"),
        ("nvfp4", "small_qwen3_moe", None, "weight_global_scale would be ignored"),
    ],
)
def test_transformers_own_quantizer_may_not_drop_a_tensor(name, kind, edit, cause):
    if not name.startswith("fp8"):
        pytest.importorskip("compressed_tensors")
    assert_refused(edited(published(name, kind), edit), None, cause)


def _weights_setting(name, **changes):
    group = packers.VARIANTS[name][0]["config_groups"]["group_0"]
    return {"config_groups": {"group_0": {**group, "weights": group["weights"] | changes}}}


@pytest.mark.parametrize("engine", [None, "zero3"])
@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("fp8-128", {"weight_scale_semantics": "inverse"}, "weight_scale_semantics='inverse'"),
        ("fp8-128", {"scale_fmt": "log2"}, "scale_fmt='log2'"),
        ("gptq", {"rotation": "hadamard"}, "rotation='hadamard'"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"adapter": "eora"}}}, "adapter='eora'"),
        ("awq", {"data_type": "nf4"}, "data_type='nf4'"),
        ("int4", _weights_setting("int4", codebook="e8"), "codebook='e8'"),
    ],
)
def test_an_unknown_setting_is_refused_by_name(engine, name, settings, cause):
    assert_refused(edited(published(name), **settings), engine, cause)


def bits_after_loading(path, engine):
    return jobs.bits_of(load(path, engine))


def test_settings_of_calibration_and_unset_ones_are_accepted():
    require_engine("zero3")
    path = edited(published("gptq"), damp_percent=0.01, meta={"quantizer": ["any"]}, iters=200, rotation=None)
    assert ranks().run(bits_after_loading, path, "zero3")[0] == formats.stored_bits(path)


def _harmless(tensors):
    """Plain FP8, a scale for activations, and a quantized layer that the model does not have."""
    tensors[f"{UP}.weight"], tensors[f"{UP}.input_scale"] = tensors[f"{UP}.weight"].to(packers.E4M3), torch.ones(())
    tensors["mtp.proj.weight"], tensors["mtp.proj.weight_scale"] = torch.ones(4, 4).to(packers.E4M3), torch.ones(())


def test_what_needs_no_decoding_loads_as_unpatched():
    path = edited(checkpoint(), _harmless)
    assert ranks().run(bits_after_loading, path, None) == ranks("stock").run(bits_after_loading, path, None)


def load_disabled(path):
    with quantshard.disabled():
        return bits_after_loading(path, None)


def test_disabled_gives_the_stock_load():
    path = undeclared("modelopt")
    assert ranks().run(load_disabled, path) == ranks("stock").run(bits_after_loading, path, None)
