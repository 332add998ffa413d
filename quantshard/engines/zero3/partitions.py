"""Reads and writes the parameters that ZeRO-3 has partitioned. They are known by their attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from quantshard.distributed import Shard, ShardGroup, broadcast_from_rank0
from quantshard.formats import format_of, format_owning, is_packed
from quantshard.nn import prepare_layers


def is_partitioned(tensor: object) -> bool:
    return "ds_id" in getattr(tensor, "__dict__", ())


def is_released(tensor: Any) -> bool:
    """Partitioned, and not gathered at the moment."""
    return is_partitioned(tensor) and tensor.ds_status.name != "AVAILABLE"


def as_partition(own: Tensor) -> Tensor:
    from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus

    own.ds_numel, own.status, own.final_location = len(own), PartitionedParamStatus.AVAILABLE, None
    return own


def install(init: Any, parameter: nn.Parameter, own: Tensor) -> None:
    """`zero.Init` can only cut a partition out of a whole tensor, and we have just the partition."""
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
    """None if DeepSpeed must do the reading: from NVMe, from its own quantized form, or within MiCS's groups."""
    if not is_released(tensor):
        return None
    own, ranks = tensor.ds_tensor, tensor.ds_process_group
    group = ShardGroup(dist.get_rank(ranks), dist.get_world_size(ranks), tensor.device, own.device, False, ranks)
    shard = Shard(group, tensor.ds_shape, own.detach(), name)
    return shard if shard.fits_group and not hasattr(own, "ds_quant_scale") else None


def gather(tensor: Tensor) -> Tensor:
    _fill(tensor)
    whole = tensor.data
    tensor.partition()
    return whole


def _fill(parameter: nn.Parameter) -> None:
    """A cast of the empty tensor, such as `prepare_model_for_kbit_training` makes, outlives the gather."""
    dtype = parameter.dtype
    parameter.all_gather()
    parameter.data = parameter.data.to(dtype)


def store(parameter: nn.Parameter, whole: Tensor) -> None:
    """Replace the values with `whole`, which must be the same on all ranks, and release the parameter."""
    parameter.ds_status = type(parameter.ds_status).AVAILABLE
    parameter.data = whole.detach().to(parameter.device, parameter.dtype).view(parameter.ds_shape)
    parameter.partition(has_been_updated=True)


@contextmanager
def editing(layer: nn.Module, name: str) -> Iterator[None]:
    """Inside the block the layer's parameter is whole, and may be changed or replaced."""
    parameter = layer._parameters[name]
    was_released = is_released(parameter)
    _fill(parameter)
    try:
        yield
    finally:
        _write_back(layer, name, parameter)
        if not was_released:
            parameter.all_gather()


def _write_back(layer: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """The engine knows parameters by identity, so a replacement's values go into the object that it replaced."""
    current = layer._parameters.get(name)
    if current is parameter and is_released(parameter):
        return  # An inner `GatheredParameters` has stored it.
    if is_packed(parameter) and format_owning(current) and not is_packed(current):
        # On a GPU, OLoRA leaves an 8-bit weight in floats: bitsandbytes packs one only on its way from the CPU.
        current = layer._parameters[name] = current.to("cpu").to(parameter.device)
    if (found := format_of(current)) is None:
        store(parameter, broadcast_from_rank0(current, parameter.device))
    elif current is parameter:
        parameter.partition()
    else:
        entries = found.entries(layer, scales.tensor if (scales := found.scales(current)) else None)
        layer._parameters[name] = parameter
        found.restore(layer, entries)
        store(parameter, current.data)
    layer._parameters[name] = parameter
    prepare_layers(layer)
