"""EETQ: int8 codes and a float16 scale for each output, in the order that its kernels read on SM75 to SM89."""

import functools

import torch
from torch import Tensor, nn

from quantshard import core
from quantshard.core import ranges
from quantshard.formats.coding import Coding, Order

_TILE = 64


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The flat codes and the scales of an even number of rows."""
    scales = torch.linalg.vector_norm(rows, torch.inf, dim=1).float() / 128
    # C's round() takes halves away from zero, and the cast below truncates. Adding 0.5 would carry 0.49999997 too.
    steps = (rows / scales[:, None]).add_(rows.sign(), alpha=0.49999997)
    torch.fmin(steps, steps.new_full((), 127), out=steps)  # A row of zeros is NaN, for which EETQ has 127.
    in_order = steps.view(len(rows) // 2, 2, -1, 4, 2, 8).permute(0, 2, 1, 3, 5, 4)
    codes = in_order.to(torch.int8, memory_format=torch.contiguous_format)
    return codes.view(torch.uint8).view(-1).add_(128), scales.half()


class Eetq(core.LayerFormat):
    name, method = "EETQ", "eetq"
    marks = ("weight_scales",)
    packs_while_loading = True

    def bits(self, settings: core.Settings) -> int:
        return 8

    def expected(self, model: nn.Module, sites: list[core.Site]) -> list[core.Site]:
        from transformers.quantizers import HfQuantizer
        from transformers.quantizers.quantizers_utils import should_convert_module

        named = list(names) if sites and (names := sites[0].settings.get("modules_to_not_convert")) else None
        skipped = HfQuantizer.get_modules_to_not_convert(model, named, model._keep_in_fp32_modules)
        return [site for site in sites if should_convert_module(site.names[-1], skipped)]

    def describe(self, parts: core.Parts, site: core.Site) -> Coding:
        if site.inputs % _TILE or site.outputs % 2:
            problem = f"has {site.inputs} inputs and {site.outputs} outputs, but EETQ needs multiples of {_TILE}"
            parts.refuse("weight", f"{problem}. Name its layer in modules_to_not_convert.")
        codes = parts.take("weight", [torch.int8], (site.inputs, site.outputs))
        scales = parts.take("weight_scales", [torch.float16, torch.float32], (site.outputs,))
        shape = site.outputs, site.inputs
        return Coding(shape, 8, codes, Order.EETQ, scales, (1, site.inputs), scales.dtype, offset=128)

    def pack(self, layer: nn.Module, stored: core.Stored, device: torch.device) -> Tensor:
        if "weight_scales" not in stored:
            codes, scales = quantize(stored["weight"][...].to(device, layer.compute_dtype))
            stored = {"weight": codes, "weight_scales": scales}
        return super().pack(layer, stored, device)

    def read(self, request: core.Request) -> nn.Parameter:
        reader, layer, _, stored, dtype = request
        if "weight_scales" in stored:
            return super().read(request)

        def quantize_pairs(values: Tensor) -> tuple[Tensor, Tensor]:
            codes, scales = quantize(values.to(dtype).view(-1, layer.in_features))
            return codes, scales.view(torch.float32)  # A pair's two scales travel as one word.

        share, pair = reader.group.empty_share((layer.packing.nbytes,), torch.uint8), 2 * layer.in_features
        scales = reader.quantize(stored["weight"], share, pair, pair, quantize_pairs)
        reader.when_whole(scales, functools.partial(_keep_scales, share, layer.packing.parts[1].span))
        return core.hold(layer.new_weight(share.local.new_empty(0)), share, is_packed=True)


def _keep_scales(share: core.Share, span: range, scales: Tensor) -> None:
    """They follow the codes, so they belong to the last ranks."""
    if own := ranges.overlap(share.span, range(span.start, share.span.stop)):
        padded = core.as_words(scales, torch.uint8, core.ALIGNMENT)
        share.local[ranges.within(own, share.span.start)].copy_(padded[ranges.within(own, span.start)])
