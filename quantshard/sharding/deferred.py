"""Parameters that hold only this rank's share, yet keep their shape, dtype and device.

Like torch's `UninitializedParameter`, a deferred parameter has a class of its own until its values are needed.
Inspecting, casting or copying it leaves it a share. So does reading it, which takes all ranks. Any other use makes it
whole, on all ranks too.
"""

import copy
import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from quantshard.sharding import operations
from quantshard.sharding.share import Share, assemble


@dataclass(eq=False)
class _Values:
    """What a deferred parameter and its aliases have in common."""

    content: Share | torch.Tensor
    owner: Any = None

    def become(self, whole: torch.Tensor) -> None:
        self.content = whole
        if (parameter := self.parameter) is not None:
            release(parameter, whole)

    @property
    def parameter(self) -> Any:
        parameter = self.owner() if self.owner else None
        return parameter if _values_of(parameter) is self else None


def _values_of(tensor: Any) -> _Values | None:
    return getattr(tensor, "__dict__", {}).get("_deferred")


def share_in(tensor: Any) -> Share | None:
    """The share behind a deferred tensor; None for any other."""
    values = _values_of(tensor)
    return values.content if values and isinstance(values.content, Share) else None


def placeholder(share: Share) -> torch.Tensor:
    """One element, stretched to the whole shape. It is NaN so that a read that slips past us cannot look right."""
    dtype = share.local.dtype
    value = torch.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=share.group.device).expand(share.shape)


def defer(parameter: torch.nn.Parameter, share: Share) -> torch.nn.Parameter:
    """Make `parameter`, in place, hold `share` instead of its data."""
    release(parameter, placeholder(share))
    parameter._deferred = _Values(share, weakref.ref(parameter))
    parameter.__class__ = _deferred_class(parameter.__class__)
    return parameter


def new_deferred(share: Share, requires_grad: bool = False) -> torch.nn.Parameter:
    return defer(torch.nn.Parameter(share.local.new_empty(0), requires_grad), share)


def release(parameter: torch.nn.Parameter, data: torch.Tensor) -> None:
    """Make `parameter` an ordinary one, holding `data`."""
    if vars(parameter).pop("_deferred", None):
        parameter.__class__ = type(parameter).__base__
    parameter.data = data


@torch.inference_mode(False)  # The parameters outlive such a block, and may be trained.
def materialize(tensors: Iterable[Any], purpose: str | None) -> None:
    """Make the deferred ones among `tensors` whole. All ranks must call this alike."""
    pending: dict[_Values, None] = {vars(tensor)["_deferred"]: None for tensor in tensors if share_in(tensor)}
    for values, whole in zip(pending, assemble((values.content for values in pending), purpose), strict=True):
        values.become(whole)


class _Alias(torch.Tensor):
    """What `.data` and `.detach()` give. It is a meta tensor underneath, so it cannot pass for real data."""

    @staticmethod
    def of(values: _Values, source: Any) -> "_Alias":
        share = values.content
        assert isinstance(share, Share)
        alias = torch.empty(share.shape, dtype=share.local.dtype, device="meta").as_subclass(_Alias)
        alias._deferred, alias._source = values, source
        return alias

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(cls, func, types, args, kwargs)


def _dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    name, access = operations.name_of(func)
    tensor = args[0] if args else None
    share = share_in(tensor)

    if name == "data" and access == "__set__" and not isinstance(tensor, _Alias):
        _assign(*args)
        return None
    if name == "_has_compatible_shallow_copy_type":  # `Module.to` asks, before it assigns to `.data`.
        return True
    if name == "requires_grad_" and isinstance(tensor, _Alias):
        materialize([tensor], "copy a sharded parameter")
        return operations.new_parameter(tensor._source, _whole(tensor), *args[1:], **kwargs)
    if share:
        if name in operations.DESCRIPTIONS or (name in operations.BOOKKEEPING and not isinstance(tensor, _Alias)):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in ("data", "detach"):
            return _Alias.of(vars(tensor)["_deferred"], tensor)
        if name == "device":
            return share.group.device
        if name == "is_contiguous":
            return True
        if name == "contiguous":
            return tensor
        if name == "__repr__":
            return f"<share {share.group.rank + 1}/{share.group.size} of {share.local.dtype} {tuple(share.shape)}>"
        if name in operations.CASTS:
            return _to(tensor, operations.CASTS[name])
        if name == "to":
            return _to(*args, **kwargs)
        if name == "cpu":
            return _to(tensor, "cpu")

    if operations.only_reads(name, args, kwargs, _values_of):
        args, kwargs = tree_map_only(torch.Tensor, _passing_copy, (args, kwargs))
        return operations.read_only(func(*args, **kwargs))
    leaves = tree_leaves((args, kwargs))
    operations.warn_if_quantized(leaf._deferred.parameter for leaf in leaves if share_in(leaf))
    materialize(leaves, "read a sharded parameter")
    args, kwargs = tree_map_only(_Alias, _whole, (args, kwargs))
    return func(*args, **kwargs)


def _assign(parameter: torch.nn.Parameter, data: Any) -> None:
    """`parameter.data = data`, after which an edit of either must show in both."""
    values, share = _values_of(data), share_in(data)
    if values and share and (values.parameter is None or values.parameter is parameter):
        defer(parameter, share)
        parameter._deferred, values.owner = values, weakref.ref(parameter)
    else:
        materialize([data], "share a sharded parameter's values")
        release(parameter, _whole(data))


def _whole(tensor: Any) -> Any:
    return tensor._deferred.content if isinstance(tensor, _Alias) else tensor


def _passing_copy(tensor: Any) -> Any:
    share = share_in(tensor)
    return next(assemble([share], "read a sharded parameter")) if share else _whole(tensor)


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    share = share_in(tensor)
    assert share is not None
    copying = kwargs.get("copy", False)
    device, dtype, *_ = torch._C._nn._parse_to(*args, **{key: kwargs[key] for key in kwargs.keys() - {"copy"}})
    here = share.group.device
    if copying or not (device is None or device in (here, torch.device(here.type))):
        # bitsandbytes moves its own parameters in place.
        if not (hasattr(tensor, "quant_state") or hasattr(tensor, "SCB") or operations.needs_gradient(tensor)):
            return _passing_copy(tensor).to(*args, **kwargs)
        materialize([tensor], "move a sharded parameter")
        return _whole(tensor).to(*args, **kwargs)
    if dtype in (None, share.local.dtype):
        return tensor
    return _Alias.of(_Values(replace(share, local=share.local.to(dtype))), tensor)


def _deepcopy(parameter: Any, memo: dict[int, Any]) -> Any:
    share = share_in(parameter)
    assert share is not None
    twin = torch.Tensor._make_subclass(type(parameter).__base__, placeholder(share), parameter.requires_grad)
    memo[id(parameter)] = twin
    vars(twin).update({key: copy.deepcopy(value, memo) for key, value in vars(parameter).items() if key[0] != "_"})
    return defer(twin, replace(share, local=share.local.clone()))


def _reduce(parameter: Any, protocol: int) -> Any:
    materialize([parameter], "pickle a sharded parameter")
    return parameter.__reduce_ex__(protocol)


@functools.cache
def _deferred_class(base: type) -> type:
    # The name stays, because peft and accelerate recognise quantized weights by it.
    members = {"__torch_function__": classmethod(_dispatch), "__deepcopy__": _deepcopy, "__reduce_ex__": _reduce}
    return type(base.__name__, (base,), {**members, "to": _to})
