"""Reading and rewriting sharded parameters, whoever sharded them.

A partitioned parameter is known by the attributes and methods that ZeRO-3 gives it, so nothing is imported.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from quantshard.sharding import packed, ranges
from quantshard.sharding.deferred import materialize, share_in
from quantshard.sharding.scales import scales_in
from quantshard.sharding.share import ShardGroup, Share, as_words, assemble, copy_from_rank0


def is_partitioned(tensor: Any) -> bool:
    return hasattr(tensor, "ds_id")


def is_released(tensor: Any) -> bool:
    """Whether reading the tensor's values would take the other ranks."""
    return share_in(tensor) is not None or (is_partitioned(tensor) and tensor.ds_status.name != "AVAILABLE")


def is_sharded(tensor: Any) -> bool:
    """The same, counting FSDP2's tensors too."""
    return is_released(tensor) or hasattr(tensor, "placements")


def read_whole(tensor: Any) -> torch.Tensor:
    """A tensor's values, leaving it as sharded as it was. A collective, if it is sharded."""
    return next(read_all({"a tensor": tensor}, None))


def read_all(tensors: Mapping[str, Any], purpose: str | None) -> Iterator[Any]:
    """`read_whole` of each, with one collective per bucket of small ones."""
    shares = [share_in(tensor) or _partition_as_share(name, tensor) for name, tensor in tensors.items()]
    wholes = assemble(filter(None, shares), purpose)
    for tensor, share in zip(tensors.values(), shares, strict=True):
        yield next(wholes).to(tensor.dtype) if share else read_through_engine(tensor)


def _partition_as_share(name: str, tensor: Any) -> Share | None:
    """None if DeepSpeed must do the reading: from NVMe, from its own quantized form, or within MiCS's groups."""
    if not is_released(tensor):
        return None
    own, group = tensor.ds_tensor, tensor.ds_process_group
    size = dist.get_world_size(group)
    if hasattr(own, "ds_quant_scale") or own.shape != (ranges.chunk_length(tensor.ds_numel, size),):
        return None
    ranks = ShardGroup(dist.get_rank(group), size, tensor.device, own.device, process_group=group)
    return Share(ranks, tensor.ds_shape, own.detach(), name)


def read_through_engine(tensor: Any) -> Any:
    if hasattr(tensor, "full_tensor"):
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    if not is_released(tensor):
        return tensor.data if isinstance(tensor, torch.Tensor) else tensor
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


def read_scale_entries(layers: Mapping[str, Any], keep: bool, purpose: str | None = None) -> dict[str, torch.Tensor]:
    """What a checkpoint needs beside the packed weights of `layers`, given by prefix. Empty without `keep`."""
    states = {prefix: packed.layer_state(layer) for prefix, layer in layers.items()}
    stored = {
        f"{prefix}weight.absmax": scales.words if (scales := scales_in(state)) else getattr(state, "absmax", None)
        for prefix, state in states.items()
    }
    entries = {}
    for (prefix, layer), absmax in zip(layers.items(), read_all(stored, purpose), strict=True):
        if scales := scales_in(states[prefix]):
            absmax = scales.decode(absmax)
        elif hasattr(layer.weight, "ds_scales") and is_released(layer.weight):
            layer.weight.all_gather()  # A DeepSpeed that has our diff shows the scales only with their weight.
            absmax = states[prefix].absmax
            layer.weight.partition()
        if keep:
            entries.update(packed.scale_entries(prefix, layer, absmax))
    return entries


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
