"""EETQ: int8 codes and a float16 scale for each output, in the order that its kernels read on SM75 to SM89."""

import functools
from typing import ClassVar

import torch
from torch import Tensor, nn

from quantshard import ranges
from quantshard.architectures import is_plain_linear
from quantshard.checkpoint import Request, Stored
from quantshard.distributed import Shard, reinterpret_as
from quantshard.formats.base import Format, Settings, Site
from quantshard.formats.coding import Coding
from quantshard.formats.orders import Order
from quantshard.formats.packing import ALIGNMENT, Parts

_TILE = 64


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize an (out, in) matrix with an even number of rows. Returns the flat codes, and a scale for each row."""
    scales = torch.linalg.vector_norm(rows, torch.inf, dim=1).float() / 128
    # C's round() takes halves away from zero, and the cast below truncates. Adding 0.5 would carry 0.49999997 too.
    steps = (rows / scales[:, None]).add_(rows.sign(), alpha=0.49999997)
    torch.fmin(steps, steps.new_full((), 127), out=steps)  # A row of zeros is NaN, for which EETQ has 127.
    in_order = steps.view(len(rows) // 2, 2, -1, 4, 2, 8).permute(0, 2, 1, 3, 5, 4)
    codes = in_order.to(torch.int8, memory_format=torch.contiguous_format)
    return codes.view(torch.uint8).view(-1).add_(128), scales.half()


class Eetq(Format):
    name, method = "EETQ", "eetq"
    marks = ("weight_scales",)
    known_values: ClassVar = {"weights": ["int8"]}
    quantizes_on_load = True

    def select(self, model: nn.Module, sites: list[Site]) -> list[Site]:
        from transformers.quantizers import HfQuantizer
        from transformers.quantizers.quantizers_utils import should_convert_module

        named = list(names) if sites and (names := sites[0].settings.get("modules_to_not_convert")) else None
        skipped = HfQuantizer.get_modules_to_not_convert(model, named, model._keep_in_fp32_modules)

        def is_selected(site: Site) -> bool:
            if site.experts:
                return all(
                    should_convert_module(each, named) for each in (site.names[0], site.names[0].rpartition(".")[0])
                )
            return is_plain_linear(site.module) and should_convert_module(site.names[-1], skipped)

        return list(filter(is_selected, sites))

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        shape = super().stored_shape(stored, settings)
        return shape and (shape[1], shape[0])

    def describe(self, parts: Parts, site: Site) -> Coding:
        if site.inputs % _TILE or site.outputs % 2:
            problem = f"has {site.inputs} inputs and {site.outputs} outputs, but EETQ needs multiples of {_TILE}"
            parts.refuse("weight", f"{problem}. Name its layer in modules_to_not_convert.")
        codes = parts.take("weight", [torch.int8], (site.inputs, site.outputs))
        scales = parts.take("weight_scales", [torch.float16, torch.float32], (site.outputs,))
        shape = site.outputs, site.inputs
        return Coding(shape, 8, codes, Order.EETQ, scales, (1, site.inputs), scales.dtype, offset=128)

    def encode(self, matrix: Tensor, settings: Settings) -> dict[str, Tensor]:
        codes, scales = quantize(matrix)
        return {"weight": codes.view(torch.int8).view(matrix.shape[::-1]), "weight_scales": scales}

    def grain(self, inputs: int, settings: Settings) -> int:
        return 2 * inputs

    def read(self, request: Request) -> nn.Parameter | None:
        """Read a stored weight, or quantize a 16-bit one. A stack is quantized as one tall matrix."""
        reader, placement, _, empty, stored, dtype = request
        if len(stored) > 1:
            return super().read(request)
        source, packing = stored["weight"], empty.packing

        def quantize_pairs(values: Tensor) -> tuple[Tensor, Tensor]:
            codes, scales = quantize(values.to(dtype).view(-1, source.shape[-1]))
            return codes, scales.view(torch.float32)  # A pair's two scales travel as one word.

        shard, pair = placement.empty_shard((packing.nbytes,), torch.uint8), 2 * source.shape[-1]
        scales = reader.quantize(source, shard, pair, pair, quantize_pairs)
        reader.when_gathered(scales, functools.partial(_keep_scales, shard, packing.parts[1].span))
        return packing.sharded_weight(shard)


def _keep_scales(shard: Shard, span: range, scales: Tensor) -> None:
    """Copy this rank's part of the scales into its shard. They follow the codes, so the last ranks have them."""
    if own := ranges.overlap(shard.span, range(span.start, shard.span.stop)):
        padded = reinterpret_as(scales, torch.uint8, ALIGNMENT)
        shard.local[ranges.within(own, shard.span.start)].copy_(padded[ranges.within(own, span.start)])
