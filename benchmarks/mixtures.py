"""Published models, most with experts: their configs, and their checkpoints' keys, dtypes and shapes."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers as tf

from benchmarks import setups
from quantshard.formats import completed, format_for
from quantshard.formats.base import Format, Settings, Site

_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "num_experts_per_tok": 8,
}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_DEEPSEEK_V4 = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "num_experts_per_tok": 6,
    "expert_dtype": "fp4",
    "quantization_config": _FP8 | {"scale_fmt": "ue8m0"},
}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
CONFIGS: dict[str, dict[str, Any]] = {
    **setups.CONFIGS,
    "qwen3-30b": {
        **_QWEN,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
    },
    "qwen3-235b": {
        **_QWEN,
        "hidden_size": 4096,
        "moe_intermediate_size": 1536,
        "num_hidden_layers": 94,
        "num_attention_heads": 64,
    },
    "gpt-oss-120b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    },
    "deepseek-v3": {
        **_DEEPSEEK,
        "model_type": "deepseek_v3",
        "vocab_size": 129280,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "n_routed_experts": 256,
        "first_k_dense_replace": 3,
        "quantization_config": _FP8,
    },
    "deepseek-v4-flash": {
        **_DEEPSEEK_V4,
        "hidden_size": 4096,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_hidden_layers": 43,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4],
        "num_attention_heads": 64,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "index_topk": 512,
    },
    "deepseek-v4-pro": {
        **_DEEPSEEK_V4,
        "hidden_size": 7168,
        "moe_intermediate_size": 3072,
        "n_routed_experts": 384,
        "num_hidden_layers": 61,
        "compress_ratios": [128, 128, *[4, 128] * 29, 4],
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "o_groups": 16,
        "index_topk": 1024,
    },
    "kimi-k2": {
        **_DEEPSEEK,
        "model_type": "kimi_k2",
        "vocab_size": 163840,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "n_routed_experts": 384,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
            "ignore": [
                "lm_head",
                "re:.*self_attn.*",
                "re:.*shared_experts.*",
                r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
            ],
        },
    },
}

_V4_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

Entries = Iterator[tuple[str, torch.Tensor]]
"""Tensors on the meta device, but for those whose values a load checks."""


def entries(name: str) -> Entries:
    config = CONFIGS[name]
    settings = completed(config.get("quantization_config", {}), config)
    architecture, is_v4 = getattr(tf, config["architectures"][0]), config["model_type"] == "deepseek_v4"
    with torch.device("meta"):
        model = architecture(architecture.config_class.from_dict(dict(config))).bfloat16()
    for key, tensor in model.state_dict().items():
        path, _, own = key.rpartition(".")
        if key in model.all_tied_weights_keys:
            continue
        if tensor.ndim == 3 and name.startswith("gpt-oss"):
            site = Site([key], tensor.shape[2], tensor.shape[1], config["quantization_config"], len(tensor))
            yield from ((f"{key}_{suffix}", part) for suffix, part in _parts(site))
        elif tensor.ndim == 3:
            projections = ["gate_proj", "up_proj"] if own == "gate_up_proj" else [own]
            for projection in [_V4_NAMES[each] for each in projections] if is_v4 else projections:
                parts = list(_layer(f"{path}.0.{projection}", tensor[0].chunk(len(projections))[0], settings))
                yield from ((f"{path}.{e}.{projection}.{s}", part) for e in range(len(tensor)) for s, part in parts)
        elif is_v4 and path.endswith(tuple(model._keep_in_fp32_modules)):
            yield key, tensor
        elif own == "weight" and "_proj" in path and not name.startswith("gpt-oss"):
            yield from ((f"{path}.{suffix}", part) for suffix, part in _layer(path, tensor, settings))
        else:
            yield key, tensor


def _format(settings: Settings) -> Format:
    weights = format_for(settings)
    assert weights
    return weights


def _layer(path: str, weight: torch.Tensor, settings: Settings | None) -> Entries:
    site = Site([path], weight.shape[0], weight.shape[1], settings or {})
    if not settings or _format(settings).is_excluded(site):
        yield "weight", weight
    elif settings["quant_method"] == "compressed-tensors":
        yield from ((suffix, part.bfloat16() if "scale" in suffix else part) for suffix, part in _parts(site))
        yield "weight_shape", torch.tensor(weight.shape, dtype=torch.int32)
    else:
        yield from _parts(site)


def _parts(site: Site) -> Entries:
    for part in _format(site.settings).layout(site, None).parts:
        yield part.suffix, torch.empty(part.shape, dtype=part.dtype, device="meta")


def route_evenly(model: torch.nn.Module) -> None:
    """A sparse checkpoint's routers would send every token to the same few experts."""

    def spread(experts: Any, args: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        hidden, chosen, weights = args
        return (
            hidden,
            torch.arange(chosen.numel(), device=chosen.device).view_as(chosen) % experts.num_experts,
            weights,
        )

    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            module.register_forward_pre_hook(spread)
