"""With `cpu_ram_efficient_loading`, rank 0's new heads and adapters reach the other ranks of a 4-bit model too.

transformers initialises missing weights on rank 0 only, and accelerate skips its broadcast for 4-bit models.
"""

from typing import Any

import torch

from accelerate_ext.fsdp2_packed_weights import PREPARE_MODEL
from quantshard.errors import UnsupportedSetupError
from quantshard.patch import Hook, Original, Patch
from quantshard.sharding import packed
from quantshard.sharding.deferred import share_in
from quantshard.sharding.share import as_bytes, copy_from_rank0

_BUCKET_BYTES = 2**24


def _prepare_model(original: Original, accelerator: Any, model: torch.nn.Module) -> Any:
    plugin = accelerator.state.fsdp_plugin
    if not (plugin.cpu_ram_efficient_loading and any(map(packed.is_packed, model.parameters()))):
        return original(accelerator, model)
    _refuse_missing_weights(model, accelerator.device)
    bucket: list[torch.Tensor] = []
    for tensor in (*model.parameters(), *model.buffers()):
        if share_in(tensor) or packed.is_packed(tensor) or hasattr(tensor, "placements") or not tensor.numel():
            continue
        if bucket and tensor.nbytes + sum(other.nbytes for other in bucket) > _BUCKET_BYTES:
            _broadcast(bucket, accelerator.device)
            bucket = []
        bucket.append(tensor)
    if bucket:
        _broadcast(bucket, accelerator.device)
    # Older releases would now broadcast the state dict, and rank 0 alone fails on its scales.
    plugin.cpu_ram_efficient_loading = False
    try:
        return original(accelerator, model)
    finally:
        plugin.cpu_ram_efficient_loading = True


def _refuse_missing_weights(model: torch.nn.Module, device: torch.device) -> None:
    missing = torch.tensor(sum(parameter.is_meta for parameter in model.parameters()), device=device)
    torch.distributed.all_reduce(missing)
    if missing:
        raise UnsupportedSetupError(
            "Some ranks have this 4-bit model on the meta device, as transformers 4 leaves it, and FSDP2 cannot fill "
            "it in. Upgrade to transformers 5, use FSDP1, or turn cpu_ram_efficient_loading off."
        )


def _broadcast(tensors: list[torch.Tensor], device: torch.device) -> None:
    data = copy_from_rank0(torch.cat([as_bytes(tensor.data).to(device) for tensor in tensors]), device)
    for tensor, received in zip(tensors, data.split([tensor.nbytes for tensor in tensors]), strict=True):
        tensor.data.copy_(received.clone().view(tensor.dtype).view(tensor.shape))


PATCH = Patch(
    id="fsdp2_sync_new_weights",
    library="accelerate",
    symptom="Under FSDP2, a 4-bit model's new head is uninitialised memory on all ranks but the first",
    needs=("bitsandbytes",),
    fixed_in="accelerate<1.6",
    landed="accelerate.utils.fsdp_4bit:broadcast_unquantized",
    hooks=(Hook(PREPARE_MODEL, _prepare_model, ("accelerator", "model")),),
)
