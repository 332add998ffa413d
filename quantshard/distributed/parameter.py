"""The sharded parameter: it holds this rank's share, and answers as the whole tensor would.

It is a wrapper subclass, so every operator reaches `__torch_dispatch__`, which follows the table in `operations`.
The methods beside it are those that torch implements without an operator.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from quantshard.distributed.operators import Kind, kind_of, written_by
from quantshard.distributed.shard import Shard, all_gather
from quantshard.distributed.storage import Values
from quantshard.patching.fallback import warn_or_refuse
from quantshard.patching.patcher import combined

_set_data = torch._C.TensorBase.data.__set__
_UNMAPPED = 1 << 62
_OWN_ATTRIBUTES = ("_values", "_is_param", "engine_attribute")


class ShardedParameter(Tensor):
    _values = Values.of(torch.empty(0, device="cpu"))  # A memory meter may meet one that is still being made.
    engine_attribute: Callable[["ShardedParameter", str], object] | None = None
    """Answers for the attributes that an engine's own parameters have, until it takes this one. Else its group may."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, *args: object, **kwargs: object) -> Tensor:
        """Libraries build a replacement as `type(weight)(data, ...)`."""
        return (nn.Parameter if cls is ShardedParameter else cls.__bases__[-1])(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        content = self._values.content if "_is_param" in vars(self) else None
        answer = self.engine_attribute or (isinstance(content, Shard) and getattr(content.group, "claim", None))
        return answer(self, name) if answer else object.__getattribute__(self, name)

    @classmethod
    def __torch_dispatch__(cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return _view(self._values, self) if is_shard(self) else full_tensor(self)

    @data.setter
    def data(self, other: Tensor) -> None:
        _set_data(self, other)
        self._values = other._values if isinstance(other, ShardedParameter) else Values.of(other)

    def to(self, *args: object, **kwargs: object) -> Tensor:
        """A format's own class builds a new parameter even for a move that changes nothing."""
        options = {key: value for key, value in kwargs.items() if key != "copy"}
        device, dtype, *_ = torch._C._nn._parse_to(*(arg for arg in args if not isinstance(arg, bool)), **options)
        stays = device in (None, self.device, torch.device(self.device.type)) and dtype in (None, self.dtype)
        return Tensor.to(self, *args, **kwargs) if stays else super().to(*args, **kwargs)

    def untyped_storage(self) -> torch.UntypedStorage:
        """What this rank really holds."""
        content = self._values.content
        return content.local.untyped_storage() if isinstance(content, Shard) else content

    def data_ptr(self) -> int:
        """A share's address tells tensors apart, but is unmapped: a raw read must fail, not return other memory."""
        address = self.untyped_storage().data_ptr() + self.storage_offset() * self.itemsize
        return int(address | _UNMAPPED if is_shard(self) else address)

    def is_set_to(self, other: Tensor) -> bool:
        return bool((self.data_ptr(), self.shape, self.stride()) == (other.data_ptr(), other.shape, other.stride()))

    def tolist(self) -> object:
        return full_tensor(self).tolist()

    def __float__(self) -> float:  # `torch.tensor([scalar, ...])` calls these with operators turned off.
        return float(full_tensor(self))

    def __index__(self) -> int:
        return operator.index(full_tensor(self))

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.ndim else full_tensor(self), spec)

    def numpy(self, *, force: bool = False) -> object:
        """On the CPU the array is the tensor's own memory, and may be written to at any time."""
        whole = writable_tensor(self) if self.is_cpu and (force or not self.requires_grad) else full_tensor(self)
        return whole.requires_grad_(self.requires_grad).numpy(force=force)

    def _on_own_memory(self, method: str, *args: object, **kwargs: object) -> object:
        return getattr(writable_tensor(self), method)(*args, **kwargs)

    __dlpack__ = functools.partialmethod(_on_own_memory, "__dlpack__")
    apply_ = functools.partialmethod(_on_own_memory, "apply_")
    map_ = functools.partialmethod(_on_own_memory, "map_")

    def __repr__(self) -> str:
        """Printing a parameter involves no other rank. Printing a part of one is a read."""
        if shard := local_shard(self):
            return f"<share {shard.group.rank + 1}/{shard.group.size} of {self.dtype} {tuple(self.shape)}>"
        return repr(_ordinary(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return _ordinary(self).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        twin = _parameter_like(self, self._values) if isinstance(self, nn.Parameter) else self.data
        twin.__dict__.update(_attributes(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A parameter's copy is a copy of the share. A plain tensor's is whole, like its `clone()`."""
        values = self._values
        if not isinstance(self, nn.Parameter) and id(values) in memo:
            return _view(memo[id(values)], self)
        if not (isinstance(values.content, Shard) and isinstance(self, nn.Parameter)):
            return copy.deepcopy(_ordinary(self), memo)
        memo[id(values)] = replace(values, content=replace(values.content, local=values.content.local.clone()))
        twin = memo[id(self)] = _parameter_like(self, memo[id(values)])
        twin.__dict__.update(copy.deepcopy(_attributes(self), memo))
        return twin


def is_shard(tensor: object) -> bool:
    """Whether it is a sharded tensor, or a view of one, whose values take the other ranks."""
    return isinstance(tensor, ShardedParameter) and isinstance(tensor._values.content, Shard)


def local_shard(tensor: object) -> Shard | None:
    """This rank's share of `tensor`, in its dtype and shape. None for a partial view, and for a whole tensor."""
    if not (isinstance(tensor, ShardedParameter) and tensor._values.fills(tensor)):
        return None
    shard = tensor._values.content
    if not isinstance(shard, Shard) or shard.local.nbytes % tensor.itemsize:
        return None
    if (shard.shape, shard.local.dtype) == (tensor.shape, tensor.dtype):
        return shard
    return replace(shard, shape=tensor.shape, local=shard.local.view(tensor.dtype))


def new_sharded_parameter(shard: Shard, requires_grad: bool = False) -> nn.Parameter:
    return set_shard(nn.Parameter(shard.local.new_empty(0), requires_grad), shard)


def set_shard(parameter: nn.Parameter, shard: Shard, is_packed: bool = False) -> nn.Parameter:
    """Make `parameter`, in place, hold `share` instead of its data."""
    layout = torch.empty(shard.shape, dtype=shard.local.dtype, device="meta")
    values = Values(shard, layout.nbytes, is_packed)
    if not isinstance(parameter, ShardedParameter):
        _watch_assignments()
        cls = ShardedParameter if type(parameter) is nn.Parameter else combined(ShardedParameter, parameter.__class__)
        _exchange(parameter, _view(values, layout, cls).requires_grad_(parameter.requires_grad))
        parameter._values, parameter._is_param = values, True
        return parameter
    if parameter._values.fills(parameter):  # Its views follow.
        values = parameter._values
        values.content = shard
    parameter.data = _view(values, layout)
    return parameter


def gather_in_place(tensors: Iterable[Tensor], purpose: str | None) -> None:
    """Give the sharded ones among `tensors` all their values. All ranks must call this alike."""
    pending = {tensor._values: tensor._values.content for tensor in filter(is_shard, tensors)}
    for values, whole in zip(pending, all_gather(pending.values(), purpose), strict=True):
        values.content = whole.untyped_storage()


def materialize(parameters: Iterable[object], purpose: str | None) -> None:
    """`make_whole`, after which nothing of this module is left on the parameters."""
    sharded = [*dict.fromkeys(parameter for parameter in parameters if isinstance(parameter, ShardedParameter))]
    gather_in_place(sharded, purpose)
    for parameter in sharded:
        set_full_data(parameter, full_tensor(parameter))


@torch.inference_mode(False)
def set_full_data(parameter: ShardedParameter, data: Tensor) -> None:
    """Make `parameter`, in place, an ordinary one that holds `data`."""
    former = Tensor._make_subclass(_ordinary_class(parameter), data, parameter.requires_grad)
    _exchange(parameter, former)
    vars(former).update({name: parameter.__dict__.pop(name) for name in _OWN_ATTRIBUTES if name in vars(parameter)})


def full_tensor(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the same values. For a share that is a copy, and takes all ranks."""
    return tensor._values.read(tensor) if isinstance(tensor, ShardedParameter) else tensor


def writable_tensor(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory, which becomes whole for that."""
    if is_shard(tensor) and tensor._values.is_packed:
        warn_or_refuse(
            "this may change a quantized weight, so every rank holds that weight whole until the engine takes it. "
            "To only read it, work on `weight.detach().clone()`, which leaves it sharded."
        )
    gather_in_place([tensor], "change a sharded parameter")
    return full_tensor(tensor)


def _dispatch(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    # Inference mode hands over `to` and `reshape` as they are, and those may or may not be views.
    if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    kind, tensor = kind_of(func), args[0] if args else None
    if kind is Kind.DESCRIBE:
        with no_dispatch():
            return func(*args, **kwargs)
    if kind is Kind.VIEW and is_shard(tensor):
        layouts = func(args[0]._values.layout_of(tensor), *args[1:], **kwargs)
        return tree_map_only(Tensor, functools.partial(_view, args[0]._values), layouts)
    if kind is Kind.COPY and (cast := _cast_shard(args[0], kwargs)) is not None:
        return cast
    for written in tree_leaves(written_by(func, args, kwargs)):
        writable_tensor(written)
    real_args, real_kwargs = tree_map_only(ShardedParameter, full_tensor, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if func is torch.ops.aten.detach.default:  # `nn.Parameter(tensor)` insists on getting its class back.
        return _view(Values.of(result), result)
    if torch.Tag.inplace_view in func.tags and isinstance(tensor, ShardedParameter):
        tensor.data = result
    return result


def _cast_shard(tensor: ShardedParameter, options: Mapping[str, Any]) -> Tensor | None:
    dtype, device = options.get("dtype"), options.get("device")
    if device is not None and device.type == "meta":
        return torch.empty_like(tensor, dtype=dtype, device=device)
    shard = local_shard(tensor)
    if shard is None or dtype in (None, tensor.dtype) or device not in (None, tensor.device):
        return None
    return new_sharded_parameter(replace(shard, local=shard.local.to(dtype))).data


@torch.inference_mode(False)
def _view(values: Values, layout: Tensor, cls: type = ShardedParameter) -> ShardedParameter:
    """A tensor without memory of its own, laid out over `values` as `layout` is."""
    geometry = layout.shape, layout.stride(), layout.storage_offset()
    device = values.content.group.device if isinstance(values.content, Shard) else values.content.device
    view = Tensor._make_wrapper_subclass(cls, *geometry, dtype=layout.dtype, device=device, storage_size=0)
    view._values = values
    return view


def _parameter_like(parameter: ShardedParameter, values: Values) -> ShardedParameter:
    twin = _view(values, parameter, type(parameter)).requires_grad_(parameter.requires_grad)
    twin._is_param = True
    return twin


def _ordinary_class(tensor: ShardedParameter) -> type:
    if type(tensor) is not ShardedParameter:
        return type(tensor).__bases__[-1]
    return nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor


def _attributes(tensor: ShardedParameter) -> dict[str, object]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def _ordinary(tensor: ShardedParameter) -> Tensor:
    twin = Tensor._make_subclass(_ordinary_class(tensor), full_tensor(tensor), tensor.requires_grad)
    twin.__dict__.update(_attributes(tensor))
    return twin


def _exchange(parameter: Tensor, other: Tensor) -> None:
    """`torch.utils.swap_tensors`, but attributes, gradient and hooks stay, and weak references are no obstacle."""
    kept = {name: getattr(parameter, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    kept["grad"] = parameter.grad if parameter.shape == other.shape else None
    torch._C._swap_tensor_impl(parameter, other)
    parameter.__class__, other.__class__ = type(other), type(parameter)
    for name, value in kept.items():
        if value is not None:
            setattr(parameter, name, value)


@functools.cache
def _watch_assignments() -> torch.library.Library:
    """`ordinary.data = sharded` calls no method of ours. torch only asks this operator whether the two go together."""
    question = torch.ops.aten._has_compatible_shallow_copy_type.default

    def go_together(target: Tensor, source: Tensor) -> object:
        if isinstance(source, ShardedParameter) and not isinstance(target, ShardedParameter):
            _set_data(source, writable_tensor(source))
        return question.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(question, go_together, "PythonTLSSnapshot")  # Only tensor subclasses have this key.
    return library
