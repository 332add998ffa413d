"""`QuantizedWeight`, the one record of a model's quantized parameters: linear layers and experts, in any format."""

import functools
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from quantshard.distributed import as_bytes, full_tensor
from quantshard.formats import FORMATS, Decoder, Format, Packing, Selection

_PLAIN = Tensor.__torch_dispatch__
"""An ordinary tensor's dispatch. A DTensor or a `ShardedParameter` overrides it, and is not read directly."""


class QuantizedWeight(NamedTuple):
    """The quantized parameter `name` of `module`.

    It refers to the parameter by name, because FSDP replaces the object, and a view would keep it gathered.
    """

    module: nn.Module
    name: str
    format: Format
    decoder: Decoder
    prefix: str = ""
    """What the module's keys begin with in a state dict."""

    @property
    def key(self) -> str:
        return self.prefix + self.name

    @property
    def tensor(self) -> Tensor:
        """The packed bytes, as the engine holds them now. FSDP1 keeps them among the module's plain attributes."""
        value = vars(self.module).get(self.name)
        return self.module._parameters[self.name] if value is None else getattr(value, "shadowed", value)

    @property
    def is_stack(self) -> bool:
        return len(self.decoder.shape) == 3

    @property
    def packing(self) -> Packing | None:
        """The layout of its bytes. None if the format's own library holds the weight, with scales beside it."""
        return self.decoder if isinstance(self.decoder, Packing) else None

    @property
    def held_experts(self) -> range:
        """The experts of a stack that this rank can dequantize."""
        return range(self.decoder.shape[0])

    def select(self, experts: range) -> Selection:
        """What it takes to dequantize these experts of a stack."""
        return cast(Any, self.decoder).select(experts)

    def dequantize(self, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        """The matrix, or (len(experts), rows, columns) of a stack. The engine must have gathered the weight."""
        return self.dequantizer(dtype)(experts)

    def dequantizer(self, dtype: torch.dtype) -> Callable[[Sequence[int | None] | None], Tensor]:
        """`dequantize` for several batches of experts in a row. It reads the bytes once, and keeps them alive."""
        if not dtype.is_floating_point:
            raise TypeError(f"A quantized weight multiplies floating-point inputs, but this one is {dtype}.")
        return functools.partial(self.decoder.dequantize, self.read_bytes(), dtype)

    def read_bytes(self) -> Tensor:
        """The flat uint8 data for `decoder`."""
        size, weight = self.decoder.nbytes, self.module._parameters.get(self.name)
        # The usual case, in few calls: it runs for each layer in each pass. bitsandbytes' class would slow each call.
        if weight is not None and type(weight).__torch_dispatch__ is _PLAIN and self.name not in vars(self.module):
            with torch._C.DisableTorchFunctionSubclass():
                if 0 < size == weight.nbytes <= weight.untyped_storage().nbytes():
                    return weight.view(-1) if weight.dtype is torch.uint8 else as_bytes(weight)
        weight = full_tensor(self.tensor)
        if hasattr(weight, "placements") or min(weight.nbytes, weight.untyped_storage().nbytes()) < size:
            raise RuntimeError(
                "A packed weight was used while its engine had not gathered it. Gather it as you would a 16-bit "
                "weight: with GatheredParameters under ZeRO-3, or full_tensor() under FSDP2."
            )
        if 0 < 2 * size <= weight.nbytes:  # The layers that `plan` runs have no bytes.
            raise RuntimeError(
                f"A packed weight was cast to {weight.dtype}, which has destroyed it. Load the model again with "
                "dtype=, and cast only the parameters that you train."
            )
        return as_bytes(weight)

    @property
    def scale_keys(self) -> list[str]:
        """The keys that a library's linear layer may save beside its weight. A packing has its scales inside."""
        return [] if self.is_stack else [self.prefix + suffix for suffix in self.format.suffixes]

    def scale_entries(self, scales: Tensor | None) -> dict[str, Tensor]:
        """The tensors for `scale_keys`, in RAM, given the full scales."""
        entries = self.format.entries(self.module, scales) if self.scale_keys else {}
        return {self.prefix + suffix: value.detach().to("cpu", copy=True) for suffix, value in entries.items()}

    @property
    def stored_keys(self) -> list[str]:
        """The checkpoint's keys for the tensors inside a packing."""
        return [self.prefix + part.suffix for part in self.packing.stored_parts] if self.packing else []

    def split_entry(self, state_dict: MutableMapping[str, Any]) -> None:
        """Replace a full packed weight in `state_dict` with the checkpoint's own tensors."""
        weight: Any = state_dict.get(self.key)
        is_local = not (weight is None or weight.is_meta or hasattr(weight, "placements"))
        if self.packing and is_local and weight.ndim == 1 and weight.nbytes == self.packing.nbytes:
            parts = self.packing.split(state_dict.pop(self.key))
            state_dict.update({self.prefix + suffix: value for suffix, value in parts.items()})

    def join_entries(self, state_dict: MutableMapping[str, Any]) -> None:
        """Replace the checkpoint's own tensors in `state_dict` with the packed weight."""
        if self.packing and any(key in state_dict for key in self.stored_keys if key != self.key):
            if self.packing.stored_parts != self.packing.parts:
                raise ValueError(f"{self.key} needs another layer's scales, so only from_pretrained can load it.")
            parts = dict(zip(self.stored_keys, self.packing.parts, strict=True))
            for key, part in parts.items():
                if key not in state_dict or (state_dict[key].dtype, state_dict[key].shape) != (part.dtype, part.shape):
                    raise ValueError(f"The state dict must have {key}, as {part.dtype} of shape {part.shape}.")
            state_dict[self.key] = self.packing.join({part.suffix: state_dict.pop(key) for key, part in parts.items()})


def quantized_weights(model: nn.Module, prefix: str = "", recurse: bool = True) -> list[QuantizedWeight]:
    """The quantized parameters of a model. The arguments are those of `named_parameters`; a prefix ends in a dot."""
    found = []
    for path, module in model.named_modules(remove_duplicate=False) if recurse else [("", model)]:
        own = [(name, packing.format, packing) for name, packing in vars(module).get("packings", {}).items()]
        own += [(name, of, each) for of in FORMATS if of.has_own_layers for name, each in of.decoders(module).items()]
        found += [QuantizedWeight(module, *each, prefix + key_prefix(path)) for each in own]
    return found


def prepare_layers(model: nn.Module) -> None:
    """Ready the model's quantized linear layers for weights that are gathered and freed."""
    for weight in quantized_weights(model):
        if not weight.is_stack:
            weight.format.prepare(weight.module, plain_weight=False)


def key_prefix(path: str) -> str:
    """A module's prefix in a state dict, which leaves out the wrappers of FSDP and of activation checkpointing."""
    return "".join(f"{part}." for part in path.split(".") if part and not part.endswith("_wrapped_module"))
