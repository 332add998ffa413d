"""Each distinct pair of architecture and quantization among the published models, with its settings and key names."""

import functools
from typing import NamedTuple

import torch

from tests.support import packers
from tests.support.packers import VARIANTS


class Release(NamedTuple):
    architecture: str
    layers: dict
    """The packer of each quantized layer, by a regex for its path in the checkpoint. The first that matches counts."""
    key: str
    """One quantized tensor's key, as it is published."""
    settings: dict | None = None
    """config.json's quantization config."""
    modelopt_file: dict | None = None


def _deepseek_v4_fp8(*shape):
    tensors, matrix = VARIANTS["fp8-e8m0"][1](*shape)
    return {"weight": tensors["weight"], "scale": tensors["weight_scale_inv"]}, matrix


_FP8, _INT4, _NVFP4, _FP8_TENSOR = (
    VARIANTS[name][1] for name in ("fp8-128", "int4", "nvfp4-modelopt", "fp8-modelopt")
)
_V4_FP4 = functools.partial(packers.mx, bits=4, keys=("weight", "scale"), dtypes=(torch.int8, packers.E8M0))

_EXPERTS = r"\.experts\.\d"
_ALL = r"layers\.\d.*(_proj|_mqa|wq_b|wk|\.w\d)$"
_MLP = r"layers\.\d\.mlp\..*_proj$"
_QWEN3_5_ATTENTION = r"language_model.*(self_attn\.._proj|in_proj_qkv|in_proj_z|out_proj)$"
_QWEN3_5_MLP = r"language_model.*mlp\..*_proj$"
_V4_LINEAR = r"(attn\.w\w+|indexer\.wq_b|shared_experts\.w\d)$"
_NEMOTRON = r"mixer\..*_proj$"


def _fp8(**changes):
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [128, 128],
    } | changes


def _compressed(name, *ignore):
    return VARIANTS[name][0] | {"ignore": list(ignore)}


def _file(algorithm, *excluded, **more):
    details = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": list(excluded), **more}
    return {"producer": {"name": "modelopt", "version": "0.44.0"}, "quantization": details}


def _flat(file, **more):
    """What ModelOpt writes into config.json beside that file."""
    details = dict(file["quantization"])
    weights = {"dynamic": False, "type": "float", "num_bits": 8 if details["quant_algo"] == "FP8" else 4}
    details |= {"ignore": details.pop("exclude_modules"), "kv_cache_scheme": details.pop("kv_cache_quant_algo")}
    return {**details, "config_groups": {"group_0": {"weights": weights}}, "producer": file["producer"], **more}


def _in_both(file):
    return {"settings": _flat(file, quant_method="modelopt"), "modelopt_file": file}


def _nvfp4(*excluded):
    return _file("NVFP4", "lm_head", *excluded, group_size=16)


def _mixed(fp8, nvfp4, *excluded):
    layers = {name: {"quant_algo": "FP8"} for name in fp8}
    layers |= {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in nvfp4}
    return _file("MIXED_PRECISION", *excluded, quantized_layers=layers)


def _paths(prefix, names):
    return [f"{prefix}.{name}" for name in names.split()]


_VL = "model.language_model.layers"
_QWEN3_5_FP8 = _fp8(
    weight_per_tensor=False,
    act_per_tensor=False,
    modules_to_not_convert=[
        *("lm_head", "mtp.fc", "model.visual.merger.linear_fc1", "model.visual.merger.linear_fc2"),
        *_paths("model.visual.blocks.0", "attn.proj attn.qkv mlp.linear_fc1 mlp.linear_fc2"),
        *_paths(
            _VL, "0.linear_attn.in_proj_a 0.linear_attn.in_proj_b 0.mlp.shared_expert_gate 1.mlp.shared_expert_gate"
        ),
        *_paths(_VL, "0.mlp.gate 1.mlp.gate"),
    ],
)
_GPTQ = {"quant_method": "gptq", "bits": 4, "sym": True, "true_sequential": True, "damp_percent": 0.01}
_QWEN3_5_GPTQ = _GPTQ | {
    **{"group_size": 128, "desc_act": False, "modules_to_not_convert": []},
    "dynamic": {"lm_head": {}, **{f"-:.*{name}.*": {} for name in ("attn", "shared_expert", "mtp", "visual")}},
}
_QWEN3_5_IN_FP8 = [
    *_paths(f"{_VL}.0.linear_attn", "in_proj_qkv in_proj_z out_proj"),
    *_paths(f"{_VL}.1.self_attn", "q_proj k_proj v_proj o_proj"),
]
_QWEN3_5_MIXED = {_QWEN3_5_ATTENTION: _FP8_TENSOR, f"{_QWEN3_5_MLP}|lm_head": _NVFP4}
_KIMI_IGNORED = "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"
_LATENT_PROJECTIONS = [
    name
    for layer in "01"
    for name in _paths(f"model.layers.{layer}.self_attn", "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj")
]
_V4_FILE = _file(
    "MIXED_PRECISION",
    *("*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"),
    quantized_layers={f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for layer in range(3)},
)
_EXPERT = "model.layers.1.mlp.experts.3.up_proj"

