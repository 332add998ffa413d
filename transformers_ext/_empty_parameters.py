"""Until the engine takes it, using a partitioned parameter's values makes it whole.

ZeRO-3 leaves such a parameter empty, so a script written for a stock load would edit or average nothing, silently.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from quantshard.errors import UnsupportedSetupError
from quantshard.ledger import is_applied
from quantshard.patch import Original
from quantshard.sharding import operations
from quantshard.sharding.access import is_released
from transformers_ext._before_engine import make_whole

_VIEWS = {*operations.CASTS, "contiguous", "cpu", "cuda", "data", "detach", "to"}
_WITHOUT_VALUES = {
    *operations.DESCRIPTIONS,
    *operations.BOOKKEEPING,
    *_VIEWS,
    *("__dir__", "__format__", "__repr__", "_has_compatible_shallow_copy_type", "is_contiguous", "is_pinned"),
    *("register_hook", "storage", "storage_offset", "stride", "untyped_storage"),
}


def watch(init: Any, parameters: Iterable[Any]) -> None:
    """`init` is the `zero.Init` that partitioned the parameters."""
    init._all_gather = functools.partial(_gather, init._all_gather)
    for parameter in parameters:
        parameter.__class__ = _watched_class(parameter.__class__)


def unwatch(parameters: Iterable[Any]) -> None:
    for parameter in filter(_is_watched, parameters):
        parameter.__class__ = type(parameter).__base__


def _gather(gather: Original, params: Any, async_op: bool = False, **kwargs: Any) -> Any:
    """One at a time: a stock load needs no gather, and older DeepSpeed fails on a mix of dtypes."""
    with torch._C.DisableTorchFunctionSubclass():
        if async_op or not any(map(_is_watched, params)):
            return gather(params, async_op=async_op, **kwargs)
        for parameter in params:
            dtype = parameter.dtype  # It may have been cast, as by `prepare_model_for_kbit_training`.
            gather([parameter], **kwargs)
            parameter.data = parameter.data.to(dtype)
        return None


def _is_watched(tensor: Any) -> bool:
    return vars(type(tensor)).get("__deepcopy__") is _deepcopy


def _origin(tensor: Any) -> Any:
    return tensor._origin if isinstance(tensor, _View) else tensor


def _is_empty(tensor: Any) -> bool:
    parameter = _origin(tensor)
    return _is_watched(parameter) and is_released(parameter) and is_applied("zero3_partition_on_load")


def _fill(tensors: Iterable[Any]) -> None:
    if parameters := [_origin(tensor) for tensor in tensors if _is_empty(tensor)]:
        operations.warn_if_quantized(parameters)
        unwatch(parameters)
        make_whole(parameters, "use the values of a sharded parameter")


def _current(view: Any) -> torch.Tensor:
    return view if _is_empty(view) else view._origin.data.to(view.device, view.dtype)


def _dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name, access = operations.name_of(func)
    tensor = args[0] if args else None
    with torch._C.DisableTorchFunctionSubclass():
        if name == "requires_grad_" and isinstance(tensor, _View):
            _fill([tensor])
            unwatch([tensor._origin])
            return operations.new_parameter(tensor._source, _current(tensor), *args[1:], **(kwargs or {}))
        if (name, access) == ("data", "__set__"):
            if args[1].numel() or (_is_empty(args[1]) and _origin(args[1]) is not tensor):  # Not just a cast.
                _fill(args)
        elif name not in _WITHOUT_VALUES and (not access or name in ("T", "mT")):
            _fill(tree_leaves((args, kwargs)))
        args, kwargs = tree_map_only(_View, _current, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if name in _VIEWS and result is not None and result is not tensor and _is_empty(tensor):
            result = result.as_subclass(_View)
            result._origin, result._source = _origin(tensor), tensor
        return result


class _View(torch.Tensor):
    """What `.data`, `.detach()` and casts of an empty parameter give. It knows the parameter."""

    __torch_function__: Any = classmethod(_dispatch)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if _is_empty(self):
            raise UnsupportedSetupError(
                "This tensor is empty, because ZeRO-3 has partitioned it. Call save_pretrained on all ranks, or load "
                "the model inside `with quantshard.disabled():`."
            )
        return self.detach().__reduce_ex__(protocol)


def _deepcopy(parameter: Any, memo: dict[int, Any]) -> Any:
    base = parameter.__class__.__base__
    _fill([parameter])
    twin = base.__deepcopy__(parameter, memo)
    unwatch([twin])
    return twin


def _reduce(parameter: Any, protocol: int) -> Any:
    _fill([parameter])
    unwatch([parameter])
    return parameter.__reduce_ex__(protocol)


@functools.cache
def _watched_class(base: type) -> type:
    # The name stays, because peft and accelerate recognise quantized weights by it.
    members = {"__torch_function__": classmethod(_dispatch), "__deepcopy__": _deepcopy, "__reduce_ex__": _reduce}
    return type(base.__name__, (base,), members)
