"""The published formats that are measured, and random layers in them."""

from typing import Any

import torch

from quantshard.checkpoint.stored_tensor import Stored
from quantshard.formats import format_for
from quantshard.formats.base import Site


def _compressed(layout: str, **weights: object) -> dict[str, Any]:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


_MX = {4: "mxfp4-pack-quantized", 6: "mxfp6-pack-quantized", 8: "mxfp8-quantized"}
CONFIGS: dict[str, dict[str, Any]] = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False},
    "gptq-act-order": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True},
    "gptq-8bit": {"quant_method": "gptq", "bits": 8, "group_size": 128, "desc_act": False},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "int4": _compressed("pack-quantized", num_bits=4, group_size=128),
    "int4-act-order": _compressed("pack-quantized", num_bits=4, group_size=128, actorder="group"),
    "int8": _compressed("int-quantized", num_bits=8, strategy="channel"),
    "float8": _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "nvfp4": _compressed("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16),
    "eetq": {"quant_method": "eetq"},
    **{f"mxfp{bits}": _compressed(layout, num_bits=bits, type="float", group_size=32) for bits, layout in _MX.items()},
    "fp8-fbgemm": {"quant_method": "fbgemm_fp8"},
    "fp8-modelopt": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "nvfp4-modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}


def packing(name: str, outputs: int, inputs: int, stored: Stored | None = None) -> Any:
    weights = format_for(CONFIGS[name])
    assert weights
    return weights.layout(Site(["layer"], outputs, inputs, CONFIGS[name]), stored)


def random_layer(name: str, outputs: int, inputs: int, device: str) -> dict[str, torch.Tensor]:
    """Its decoded values are about as large as a trained layer's."""
    described, tensors = packing(name, outputs, inputs), {}
    coding = described.coding
    for part in described.parts:
        data = torch.randint(256, (len(part.span),), dtype=torch.uint8, device=device)
        if part.suffix.endswith("g_idx"):
            order = torch.randperm if name.endswith("act-order") else torch.arange
            value = order(inputs, device=device) // 128
        elif part is coding.global_scale:
            value = torch.full(part.shape, 128 if coding.divides else 1 / 128, device=device)
        elif part is coding.scales and part.dtype.itemsize == 1:  # 1 in e4m3, or a small power of two.
            value = torch.full(part.shape, 1 if coding.global_scale else 123 - coding.bits, device=device)
        elif part is coding.scales:
            value = (torch.rand(part.shape, device=device) + 0.5) * 0.05 / 2**coding.bits
        elif part.dtype == torch.float8_e4m3fn:
            value = (torch.randn(part.shape, device=device) * 80).clamp(-448, 448)
        else:
            value = (data.fill_(0x77) if part is coding.zeros else data).view(part.dtype).view(part.shape)
        tensors[part.suffix] = value.to(part.dtype)
    return tensors
