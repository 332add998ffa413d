"""With a quantized model, ZeRO-3 reduces and measures adapter gradients in bulk, and not one tensor at a time."""

import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

import torch

from quantshard.engines import units
from quantshard.engines.zero3 import engine as zero3
from quantshard.formats import has_packed
from quantshard.patching import Hook, Patch, Proceed, before, patcher

_PRIVATE = "_DeepSpeedZeroOptimizer_Stage3__"
_REDUCE = f"{_PRIVATE}avg_scatter_grads"
_BUCKET_ELEMENTS = 2**21


def _set_up_optimizer(self: Any) -> None:
    """Replaces the optimizer's per-tensor methods with the bulk versions below."""
    self._updates_in_bulk = has_packed(self.module) and not getattr(self, "zenflow", False)
    if not self._updates_in_bulk:
        return
    if "NVTX_INJECTION64_PATH" not in os.environ:  # Then no profiler records the 45 ranges that a layer would mark.
        importlib.import_module("deepspeed.utils.nvtx").enable_nvtx = False  # type: ignore[attr-defined]
    trained = [each for group in self.fp16_groups for each in group]
    # DeepSpeed would free a gradient too early on a rank whose part of it is all padding.
    reach_all_ranks = all(each.partition_numel() * (self.partition_count - 1) < each.ds_numel for each in trained)
    if self.reduce_scatter and reach_all_ranks:
        self.contiguous_gradients = False  # A reduce-scatter copies the gradients into a buffer of its own.
        if not hasattr(self, "ipg_buckets"):  # Older releases delete their one buffer, whether they made it or not.
            setattr(self, f"{_PRIVATE}ipg_bucket_flat_buffer", torch.empty(0))
    # On the instance, since DeepSpeed's decorators hide these methods' signatures.
    setattr(self, _REDUCE, functools.partial(_reduce_bucket, getattr(self, _REDUCE)))
    if self.model_parallel_rank == 0:  # Other ranks count only some of the parameters.
        self.get_grad_norm_direct = functools.partial(_norm, self.get_grad_norm_direct)
    if hasattr(self, "_get_param_partition_rank"):
        self._get_param_partition_rank = functools.cache(self._get_param_partition_rank)


def _reduce_bucket(stock: Proceed, *args: object, **kwargs: object) -> object:
    """Runs DeepSpeed's reduction of one bucket of gradients with `_reduce_scatter`."""
    from deepspeed.runtime.zero import stage3

    with patcher.wrapping(stage3, "reduce_scatter_coalesced", _reduce_scatter):
        return stock(*args, **kwargs)


def _reduce_scatter(
    stock: Proceed, tensors: list[torch.Tensor], group: torch.distributed.ProcessGroup | None
) -> Sequence[torch.Tensor]:
    """Reduce-scatters gradients as one `[ranks, total / ranks]` buffer, and returns this rank's part of each.

    DeepSpeed builds the same buffer from one slice for each tensor and rank.
    """
    ranks = torch.distributed.get_world_size(group)
    if len(tensors) == 1 or any(each.numel() % ranks for each in tensors):
        return stock(tensors, group)
    rows = [each.view(ranks, each.numel() // ranks) for each in tensors]
    (own,) = stock([torch.cat(rows, dim=1)], group)
    return own.split([each.shape[1] for each in rows])


def _norm(stock: Proceed, gradients: list[torch.Tensor], *args: object, **kwargs: object) -> object:
    """Concatenates small flat gradients before taking their norm. DeepSpeed would copy each to float64 in turn."""
    count = _BUCKET_ELEMENTS // max([1, *(each.numel() for each in gradients)])
    if count > 1:
        gradients = [torch.cat(gradients[start : start + count]) for start in range(0, len(gradients), count)]
    return stock(gradients, *args, **kwargs)


def _visit_modules(proceed: Proceed, self: Any) -> object:
    """Speeds up the engine methods that iterate over all modules in every step."""
    if not getattr(self.optimizer, "_updates_in_bulk", False) or torch.compiler.is_compiling():
        return proceed()
    with units.walked_quickly(self.module):
        return proceed()


def _current_stream(proceed: Proceed, device_index: object) -> object:
    """A faster `torch.cuda.current_stream()`, which DeepSpeed calls three times for each gradient."""
    if device_index is not None or torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return proceed()
    return _stream(*torch._C._cuda_getCurrentStream(torch._C._cuda_getDevice()))


@functools.cache
def _stream(stream_id: int, device_index: int, device_type: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


PATCH = Patch(
    module=__name__,
    symptom="ZeRO-3 slices each adapter gradient once for each rank, and takes their norms one by one",
    uses=(f"{zero3.OPTIMIZER}.{_REDUCE}",),
    proposed_to="deepspeed",
    hooks=(
        before(f"{zero3.OPTIMIZER}._setup_for_real_optimizer", _set_up_optimizer),
        Hook(f"{zero3.ENGINE}.zero_grad", _visit_modules),
        Hook(f"{zero3.ENGINE}._forward_prologue", _visit_modules, "deepspeed>=0.17"),
        Hook(f"{zero3.ENGINE}._forward_epilogue", _visit_modules, "deepspeed>=0.17"),
        Hook("deepspeed.accelerator.cuda_accelerator:CUDA_Accelerator.current_stream", _current_stream),
    ),
)
