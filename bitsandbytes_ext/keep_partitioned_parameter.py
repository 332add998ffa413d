"""`to()` that changes nothing returns the parameter itself, as `torch.Tensor.to` does."""

import torch

from quantshard import core
from quantshard.engines import zero3_partitions
from quantshard.patch import Hook, Original, Patch


def _to(original: Original, weight: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    moved = original(weight, *args, **kwargs)
    unchanged = (moved.device, moved.dtype) == (weight.device, weight.dtype)
    # A new object would lack the attributes by which ZeRO-3 gathers it.
    return weight if unchanged and zero3_partitions.is_partitioned(weight) and core.is_packed(weight) else moved


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, DoRA fails with \"'Params4bit' object has no attribute 'ds_status'\"",
    landed="bitsandbytes.nn.modules:_must_keep_identity",
    hooks=(
        Hook("bitsandbytes.nn.modules:Params4bit.to", _to),
        Hook("bitsandbytes.nn.modules:Int8Params.to", _to),
    ),
)
