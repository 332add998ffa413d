"""The engine starts a quantized model with a few collectives, where it makes two for each adapter tensor."""

import gc
from typing import Any

import torch.distributed as dist
from torch import nn

from deepspeed_ext import zero3_gather_by_layer
from quantshard.engines.zero3 import byte_gather, partitions
from quantshard.engines.zero3 import engine as zero3
from quantshard.formats import has_packed
from quantshard.patching import patcher
from quantshard.patching.patch import Hook, Patch, Proceed

_BUCKET_BYTES = 2**25


class _Names(dict[nn.Parameter, str]):
    def __repr__(self) -> str:
        """DeepSpeed formats its arguments for a message that it does not print, which reads every adapter tensor."""
        return f"<the names of {len(self)} parameters>"


def _make_optimizer(proceed: Proceed, module: nn.Module, param_names: dict[nn.Parameter, str] | None = None) -> None:
    if not has_packed(module):
        return proceed()
    # It makes two classes for each module, which sets off full collections. It ends with one of its own.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        proceed() if param_names is None else proceed(param_names=_Names(param_names))
    finally:
        if was_collecting:
            gc.enable()


def _partition_new_parameters(proceed: Proceed, module: nn.Module) -> None:
    from deepspeed import comm

    parameters = list(module.parameters())
    old: Any = next(filter(partitions.is_partitioned, parameters), None)
    new = [each for each in parameters if not partitions.is_partitioned(each)]
    # Anything else has to be moved first, has scales to send, or belongs to a group of its own.
    are_plain = old is not None and all(
        type(each) is nn.Parameter
        and each.device == old.device
        and not hasattr(each, "ds_zero_partition_process_group")
        for each in new
    )
    if not (new and are_plain and has_packed(module)):
        return proceed()
    dist._broadcast_coalesced(old.ds_process_group, [each.data for each in new], _BUCKET_BYTES)
    with patcher.wrapping(comm, "broadcast", lambda *args, **kwargs: None):
        proceed()


def _create_gradient_hooks(proceed: Proceed, self: Any) -> None:
    """It gathers each parameter to hook it, and then releases it."""
    trained = [each for group in self.fp16_groups for each in group if each.requires_grad]
    if byte_gather.can_gather(trained) and sum(map(_size, trained)) <= max(map(_size, self.module.parameters())):
        byte_gather.gather_now(trained)  # No more memory than the largest parameter takes in any step.
    proceed()


def _size(parameter: nn.Parameter) -> int:
    return parameter.ds_numel * parameter.element_size()


PATCH = Patch(
    module=__name__,
    symptom="deepspeed.initialize takes several times as long as a sharded load",
    requires=("zero3_gather_by_layer",),
    proposed_to="deepspeed",
    hooks=(
        *zero3_gather_by_layer.PATCH.shared_hooks,  # They set up the gather that `_gather_trainable` uses.
        Hook(f"{zero3.OPTIMIZER}.__init__", _make_optimizer),
        Hook(f"{zero3.OFFLOAD}._convert_to_zero_parameters", _partition_new_parameters),
        Hook(f"{zero3.OPTIMIZER}.create_reduce_and_remove_grad_hooks", _create_gradient_hooks),
    ),
)
