"""What bitsandbytes keeps with a quantized weight, and under which keys it saves it."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from quantshard.errors import UnsupportedSetupError
from quantshard.sharding.deferred import defer, new_deferred, share_in
from quantshard.sharding.share import ShardGroup, copy_from_rank0

KERNEL_ALIGNMENT = 16
"""bitsandbytes' CUDA kernels read a weight this many bytes at a time, and crash unless it starts at a multiple."""

SCALE_SUFFIXES = (
    "weight.absmax",
    "weight.quant_map",
    "weight.nested_absmax",
    "weight.nested_quant_map",
    "weight.quant_state.bitsandbytes__nf4",
    "weight.quant_state.bitsandbytes__fp4",
    "SCB",
    "weight_format",
)
_LOSSY_OPTIONS = (
    "zero_quantized_weights",
    "zero_quantized_nontrainable_weights",
    "stage3_use_all_reduce_for_fetch_params",
    "use_all_reduce_for_fetch_params",
)


def quant_state(weight: Any) -> Any:
    """The state of a quantized 4-bit weight; None for any other tensor."""
    return getattr(weight, "__dict__", {}).get("quant_state")


def is_8bit(weight: Any) -> bool:
    return type(weight).__name__ == "Int8Params" and weight.dtype == torch.int8


def is_packed(weight: Any) -> bool:
    return quant_state(weight) is not None or is_8bit(weight)


def layer_state(module: torch.nn.Module) -> Any:
    """A 4-bit layer's state. FSDP swaps the weight for a plain tensor, and then only the layer has it."""
    return quant_state(module._parameters.get("weight")) or vars(module).get("quant_state")


def row_scales(module: torch.nn.Module) -> torch.Tensor | None:
    """An 8-bit layer's scales, which move from the weight to the layer in the first forward pass."""
    weight = module._parameters.get("weight")
    if not is_8bit(weight):
        return None
    return weight.SCB if weight.SCB is not None else module.state.SCB


def follow_weight(layer: Any) -> None:
    """An 8-bit layer has a second handle on its weight, `state.CB`. Make it read the parameter's current data."""
    weight = layer._parameters.get("weight")
    if is_8bit(weight):
        layer.state.SCB, weight.CB = row_scales(layer), None
        if "layer" not in vars(layer.state):
            layer.state.layer, layer.state.__class__ = layer, _following_class(layer.state.__class__)


@functools.cache
def _following_class(base: type) -> type:
    weight_data = property(lambda state: state.layer._parameters["weight"].data, lambda state, value: None)
    return type(base.__name__, (base,), {"CB": weight_data})


def quantized_layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each quantized linear layer, with the prefix of its keys in a state dict."""
    for name, module in model.named_modules(remove_duplicate=False):
        if layer_state(module) is not None or row_scales(module) is not None:
            yield key_prefix(name), module


def key_prefix(path: str) -> str:
    """FSDP and activation checkpointing put wrappers in a module's path, but not in its keys."""
    return "".join(f"{part}." for part in path.split(".") if part and not part.endswith("_wrapped_module"))


def is_wrapped_by_fsdp(layer: torch.nn.Module) -> bool:
    return hasattr(layer, "_wrapped_by_fsdp") or hasattr(layer.weight, "placements")


def scale_keys(prefix: str) -> list[str]:
    return [prefix + suffix for suffix in SCALE_SUFFIXES]


def scale_entries(prefix: str, module: torch.nn.Module, absmax: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """What a checkpoint needs beside a layer's packed weight, given its whole 4-bit scales."""
    if (scales := row_scales(module)) is not None:
        return {f"{prefix}SCB": scales.detach().cpu(), f"{prefix}weight_format": torch.tensor(0, dtype=torch.uint8)}
    entries = {**layer_state(module).as_dict(packed=True), "absmax": absmax}
    return {f"{prefix}weight.{key}": value.detach().to("cpu", copy=True) for key, value in entries.items()}


def refuse_lossy_zero3(settings: Mapping[str, Any]) -> None:
    """These options round or add up whatever they move, and packed bytes are not numbers."""
    for option in _LOSSY_OPTIONS:
        if settings.get(option):
            raise UnsupportedSetupError(
                f"zero_optimization.{option} would corrupt bitsandbytes' packed weights. Turn it off."
            )


def keep_row_layout(module: torch.nn.Module) -> None:
    """On some CPUs bitsandbytes reorders a weight in place for inference, which the next gather would undo."""
    if hasattr(module, "support_avx512bf16_for_cpu"):
        module.support_avx512bf16_for_cpu = False


def scale_row(dtype: torch.dtype) -> int:
    """Scales are cut at multiples of 4 bytes, so that a rank's part can be viewed as any storage dtype."""
    return max(1, 4 // dtype.itemsize)


def defer_scales(state: Any, group: ShardGroup) -> None:
    if not share_in(state.absmax):
        state.absmax = new_deferred(group.share_of(state.absmax.detach(), scale_row(state.absmax.dtype)))


def defer_whole(parameter: torch.nn.Parameter, group: ShardGroup, with_scales: bool) -> None:
    """Keep only this rank's share of a parameter that every rank has whole."""
    if is_8bit(parameter):
        parameter.CB = None
    defer(parameter, group.share_of(parameter.data))
    if with_scales and (state := quant_state(parameter)) is not None:
        defer_scales(state, group)


def name_shares(parameter: torch.nn.Parameter, name: str) -> None:
    for tensor, suffix in ((parameter, ""), (getattr(quant_state(parameter), "absmax", None), ".absmax")):
        if share := share_in(tensor):
            share.name = name + suffix


def defer_rank0(parameter: torch.nn.Parameter, group: ShardGroup, with_scales: bool) -> None:
    """The same, for a parameter whose values may differ between ranks. Rank 0's count."""
    if not is_packed(parameter):
        parameter.data = copy_from_rank0(parameter, group.device, "share a new parameter")
    defer_whole(parameter, group, with_scales)
