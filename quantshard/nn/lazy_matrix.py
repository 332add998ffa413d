"""What `PackedLinear.weight` returns: a read-only (out, in) tensor that is dequantized when it is first used.

So code that bypasses the layer's forward pass, such as TRL's chunked loss or Mamba's kernels, gets numbers and never
the packed bytes. It is sharded whenever a 16-bit weight would be, and is gathered in the same ways.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from quantshard.distributed import written_by
from quantshard.errors import UnsupportedSetupError
from quantshard.nn.weights import QuantizedWeight

_PRODUCTS = {"linear", "matmul", "__matmul__", "__rmatmul__", "mm", "addmm", "einsum"}
_RAW_MEMORY = {"data_ptr", "untyped_storage", "numpy", "tolist", "__array__", "__dlpack__"}
"""Methods that torch implements without an operator."""


class LazyMatrix(Tensor):
    """The matrix of `record`, or a view of it. It has no memory of its own, so every operator on it is seen here."""

    record: QuantizedWeight

    def __new__(cls, record: QuantizedWeight, dtype: torch.dtype, view: Tensor | None = None) -> "LazyMatrix":
        layout = [record.decoder.shape] if view is None else [view.shape, view.stride(), view.storage_offset()]
        return Tensor._make_wrapper_subclass(cls, *layout, dtype=dtype, device=record.tensor.device)

    def __init__(self, record: QuantizedWeight, dtype: torch.dtype, view: Tensor | None = None) -> None:
        self.record = record
        self._is_param = view is None  # Makes it an instance of `nn.Parameter`, as `get_parameter` and peft require.
        if view is not None:
            self._values = view

    @functools.cached_property
    def _values(self) -> Tensor:
        """Kept for as long as this object lives: a chunked loss takes many slices, and `data_ptr` points into it."""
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

    def __getattr__(self, name: str) -> Any:
        """ZeRO-3's attributes, such as `ds_status`, are those of the packed parameter, but for its size."""
        if not name.startswith("ds_"):
            return object.__getattribute__(self, name)
        return {"ds_shape": self.shape, "ds_numel": self.numel()}.get(name, getattr(self.record.tensor, name))

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = func.__name__
        if _changes_the_weight(func, *args, **kwargs or {}) and type(args[0]) is cls:
            refuse_write(args[0].record)
        if name in _PRODUCTS:  # An engine may have cast the model since the load, so the other factor has the dtype.
            dtype = next((each.dtype for each in tree_leaves((args, kwargs)) if type(each) is Tensor), None)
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
        # A view stays read-only, or a write through it would be lost without a word.
        return (
            tree_map_only(Tensor, lambda view: cls(args[0].record, view.dtype, view), result)
            if func.is_view
            else result
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._values.clone()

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
