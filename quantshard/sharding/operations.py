"""Tells apart the tensor operations that need a sharded parameter's values from those that do not."""

from collections.abc import Iterable
from typing import Any

import torch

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


def name_of(func: Any) -> tuple[str, str]:
    """What `__torch_function__` was called for: the name, and `__get__` or `__set__` if that is an attribute."""
    name = getattr(func, "__name__", "")
    return (func.__self__.__name__, name) if name in ("__get__", "__set__") else (name, "")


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
            "the script uses a quantized weight's values, so every rank holds that weight whole until the engine "
            "takes it. If the model should stay whole, load it inside `with quantshard.disabled():`."
        )
