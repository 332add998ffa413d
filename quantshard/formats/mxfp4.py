"""gpt-oss's MXFP4: e2m1 codes in blocks of 32 inputs, and a power of two for each block. Only experts have it."""

import torch

from quantshard.formats.base import Format, Settings, Site
from quantshard.formats.coding import Coding, grid_of
from quantshard.formats.orders import Order
from quantshard.formats.packing import Parts

_BLOCK = 1, 32


class Mxfp4(Format):
    name, method = "MXFP4", "mxfp4"
    marks = ("blocks", "scales")

    def bits(self, settings: Settings) -> int:
        return 4

    def select(self, model: torch.nn.Module, sites: list[Site]) -> list[Site]:
        return [site for site in sites if site.experts and not self.is_excluded(site)]

    def describe(self, parts: Parts, site: Site) -> Coding:
        shape = site.outputs, site.inputs
        codes = parts.take("blocks", [torch.uint8], (*grid_of(shape, _BLOCK), _BLOCK[1] // 2))
        if site.inputs % _BLOCK[1]:
            parts.refuse("blocks", f"has {site.inputs} inputs, but MXFP4 needs a multiple of {_BLOCK[1]}")
        scales = parts.take("scales", [torch.uint8], grid_of(shape, _BLOCK))
        return Coding(shape, 4, codes, Order.ACROSS, scales, _BLOCK, torch.float32, is_float=True)
