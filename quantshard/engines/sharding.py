"""Shards and unshards a parameter together with its scales, and remembers the models that are sharded."""

import functools
import gc
import weakref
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
from quantshard.engines import edits
from quantshard.formats import Scales, format_of, is_packed

_HAND_OVER = "hand the model to its engine"
_HAND_OVER_SECONDS = 10.0

_load_groups: "weakref.WeakKeyDictionary[nn.Module, ProcessGroup | None]" = weakref.WeakKeyDictionary()


def scales_of(weight: Tensor) -> Scales | None:
    """The scales kept beside a quantized weight, as bitsandbytes' are, or None."""
    return quant_format.scales(weight) if (quant_format := format_of(weight)) else None


def scale_tensors(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The tensors of scales of those parameters that have them."""
    return [scales.tensor for parameter in parameters if (scales := scales_of(parameter))]


def with_scales(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The parameters, followed by their tensors of scales."""
    parameters = list(parameters)
    return parameters + scale_tensors(parameters)


def _is_alias(value: object, parameter: Tensor) -> bool:
    """Whether an attribute of a parameter is another reference to its data, which would keep that alive.

    transformers 4 moves a packed weight to the CPU, and leaves such a reference behind on the GPU.
    """
    if not isinstance(value, Tensor):
        return False
    is_alike = (value.shape, value.dtype) == (parameter.shape, parameter.dtype)
    return is_alike and (is_packed(parameter) or value.is_set_to(parameter.data))


def shard_parameter(parameter: nn.Parameter, placement: Placement, shards_scales: bool, name: str) -> None:
    """Keep only this rank's shard of a parameter that is the same on every rank. `name` is for messages."""
    if not is_shard(parameter):
        full, attributes = parameter.data, vars(parameter)
        aliases = [key for key, value in attributes.items() if _is_alias(value, parameter)]
        set_shard(parameter, placement.shard_of(full), is_packed(parameter))
        attributes.update(dict.fromkeys(aliases, parameter.data))
    if shards_scales and (scales := scales_of(parameter)) and not is_shard(tensor := scales.tensor):
        shard = placement.for_scales.shard_of(tensor.data)
        setattr(
            scales.owner,
            scales.name,
            set_shard(tensor, shard) if isinstance(tensor, ShardedParameter) else new_sharded_parameter(shard),
        )
    for tensor, suffix in zip(with_scales([parameter]), ("", "'s scales"), strict=False):
        if own := local_shard(tensor):
            own.name = name + suffix


def broadcast_and_shard(parameter: nn.Parameter, placement: Placement, shards_scales: bool, name: str) -> None:
    """Shard a parameter that may differ between ranks. Rank 0's values win, as they do in an engine."""
    if not (is_shard(parameter) or is_packed(parameter)):
        full = broadcast_from_rank0(
            parameter.data, placement.group.device, "share a new parameter", placement.group.load_group
        )
        set_shard(parameter, placement.shard_of(full))
    shard_parameter(parameter, placement, shards_scales, name)


def unshard(parameter: nn.Parameter, purpose: str | None) -> Callable[[nn.Parameter], None]:
    """All-gather a parameter and its scales in place. Returns a function that reshards it, or its replacement."""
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
    """The process group that loaded these shards, or None if all ranks did."""
    return next((shard.group.load_group for shard in map(local_shard, parameters) if shard), None)


def barrier_before_engine(model: nn.Module) -> None:
    """Wait for all ranks before an engine takes over a sharded model.

    If one rank is waiting alone to read a parameter, the job fails here instead of hanging in the engine's
    collectives.
    """
    if any(map(is_shard, model.parameters())):
        rendezvous = Rendezvous(_HAND_OVER, load_group_of(model.parameters()))
        # This is the last moment at which the shards are as they were loaded.
        edited = rendezvous.exchange(_HAND_OVER, edits.find(model), _union, timeout=_HAND_OVER_SECONDS)
        edits.mark(model, set(edited or ()))


def _union(lists: list[list[str]]) -> list[str]:
    return sorted(set().union(*lists))


def register_sharded_model(model: nn.Module, load_group: ProcessGroup | None = None) -> None:
    """Remember a sharded model. `load_group` has the ranks that loaded it, or is None if all did."""
    _load_groups.setdefault(model, load_group)


def was_sharded(model: nn.Module) -> bool:
    """Whether a load or an engine has sharded this model, or a part of it."""
    return any(module in _load_groups for module in model.modules())


def load_group_of_model(model: nn.Module) -> ProcessGroup | None:
    """The process group that loaded this model or a part of it, or None if all ranks did."""
    return next(filter(None, map(_load_groups.get, model.modules())), None) or load_group_of(model.parameters())


def any_sharded_model() -> bool:
    """Whether a sharded model is still alive in this process."""
    if _load_groups:
        gc.collect()  # A model has reference cycles.
    return bool(_load_groups)
