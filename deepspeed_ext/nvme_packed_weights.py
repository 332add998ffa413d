"""Packed weights go to NVMe and back as bytes. The swapper's buffers have the engine's dtype, and count in it."""

from typing import Any

import torch

from quantshard import core
from quantshard.core import ranges
from quantshard.engines.zero3_repeated_init import SWAPPER
from quantshard.patch import Hook, Original, Patch


def _buffer_length(swapper: Any, param: torch.Tensor, numel: int) -> int:
    return ranges.ceil_div(numel * param.element_size(), swapper.swap_element_size)


def _as_partition(buffer: torch.Tensor, param: torch.Tensor, numel: int) -> torch.Tensor:
    return buffer.view(torch.uint8)[: numel * param.element_size()].view(param.dtype)


def _get_buffer(original: Original, swapper: Any, param: torch.Tensor, numel: int) -> object:
    if not core.is_packed(param):
        return original(swapper, param, numel)
    return _as_partition(original(swapper, param, _buffer_length(swapper, param, numel)), param, numel)


def _track_numel(original: Original, swapper: Any, params: list[Any]) -> None:
    original(swapper, params)
    for param in filter(core.is_packed, params):
        swapper.param_id_to_numel[param.ds_id] = _buffer_length(swapper, param, param.ds_tensor.ds_numel)


def _synchronize_reads(original: Original, swapper: Any) -> None:
    arriving = list(filter(core.is_packed, swapper.inflight_params))
    original(swapper)
    for param in arriving:
        param.ds_tensor.data = _as_partition(param.ds_tensor.data, param, param.ds_tensor.ds_numel)


PATCH = Patch(
    module=__name__,
    symptom="NVMe offload casts packed weights to the engine's dtype",
    needs=("bitsandbytes",),
    hooks=(
        Hook(f"{SWAPPER}.get_buffer", _get_buffer, ("param", "numel")),
        Hook(f"{SWAPPER}._track_numel", _track_numel, ("params",)),
        Hook(f"{SWAPPER}.synchronize_reads", _synchronize_reads),
    ),
)
