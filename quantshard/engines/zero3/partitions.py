"""Reads and writes the parameters that ZeRO-3 has partitioned, which are recognised by their attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from quantshard.distributed import Shard, ShardGroup, broadcast_from_rank0
from quantshard.formats import format_of, format_owning, is_packed
from quantshard.nn import prepare_layers


def is_partitioned(tensor: object) -> bool:
    """Whether ZeRO-3 has taken this parameter, be it gathered at the moment or not."""
    return "ds_id" in getattr(tensor, "__dict__", ())


def is_not_gathered(tensor: Any) -> bool:
    """Whether ZeRO-3 has taken this parameter, and has only this rank's partition of it at the moment."""
    return is_partitioned(tensor) and tensor.ds_status.name != "AVAILABLE"


def as_partition(own: Tensor) -> Tensor:
    """Give this rank's flat shard the attributes that DeepSpeed expects of a `ds_tensor`."""
    from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus

    own.ds_numel, own.status, own.final_location = len(own), PartitionedParamStatus.AVAILABLE, None
    return own


def install(init: Any, parameter: nn.Parameter, own: Tensor) -> None:
    """Make a ZeRO-3 parameter whose partition is `own`. `zero.Init` could only cut that out of a full tensor."""
    from deepspeed.accelerator import get_accelerator

    init._convert_to_deepspeed_param(parameter)
    if parameter.ds_persist:
        own = own.to(parameter.device)
    elif init.pin_memory:
        own = get_accelerator().pin_memory(own)
    parameter.ds_tensor, parameter.ds_numel_aligned = as_partition(own), len(own) * init.dp_world_size
    parameter.data = own.new_empty(0, device=parameter.device)
    parameter.ds_status = type(parameter.ds_status).NOT_AVAILABLE


def as_shard(name: str, tensor: Tensor) -> Shard | None:
    """A released parameter's partition as a `Shard`, or None for any other tensor.

    Also None if DeepSpeed must do the reading: from NVMe, from its own quantized form, or within MiCS's groups.
    """
    if not is_not_gathered(tensor):
        return None
    own, ranks = tensor.ds_tensor, tensor.ds_process_group
    group = ShardGroup(dist.get_rank(ranks), dist.get_world_size(ranks), tensor.device, own.device, False, ranks)
    shard = Shard(group, tensor.ds_shape, own.detach(), name)
    return shard if shard.fits_group and not hasattr(own, "ds_quant_scale") else None


def gather(tensor: Tensor) -> Tensor:
    """All-gather a parameter's values, and release it again. All ranks call this."""
    _gather_in_place(tensor)
    full = tensor.data
    tensor.partition()
    return full


def _gather_in_place(parameter: nn.Parameter) -> None:
    """All-gather a parameter, and keep any dtype that it was cast to while it was released.

    `prepare_model_for_kbit_training` makes such a cast.
    """
    dtype = parameter.dtype
    parameter.all_gather()
    parameter.data = parameter.data.to(dtype)


def store(parameter: nn.Parameter, full: Tensor) -> None:
    """Replace the values with `full`, which must be the same on all ranks, and release the parameter."""
    parameter.ds_status = type(parameter.ds_status).AVAILABLE
    parameter.data = full.detach().to(parameter.device, parameter.dtype).view(parameter.ds_shape)
    parameter.partition(has_been_updated=True)


@contextmanager
def editing(layer: nn.Module, name: str) -> Iterator[None]:
    """Inside the block the layer's parameter is unsharded, and may be changed or replaced."""
    parameter = layer._parameters[name]
    was_not_gathered = is_not_gathered(parameter)
    _gather_in_place(parameter)
    try:
        yield
    finally:
        _write_back(layer, name, parameter)
        if not was_not_gathered:
            parameter.all_gather()


def _write_back(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Partition an edited parameter. If it was replaced, the new values go into the old object.

    DeepSpeed knows parameters by their identity.
    """
    current = layer._parameters.get(name)
    if current is parameter and is_not_gathered(parameter):
        return  # An inner `GatheredParameters` has stored it.
    if is_packed(parameter) and format_owning(current) and not is_packed(current):
        # On a GPU, OLoRA leaves an 8-bit weight in floats: bitsandbytes packs one only on its way from the CPU.
        current = layer._parameters[name] = current.to("cpu").to(parameter.device)
    if (quant_format := format_of(current)) is None:
        store(parameter, broadcast_from_rank0(current, parameter.device))
    elif current is parameter:
        parameter.partition()
    else:
        entries = quant_format.entries(layer, scales.tensor if (scales := quant_format.scales(current)) else None)
        layer._parameters[name] = parameter
        quant_format.restore(layer, entries)
        store(parameter, current.data)
    layer._parameters[name] = parameter
    prepare_layers(layer)
