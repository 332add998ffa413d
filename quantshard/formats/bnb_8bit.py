"""bitsandbytes' LLM.int8: an int8 matrix, and a scale for each row. The scales are small, and are not sharded."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantshard.checkpoint import Request, Stored
from quantshard.distributed import set_shard
from quantshard.formats.base import Decoder, Settings, Site, Tensors
from quantshard.formats.bnb import Bitsandbytes, is_8bit, library
from quantshard.formats.coding import Coding
from quantshard.formats.coding_recoder import CodingRecoder
from quantshard.formats.orders import Order, cut
from quantshard.formats.packing import Packing, Part, Parts
from quantshard.formats.recoder import Recoder
from quantshard.patching import patcher


class _FollowingWeight:
    """A mixin for a layer's `state` whose `CB` reads the parameter. A stored reference would keep it gathered."""

    CB = property(lambda state: state.layer._parameters["weight"].data, lambda state, value: None)


def _row_scales(layer: nn.Module) -> Tensor | None:
    """The scales, which move from the weight to the layer's state in the first forward pass."""
    return layer.weight.SCB if layer.weight.SCB is not None else layer.state.SCB


class _Decoder(NamedTuple):
    """The `Decoder` of a linear layer's weight."""

    layer: nn.Module
    shape: tuple[int, ...]
    nbytes: int
    dtype: None = None

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        codes = data.view(torch.int8).view(self.shape)
        return library().functional.int8_vectorwise_dequant(codes, _row_scales(self.layer)).to(dtype)


class Bnb8Bit(Bitsandbytes):
    name = "8-bit bitsandbytes"
    marks = suffixes = ("SCB", "weight_format")
    takes_plain_weight = False

    def handles(self, settings: Settings) -> bool:
        return is_8bit(settings)

    def stored_shape(self, stored: Stored, settings: Settings) -> tuple[int, int] | None:
        return super().stored_shape(stored, settings) if "SCB" in stored else None

    def describe(self, parts: Parts, site: Site) -> None:
        parts.take("weight", [torch.int8], (site.outputs, site.inputs))
        parts.take("SCB", [torch.float32, torch.float16, torch.bfloat16], (site.outputs,))
        parts.carry_zeros("weight_format", "that means a tiled layout, which bitsandbytes no longer reads")

    def decode(
        self, packing: Packing, tensors: Tensors, outputs: range, inputs: range, device: torch.device | None = None
    ) -> Tensor:
        codes, scales = cut(tensors["weight"], (outputs, inputs), device), cut(tensors["SCB"], [outputs], device)
        return library().functional.int8_vectorwise_dequant(codes, scales)

    def recoder(self, packing: Packing, tensors: Tensors) -> Recoder:
        """A row's `SCB` is what the code 127 is worth."""
        (codes, scales, *_), (rows, columns) = packing.parts, packing.shape
        top = Part("top_code", torch.float32, (), 0)
        coding = Coding((rows, columns), 8, codes, Order.PLAIN, scales, (1, columns), torch.float32, global_scale=top)
        return CodingRecoder(replace(coding, divides=True), {**tensors, top.suffix: torch.tensor(127.0)})

    def encode(self, matrix: Tensor, settings: Settings) -> dict[str, Tensor]:
        codes, scales, _ = library().functional.int8_vectorwise_quant(matrix.to(torch.float16))
        return {"weight": codes, "SCB": scales}

    def fixed_entries(self, shape: tuple[int, int], dtype: torch.dtype, settings: Settings) -> dict[str, Tensor]:
        return {"weight_format": torch.tensor(0, dtype=torch.uint8)}

    def owns(self, parameter: Tensor) -> bool:
        return type(parameter).__name__ == "Int8Params" and not parameter.has_fp16_weights

    def is_packed(self, holder: Tensor | nn.Module) -> bool:
        weight = holder._parameters.get("weight") if isinstance(holder, nn.Module) else holder
        return self.owns(weight) and weight.dtype == torch.int8 and (weight is holder or hasattr(holder, "state"))

    def read(self, request: Request) -> nn.Parameter | None:
        reader, placement, _, _, stored, dtype = request
        source, parameter = stored["weight"], library().nn.Int8Params(requires_grad=False)

        def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
            codes, scales = self.encode(values.to(dtype).view(-1, row), {}).values()
            return codes, scales

        if "SCB" in stored:
            weight = reader.copy(source, source.dtype, placement)
            parameter.SCB = stored["SCB"][...].to(placement.group.device)
        elif source.dtype.is_floating_point:
            weight, row = placement.empty_shard(source.shape, torch.int8), source.shape[1]
            scales = reader.quantize(source, weight, row, row, quantize)
            reader.when_gathered(scales, functools.partial(setattr, parameter, "SCB"))
        else:
            return None
        parameter.CB = set_shard(parameter, weight, is_packed=True).data
        return parameter

    def decoders(self, module: nn.Module) -> Mapping[str, Decoder]:
        if not self.is_packed(module):
            return {}
        shape = tuple(getattr(module.weight, "ds_shape", module.weight.shape))
        return {"weight": _Decoder(module, shape, math.prod(shape))}

    def prepare(self, layer: nn.Module, plain_weight: bool) -> None:
        layer.state.SCB, layer.weight.CB, layer.state.layer = _row_scales(layer), None, layer
        vars(layer.state).pop("CB", None)
        patcher.mix_in(layer.state, _FollowingWeight)

    def entries(self, layer: nn.Module, scales: Tensor | None) -> dict[str, Tensor]:
        return {"SCB": _row_scales(layer), "weight_format": torch.tensor(0, dtype=torch.uint8)}

    def restore(self, layer: nn.Module, entries: Mapping[str, Tensor]) -> None:
        layer.weight.SCB = layer.state.SCB = entries["SCB"].to(layer.weight.device)