RELEASES = {
    "Qwen3-FP8": Release("qwen3", {_ALL: _FP8}, "model.layers.0.mlp.up_proj.weight_scale_inv", _fp8()),
    "Qwen3-FP8-Static-PerTensor": Release(
        "qwen3",
        {_ALL: _FP8_TENSOR},
        "model.layers.0.self_attn.k_proj.k_scale",
        _flat(_file("FP8", "lm_head")),
        _file("FP8", "lm_head"),
    ),
    "Qwen3-MoE-FP8": Release(
        "qwen3_moe",
        {_ALL: _FP8},
        f"{_EXPERT}.weight_scale_inv",
        _fp8(modules_to_not_convert=["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]),
    ),
    "Qwen3-MoE-NVFP4": Release(
        "qwen3_moe", {_ALL: _NVFP4}, f"{_EXPERT}.weight_scale_2", None, _nvfp4("model.layers.1.mlp.gate")
    ),
    "Qwen3.5-FP8": Release(
        "qwen3_5",
        {f"{_QWEN3_5_ATTENTION}|{_QWEN3_5_MLP}": _FP8},
        f"{_VL}.0.linear_attn.in_proj_z.weight_scale_inv",
        _QWEN3_5_FP8,
    ),
    "Qwen3.5-GPTQ": Release(
        "qwen3_5", {_QWEN3_5_MLP: VARIANTS["gptq-128"][1]}, f"{_VL}.0.mlp.up_proj.qweight", _QWEN3_5_GPTQ
    ),
    "Qwen3.5-MoE-FP8": Release(
        "qwen3_5_moe",
        {f"{_QWEN3_5_ATTENTION}|{_QWEN3_5_MLP}": _FP8},
        f"{_VL}.0.mlp.experts.3.up_proj.weight_scale_inv",
        _QWEN3_5_FP8,
    ),
    "Qwen3.5-MoE-GPTQ": Release(
        "qwen3_5_moe", {_EXPERTS: VARIANTS["gptq-128"][1]}, f"{_VL}.0.mlp.experts.3.up_proj.qweight", _QWEN3_5_GPTQ
    ),
    "Qwen3.5-MoE-NVFP4": Release(
        "qwen3_5_moe",
        {_EXPERTS: _NVFP4},
        f"{_VL}.0.mlp.experts.3.up_proj.weight_scale_2",
        **_in_both(
            _nvfp4(
                "model.visual*",
                "mtp*",
                *_paths(_VL, "0.linear_attn* 1.self_attn* 0.mlp.shared_expert* 1.mlp.shared_expert*"),
            )
        ),
    ),
    "Qwen3.6-NVFP4": Release(
        "qwen3_5",
        _QWEN3_5_MIXED,
        "lm_head.weight_scale_2",
        **_in_both(
            _mixed(
                _QWEN3_5_IN_FP8,
                ["lm_head", *(f"{_VL}.{layer}.mlp.{name}_proj" for layer in "01" for name in ("gate", "up", "down"))],
                "mtp*",
            )
        ),
    ),
    "Qwen3.6-MoE-NVFP4": Release(
        "qwen3_5_moe",
        _QWEN3_5_MIXED,
        f"{_VL}.0.mlp.shared_expert.up_proj.weight_scale_2",
        **_in_both(
            _mixed(
                _QWEN3_5_IN_FP8,
                [
                    *("lm_head", f"{_VL}.0.mlp.experts", f"{_VL}.1.mlp.experts"),
                    *(
                        f"{_VL}.{layer}.mlp.shared_expert.{name}_proj"
                        for layer in "01"
                        for name in ("gate", "up", "down")
                    ),
                ],
                "mtp*",
            )
        ),
    ),
    "Llama-GPTQ": Release(
        "llama",
        {_ALL: functools.partial(packers.gptq, group=-1, symmetric=True)},
        "model.layers.0.mlp.up_proj.g_idx",
        _GPTQ | {"group_size": -1, "desc_act": True, "model_file_base_name": "model"},
    ),
    "Llama-3.1-ModelOpt-FP8": Release(
        "llama", {_ALL: _FP8_TENSOR}, "model.layers.0.mlp.up_proj.input_scale", None, _file("FP8", "lm_head")
    ),
    "Llama-3.1-405B-FP8": Release(
        "llama",
        {r"layers\.1\.mlp": VARIANTS["fp8-fbgemm"][1]},
        "model.layers.1.mlp.up_proj.weight_scale",
        VARIANTS["fp8-fbgemm"][0]
        | {
            "modules_to_not_convert": [
                *_paths("model.layers.0.mlp", "gate_proj up_proj down_proj"),
                *(f"model.layers.{layer}.self_attn.{name}_proj" for layer in "01" for name in "qkvo"),
            ]
        },
    ),
    "Llama-4-FP8": Release(
        "llama4",
        {r"feed_forward\..*_proj$": VARIANTS["float8"][1]},
        "language_model.model.layers.0.feed_forward.experts.3.up_proj.weight_scale",
        _compressed(
            "float8", "re:.*self_attn", "re:.*router", "re:vision_model", "re:multi_modal", "language_model.lm_head"
        ),
    ),
    "DeepSeek-V3": Release("deepseek_v3", {_ALL: _FP8}, f"{_EXPERT}.weight_scale_inv", _fp8()),
    "DeepSeek-V3.1": Release("deepseek_v3", {_ALL: _FP8}, f"{_EXPERT}.weight_scale_inv", _fp8(scale_fmt="ue8m0")),
    "DeepSeek-V3.1-NVFP4": Release(
        "deepseek_v3",
        {f"{_MLP}|o_proj": _NVFP4},
        f"{_EXPERT}.weight_scale_2",
        None,
        _nvfp4(*_LATENT_PROJECTIONS, "model.layers.2*"),
    ),
    "DeepSeek-V3.2": Release(
        "deepseek_v32",
        {f"(?!.*weights_proj){_ALL}": _FP8},
        "model.layers.0.self_attn.indexer.wk.weight_scale_inv",
        _fp8(scale_fmt="ue8m0"),
    ),
    "DeepSeek-V3.2-NVFP4": Release(
        "deepseek_v32",
        {f"{_MLP}|o_proj": _NVFP4},
        "model.layers.0.self_attn.o_proj.weight_scale_2",
        None,
        _nvfp4(*_LATENT_PROJECTIONS, *_paths("model.layers", "0.self_attn.indexer* 1.self_attn.indexer*")),
    ),
    "DeepSeek-V4": Release(
        "deepseek_v4",
        {_EXPERTS: _V4_FP4, _V4_LINEAR: _deepseek_v4_fp8},
        "layers.2.attn.wo_a.scale",
        _fp8(scale_fmt="ue8m0"),
    ),
    "DeepSeek-V4-FP8": Release(
        "deepseek_ref",
        {f"{_EXPERTS}|{_V4_LINEAR}": _deepseek_v4_fp8},
        "layers.0.ffn.experts.3.w1.scale",
        _fp8(scale_fmt="ue8m0"),
    ),
    "DeepSeek-V4-NVFP4": Release(
        "deepseek_v4",
        {_EXPERTS: _NVFP4, _V4_LINEAR: _deepseek_v4_fp8},
        "layers.0.ffn.experts.3.w1.weight_scale_2",
        _flat(_V4_FILE, **_fp8(scale_fmt="ue8m0", moe_quant_algo="NVFP4", group_size=16)),
        _V4_FILE,
    ),
    "Kimi-K2": Release("kimi_k2", {_ALL: _FP8}, f"{_EXPERT}.weight_scale_inv", _fp8()),
    "Kimi-K2-Thinking": Release(
        "kimi_k2", {_EXPERTS: _INT4}, f"{_EXPERT}.weight_packed", _compressed("int4", "lm_head", *_KIMI_IGNORED)
    ),
    "Kimi-K2.5": Release(
        "kimi_k25",
        {_EXPERTS: _INT4},
        f"language_model.{_EXPERT}.weight_packed",
        _compressed("int4", "re:.*lm_head.*", "re:vision_tower.*", "re:mm_projector.*", *_KIMI_IGNORED),
    ),
    "Kimi-K2.5-NVFP4": Release(
        "kimi_k25",
        {_MLP: _NVFP4},
        f"language_model.{_EXPERT}.weight_scale_2",
        **_in_both(
            _file(
                "NVFP4",
                *("language_model.lm_head", "mm_projector*", "vision_tower*"),
                *_paths("language_model.model.layers", "0.self_attn* 1.self_attn*"),
            )
        ),
    ),
    "GLM-5-FP8": Release(
        "glm_moe_dsa",
        {f"(?!.*weights_proj){_ALL}": _FP8},
        f"{_EXPERT}.weight_scale_inv",
        _fp8(modules_to_not_convert=["lm_head", "model.layers.1.mlp.gate", "model.layers.0.self_attn.indexers_proj"]),
    ),
    "GLM-5-NVFP4": Release(
        "glm_moe_dsa",
        {_EXPERTS: _NVFP4},
        f"{_EXPERT}.weight_scale_2",
        **_in_both(_nvfp4(*_paths("model.layers", "0* 1.self_attn* 1.mlp.shared_experts*"))),
    ),
    "MiniMax-M2": Release(
        "minimax_m2",
        {_ALL: _FP8},
        "model.layers.0.block_sparse_moe.experts.3.w1.weight_scale_inv",
        _fp8(fmt="float8_e4m3fn", modules_to_not_convert=["gate", "e_score_correction_bias", "lm_head"]),
    ),
    "MiniMax-M2-NVFP4": Release(
        "minimax_m2",
        {_EXPERTS: _NVFP4},
        "model.layers.0.block_sparse_moe.experts.3.w1.weight_scale_2",
        **_in_both(_nvfp4(*_paths("model.layers", "0.block_sparse_moe.gate 0.self_attn* 1.self_attn*"))),
    ),
    "MiniMax-M3-MXFP8": Release(
        "minimax_m3",
        {f"language_model.*{_ALL}": VARIANTS["mxfp8"][1]},
        "language_model.model.layers.1.block_sparse_moe.shared_experts.gate_proj.weight_scale_inv",
        VARIANTS["mxfp8"][0]
        | {"ignored_layers": ["lm_head", "vision_tower", "multi_modal_projector", "patch_merge_mlp"]},
    ),
    "MiMo-V2-Flash": Release(
        "mimo_v2_flash", {_ALL: _FP8}, "model.layers.0.self_attn.v_proj.weight_scale_inv", _fp8()
    ),
    "Step-3.7-Flash-FP8": Release(
        "step3p7",
        {r"\.moe\..*_proj$": _FP8},
        "model.layers.1.moe.up_proj.weight_scale_inv",
        _fp8(modules_to_not_convert=["vision_model", "vit_large_projector", "self_attn", "share_expert", "layers.0"]),
    ),
    "Gemma-4-NVFP4": Release(
        "gemma4",
        {_QWEN3_5_MLP: _NVFP4},
        f"{_VL}.0.mlp.up_proj.weight_scale_2",
        **_in_both(_nvfp4("model.embed_vision*", "model.vision_tower*", *_paths(_VL, "0.self_attn* 1.self_attn*"))),
    ),
    "Gemma-4-MoE-NVFP4": Release(
        "gemma4_moe",
        {_EXPERTS: _NVFP4},
        f"{_VL}.0.experts.3.up_proj.weight_scale_2",
        **_in_both(
            _nvfp4(
                *("model.embed_vision*", "model.vision_tower*"),
                *(f"{_VL}.{layer}.{name}*" for layer in "01" for name in ("mlp", "router", "self_attn")),
            )
        ),
    ),
    "Nemotron-3-FP8": Release(
        "nemotron_h",
        {_NEMOTRON: _FP8_TENSOR},
        "backbone.layers.0.mixer.in_proj.weight_scale",
        None,
        {"quantization": {"quant_algo": "FP8"}},
    ),
    "Nemotron-3-NVFP4": Release(
        "nemotron_h",
        {rf"layers\.[02]\.{_NEMOTRON}": _NVFP4},
        "backbone.layers.2.mixer.experts.3.up_proj.weight_scale_2",
        None,
        _nvfp4("backbone.layers.0.mixer.conv1d", *_paths("backbone.layers.1.mixer", "q_proj k_proj v_proj o_proj")),
    ),
    "Nemotron-3.5-NVFP4": Release(
        "nemotron_h",
        {r"\.(in|out)_proj": _FP8_TENSOR, "experts|lm_head": _NVFP4},
        "backbone.layers.2.mixer.shared_experts.up_proj.weight_scale_2",
        None,
        _mixed(
            _paths("backbone.layers.0.mixer", "in_proj out_proj"),
            [
                "lm_head",
                *(
                    f"backbone.layers.2.mixer.{expert}.{name}_proj"
                    for expert in ("shared_experts", *_paths("experts", "0 1 2 3"))
                    for name in ("up", "down")
                ),
            ],
            *("backbone.embeddings", "backbone.layers.2.mixer.gate", "mtp*"),
        ),
    ),
    "gpt-oss": Release(
        "gpt_oss", {"experts": packers.mxfp4}, "model.layers.0.mlp.experts.down_proj_blocks", VARIANTS["mxfp4"][0]
    ),
}
