"""Under ZeRO-3, a `to()` that changes nothing returns the parameter itself, as `torch.Tensor.to` does."""

import torch

from quantshard.engines.zero3 import partitions
from quantshard.formats import is_packed
from quantshard.patching import Hook, Patch, Proceed


def _to(proceed: Proceed, self: torch.Tensor) -> torch.Tensor:
    moved = proceed()
    unchanged = (moved.device, moved.dtype) == (self.device, self.dtype)
    # A new object would lack the attributes by which ZeRO-3 gathers it.
    return self if unchanged and partitions.is_partitioned(self) and is_packed(self) else moved


PATCH = Patch(
    module=__name__,
    symptom="Under ZeRO-3, DoRA fails with \"'Params4bit' object has no attribute 'ds_status'\"",
    landed=("bitsandbytes.nn.modules:_must_keep_identity",),
    hooks=tuple(Hook(f"bitsandbytes.nn.modules:{name}.to", _to) for name in ("Params4bit", "Int8Params")),
)
