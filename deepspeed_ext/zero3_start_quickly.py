"""`deepspeed.initialize` starts a quantized model with a few collectives, instead of two for each adapter tensor."""

import gc
from typing import Any

import torch.distributed as dist
from torch import nn

from deepspeed_ext import zero3_gather_by_layer
from quantshard.engines.zero3 import byte_gather, engine as zero3, partitions
from quantshard.formats import has_packed
from quantshard.patching import Hook, Patch, Proceed, before, patcher

_BUCKET_BYTES = 2**25


class _QuietNames(dict[nn.Parameter, str]):
    """Parameter names with a short `repr`."""

    def __repr__(self) -> str:
        """DeepSpeed formats this dict for a message that it never prints. The usual `repr` reads every tensor."""
        return f"<the names of {len(self)} parameters>"


def _make_optimizer(proceed: Proceed, module: nn.Module, param_names: dict[nn.Parameter, str] | None = None) -> None:
    """Builds the ZeRO-3 optimizer with the garbage collector paused, and without formatting any tensor."""
    if not has_packed(module):
        return proceed()
    # DeepSpeed defines two classes for each module, which triggers full collections. It collects at the end anyway.
    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        proceed() if param_names is None else proceed(param_names=_QuietNames(param_names))
    finally:
        gc.set_threshold(*thresholds)


def _partition_new_parameters(proceed: Proceed, module: nn.Module) -> None:
    """Broadcasts the parameters that were added after the load in buckets, and not one by one."""
    from deepspeed import comm

    parameters = list(module.parameters())
    partitioned: Any = next(filter(partitions.is_partitioned, parameters), None)
    new = [each for each in parameters if not partitions.is_partitioned(each)]
    # Anything else has to be moved first, has scales to send, or belongs to a group of its own.
    are_plain = partitioned is not None and all(
        type(each) is nn.Parameter
        and each.device == partitioned.device
        and not hasattr(each, "ds_zero_partition_process_group")
        for each in new
    )
    if not (new and are_plain and has_packed(module)):
        return proceed()
    dist._broadcast_coalesced(partitioned.ds_process_group, [each.data for each in new], _BUCKET_BYTES)
    with patcher.wrapping(comm, "broadcast", lambda *args, **kwargs: None):
        proceed()


def _gather_trainable(self: Any) -> None:
    """Gathers the trainable parameters at once. DeepSpeed would gather each in turn, to register its hook."""
    trained = [each for group in self.fp16_groups for each in group if each.requires_grad]
    if byte_gather.can_gather(trained) and sum(map(_unsharded_bytes, trained)) <= max(
        map(_unsharded_bytes, self.module.parameters())
    ):
        byte_gather.gather_now(trained)  # No more memory than the largest parameter takes in any step.


def _unsharded_bytes(parameter: nn.Parameter) -> int:
    return parameter.ds_numel * parameter.element_size()


PATCH = Patch(
    module=__name__,
    symptom="deepspeed.initialize takes several times as long as a sharded load",
    requires=("zero3_gather_by_layer",),
    uses=("torch.distributed:_broadcast_coalesced",),
    proposed_to="deepspeed",
    hooks=(
        *zero3_gather_by_layer.PATCH.shared_hooks,  # They set up the gather that `_gather_trainable` uses.
        Hook(f"{zero3.OPTIMIZER}.__init__", _make_optimizer),
        Hook(f"{zero3.OFFLOAD}._convert_to_zero_parameters", _partition_new_parameters),
        before(f"{zero3.OPTIMIZER}.create_reduce_and_remove_grad_hooks", _gather_trainable),
    ),
)
