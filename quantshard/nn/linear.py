"""`PackedLinear`: a linear layer that keeps its weight packed, and dequantizes it for each matmul."""

from typing import Any

import torch
from torch import Tensor, nn

from quantshard.formats import Packing
from quantshard.nn import state_dict
from quantshard.nn.lazy_matrix import LazyMatrix, packed_behind, refuse_write
from quantshard.nn.matmul import autocast, frozen_matmul
from quantshard.nn.weights import QuantizedWeight


class PackedLinear(nn.Linear):
    """Its parameter `weight` is the flat packed bytes, which engines shard. The attribute answers as the matrix."""

    _save_to_state_dict = state_dict.save_to_state_dict
    _load_from_state_dict = state_dict.load_from_state_dict

    def __init__(self, linear: nn.Linear, packing: Packing) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.packing, self.packings = packing, {"weight": packing}
        self.compute_dtype = linear.weight.dtype
        self._parameters.update(weight=packing.empty_weight(), bias=linear.bias)

    @property
    def record(self) -> QuantizedWeight:
        return QuantizedWeight(self, "weight", self.packing.format, self.packing)

    @property
    @torch.compiler.disable
    def weight(self) -> Tensor:
        if "weight" not in vars(self) and "weight" not in self._parameters:
            raise AttributeError("weight")
        return self.record.tensor if state_dict.show_packed.get() else LazyMatrix(self.record, self.compute_dtype)

    @weight.setter
    def weight(self, view: Tensor) -> None:
        """FSDP1 replaces the parameter with a plain tensor. `nn.Module` itself sets and deletes a parameter."""
        self.__dict__["weight"] = view

    @weight.deleter
    def weight(self) -> None:
        del self.__dict__["weight"]

    def __getattr__(self, name: str) -> Any:
        """Python comes here if the `weight` property raises AttributeError, and `nn.Module` would give the bytes."""
        return object.__getattribute__(self, name) if name == "weight" else super().__getattr__(name)

    def __setattr__(self, name: str, value: object) -> None:
        value = packed_behind(value)  # For peft's `new.weight = old.weight`.
        if name == "weight" and isinstance(value, Tensor) and value.shape[1:] == (self.in_features,):
            refuse_write(self.record)  # Its numbers would be decoded as packed bytes.
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        matmul = torch.compiler.disable(frozen_matmul) if torch.compiler.is_compiling() else frozen_matmul
        output = matmul(autocast(input), self.record, transposed=True)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.packing.format.name}"
