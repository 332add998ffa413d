"""Fine-grained FP8: e4m3 codes, and a scale for each block. The blocks at the edges may be smaller."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from quantshard import core, errors
from quantshard.formats.coding import Coding, Order, grid_of

_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")


class Fp8(core.LayerFormat):
    name, method = "FP8", "fp8"
    marks = _SCALES
    unused = ("k_scale", "v_scale", "kv_scale")

    def bits(self, settings: core.Settings) -> int:
        return 8

    def check(self, settings: core.Settings) -> None:
        if (kind := settings.get("fmt") or "e4m3") != "e4m3":
            raise core.NotCoveredError(f"FP8 in {kind}")

    def around_stock(self, settings: core.Settings, stored: core.Stored) -> AbstractContextManager[None]:
        """transformers' decoder infers the block size from the number of scales."""
        block: Any = settings.get("weight_block_size")
        for key, tensor in stored.items() if settings.get("dequantize") and block else ():
            sizes = zip(tensor.shape[-2:], block, strict=False)
            if tensor.dtype == torch.float8_e4m3fn and any(n > size and n % size for n, size in sizes):
                raise errors.UnsupportedSetupError(
                    f"{key} ends in a smaller block, which transformers decodes wrongly or not at all. It decodes "
                    "with dequantize=True, and by itself without a GPU of SM89 or later. Use the 16-bit model."
                )
        return nullcontext()

    def describe(self, parts: core.Parts, site: core.Site) -> Coding:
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
