"""EETQ: int8 codes and a float16 scale for each output, in the order that its kernels read on SM75 to SM89."""

import functools

import torch
from torch import Tensor, nn

from quantshard import core
from quantshard.core import ranges
from quantshard.formats.coding import Coding, Order
from quantshard.formats.settings import ANY_FORMAT, require_known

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

    def check(self, settings: core.Settings) -> None:
        require_known(self.name, settings, ANY_FORMAT, {"weights": ["int8"]})

    def expected(self, model: nn.Module, sites: list[core.Site]) -> list[core.Site]:
        from transformers.quantizers import HfQuantizer
        from transformers.quantizers.quantizers_utils import should_convert_module

        named = list(names) if sites and (names := sites[0].settings.get("modules_to_not_convert")) else None
        skipped = HfQuantizer.get_modules_to_not_convert(model, named, model._keep_in_fp32_modules)
        return [site for site in sites if should_convert_module(site.names[-1], skipped)]

    def packs_stack(self, model: nn.Module, site: core.Site) -> bool:
        from transformers.quantizers.quantizers_utils import should_convert_module

        skipped, path = site.settings.get("modules_to_not_convert"), site.names[0]
        return all(should_convert_module(each, skipped) for each in (path, path.rpartition(".")[0]))

    def stored_shape(self, stored: core.Stored, settings: core.Settings) -> tuple[int, int] | None:
        shape = super().stored_shape(stored, settings)
        return shape and (shape[1], shape[0])

    def describe(self, parts: core.Parts, site: core.Site) -> Coding:
        if site.inputs % _TILE or site.outputs % 2:
            problem = f"has {site.inputs} inputs and {site.outputs} outputs, but EETQ needs multiples of {_TILE}"
            parts.refuse("weight", f"{problem}. Name its layer in modules_to_not_convert.")
        codes = parts.take("weight", [torch.int8], (site.inputs, site.outputs))
        scales = parts.take("weight_scales", [torch.float16, torch.float32], (site.outputs,))
        shape = site.outputs, site.inputs
        return Coding(shape, 8, codes, Order.EETQ, scales, (1, site.inputs), scales.dtype, offset=128)

    def pack(
        self, packing: core.Packing[object], stored: core.Stored, device: torch.device, dtype: torch.dtype
    ) -> Tensor:
        if len(stored) == 1:
            source = stored["weight"][...]
            matrices = [quantize(each.to(device, dtype)) for each in source.reshape(-1, *source.shape[-2:])]
            suffixes = (part.suffix for part in packing.parts)
            stored = dict(zip(suffixes, map(torch.cat, zip(*matrices, strict=True)), strict=True))
        return super().pack(packing, stored, device, dtype)

    def read(self, request: core.Request) -> nn.Parameter:
        """A stack's bytes are those of one tall matrix."""
        reader, _, empty, stored, dtype = request
        if len(stored) > 1:
            return super().read(request)
        source, packing = stored["weight"], empty.packing

        def quantize_pairs(values: Tensor) -> tuple[Tensor, Tensor]:
            codes, scales = quantize(values.to(dtype).view(-1, source.shape[-1]))
            return codes, scales.view(torch.float32)  # A pair's two scales travel as one word.

        share, pair = reader.group.empty_share((packing.nbytes,), torch.uint8), 2 * source.shape[-1]
        scales = reader.quantize(source, share, pair, pair, quantize_pairs)
        reader.when_whole(scales, functools.partial(_keep_scales, share, packing.parts[1].span))
        return packing.sharded_weight(share)


def _keep_scales(share: core.Share, span: range, scales: Tensor) -> None:
    """They follow the codes, so they belong to the last ranks."""
    if own := ranges.overlap(share.span, range(span.start, share.span.stop)):
        padded = core.as_words(scales, torch.uint8, core.ALIGNMENT)
        share.local[ranges.within(own, share.span.start)].copy_(padded[ranges.within(own, span.start)])
