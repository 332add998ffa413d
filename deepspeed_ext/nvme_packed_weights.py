"""Packed weights go to NVMe and back as bytes, although the swapper's buffers have the engine's dtype."""

from typing import Any

import torch

from quantshard import ranges
from quantshard.engines.zero3 import engine as zero3
from quantshard.engines.zero3.repeated_init import SWAPPER
from quantshard.formats import is_packed
from quantshard.patching import Hook, Patch, Proceed, after, before


def _buffer_length(swapper: Any, param: torch.Tensor, numel: int) -> int:
    """How many elements of a swap buffer `numel` elements of `param` take."""
    return ranges.ceil_div(numel * param.element_size(), swapper.swap_element_size)


def _as_partition(buffer: torch.Tensor, param: torch.Tensor, numel: int) -> torch.Tensor:
    """A view of the start of a swap buffer as a `[numel]` tensor in the dtype of `param`."""
    return buffer.view(torch.uint8)[: numel * param.element_size()].view(param.dtype)


def _choose_buffer_dtype(self: Any, module: torch.nn.Module) -> None:
    """Picks an unquantized parameter's dtype for the buffers. DeepSpeed would take the first parameter's."""
    self.dtype = min(module.parameters(), key=is_packed).dtype


def _get_buffer(proceed: Proceed, self: Any, param: torch.Tensor, numel: int) -> object:
    if not is_packed(param):
        return proceed()
    stand_in = torch.empty(0, dtype=self.dtype)  # A swapper that knows packed weights would count the bytes again.
    stand_in.ds_id = param.ds_id
    return _as_partition(proceed(param=stand_in, numel=_buffer_length(self, param, numel)), param, numel)


def _track_numel(self: Any, params: list[torch.Tensor]) -> None:
    for param in filter(is_packed, params):
        self.param_id_to_numel[param.ds_id] = _buffer_length(self, param, param.ds_tensor.ds_numel)


def _synchronize_reads(proceed: Proceed, self: Any) -> None:
    arriving = list(filter(is_packed, self.inflight_params))
    proceed()
    for param in arriving:
        param.ds_tensor.data = _as_partition(param.ds_tensor.data, param, param.ds_tensor.ds_numel)


PATCH = Patch(
    module=__name__,
    symptom="NVMe offload casts packed weights to the engine's dtype",
    optional=("bitsandbytes",),
    landed=(f"{SWAPPER}._as_partition",),
    hooks=(
        before(f"{zero3.OFFLOAD}._convert_to_zero_parameters", _choose_buffer_dtype),
        Hook(f"{SWAPPER}.get_buffer", _get_buffer),
        after(f"{SWAPPER}._track_numel", _track_numel),
        Hook(f"{SWAPPER}.synchronize_reads", _synchronize_reads),
    ),
)
