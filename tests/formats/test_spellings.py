"""A config may be spelled in any way that its format's maker accepts, and gives the same weights."""

import copy

import pytest
import torch

from quantshard.formats import Site, completed, compressed_tensors_config, format_for
from tests.formats.test_decoding import SHAPE, assert_same_bits, layer
from tests.support.packers import VARIANTS


def changed(name, without=(), **settings):
    return {key: value for key, value in VARIANTS[name][0].items() if key not in without} | settings


def with_weights(name, **changes):
    config = copy.deepcopy(VARIANTS[name][0])
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


def modelopt_file(**details):
    return {"producer": {"name": "modelopt"}, "quantization": details}


SPELLINGS = [
    ("fp8-128", changed("fp8-128", fmt="float8_e4m3fn")),
    ("fp8-128", {"quant_method": "FP8"}),
    ("fp8-e8m0-bytes", changed("fp8-e8m0-bytes", without=["scale_fmt"])),
    ("mxfp8", {"quant_method": "mxfp8"}),
    ("float8-block", with_weights("float8-block", block_structure="128x128", strategy="BLOCK", type="FLOAT")),
    ("float8-block", changed("float8-block", config_groups={"fp8_block": ["Linear"]})),
    ("int4-ordered", with_weights("int4-ordered", actorder="GROUP", strategy=None)),
    ("int4", changed("int4", quant_method="compressed_tensors")),
    ("mxfp4-compressed", with_weights("mxfp4-compressed", scale_dtype=None)),
    ("gptq-v2", {"method": "gptq", "w_bit": 4, "q_group_size": 32, "version": "gptq_v2", "zero_point": True}),
    ("gptq-128", {"quant_method": "gptq"}),
    ("gptq-8bit", changed("gptq", desc_act=False, dynamic={"+:.*up_proj": {"bits": 8, "group_size": -1}})),
    ("awq", {"quant_method": "awq", "w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ("gptq-auto-round", changed("gptq-auto-round", without=["packing_format"])),
    ("gptq-auto-round-v2", changed("gptq-auto-round", packing_format="auto_round:gptqmodel")),
    ("awq-auto-round", changed("awq-auto-round", ["packing_format"], backend="auto_round:awq:gemm")),
    ("gptq-8bit", changed("gptq-auto-round", extra_config={".*up_proj.*": {"bits": 8, "group_size": -1}})),
    ("fp8-modelopt", changed("fp8-modelopt", without=["quant_method"])),
    ("fp8-modelopt", modelopt_file(quant_algo="w8a16_fp8", exclude_modules=["up", "layers.1*", "mlp.up"])),
    ("nvfp4-modelopt", {"quant_method": "modelopt_fp4", "quantization": {"quant_algo": "NVFP4", "group_size": "16"}}),
    (
        "nvfp4-modelopt",
        modelopt_file(quant_algo="MIXED_PRECISION", quantized_layers={"layers.0.mlp": {"quant_algo": "W4A16_NVFP4"}}),
    ),
    (
        "fp8-modelopt",
        modelopt_file(
            quant_algo="MIXED_PRECISION",
            quantized_layers={"language_model.model.layers.0.mlp.up_proj": {"quant_algo": "FP8"}},
        ),
    ),
]


@pytest.mark.parametrize(("name", "spelling"), SPELLINGS)
def test_a_spelling_decodes_to_the_same_bits(name, spelling):
    (_, _, tensors, matrix), settings = layer(name), completed(spelling, {})
    (quant_format := format_for(settings)).check(settings)
    packing = quant_format.layout(Site(["model.layers.0.mlp.up_proj"], *SHAPE, settings), tensors)
    assert_same_bits(packing.dequantize(packing.join(tensors), torch.float32), matrix.float())
    assert quant_format.stored_shape(tensors, settings) == SHAPE


def test_each_preset_of_compressed_tensors_has_the_librarys_own_weights():
    presets = pytest.importorskip("compressed_tensors.quantization.quant_scheme").PRESET_SCHEMES
    assert len(presets) > 30
    for name, preset in presets.items():
        ours, theirs = compressed_tensors_config.schemes({"config_groups": {name: ["Linear"]}}), preset.get("weights")
        assert len(ours) == (theirs is not None), name
        fields = ["num_bits", "type", "symmetric", "strategy", "group_size", "block_structure"]
        for field in [] if theirs is None else fields[:2] if theirs.type == "codebook" else fields:
            assert ours[0].get(field) == getattr(theirs, field), (name, field)


@pytest.mark.parametrize(
    ("pattern", "excluded", "kept"),
    [
        ("lm_head", "language_model.lm_head", "model.lm_head_2"),
        ("model.layers.1.mlp.gate", "model.layers.1.mlp.gate", "model.layers.1.mlp.gate_proj"),
        ("model.layers.1.*", "model.layers.1.mlp.up_proj", "model.layers.10.mlp.up_proj"),
        ("model.layers.1*", "model.layers.10.mlp.up_proj", "mtp.model.layers.1.mlp.up_proj"),
        ("*.attn.*", "layers.0.attn.wq_a", "layers.0.self_attn.q_proj"),
    ],
)
def test_modelopts_exclusions_are_wildcards(pattern, excluded, kept):
    settings = changed("fp8-modelopt", ignore=[pattern])
    assert [format_for(settings).is_excluded(Site([name], 8, 8, settings)) for name in (excluded, kept)] == [
        True,
        False,
    ]
