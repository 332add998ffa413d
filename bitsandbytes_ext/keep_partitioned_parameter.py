"""`to()` that changes nothing returns the parameter itself, as `torch.Tensor.to` does."""

from typing import Any

import torch

from quantshard.core.format import is_packed
from quantshard.engines.zero3_partitions import is_partitioned
from quantshard.patch import Hook, Original, Patch


def _to(original: Original, weight: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    moved = original(weight, *args, **kwargs)
    unchanged = (moved.device, moved.dtype) == (weight.device, weight.dtype)
    # A new object would lack the attributes by which ZeRO-3 gathers it.
    return weight if unchanged and is_partitioned(weight) and is_packed(weight) else moved


PATCH = Patch(
    id="keep_partitioned_parameter",
    library="bitsandbytes",
    symptom="Under ZeRO-3, DoRA fails with \"'Params4bit' object has no attribute 'ds_status'\"",
    landed="bitsandbytes.nn.modules:_must_keep_identity",
    hooks=(
        Hook("bitsandbytes.nn.modules:Params4bit.to", _to),
        Hook("bitsandbytes.nn.modules:Int8Params.to", _to),
    ),
)
