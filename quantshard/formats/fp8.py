"""Fine-grained FP8: e4m3 codes, and a scale for each block. The blocks at the edges may be smaller."""

from typing import ClassVar

import torch

from quantshard.formats.base import Format, NotCoveredError, Settings, Site
from quantshard.formats.coding import Coding, Order, grid_of
from quantshard.formats.packing import Parts
from quantshard.formats.settings import ANY_FORMAT

_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")


class Fp8(Format):
    name, method = "FP8", "fp8"
    marks = _SCALES
    unused = ("k_scale", "v_scale", "kv_scale")
    known_keys = (
        *ANY_FORMAT,
        *("fmt", "weight_block_size", "weight_per_tensor", "modules_to_convert", "is_checkpoint_fp8_serialized"),
        *("activation_scheme", "act_per_tensor", "kv_cache_scheme"),
    )
    known_values: ClassVar = {"scale_fmt": ["float", "ue8m0"], "expert_dtype": ["fp8", "fp4"], "store_dtype": ["fp8"]}

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if (kind := settings.get("fmt") or "e4m3") != "e4m3":
            raise NotCoveredError(f"FP8 in {kind}")

    def describe(self, parts: Parts, site: Site) -> Coding:
        shape, block = (site.outputs, site.inputs), site.settings.get("weight_block_size", (128, 128))
        codes = parts.take("weight", [torch.float8_e4m3fn], shape)
        suffix = next(filter(parts.has, _SCALES), _SCALES[0])
        dtypes = [torch.float32, torch.bfloat16, torch.float16, getattr(torch, "float8_e8m0fnu", torch.float32)]
        dtypes += [torch.uint8] if site.settings.get("scale_fmt") == "ue8m0" else []
        if block is None or (suffix == "weight_scale" and "weight_block_size" not in site.settings):
            block, scales = shape, parts.take(suffix, dtypes, (), (1,), (1, 1))
        else:
            scales = parts.take(suffix, dtypes, grid_of(shape, block))
        parts.carry("activation_scale", "input_scale", *self.unused)
        return Coding(shape, 8, codes, Order.PLAIN, scales, (block[0], block[1]), torch.float32, is_float=True)
