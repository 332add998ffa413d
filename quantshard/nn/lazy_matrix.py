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


class LazyMatrix(Tensor):
    record: QuantizedWeight
    transposed: bool
    _is_param = True  # Makes it an instance of `nn.Parameter`, which `get_parameter` and peft require.

    def __new__(cls, record: QuantizedWeight, dtype: torch.dtype, transposed: bool = False) -> "LazyMatrix":
        shape = record.decoder.shape[:: -1 if transposed else 1]
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=record.tensor.device)
        lazy.record, lazy.transposed = record, transposed
        return lazy

    def __init__(self, *args: object) -> None:
        pass

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        matrix = self.record.dequantize(dtype)
        return matrix.T if self.transposed else matrix

    @functools.cached_property
    def _values(self) -> Tensor:
        """Kept for as long as this object lives: a chunked loss takes many slices, and `data_ptr` points into it."""
        return self._dequantize(self.dtype).contiguous()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Under FSDP2, callers test `isinstance(weight, DTensor)` to learn that they must call `full_tensor`."""
        return type(self.record.tensor if hasattr(self.record.tensor, "placements") else self)

    def full_tensor(self) -> Tensor:
        """Like DTensor's: all-gather the weight, and return the matrix. Every rank must call it."""
        packed = self.record.tensor
        data = packed.to(packed.device_mesh.device_type).full_tensor()
        matrix = self.record.decoder.dequantize(data, self.dtype)
        return matrix.T if self.transposed else matrix

    def __getattr__(self, name: str) -> Any:
        """ZeRO-3's attributes, such as `ds_status`, are the packed parameter's. Its shape is the matrix's."""
        own = {"ds_shape": self.shape, "ds_numel": self.numel()} if name.startswith("ds_") else None
        return object.__getattribute__(self, name) if own is None else own.get(name, getattr(self.record.tensor, name))

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = getattr(func.__self__ if func.__name__ in ("__get__", "__set__") else func, "__name__", "")
        first: Any = args[0] if args else None
        if (name == "__setitem__" and type(first) is cls) or (name, func.__name__) == ("data", "__set__"):
            _refuse_write(first)
        if name in ("t", "T", "mT", "data", "detach"):  # These stay lazy, and so read-only.
            return cls(first.record, first.dtype, first.transposed != (name not in ("data", "detach")))
        if name in _PRODUCTS:  # An engine may have cast the model since the load, so the other factor has the dtype.
            dtype = next((each.dtype for each in tree_leaves((args, kwargs or {})) if type(each) is Tensor), None)
            args, kwargs = tree_map_only(cls, lambda each: each._dequantize(dtype or each.dtype), (args, kwargs))
        elif name in ("data_ptr", "untyped_storage", "numpy", "tolist", "contiguous", "__dlpack__", "__array__"):
            args = first._values, *args[1:]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        for written in tree_leaves(written_by(func, args, kwargs or {})):
            if type(written) is cls:
                _refuse_write(written)
        args, kwargs = tree_map_only(cls, lambda each: each._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._values.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self._values.clone()

    def __repr__(self) -> str:
        return f"<{self.record.format.name} weight of shape {tuple(self.shape)}>"


def packed_behind(value: Any) -> Any:
    """The packed parameter that a `LazyMatrix` stands for. Anything else is returned as it is."""
    return value.record.tensor if type(value) is LazyMatrix else value


def _refuse_write(weight: LazyMatrix) -> NoReturn:
    raise UnsupportedSetupError(
        f"This weight stays packed in {weight.record.format.name}, and cannot be changed. Work on weight.clone(), or "
        "start from the 16-bit model."
    )
