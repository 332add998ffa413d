"""bitsandbytes' LLM.int8: an int8 matrix, and a scale for each row. The scales are small, and stay whole."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantshard import core, ledger
from quantshard.core import ranges


class _FollowingWeight:
    """A layer's state has a second handle on the weight, which would keep it whole. This one reads the parameter."""

    CB = property(lambda state: state.layer._parameters["weight"].data, lambda state, value: None)


def _row_scales(layer: nn.Module) -> Tensor | None:
    """They move from the weight to the layer's state in the first forward pass."""
    return layer.weight.SCB if layer.weight.SCB is not None else layer.state.SCB


def _window(tensors: Mapping[str, Tensor], outputs: range, inputs: range) -> Tensor:
    from bitsandbytes.functional import int8_vectorwise_dequant

    rows = ranges.within(outputs, 0)
    return int8_vectorwise_dequant(tensors["weight"][rows, ranges.within(inputs, 0)], tensors["SCB"][rows])


class Bnb8Bit(core.Format):
    name = "8-bit bitsandbytes"
    suffixes = ("SCB", "weight_format")
    takes_plain_weight = False

    def handles(self, settings: Mapping[str, object]) -> bool:
        return bool(settings.get("load_in_8bit") or settings.get("_load_in_8bit"))

    def owns(self, parameter: Tensor) -> bool:
        return type(parameter).__name__ == "Int8Params" and not parameter.has_fp16_weights

    def is_packed(self, holder: Tensor | nn.Module) -> bool:
        weight = holder._parameters.get("weight") if isinstance(holder, nn.Module) else holder
        return self.owns(weight) and weight.dtype == torch.int8 and (weight is holder or hasattr(holder, "state"))

    def footprint(self, shape: torch.Size, settings: Mapping[str, object]) -> tuple[float, float]:
        return shape.numel(), shape[0] * 4

    def read(self, request: core.Request) -> nn.Parameter | None:
        from bitsandbytes.functional import int8_vectorwise_quant
        from bitsandbytes.nn import Int8Params

        reader, _, _, stored, dtype = request
        source, parameter = stored["weight"], Int8Params(requires_grad=False)

        def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
            return int8_vectorwise_quant(values.to(dtype).to(torch.float16).view(-1, row))[:2]

        if "SCB" in stored:
            weight, parameter.SCB = reader.copy(source, source.dtype), stored["SCB"][...].to(reader.group.device)
        elif source.dtype.is_floating_point:
            weight, row = reader.group.empty_share(source.shape, torch.int8), source.shape[1]
            scales = reader.quantize(source, weight, row, row, quantize)
            reader.when_whole(scales, functools.partial(setattr, parameter, "SCB"))
        else:
            return None
        parameter.CB = core.hold(parameter, weight, is_packed=True).data
        return parameter

    def open(self, names: Sequence[str], stored: core.Stored, settings: Mapping[str, Any]) -> core.Opened | None:
        if "SCB" not in stored or "weight" not in stored:
            return None
        if "weight_format" in stored and stored["weight_format"][...].any():
            raise ValueError(f"{names[0]}.weight is in a tiled layout, which bitsandbytes no longer reads")
        outputs, inputs = stored["weight"].shape
        return core.Opened((outputs, inputs), _window)

    def shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def prepare(self, layer: nn.Module, plain_weight: bool) -> None:
        layer.state.SCB, layer.weight.CB, layer.state.layer = _row_scales(layer), None, layer
        vars(layer.state).pop("CB", None)
        ledger.mix_in(layer.state, _FollowingWeight)

    def change_kept(self, layer: nn.Module, update: Tensor) -> Tensor:
        from bitsandbytes.functional import int8_vectorwise_dequant, int8_vectorwise_quant

        before = int8_vectorwise_dequant(layer.weight.data, _row_scales(layer))
        return int8_vectorwise_dequant(*int8_vectorwise_quant((before + update).half())[:2]) - before

    def entries(self, layer: nn.Module, scales: Tensor | None) -> dict[str, Tensor]:
        return {"SCB": _row_scales(layer), "weight_format": torch.tensor(0, dtype=torch.uint8)}

    def restore(self, layer: nn.Module, entries: Mapping[str, Tensor]) -> None:
        layer.weight.SCB = layer.state.SCB = entries["SCB"].to(layer.weight.device)
