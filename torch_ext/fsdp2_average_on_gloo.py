"""Backport: gloo averages when FSDP2 asks it to. It used to sum, so gradients grew with the number of ranks."""

import torch.distributed as dist
from torch import Tensor

from quantshard.patching import Hook, Patch, Proceed


def _reduce_scatter(
    proceed: Proceed, output: Tensor, op: object, group: dist.ProcessGroup | None, async_op: bool
) -> object:
    return _average(proceed, output, op, group, async_op)


def _average(proceed: Proceed, tensor: Tensor, op: object, group: dist.ProcessGroup | None, async_op: bool) -> object:
    """Runs an averaging collective as a sum, and divides its result `tensor` by the number of ranks."""
    if async_op or op != dist.ReduceOp.AVG or not (tensor.is_cpu and "gloo" in dist.get_backend(group)):
        return proceed()
    proceed(op=dist.ReduceOp.SUM)
    tensor.div_(dist.get_world_size(group))
    return None


PATCH = Patch(
    module=__name__,
    symptom="On CPU ranks, FSDP2 sums gradients where it should average them",
    fixed_in="torch>=2.9",
    hooks=(
        Hook("torch.distributed:reduce_scatter_tensor", _reduce_scatter),
        Hook("torch.distributed:all_reduce", _average),
    ),
)
