"""DeepSeek-V4: routed experts in MXFP4, or in NVFP4 in NVIDIA's copies, beside linear layers in FP8."""

from typing import ClassVar

import torch

from quantshard.checkpoint import Stored
from quantshard.formats import modelopt, small_floats
from quantshard.formats.base import Settings, Site
from quantshard.formats.coding import Coding
from quantshard.formats.fp8 import Fp8
from quantshard.formats.packing import Parts


class DeepSeekV4(Fp8):
    name = "FP8 with FP4 experts"
    marks = (*Fp8.marks, "weight_scale_2")
    known_keys = (*Fp8.known_keys, *modelopt.KEYS)
    known_values: ClassVar = {**Fp8.known_values, "expert_dtype": ["fp4"], "moe_quant_algo": ["NVFP4", "nvfp4"]}

    def implied_settings(self, settings: Settings, config: Settings) -> Settings:
        """`expert_dtype` stands beside the quantization config. The first release lacks it, and has FP4."""
        default = "fp4" if config.get("model_type") == "deepseek_v4" else None
        kind = config.get("expert_dtype") or settings.get("expert_dtype") or default
        return {"expert_dtype": kind} if kind and super().handles(settings) else {}

    def handles(self, settings: Settings) -> bool:
        return super().handles(settings) and settings.get("expert_dtype") == "fp4"

    def bits(self, settings: Settings) -> int:
        return 4

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        return modelopt.unpacked_shape(stored)

    def describe(self, parts: Parts, site: Site) -> Coding:
        if ".experts." not in site.names[0] or parts.has("weight", torch.float8_e4m3fn):
            return super().describe(parts, site)
        shape = site.outputs, site.inputs
        # NVIDIA leaves the experts for multi-token prediction as they were.
        if site.settings.get("moe_quant_algo") and not parts.has("scale"):
            return modelopt.describe_layer(parts, shape, {"quant_algo": "NVFP4"})
        return small_floats.mx(parts, shape, 4, "weight", next(filter(parts.has, Fp8.marks), "scale"))
