"""AWQ's GEMM layout: 4-bit codes and zero points stored as (in, out), and a scale for each group of inputs."""

import torch

from quantshard.checkpoint import Stored
from quantshard.formats.base import Format, NotCoveredError, Settings, Site
from quantshard.formats.coding import Coding, grid_of
from quantshard.formats.orders import Order
from quantshard.formats.packing import FLOATS, Parts
from quantshard.formats.settings import ANY_FORMAT, GPTQ_AND_AWQ, bits_and_group_size, require_known

_KEYS = {*ANY_FORMAT, *GPTQ_AND_AWQ}


class Awq(Format):
    name, method = "AWQ", "awq"
    marks = ("qweight", "qzeros", "scales")

    def bits(self, settings: Settings) -> int:
        return bits_and_group_size(settings)[0]

    def check(self, settings: Settings) -> None:
        require_known(self.name, settings, _KEYS, {"data_type": ["int"]})
        if self.bits(settings) != 4:
            raise NotCoveredError(f"{self.bits(settings)}-bit AWQ")
        layout = settings.get("version") or settings.get("format") or settings.get("checkpoint_format") or "gemm"
        if settings.get("backend") == "llm-awq":
            layout = "llm-awq"
        if layout.lower() != "gemm":
            raise NotCoveredError(f"AWQ's {layout.lower()} layout")

    def stock_fault_with_experts(self, settings: Settings) -> str:
        return "leaves them at random values"

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        codes = stored.get("qweight")
        return None if codes is None else (codes.shape[1] * 8, codes.shape[0])

    def describe(self, parts: Parts, site: Site) -> Coding:
        size = bits_and_group_size(site.settings)[1]
        shape, block = (site.inputs, site.outputs), (size if size > 0 else site.inputs, 1)
        grid = grid_of(shape, block)
        codes = parts.take("qweight", [torch.int32], Order.AWQ.stored_shape(*shape, 4))
        scales = parts.take("scales", FLOATS, grid)
        zeros = parts.take("qzeros", [torch.int32], Order.AWQ.stored_shape(*grid, 4))
        return Coding(
            shape, 4, codes, Order.AWQ, scales, block, scales.dtype, True, zeros=zeros, zeros_order=Order.AWQ
        )
