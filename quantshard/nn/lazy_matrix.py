"""What `PackedLinear.weight` returns: a read-only (out, in) tensor that is dequantized when it is first used.

So code that bypasses the layer's forward pass, such as TRL's chunked loss or Mamba's kernels, gets numbers and never
the packed bytes. It is sharded whenever a 16-bit weight would be, and is gathered in the same ways.
"""

import functools
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from quantshard.distributed import written_by
from quantshard.errors import UnsupportedSetupError
from quantshard.nn.weights import QuantizedWeight

_PRODUCTS = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "addmm", "bmm", "baddbmm", "einsum"}
_RAW_MEMORY = {"untyped_storage", "tolist", "__dlpack__"}
"""Methods that torch implements without an operator."""

_MOST_POINTED_TO = 4
_pointed_to: "weakref.WeakKeyDictionary[nn.Module, Tensor]" = weakref.WeakKeyDictionary()
"""The matrices of the last few layers whose `data_ptr` was taken, so that `layer.weight.data_ptr()` stays valid."""


class LazyMatrix(Tensor):
    """The matrix of `record`, or a view of it. It has no memory of its own, so every operator on it is seen here."""

    record: QuantizedWeight

    def __new__(cls, record: QuantizedWeight, dtype: torch.dtype, view: Tensor | None = None) -> "LazyMatrix":
        layout = [record.decoder.shape] if view is None else [view.shape, view.stride(), view.storage_offset()]
        matrix = Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=record.tensor.device)
        # `_is_param` makes it an instance of `nn.Parameter`, as `get_parameter` and peft require.
        vars(matrix).update({"record": record, "_is_param": view is None}, **{} if view is None else {"_values": view})
        torch._C._set_throw_on_mutable_data_ptr(matrix)  # C++ code would get a null pointer, and crash.
        return matrix

    @functools.cached_property
    def _values(self) -> Tensor:
        """Kept for as long as this object lives: a chunked loss takes many slices of it."""
        return self.record.dequantize(self.dtype).contiguous()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Under FSDP2, callers test `isinstance(weight, DTensor)` to learn that they must call `full_tensor`."""
        is_sharded = "_values" not in vars(self) and hasattr(self.record.tensor, "placements")
        return type(self.record.tensor if is_sharded else self)

    def full_tensor(self) -> Tensor:
        """Like DTensor's: all-gather the weight, and return the matrix. Every rank must call it."""
        packed = self.record.tensor
        return self.record.decoder.dequantize(packed.to(packed.device_mesh.device_type).full_tensor(), self.dtype)

    def data_ptr(self) -> int:
        """The address of the dequantized values."""
        _pointed_to.pop(self.record.module, None)
        _pointed_to[self.record.module] = self._values
        for module in list(_pointed_to)[:-_MOST_POINTED_TO]:
            del _pointed_to[module]
        return self._values.data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        """A read-only array, since a write to it would be lost."""
        (array := self._values.numpy(force=force)).setflags(write=False)
        return array

    def __getattr__(self, name: str) -> Any:
        """An engine's attributes, such as `ds_status`, are those of the packed parameter, but for its size."""
        if name in ("placements", "to_local", "redistribute"):
            raise AttributeError(f"A quantized weight has no {name}: FSDP2 shards its bytes. Call full_tensor().")
        if not name.startswith(("ds_", "all_gather", "partition", "device_mesh")):
            return object.__getattribute__(self, name)
        return {"ds_shape": self.shape, "ds_numel": self.numel()}.get(name, getattr(self.record.tensor, name))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = func.__name__
        if _changes_the_weight(func, *args, **kwargs or {}) and type(args[0]) is cls:
            refuse_write(args[0].record)
        if name in _PRODUCTS:  # An engine may have cast the model since the load, so the other factor has the dtype.
            others = (each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and type(each) is not cls)
            dtype = next((each.dtype for each in others if each.is_floating_point()), None)
            args, kwargs = tree_map_only(cls, lambda each: each._values.to(dtype or each.dtype), (args, kwargs))
        elif name in _RAW_MEMORY:
            args = args[0]._values, *args[1:]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        for written in tree_leaves(written_by(func, args, kwargs or {})):
            if type(written) is cls:
                refuse_write(written.record)
        if func is torch.ops.aten.detach.default:  # Also `.data`. It needs no values, so it works while sharded.
            return cls(args[0].record, args[0].dtype, vars(args[0]).get("_values"))
        real_args, real_kwargs = tree_map_only(cls, lambda each: each._values, (args, kwargs or {}))
        result = func(*real_args, **real_kwargs)

        def read_only(value: Tensor) -> Tensor:
            """A write through a view would be lost without a word. In inference mode, a "view" may be a copy."""
            is_view = value.untyped_storage() is real_args[0].untyped_storage()
            return cls(args[0].record, value.dtype, value) if is_view else value

        return tree_map_only(Tensor, read_only, result) if func.is_view else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._values.clone()

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.ndim else self._values, spec)

    def __repr__(self) -> str:
        return f"<{self.record.format.name} weight of shape {tuple(self.shape)}>"


def _changes_the_weight(func: Any, *args: object, **kwargs: object) -> bool:
    """Whether this call sets `data`, or turns `requires_grad` on. No optimizer would ever see that gradient."""
    name = func.__self__.__name__ if func.__name__ == "__set__" else func.__name__
    return name == "data" or (name in ("requires_grad", "requires_grad_") and all([*args[1:], *kwargs.values()]))


def packed_behind(value: Any) -> Any:
    """The packed parameter that a layer's `weight` attribute stands for. Anything else is returned as it is."""
    is_attribute = type(value) is LazyMatrix and value._is_param
    return value.record.tensor if is_attribute else value


def refuse_write(weight: QuantizedWeight) -> NoReturn:
    raise UnsupportedSetupError(
        f"This weight stays packed in {weight.format.name}, and cannot be changed or trained. Work on "
        "weight.clone(), or start from the 16-bit model."
    )
