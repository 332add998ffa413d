"""With `cpu_ram_efficient_loading`, rank 0's new heads and adapters reach the other ranks of a 4-bit model too.

transformers initialises missing weights on rank 0 only, and accelerate skips its broadcast for 4-bit models.
"""

from typing import Any

import torch

from quantshard import errors
from quantshard.engines import access
from quantshard.engines.fsdp import fsdp2
from quantshard.engines.sharding import barrier_before_engine
from quantshard.formats import has_packed, is_packed
from quantshard.patching import Hook, Patch, Proceed, patcher

_BUCKET_BYTES = 2**24


def _prepare_model(proceed: Proceed, accelerator: Any, model: torch.nn.Module) -> object:
    """Broadcasts rank 0's unsharded, unquantized tensors before accelerate shards the model."""
    plugin = accelerator.state.fsdp_plugin
    if not (plugin.cpu_ram_efficient_loading and has_packed(model)):
        return proceed()
    barrier_before_engine(model)
    missing = torch.tensor(sum(parameter.is_meta for parameter in model.parameters()), device=accelerator.device)
    torch.distributed.all_reduce(missing)
    if missing:
        raise errors.UnsupportedSetupError(
            "Some ranks have this 4-bit model on the meta device, as transformers 4 leaves it, and FSDP2 cannot fill "
            "it in. Upgrade to transformers 5, use FSDP1, or turn cpu_ram_efficient_loading off."
        )
    tensors = [*model.parameters(), *model.buffers()]
    tensors = [tensor.data for tensor in tensors if not (access.is_sharded(tensor) or is_packed(tensor))]
    moved = [tensor.to(accelerator.device) for tensor in tensors]
    torch.distributed._broadcast_coalesced(torch.distributed.group.WORLD, moved, _BUCKET_BYTES, 0)
    for tensor, received in zip(tensors, moved, strict=True):
        tensor.copy_(received)
    # Older releases would now broadcast the state dict, and rank 0 alone fails on its scales.
    with patcher.overriding(plugin, cpu_ram_efficient_loading=False):
        return proceed()


PATCH = Patch(
    module=__name__,
    symptom="Under FSDP2, a 4-bit model's new head is uninitialised memory on all ranks but the first",
    optional=("bitsandbytes",),
    fixed_in="accelerate<1.6",
    uses=("torch.distributed:_broadcast_coalesced",),
    landed=("accelerate.utils.fsdp_utils:_broadcast_unquantized_tensors",),
    hooks=(Hook(fsdp2.PREPARE_MODEL, _prepare_model, "accelerate>=1.6"),),
)
