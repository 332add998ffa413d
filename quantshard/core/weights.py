"""Cuts a whole parameter down to shares, together with the scales that its format keeps beside it."""

import functools
from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from quantshard.core.format import format_of, is_packed
from quantshard.core.parameter import Sharded, hold, is_share, make_whole, new_sharded, share_in
from quantshard.core.rendezvous import Agreement
from quantshard.core.scales import Scales
from quantshard.core.share import ShardGroup, copy_from_rank0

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


def cut(parameter: nn.Parameter, group: ShardGroup, cuts_scales: bool, name: str) -> None:
    """Keep only this rank's share of a parameter that is the same on every rank."""
    if not is_share(parameter):
        whole, attributes = parameter.data, vars(parameter)
        aliases = [key for key, value in attributes.items() if _is_second_handle(value, parameter)]
        hold(parameter, group.share_of(whole), is_packed(parameter))
        attributes.update(dict.fromkeys(aliases, parameter.data))
    if cuts_scales and (scales := scales_of(parameter)) and not is_share(tensor := scales.tensor):
        share = group.share_of(tensor.data, in_words=True)
        setattr(scales.owner, scales.name, hold(tensor, share) if isinstance(tensor, Sharded) else new_sharded(share))
    for tensor, suffix in zip(with_scales([parameter]), ("", "'s scales"), strict=False):
        if held := share_in(tensor):
            held.name = name + suffix


def cut_rank0s(parameter: nn.Parameter, group: ShardGroup, cuts_scales: bool, name: str) -> None:
    """The same, for a parameter that the ranks may have set differently. Rank 0's values count, as in an engine."""
    if not (is_share(parameter) or is_packed(parameter)):
        whole = copy_from_rank0(parameter.data, group.device, "share a new parameter", group.team)
        hold(parameter, group.share_of(whole))
    cut(parameter, group, cuts_scales, name)


def lend(parameter: nn.Parameter, purpose: str | None) -> Callable[[nn.Parameter], None]:
    """Make a parameter and its scales whole. The result cuts it, or its replacement, as it was cut before."""
    share, cuts_scales = share_in(parameter), any(map(is_share, scale_tensors([parameter])))
    make_whole(with_scales([parameter]), purpose)
    if share is None:
        return lambda current: None
    return functools.partial(cut_rank0s, group=share.group, cuts_scales=cuts_scales, name=share.name)


def team_of(parameters: Iterable[Tensor]) -> ProcessGroup | None:
    """The ranks that loaded these shares together, if not all did."""
    return next((share.group.team for share in map(share_in, parameters) if share), None)


def meet_before_engine(model: nn.Module) -> None:
    """A rank that waits alone to read a parameter fails now, where the others would enter the engine's collectives."""
    if any(map(is_share, model.parameters())):
        Agreement(_HAND_OVER, team_of(model.parameters())).exchange(_HAND_OVER, patience=_HAND_OVER_SECONDS)
