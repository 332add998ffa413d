"""gpt-oss's MXFP4: e2m1 codes in blocks of 32 inputs, and a power of two for each block. Only experts have it."""

import torch

from quantshard import core
from quantshard.formats.coding import Coding, Order, grid_of
from quantshard.formats.settings import ANY_FORMAT, require_known

_BLOCK = 1, 32


class Mxfp4(core.LayerFormat):
    name, method = "MXFP4", "mxfp4"
    marks = ("blocks", "scales")

    def bits(self, settings: core.Settings) -> int:
        return 4

    def check(self, settings: core.Settings) -> None:
        require_known(self.name, settings, ANY_FORMAT)

    def expected(self, model: torch.nn.Module, sites: list[core.Site]) -> list[core.Site]:
        return []

    def describe(self, parts: core.Parts, site: core.Site) -> Coding:
        shape = site.outputs, site.inputs
        codes = parts.take("blocks", [torch.uint8], (*grid_of(shape, _BLOCK), _BLOCK[1] // 2))
        if site.inputs % _BLOCK[1]:
            parts.refuse("blocks", f"has {site.inputs} inputs, but MXFP4 needs a multiple of {_BLOCK[1]}")
        scales = parts.take("scales", [torch.uint8], grid_of(shape, _BLOCK))
        return Coding(shape, 4, codes, Order.ACROSS, scales, _BLOCK, torch.float32, is_float=True)
