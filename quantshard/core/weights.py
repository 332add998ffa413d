"""Cuts a whole parameter down to shares, together with the scales that its format keeps beside it."""

from collections.abc import Iterable

from torch import Tensor
from torch.nn import Parameter

from quantshard.core.format import is_packed, scales_of
from quantshard.core.parameter import Sharded, hold, is_share, new_sharded, share_in
from quantshard.core.share import ShardGroup, copy_from_rank0


def scale_tensors(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [scales.tensor for parameter in parameters if (scales := scales_of(parameter))]


def with_scales(parameters: Iterable[Tensor]) -> list[Tensor]:
    parameters = list(parameters)
    return parameters + scale_tensors(parameters)


def cut(parameter: Parameter, group: ShardGroup, cuts_scales: bool, name: str) -> None:
    """Keep only this rank's share of a parameter that is the same on every rank."""
    if not is_share(parameter):
        whole = parameter.data
        handles = [
            key for key, value in vars(parameter).items() if isinstance(value, Tensor) and value.is_set_to(whole)
        ]
        hold(parameter, group.share_of(whole), is_packed(parameter))
        vars(parameter).update(dict.fromkeys(handles, parameter.data))
    if cuts_scales and (scales := scales_of(parameter)) and not is_share(tensor := scales.tensor):
        share = group.share_of(tensor.data, in_words=True)
        setattr(scales.owner, scales.name, hold(tensor, share) if isinstance(tensor, Sharded) else new_sharded(share))
    for tensor, suffix in zip(with_scales([parameter]), ("", "'s scales"), strict=False):
        if held := share_in(tensor):
            held.name = name + suffix


def cut_rank0s(
    parameter: Parameter, group: ShardGroup, cuts_scales: bool, name: str, purpose: str | None = None
) -> None:
    """The same, for a parameter that the ranks may have set differently. Rank 0's values count, as in an engine."""
    if not (is_share(parameter) or is_packed(parameter)):
        hold(parameter, group.share_of(copy_from_rank0(parameter.data, group.device, purpose)))
    cut(parameter, group, cuts_scales, name)
