"""Checkpoints that the formats' own packages wrote load as their makers read them, plan, save and merge."""

import pytest
import torch
import transformers as tf

from tests.mapping.test_plan_agrees import planned_bytes, without_weights
from tests.support import formats, jobs, merging, oracles, zero3
from tests.support.families.writing import released
from tests.support.ranks import ranks, require_engine, scratch

pytestmark = pytest.mark.slow

DENSE, MIXTURE = "Qwen3-FP8", "Qwen3-MoE-FP8"
MODELOPT = {
    "fp8": (DENSE, {"*": "FP8_DEFAULT_CFG"}),
    "fp8-channel": (DENSE, {"*": "FP8_PER_CHANNEL_PER_TOKEN_CFG"}),
    "fp8-block": (DENSE, {"*": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"}),
    "mxfp8": (DENSE, {"*": "MXFP8_DEFAULT_CFG"}),
    "mxfp4": (DENSE, {"*": "MXFP4_DEFAULT_CFG"}),
    "nvfp4": (MIXTURE, {"*": "NVFP4_DEFAULT_CFG"}),
    "nvfp4-and-fp8": (MIXTURE, {"*": "NVFP4_DEFAULT_CFG", "*self_attn": "FP8_DEFAULT_CFG"}),
}
_OWN_WIDTHS = {"model.layers.0.mlp.up_proj": {"bits": 8, "group_size": 32}, "model.layers.1.mlp.up_proj": {"bits": 16}}
AUTO_ROUND = {
    "symmetric": (DENSE, "auto_round", {"layer_config": _OWN_WIDTHS}),
    "asymmetric": (DENSE, "auto_round:gptqmodel", {"sym": False}),
    "packed-as-awq": (DENSE, "auto_round:auto_awq", {"sym": False}),
    "saved-as-gptq": (DENSE, "auto_gptq", {"layer_config": _OWN_WIDTHS}),
    "saved-as-awq": (DENSE, "auto_awq", {}),
    "experts": (MIXTURE, "auto_round", {}),
}


def load_and_save(path, folder):
    with zero3.configured():
        model = tf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
        model.save_pretrained(folder)


def decoded(path, source):
    """The checkpoint's matrices by key, from a merge with a LoRA of zeros. It must plan, load and save too."""
    require_engine("zero3")
    ranks().run(load_and_save, path, saved := scratch(), patches={"strict": True})
    stored, written = merging.tensors_in(path), formats.bits_in(saved)
    assert written.keys() == stored.keys()
    for key, tensor in stored.items():  # On a CPU, AutoRound writes the unquantized tensors in float32.
        is_cast = key.endswith(".weight") and tensor.dtype == torch.float32
        assert written[key] == jobs.digest(tensor.bfloat16() if is_cast else tensor), key
    # A config cannot say that AutoRound leaves out GPTQ's `g_idx`, which is 3% of matrices this small.
    assert planned_bytes(path) == pytest.approx(planned_bytes(without_weights(path)), rel=0.04)
    adapter = merging.trained(source, merging.lora(lora_alpha=0))
    return merging.tensors_in(merging.merged(path, adapter, "--dtype", "float32"))


@pytest.fixture(scope="module")
def by_modelopt(tmp_path_factory):
    exports = {name: (f"{released(source)}/twin", scratch(), presets) for name, (source, presets) in MODELOPT.items()}
    oracles.from_makers("export_with_modelopt", list(exports.values()), tmp_path_factory.mktemp("modelopt"))
    return exports


@pytest.mark.parametrize("name", MODELOPT)
def test_modelopts_export_gives_back_its_source_but_for_the_rounding(by_modelopt, name):
    source, path, _ = by_modelopt[name]
    ours, originals = decoded(path, source), merging.tensors_in(source)
    assert ours.keys() == originals.keys()
    errors = [(ours[key] - each).norm() / each.norm() for key, each in originals.items() if "_proj" in key]
    assert 0 < min(errors) <= max(errors) < (0.14 if "fp4" in name else 0.035)


@pytest.fixture(scope="module")
def by_auto_round(tmp_path_factory):
    exports = [(f"{released(source)}/twin", scratch(), *how) for source, *how in AUTO_ROUND.values()]
    results = oracles.from_makers("export_with_auto_round", exports, tmp_path_factory.mktemp("auto-round"))
    return {name: (job[0], *result) for name, job, result in zip(AUTO_ROUND, exports, results, strict=True)}


@pytest.mark.parametrize("name", AUTO_ROUND)
def test_auto_rounds_export_has_the_weights_that_its_own_layers_apply(by_auto_round, name):
    source, path, applied = by_auto_round[name]
    ours = decoded(path, source)
    assert len(applied) == sum(key.endswith("qweight") for key in formats.bits_in(path)) >= 13
    for layer, matrix in applied.items():  # Some of its layers compute in 16 bits.
        torch.testing.assert_close(ours[f"{layer}.weight"], matrix.float(), rtol=0.01, atol=0)
