"""`ShardedParameter`: between the load and the engine, it holds one rank's shard and behaves as the full tensor.

It is a wrapper subclass without memory of its own, so every operator reaches `__torch_dispatch__`:

    metadata, views, casts   stay sharded, and do not communicate
    any other read           works on a copy that is all-gathered for the call
    a write                  all-gathers the tensor, which stays unsharded until an engine takes it

The other methods are those that torch implements without an operator.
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

from quantshard.distributed.operators import METADATA_ONLY, written_by
from quantshard.distributed.shard import Shard, all_gather
from quantshard.distributed.storage import Storage
from quantshard.errors import UnsupportedSetupError
from quantshard.patching.fallback import warn_or_refuse
from quantshard.patching.patcher import combined

_set_data = torch._C.TensorBase.data.__set__
_UNMAPPED = 1 << 62
_OWN_ATTRIBUTES = ("_memory", "_is_param", "engine_attribute")


class ShardedParameter(Tensor):
    """A parameter, or a view of one, whose values may be spread over the ranks. Reading them is a collective."""

    _memory = Storage.of(torch.empty(0, device="cpu"))  # A memory meter may meet one that is still being made.
    engine_attribute: Callable[["ShardedParameter", str], object] | None = None
    """Looks up attributes that an engine's own parameters have, such as `ds_id`, until the engine takes this one."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, *args: object, **kwargs: object) -> Tensor:
        """Make a parameter of the original class, for libraries that call `type(weight)(data, ...)`."""
        return (nn.Parameter if cls is ShardedParameter else cls.__bases__[-1])(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        content = self._memory.content if "_is_param" in vars(self) else None
        answer = self.engine_attribute or (isinstance(content, Shard) and getattr(content.group, "claim", None))
        return answer(self, name) if answer else object.__getattribute__(self, name)

    @classmethod
    def __torch_dispatch__(cls, func: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> object:
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return _view(self._memory, self) if is_shard(self) else full_tensor(self)

    @data.setter
    def data(self, other: Tensor) -> None:
        if self._memory.is_packed and other.numel():
            _check_replacement(self, other)
        _set_data(self, other)
        self._memory = other._memory if isinstance(other, ShardedParameter) else Storage.of(other)

    def to(self, *args: object, **kwargs: object) -> Tensor:
        """Skip a move that changes nothing, for which bitsandbytes' classes would build a new parameter."""
        options = {key: value for key, value in kwargs.items() if key != "copy"}
        device, dtype, *_ = torch._C._nn._parse_to(*(arg for arg in args if not isinstance(arg, bool)), **options)
        if self.is_cpu and device == torch.device("cpu", 0):  # accelerate's name for it. torch would make a copy.
            return self.to(dtype or self.dtype, copy=kwargs.get("copy", False))
        stays = device in (None, self.device, torch.device(self.device.type)) and dtype in (None, self.dtype)
        return Tensor.to(self, *args, **kwargs) if stays else super().to(*args, **kwargs)

    def untyped_storage(self) -> torch.UntypedStorage:
        """The memory that this rank really holds."""
        content = self._memory.content
        return content.local.untyped_storage() if isinstance(content, Shard) else content

    def data_ptr(self) -> int:
        """For a shard, a unique but unmapped address, so that a raw read fails and never returns other memory."""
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
        """On the CPU the array can be written to, so the tensor stays unsharded from now on."""
        full = writable_tensor(self) if self.is_cpu and (force or not self.requires_grad) else full_tensor(self)
        return full.requires_grad_(self.requires_grad).numpy(force=force)

    def _on_own_memory(self, method: str, *args: object, **kwargs: object) -> object:
        return getattr(writable_tensor(self), method)(*args, **kwargs)

    __dlpack__ = functools.partialmethod(_on_own_memory, "__dlpack__")
    apply_ = functools.partialmethod(_on_own_memory, "apply_")
    map_ = functools.partialmethod(_on_own_memory, "map_")

    def __repr__(self) -> str:
        """Describe a parameter without communicating. Printing a part of one all-gathers it."""
        if shard := local_shard(self):
            return f"<share {shard.group.rank + 1}/{shard.group.size} of {self.dtype} {tuple(self.shape)}>"
        return repr(_ordinary(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return _ordinary(self).__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        twin = _parameter_like(self, self._memory) if isinstance(self, nn.Parameter) else self.data
        twin.__dict__.update(_attributes(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Copy a parameter's shard. The copy of a plain tensor is unsharded, like its `clone()`."""
        memory = self._memory
        if not isinstance(self, nn.Parameter) and id(memory) in memo:
            return _view(memo[id(memory)], self)
        if not (isinstance(memory.content, Shard) and isinstance(self, nn.Parameter)):
            return copy.deepcopy(_ordinary(self), memo)
        memo[id(memory)] = replace(memory, content=replace(memory.content, local=memory.content.local.clone()))
        twin = memo[id(self)] = _parameter_like(self, memo[id(memory)])
        twin.__dict__.update(copy.deepcopy(_attributes(self), memo))
        return twin


def is_shard(tensor: object) -> bool:
    """Whether it is a sharded tensor, or a view of one, so that reading it takes the other ranks."""
    return isinstance(tensor, ShardedParameter) and isinstance(tensor._memory.content, Shard)


def local_shard(tensor: object) -> Shard | None:
    """This rank's shard of `tensor`, in its dtype and shape. None for a partial view or an unsharded tensor."""
    if not (isinstance(tensor, ShardedParameter) and tensor._memory.fills(tensor)):
        return None
    shard = tensor._memory.content
    if not isinstance(shard, Shard) or shard.local.nbytes % tensor.itemsize:
        return None
    if (shard.shape, shard.local.dtype) == (tensor.shape, tensor.dtype):
        return shard
    return replace(shard, shape=tensor.shape, local=shard.local.view(tensor.dtype))


def new_sharded_parameter(shard: Shard, requires_grad: bool = False) -> nn.Parameter:
    return set_shard(nn.Parameter(shard.local.new_empty(0), requires_grad), shard)


def set_shard(parameter: nn.Parameter, shard: Shard, is_packed: bool = False) -> nn.Parameter:
    """Turn `parameter`, in place, into a `ShardedParameter` that holds `shard`."""
    layout = torch.empty(shard.shape, dtype=shard.local.dtype, device="meta")
    memory = Storage(shard, layout.nbytes, is_packed)
    if not isinstance(parameter, ShardedParameter):
        _watch_assignments()
        cls = ShardedParameter if type(parameter) is nn.Parameter else combined(ShardedParameter, parameter.__class__)
        _exchange(parameter, _view(memory, layout, cls).requires_grad_(parameter.requires_grad))
        parameter._memory, parameter._is_param = memory, True
        return parameter
    if parameter._memory.fills(parameter):  # Its views follow.
        memory = parameter._memory
        memory.content = shard
    parameter.data = _view(memory, layout)
    return parameter


def gather_in_place(tensors: Iterable[Tensor], purpose: str | None) -> None:
    """All-gather the sharded ones among `tensors`, which keep the result. Every rank must call this alike."""
    pending = {tensor._memory: tensor._memory.content for tensor in filter(is_shard, tensors)}
    for memory, full in zip(pending, all_gather(pending.values(), purpose), strict=True):
        memory.content = full.untyped_storage()


def materialize(parameters: Iterable[object], purpose: str | None) -> None:
    """All-gather parameters, and turn them back into their original classes. Every rank must call this alike."""
    sharded = [*dict.fromkeys(parameter for parameter in parameters if isinstance(parameter, ShardedParameter))]
    gather_in_place(sharded, purpose)
    for parameter in sharded:
        set_full_data(parameter, full_tensor(parameter))


@torch.inference_mode(False)
def set_full_data(parameter: ShardedParameter, data: Tensor) -> None:
    """Turn `parameter`, in place, back into its original class, with `data`."""
    former = Tensor._make_subclass(_ordinary_class(parameter), data, parameter.requires_grad)
    _exchange(parameter, former)
    vars(former).update({name: parameter.__dict__.pop(name) for name in _OWN_ATTRIBUTES if name in vars(parameter)})


def full_tensor(tensor: Tensor) -> Tensor:
    """A plain tensor with the same values. For a shard that is a copy, and every rank must call this."""
    return tensor._memory.read(tensor) if isinstance(tensor, ShardedParameter) else tensor


def writable_tensor(tensor: Tensor) -> Tensor:
    """A plain tensor on the same memory. A shard is all-gathered for that, and stays unsharded."""
    if is_shard(tensor) and tensor._memory.is_packed:
        warn_or_refuse(
            "this may change a quantized weight, so every rank holds that weight whole until the engine takes it. "
            "To only read it, work on `weight.detach().clone()`, which leaves it sharded."
        )
    gather_in_place([tensor], "change a sharded parameter")
    return full_tensor(tensor)


def _check_replacement(packed: ShardedParameter, other: Tensor) -> None:
    """Refuse `packed.data = other` if that casts a quantized weight's bytes, and warn if it unshards them."""
    if other.shape == packed.shape and other.dtype != packed.dtype and other.data_ptr() != packed.data_ptr():
        raise UnsupportedSetupError(
            f"Casting a quantized weight to {other.dtype} would destroy it: it holds packed bytes, not numbers. Pass "
            "dtype= to from_pretrained, or cast only the parameters that you train."
        )
    if is_shard(packed) and not is_shard(other):
        warn_or_refuse(
            "this replaces a quantized weight's shard, so every rank holds that weight whole until the engine "
            "takes it. If the script moves the model to another device, leave that to the engine."
        )


def _dispatch(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    # Inference mode hands over `to` and `reshape` as they are, and those may or may not be views.
    if torch.is_inference_mode_enabled() and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    tensor, written = args[0] if args else None, tree_leaves(written_by(func, args, kwargs))
    if func._schema.name in METADATA_ONLY:
        with no_dispatch():
            return func(*args, **kwargs)
    if func.is_view and not written and is_shard(tensor):
        layouts = func(args[0]._memory.layout_of(tensor), *args[1:], **kwargs)
        return tree_map_only(Tensor, functools.partial(_view, args[0]._memory), layouts)
    if func is torch.ops.aten._to_copy.default and (cast := _cast_shard(args[0], kwargs)) is not None:
        return cast
    for each in written:
        writable_tensor(each)
    real_args, real_kwargs = tree_map_only(ShardedParameter, full_tensor, (args, kwargs))
    result = func(*real_args, **real_kwargs)
    if func is torch.ops.aten.detach.default:  # `nn.Parameter(tensor)` insists on getting its class back.
        return _view(Storage.of(result), result)
    if torch.Tag.inplace_view in func.tags and isinstance(tensor, ShardedParameter):
        tensor.data = result
    return result


def _cast_shard(tensor: ShardedParameter, options: Mapping[str, Any]) -> Tensor | None:
    """The result of `to` where that needs no communication: a cast of the shard, or a meta tensor. Otherwise None."""
    dtype, device = options.get("dtype"), options.get("device")
    if device is not None and device.type == "meta":
        return torch.empty_like(tensor, dtype=dtype, device=device)
    shard = local_shard(tensor)
    if shard is None or dtype in (None, tensor.dtype) or device not in (None, tensor.device):
        return None
    return new_sharded_parameter(replace(shard, local=shard.local.to(dtype))).data


@torch.inference_mode(False)
def _view(memory: Storage, layout: Tensor, cls: type = ShardedParameter) -> ShardedParameter:
    """A tensor without memory of its own, with the shape, strides and offset of `layout` over `memory`."""
    geometry = layout.shape, layout.stride(), layout.storage_offset()
    device = memory.content.group.device if isinstance(memory.content, Shard) else memory.content.device
    view = Tensor._make_wrapper_subclass(cls, *geometry, dtype=layout.dtype, device=device, storage_size=0)
    view._memory = memory
    return view


def _parameter_like(parameter: ShardedParameter, memory: Storage) -> ShardedParameter:
    twin = _view(memory, parameter, type(parameter)).requires_grad_(parameter.requires_grad)
    twin._is_param = True
    return twin


def _ordinary_class(tensor: ShardedParameter) -> type:
    if type(tensor) is not ShardedParameter:
        return type(tensor).__bases__[-1]
    return nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor


def _attributes(tensor: ShardedParameter) -> dict[str, object]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def _ordinary(tensor: ShardedParameter) -> Tensor:
    """A tensor of the original class, with the full values and the same attributes."""
    twin = Tensor._make_subclass(_ordinary_class(tensor), full_tensor(tensor), tensor.requires_grad)
    twin.__dict__.update(_attributes(tensor))
    return twin


def _exchange(parameter: Tensor, other: Tensor) -> None:
    """Like `torch.utils.swap_tensors`, but attributes, gradient and hooks stay, and weak references are allowed."""
    kept = {name: getattr(parameter, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    kept["grad"] = parameter.grad if parameter.shape == other.shape else None
    torch._C._swap_tensor_impl(parameter, other)
    parameter.__class__, other.__class__ = type(other), type(parameter)
    for name, value in kept.items():
        if value is not None:
            setattr(parameter, name, value)


@functools.cache
def _watch_assignments() -> torch.library.Library:
    """Unshard the source of `plain.data = sharded`.

    That assignment calls no method of ours. torch only asks one operator whether the two types are compatible.
    """
    question = torch.ops.aten._has_compatible_shallow_copy_type.default

    def go_together(target: Tensor, source: Tensor) -> object:
        if isinstance(source, ShardedParameter) and not isinstance(target, ShardedParameter):
            _set_data(source, writable_tensor(source))
        return question.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(question, go_together, "PythonTLSSnapshot")  # Only tensor subclasses have this key.
    return library
