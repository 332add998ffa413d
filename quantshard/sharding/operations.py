"""Tells apart the tensor operations that need a sharded parameter's values from those that do not."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from quantshard.log import warn_once

DESCRIPTIONS = {
    *("__hash__", "__len__", "dim", "ndim", "ndimension", "nelement", "numel", "shape", "size"),
    *("dtype", "element_size", "is_complex", "is_floating_point", "is_sparse", "layout", "nbytes", "requires_grad"),
}
BOOKKEEPING = {
    *("data_ptr", "device", "get_device", "is_cpu", "is_cuda", "is_meta"),
    *("_backward_hooks", "_version", "grad", "grad_fn", "is_leaf", "requires_grad_"),
    *("empty_like", "new_empty", "new_ones", "new_zeros", "ones_like", "zeros_like"),
}
CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
# These neither write to an argument nor return a view of one.
_READS = {
    *("__array__", "__bool__", "__float__", "__int__", "item", "numpy", "tolist", "cat", "clone", "stack"),
    *("__eq__", "allclose", "eq", "equal", "ge", "gt", "isclose", "isfinite", "isinf", "isnan", "le", "lt", "ne"),
    *("all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "histc", "max", "mean", "median"),
    *("linalg_norm", "linalg_vector_norm", "min", "norm", "std", "sum", "unique", "var"),
    *("__rsub__", "abs", "add", "div", "index_select", "linear", "matmul", "mul", "neg", "pow", "square", "sub"),
}


def name_of(func: Any) -> tuple[str, str]:
    """What `__torch_function__` was called for: the name, and `__get__` or `__set__` if that is an attribute."""
    name = getattr(func, "__name__", "")
    return (func.__self__.__name__, name) if name in ("__get__", "__set__") else (name, "")


def only_reads(name: str, args: Any, kwargs: dict[str, Any], is_sharded: Callable[[Any], Any]) -> bool:
    """Whether a passing copy of the sharded arguments will do for this call."""
    reads = (name in _READS and "out" not in kwargs) or (name == "copy_" and not is_sharded(args[0]))
    return reads and not any(map(needs_gradient, filter(is_sharded, tree_leaves((args, kwargs)))))


def needs_gradient(tensor: torch.Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def read_only(result: Any) -> Any:
    """A numpy array is a view. Of a passing copy, it must not take a write that would be lost."""
    if hasattr(result, "setflags") and result.base is not None:
        result.setflags(write=False)
    return result


def new_parameter(data: Any, whole: torch.Tensor, requires_grad: bool = True) -> torch.nn.Parameter:
    """Answers `nn.Parameter(data)`, which calls `data.detach().requires_grad_()` and wants `data`'s type back."""
    if not isinstance(data, torch.nn.Parameter):
        with torch._C.DisableTorchFunctionSubclass():
            torch.utils.swap_tensors(data, torch.nn.Parameter(whole, requires_grad=False))
    return torch.nn.Parameter(whole, requires_grad)


def warn_if_quantized(parameters: Iterable[Any]) -> None:
    """Scripts often edit an embedding or a head. Touching quantized weights usually means touching them all."""
    if any(type(parameter).__name__ in ("Params4bit", "Int8Params") for parameter in parameters):
        warn_once(
            "this may change a quantized weight, so every rank holds that weight whole until the engine takes it. "
            "To only read it, work on `weight.detach().clone()`, which leaves it sharded."
        )
