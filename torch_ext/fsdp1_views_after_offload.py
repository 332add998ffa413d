"""After a full state dict that was offloaded to the CPU, FSDP1's modules have their weights on the GPU again.

Without `use_orig_params`, they keep views of the CPU copy until their next forward pass. peft moves a prompt's tokens
to that weight's device, so rank 0 fails in the step after a checkpoint, and the other ranks wait for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quantshard.patching import Hook, Patch, Proceed


@contextmanager
def _to_cpu(proceed: Proceed, self: Any) -> Iterator[None]:
    with proceed():
        yield
    if not self._use_orig_params:
        self._use_unsharded_views(as_params=False)


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP1 on a GPU, prompt learning fails on rank 0 in the step after a checkpoint",
    uses=("torch.distributed.fsdp._flat_param:FlatParamHandle._use_unsharded_views",),
    landed=("torch.distributed.fsdp._flat_param:FlatParamHandle._refresh_tensor_views",),
    hooks=(Hook("torch.distributed.fsdp._flat_param:FlatParamHandle.to_cpu", _to_cpu),),
)
