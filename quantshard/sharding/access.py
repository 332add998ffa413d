"""Reading and rewriting sharded parameters, whoever sharded them.

A partitioned parameter is known by the attributes and methods that ZeRO-3 gives it, so nothing is imported.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from quantshard.sharding import packed
from quantshard.sharding.deferred import materialize, share_in
from quantshard.sharding.scales import scales_in
from quantshard.sharding.share import all_gather, as_words, assemble, copy_from_rank0


def is_partitioned(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id")


def is_released(tensor: Any) -> bool:
    """Whether reading the tensor's values would take the other ranks."""
    return share_in(tensor) is not None or (is_partitioned(tensor) and tensor.ds_status.name != "AVAILABLE")


def read_whole(tensor: Any) -> torch.Tensor:
    """A tensor's values, leaving it as sharded as it was. A collective, if it is released."""
    if share := share_in(tensor):
        return next(assemble([share], None))
    if hasattr(tensor, "full_tensor"):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()
    if not is_released(tensor):
        return tensor.data
    if tensor.ds_status.name == "INFLIGHT":  # A prefetch that only the engine can finish.
        group = tensor.ds_process_group
        own = tensor.ds_tensor.to(tensor.device)
        whole = own.new_empty(len(own) * dist.get_world_size(group))
        all_gather(whole, own, group)
        return whole[: tensor.ds_numel].view(tensor.ds_shape)
    _gather(tensor)
    whole = tensor.data
    tensor.partition()
    return whole


def _gather(parameter: Any) -> None:
    """A cast of the empty tensor, such as `prepare_model_for_kbit_training` makes, outlives the gather."""
    dtype = parameter.dtype
    parameter.all_gather()
    parameter.data = parameter.data.to(dtype)


def read_scales(state: Any) -> torch.Tensor | None:
    if state is None:
        return None
    scales = scales_in(state)
    return scales.decode(read_whole(scales.words)) if scales else read_whole(state.absmax)


def layer_scales(layer: Any) -> torch.Tensor | None:
    state = packed.layer_state(layer)
    if not (hasattr(layer.weight, "ds_scales") and is_released(layer.weight)):
        return read_scales(state)
    layer.weight.all_gather()  # A DeepSpeed that has our diff shows the scales only with their weight.
    absmax = state.absmax
    layer.weight.partition()
    return absmax


def write_partition(parameter: Any, whole: torch.Tensor) -> None:
    """Replace a partitioned parameter's values with `whole`, which must be the same on all ranks. Releases it."""
    parameter.ds_status = type(parameter.ds_status).AVAILABLE
    parameter.data = whole.detach().to(parameter.device, parameter.dtype).view(parameter.ds_shape)
    parameter.partition(has_been_updated=True)


def write_scales(state: Any, source: Any) -> None:
    """Give `state` the scales and settings of the whole state `source`."""
    vars(state).update({key: value for key, value in vars(source).items() if key != "absmax"})
    if scales := scales_in(state):
        write_partition(scales.words, as_words(source.absmax, scales.words.dtype, scales.words.ds_numel))
    else:
        state.absmax = source.absmax


@contextmanager
def editable(module: torch.nn.Module) -> Iterator[None]:
    """Inside the block `module`'s parameters are whole, and may be changed or replaced. It takes all ranks."""
    slots = [(owner, name, value) for owner in module.modules() for name, value in owner._parameters.items()]
    partitioned = [(*slot, is_released(slot[2])) for slot in slots if is_partitioned(slot[2])]
    deferred = []
    for owner, name, parameter in slots:
        if share := share_in(parameter):
            absmax = getattr(packed.quant_state(parameter), "absmax", None)
            deferred.append((owner, name, share.group, share_in(absmax) is not None))
            materialize([parameter, absmax], None)
    for _, _, parameter, _ in partitioned:
        _gather(parameter)
    try:
        yield
    finally:
        for owner, name, group, with_scales in deferred:
            packed.defer_rank0(owner._parameters[name], group, with_scales)
        for owner, name, parameter, was_released in partitioned:
            _write_back(owner, name, parameter)
            if not was_released:
                parameter.all_gather()


def _write_back(owner: torch.nn.Module, name: str, parameter: Any) -> None:
    """The engine knows parameters by identity, so a replacement's values go into the object that it replaced."""
    current = owner._parameters.get(name)
    if current is parameter and is_released(parameter):
        return  # An inner `GatheredParameters` has stored it.
    if not packed.is_packed(current):
        write_partition(parameter, copy_from_rank0(current, parameter.device))
    elif current is parameter:
        parameter.partition()
    else:
        if packed.is_8bit(parameter):
            parameter.SCB = owner.state.SCB = current.SCB
        else:
            write_scales(parameter.quant_state, current.quant_state)
            owner.quant_state = parameter.quant_state
        write_partition(parameter, current.data)
    owner._parameters[name] = parameter
    packed.follow_weight(owner)
