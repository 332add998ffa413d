"""A linear layer that keeps its weight packed, and decodes it for each matmul, forward and backward."""

from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from quantshard.core.layers import key_prefix
from quantshard.core.packing import Packing
from quantshard.core.parameter import read
from quantshard.core.share import as_bytes
from quantshard.errors import UnsupportedSetupError

keys_as_held = ContextVar("quantshard_keys_as_held", default=False)
"""While it is set, a state dict has a packed layer's one parameter, and loading one may go without it."""


class PackedWeight(nn.Parameter):
    """Flat, so that code which takes it for the matrix fails."""

    packing: Packing

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = super().__deepcopy__(memo)
        twin.packing = self.packing
        return twin


class _Matmul(torch.autograd.Function):
    """It keeps the layer: a saved view of the weight would keep it gathered."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, layer: "PackedLinear") -> Tensor:
        ctx.layer = layer
        return input @ layer.decode(input.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.layer.decode(gradient.dtype), None


class PackedLinear(nn.Linear):
    def __init__(self, linear: nn.Linear, packing: Packing) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.packing = linear.in_features, linear.out_features, packing
        self.compute_dtype = linear.weight.dtype  # peft gives it to the adapter.
        self.weight = self.new_weight(torch.empty(packing.nbytes, dtype=torch.uint8, device="meta"))
        self.register_parameter("bias", linear.bias)

    def new_weight(self, data: Tensor) -> PackedWeight:
        weight = PackedWeight(data, requires_grad=False)
        weight.packing = self.packing
        return weight

    def decode(self, dtype: torch.dtype) -> Tensor:
        weight, size = read(self.weight), self.packing.nbytes
        if hasattr(weight, "placements") or min(weight.nbytes, weight.untyped_storage().nbytes()) < size:
            raise RuntimeError("A packed weight was used while its engine had not gathered it.")
        return self.packing.decode(as_bytes(weight), dtype)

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

    def split_entry(self, state_dict: MutableMapping[str, Any], prefix: str) -> None:
        """Put the checkpoint's own tensors in the place of a whole packed weight."""
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and self._is_whole(weight):
            parts = self.packing.split(state_dict.pop(f"{prefix}weight"))
            state_dict.update({prefix + suffix: value for suffix, value in parts.items()})

    def join_entries(self, state_dict: MutableMapping[str, Any], prefix: str) -> None:
        """The reverse of `split_entry`."""
        parts = {prefix + part.suffix: part for part in self.packing.parts}
        if not (parts.keys() - {f"{prefix}weight"}) & state_dict.keys():
            return
        for key, part in parts.items():
            if key not in state_dict or (state_dict[key].dtype, state_dict[key].shape) != (part.dtype, part.shape):
                raise ValueError(f"The state dict must have {key}, as {part.dtype} of shape {part.shape}.")
        state_dict[f"{prefix}weight"] = self.packing.join({p.suffix: state_dict.pop(key) for key, p in parts.items()})

    def _is_whole(self, weight: Tensor) -> bool:
        is_local = not (weight.is_meta or hasattr(weight, "placements"))
        return is_local and weight.ndim == 1 and weight.nbytes == self.packing.nbytes

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not (keep_vars or keys_as_held.get() or hasattr(self, "_in_fsdp")):  # FSDP insists on its own keys.
            self.split_entry(destination, prefix)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: object, strict: bool, missing: list[str], *args: Any
    ) -> None:
        self.join_entries(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *args)
        if keys_as_held.get() and f"{prefix}weight" in missing:
            missing.remove(f"{prefix}weight")


def packed_linears(model: nn.Module) -> Iterator[tuple[str, PackedLinear]]:
    """Each with the prefix of its keys."""
    modules = model.named_modules(remove_duplicate=False)
    return ((key_prefix(path), module) for path, module in modules if isinstance(module, PackedLinear))
