"""Cuts a whole parameter down to shares, together with the scales that its format keeps beside it."""

import functools
from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from quantshard.distributed import (
    Placement,
    Rendezvous,
    ShardedParameter,
    broadcast_from_rank0,
    gather_in_place,
    is_shard,
    local_shard,
    new_sharded_parameter,
    set_shard,
)
from quantshard.formats import Scales, format_of, is_packed

_HAND_OVER = "hand the model to its engine"
_HAND_OVER_SECONDS = 10.0


def scales_of(weight: Tensor) -> Scales | None:
    return found.scales(weight) if (found := format_of(weight)) else None


def scale_tensors(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [scales.tensor for parameter in parameters if (scales := scales_of(parameter))]


def with_scales(parameters: Iterable[Tensor]) -> list[Tensor]:
    parameters = list(parameters)
    return parameters + scale_tensors(parameters)


def _is_second_handle(value: object, parameter: Tensor) -> bool:
    """transformers 4 moves a packed weight to the CPU, and leaves such a handle behind on the GPU."""
    if not isinstance(value, Tensor):
        return False
    is_alike = (value.shape, value.dtype) == (parameter.shape, parameter.dtype)
    return is_alike and (is_packed(parameter) or value.is_set_to(parameter.data))


def shard_parameter(parameter: nn.Parameter, placement: Placement, shards_scales: bool, name: str) -> None:
    """Keep only this rank's share of a parameter that is the same on every rank."""
    if not is_shard(parameter):
        whole, attributes = parameter.data, vars(parameter)
        aliases = [key for key, value in attributes.items() if _is_second_handle(value, parameter)]
        set_shard(parameter, placement.shard_of(whole), is_packed(parameter))
        attributes.update(dict.fromkeys(aliases, parameter.data))
    if shards_scales and (scales := scales_of(parameter)) and not is_shard(tensor := scales.tensor):
        shard = placement.for_scales.shard_of(tensor.data)
        setattr(
            scales.owner,
            scales.name,
            set_shard(tensor, shard) if isinstance(tensor, ShardedParameter) else new_sharded_parameter(shard),
        )
    for tensor, suffix in zip(with_scales([parameter]), ("", "'s scales"), strict=False):
        if held := local_shard(tensor):
            held.name = name + suffix


def broadcast_and_shard(parameter: nn.Parameter, placement: Placement, shards_scales: bool, name: str) -> None:
    """The same, for a parameter that the ranks may have set differently. Rank 0's values count, as in an engine."""
    if not (is_shard(parameter) or is_packed(parameter)):
        whole = broadcast_from_rank0(
            parameter.data, placement.group.device, "share a new parameter", placement.group.load_group
        )
        set_shard(parameter, placement.shard_of(whole))
    shard_parameter(parameter, placement, shards_scales, name)


def unshard(parameter: nn.Parameter, purpose: str | None) -> Callable[[nn.Parameter], None]:
    """Make a parameter and its scales whole. The result cuts it, or its replacement, as it was cut before."""
    shard, shards_scales = local_shard(parameter), any(map(is_shard, scale_tensors([parameter])))
    gather_in_place(with_scales([parameter]), purpose)
    if shard is None:
        return lambda current: None
    return functools.partial(
        broadcast_and_shard,
        placement=Placement(shard.group, shard.multiple),
        shards_scales=shards_scales,
        name=shard.name,
    )


def load_group_of(parameters: Iterable[Tensor]) -> ProcessGroup | None:
    """The ranks that loaded these shares together, if not all did."""
    return next((shard.group.load_group for shard in map(local_shard, parameters) if shard), None)


def barrier_before_engine(model: nn.Module) -> None:
    """A rank that waits alone to read a parameter fails now, where the others would enter the engine's collectives."""
    if any(map(is_shard, model.parameters())):
        Rendezvous(_HAND_OVER, load_group_of(model.parameters())).exchange(_HAND_OVER, patience=_HAND_OVER_SECONDS)
