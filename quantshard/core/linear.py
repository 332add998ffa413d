"""A linear layer that keeps its weight packed, and decodes it for each matmul, forward and backward."""

from typing import Any

import torch
from torch import Tensor, nn

from quantshard.core import packed_state
from quantshard.core.packing import Decode, Packing, gathered_bytes
from quantshard.errors import UnsupportedSetupError


class _Matmul(torch.autograd.Function):
    """It keeps the layer: a saved view of the weight would keep it gathered. An idle expert decodes nothing."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: "PackedLinear") -> Tensor:
        ctx.layer = layer
        if not input.numel():
            return input.new_empty(*input.shape[:-1], layer.out_features)
        return input @ layer.decode(input.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if not gradient.numel():
            return gradient.new_empty(*gradient.shape[:-1], ctx.layer.in_features), None
        return gradient @ ctx.layer.decode(gradient.dtype), None


class PackedLinear(nn.Linear):
    _save_to_state_dict = packed_state.save_to_state_dict
    _load_from_state_dict = packed_state.load_from_state_dict

    def __init__(self, linear: nn.Linear, packing: Packing[Decode]) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.packing, self.packings = packing, {"weight": packing}
        self.compute_dtype = linear.weight.dtype  # peft gives it to the adapter.
        self.weight = packing.empty_weight()
        self.register_parameter("bias", linear.bias)

    def decode(self, dtype: torch.dtype) -> Tensor:
        return self.packing.decode(gathered_bytes(self.weight, self.packing.nbytes), dtype)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_floating_point():
            raise UnsupportedSetupError(
                "This model casts its activations to the dtype of a packed weight, which holds bytes. Use the 16-bit "
                "model, or a checkpoint that leaves this layer unquantized."
            )
        if torch.is_autocast_enabled(device := input.device.type):
            input = input.to(torch.get_autocast_dtype(device))
        matmul = torch.compiler.disable(_Matmul.apply) if torch.compiler.is_compiling() else _Matmul.apply
        output = matmul(input, self)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.packing.format_name}"
