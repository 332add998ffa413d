"""Until the engine takes it, reading a partitioned parameter gathers a passing copy, and other uses make it whole.

ZeRO-3 leaves such a parameter empty, so a script written for a stock load would edit or average nothing, silently.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from quantshard.errors import UnsupportedSetupError
from quantshard.ledger import is_applied
from quantshard.patch import Original
from quantshard.sharding import operations, packed
from quantshard.sharding.access import is_released, read_scales, read_whole
from quantshard.sharding.rendezvous import meet_over
from quantshard.sharding.scales import scales_in
from transformers_ext._before_engine import make_whole

_VIEWS = {*operations.CASTS, "contiguous", "cpu", "cuda", "data", "detach", "to"}
_WITHOUT_VALUES = {
    *operations.DESCRIPTIONS,
    *(name for name in operations.BOOKKEEPING if not name.endswith("_like")),
    *_VIEWS,
    *("__dir__", "__format__", "__repr__", "_has_compatible_shallow_copy_type", "is_contiguous", "is_pinned"),
    *("register_hook", "storage", "storage_offset", "stride", "untyped_storage"),
}

# Oldest first, so that a view gets its values before the views of it do.
_waiting: "weakref.WeakValueDictionary[int, _View]" = weakref.WeakValueDictionary()


def watch(init: Any, parameters: Iterable[Any]) -> None:
    """`init` is the `zero.Init` that partitioned the parameters."""
    init._all_gather = functools.partial(_gather, init._all_gather)
    init._partition = functools.partial(_partition, init._partition)
    for parameter in parameters:
        parameter.__class__ = _watched_class(parameter.__class__)
        if scales := scales_in(packed.quant_state(parameter)):
            scales.when_empty = functools.partial(_view_of_scales, parameter)


def unwatch(parameters: Iterable[Any]) -> None:
    for parameter in filter(_is_watched, parameters):
        parameter.__class__ = type(parameter).__base__
        if scales := scales_in(packed.quant_state(parameter)):
            scales.when_empty = None


def _gather(gather: Original, params: Any, async_op: bool = False, **kwargs: Any) -> Any:
    """One at a time: a stock load needs no gather, and older DeepSpeed fails on a mix of dtypes."""
    with torch._C.DisableTorchFunctionSubclass():
        if async_op or not any(map(_is_watched, params)):
            return gather(params, async_op=async_op, **kwargs)
        for parameter in params:
            dtype = parameter.dtype  # It may have been cast, as by `prepare_model_for_kbit_training`.
            gather([parameter], **kwargs)
            parameter.data = parameter.data.to(dtype)
            for view in [view for view in _waiting.values() if view._origin is parameter]:
                view._resolve()
        return None


def _partition(partition: Original, params: Any, *args: Any, **kwargs: Any) -> None:
    """After a stock load `GatheredParameters` does nothing, so an edit inside it needs no `modifier_rank`."""
    if all(_is_watched(p) and not packed.is_packed(p) for p in params) and is_applied("zero3_partition_on_load"):
        kwargs["has_been_updated"] = True
    partition(params, *args, **kwargs)


def _is_watched(tensor: Any) -> bool:
    return vars(type(tensor)).get("__deepcopy__") is _deepcopy


def _origin(tensor: Any) -> Any:
    return tensor._origin if isinstance(tensor, _View) else tensor


def _is_empty(tensor: Any) -> bool:
    parameter = _origin(tensor)
    return _is_watched(parameter) and is_released(parameter) and is_applied("zero3_partition_on_load")


def _fill(tensors: list[Any]) -> None:
    if parameters := [_origin(tensor) for tensor in tensors if _is_empty(tensor)]:
        operations.warn_if_quantized(parameters)
        make_whole(parameters, "use the values of a sharded parameter")
        unwatch(parameters)
    if any(isinstance(tensor, _View) for tensor in tensors):
        raise UnsupportedSetupError(
            "This tensor is empty: it was taken from a parameter that ZeRO-3 had partitioned. To keep the values, "
            "`.clone()` it before the engine starts."
        )


def _passing_copy(tensor: Any) -> Any:
    if not _is_empty(tensor):
        _fill([tensor])
        return tensor
    meet_over("read a sharded parameter", [_origin(tensor)._share_name])
    return _values_behind(tensor)


def _values_behind(tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, _View):
        return read_whole(tensor)
    source, device, dtype = tensor._source, tensor.device, tensor.dtype  # An NVMe read resolves the view.
    values: Any = read_scales(source.quant_state) if tensor._of_scales else _values_behind(source)
    return values.to(device, dtype)


def _loses_values(tensor: Any, cast: torch.Tensor) -> bool:
    stored = _origin(tensor).ds_tensor.dtype
    wider = cast.dtype in operations.CASTS.values() and torch.promote_types(stored, cast.dtype) == cast.dtype
    return cast.dtype not in (tensor.dtype, stored) and not wider


def _dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name, access = operations.name_of(func)
    tensor: Any = args[0] if args else None
    kwargs = kwargs or {}
    with torch._C.DisableTorchFunctionSubclass():
        if name == "data_ptr" and isinstance(tensor, _View):
            tensor._refuse_export()  # This is how safetensors reads it.
        if name == "requires_grad_" and isinstance(tensor, _View):
            source = tensor._source
            _fill([tensor])
            return operations.new_parameter(source, tensor, *args[1:], **kwargs)
        if (name, access) == ("data", "__set__"):
            if isinstance(args[1], _View) and args[1]._origin is tensor:  # A cast. The two are aliases from now on.
                args[1]._read = lambda: tensor.data
            elif args[1].numel() or _is_empty(args[1]):
                _fill(args)
        elif operations.only_reads(name, args, kwargs, _is_empty) and any(map(_is_empty, tree_leaves((args, kwargs)))):
            args, kwargs = tree_map_only(torch.Tensor, _passing_copy, (args, kwargs))
            return operations.read_only(func(*args, **kwargs))
        elif kwargs.get("copy") and _is_empty(tensor) and not operations.needs_gradient(tensor):
            return func(_passing_copy(tensor), *args[1:], **kwargs)
        elif kwargs.get("copy") or (name not in _WITHOUT_VALUES and (not access or name in ("T", "mT"))):
            _fill(tree_leaves((args, kwargs)))
        result = func(*args, **kwargs)
        if name not in _VIEWS or result is None or result is tensor:
            return result
        if _is_empty(tensor) and _loses_values(tensor, result):
            _fill([tensor])
            return func(*args, **kwargs)
        if _is_empty(tensor) or isinstance(tensor, _View):
            return _View.of(result, tensor, lambda: tensor.data)
        return result


class _View(torch.Tensor):
    """What `.data`, `.detach()` and casts of an empty parameter give. The next gather makes it an ordinary tensor."""

    __torch_function__: Any = classmethod(_dispatch)
    _of_scales = False

    @staticmethod
    def of(empty: torch.Tensor, source: Any, read: Callable[[], torch.Tensor]) -> "_View":
        view = empty.as_subclass(_View)
        view._origin, view._source, view._read = _origin(source), source, read
        _waiting[id(view)] = view
        return view

    def _resolve(self) -> None:
        values = self._read().to(self.device, self.dtype)
        del _waiting[id(self)], self._origin, self._source, self._read
        self.__class__ = torch.Tensor
        self.data = values

    def _refuse_export(self) -> None:
        raise UnsupportedSetupError(
            "This tensor is empty, because ZeRO-3 has partitioned it. Call save_pretrained on all ranks, or load "
            "the model inside `with quantshard.disabled():`."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._refuse_export()


def _view_of_scales(parameter: Any, empty: torch.Tensor) -> torch.Tensor:
    """A kernel that got the weight whole and its scales empty would read past their end."""
    if not _is_empty(parameter):
        return empty
    view = _View.of(empty, parameter, lambda: parameter.quant_state.absmax)
    view._of_scales = True
    return view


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
