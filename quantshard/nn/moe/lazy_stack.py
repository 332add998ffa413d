"""What a model's own forward pass gets in the place of a quantized stack of experts.

It can be indexed, transposed and multiplied, and each product becomes a frozen matmul. So every model keeps its own
routing and its own order of sums.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantshard.formats import ALIGNMENT
from quantshard.nn.matmul import Batch, LowRankTerm, Multiply, autocast, frozen_matmul
from quantshard.nn.moe.batches import Groups, batch_size, even_batches
from quantshard.nn.weights import QuantizedWeight


class NeedsFullStackError(Exception):
    """The model uses a stack in a way that needs all of it dequantized. The message names the operation."""


@dataclass(frozen=True)
class StackView:
    """Some of a stack's matrices, perhaps transposed, with the adapters that apply to them."""

    weight: QuantizedWeight
    dtype: torch.dtype
    terms: Sequence[LowRankTerm]
    experts: int | Sequence[int] | None = None
    """One matrix, some of them, or with None all."""
    transposed: bool = False
    groups: dict[Tensor, Groups] = field(default_factory=dict)
    """By `grouped_mm`'s offsets. A layer's stacks share this, so the host waits for the routing only once."""
    records_gradients: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def shape(self) -> tuple[int, ...]:
        count, *matrix = self.weight.decoder.shape
        leading = [] if isinstance(self.experts, int) else [count if self.experts is None else len(self.experts)]
        return (*leading, *(reversed(matrix) if self.transposed else matrix))

    @property
    def mT(self) -> "StackView":
        return replace(self, transposed=not self.transposed)


class LazyStack(Tensor):
    """A tensor without memory that stands for a `StackView`."""

    stack: StackView
    shadowed: Tensor
    """The packed parameter whose place it takes."""

    def __new__(cls, stack: StackView, shadowed: Tensor) -> "LazyStack":
        lazy = Tensor._make_wrapper_subclass(cls, stack.shape, dtype=stack.dtype, device=shadowed.device)
        lazy.stack, lazy.shadowed = stack, shadowed
        return lazy

    def __repr__(self) -> str:
        return f"<packed experts {self.stack.shape}>"

    def data_ptr(self) -> int:
        if not self.is_cpu:
            raise NeedsFullStackError("a kernel of its own")
        return 0  # With older torch, transformers asks whether it is aligned.

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        handler = _HANDLERS.get(getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", ""))
        if handler and (result := handler(func, *args, **kwargs or {})) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        raise NeedsFullStackError(str(func))


def _index(func: object, lazy: Tensor, index: Any) -> Tensor | None:
    is_numbers = isinstance(index, Tensor) and index.ndim < 2 and index.dtype in (torch.int32, torch.int64)
    if not ((is_numbers or type(index) is int) and isinstance(lazy, LazyStack) and lazy.stack.experts is None):
        return None
    every, numbers = range(lazy.stack.shape[0]), index.tolist() if is_numbers else index
    chosen = [every[each] for each in numbers] if isinstance(numbers, list) else every[numbers]
    return LazyStack(replace(lazy.stack, experts=chosen), lazy.shadowed)


def _transpose(func: object, lazy: LazyStack, dim0: int = -2, dim1: int = -1) -> Tensor | None:
    count = len(lazy.stack.shape)
    return LazyStack(lazy.stack.mT, lazy.shadowed) if {dim0 % count, dim1 % count} == {count - 2, count - 1} else None


def _linear(func: object, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    output = _times(input, weight.stack.mT) if isinstance(weight, LazyStack) and weight.ndim == 2 else None
    return output if output is None or bias is None else output + bias


def _matmul(func: object, left: Tensor, right: Tensor) -> Tensor | None:
    if not isinstance(left, LazyStack):
        return _times(left, right.stack)
    is_batched = not isinstance(right, LazyStack) and left.ndim == right.ndim == 3
    output = _bmm(right.mT, left.stack.mT, lambda rows, each: torch.bmm(each.mT, rows.mT).mT) if is_batched else None
    return None if output is None else output.mT


def _times(input: Tensor, stack: StackView) -> Tensor | None:
    if not isinstance(expert := stack.experts, int):
        return _bmm(input, stack, torch.bmm)
    rows = autocast(input).reshape(-1, input.shape[-1])
    batches = [Batch(slice(0, len(rows)), [expert], lambda rows, matrices: rows @ matrices[0])] if len(rows) else []
    output = _product(rows, stack, [term.by_expert[expert] for term in stack.terms], batches, torch.matmul)
    return output.view(*input.shape[:-1], output.shape[-1])


def _bmm(input: Tensor, stack: StackView, multiply: Multiply) -> Tensor | None:
    experts = range(stack.shape[0]) if stack.experts is None else stack.experts
    if isinstance(experts, int) or input.ndim != 3 or len(input) != len(experts):
        return None
    input, chosen = autocast(input), slice(None) if stack.experts is None else stack.experts
    batches = even_batches(experts, batch_size(stack.weight, input.dtype), multiply)
    return _product(input, stack, stack.terms, batches, lambda rows, factor: torch.bmm(rows, factor[chosen]))


def _grouped_mm(func: Any, input: Tensor, lazy: Tensor, offs: Tensor | None = None, **options: Any) -> Tensor | None:
    is_usual = input.ndim == 2 and all(value is None for value in options.values())
    if offs is None or not (is_usual and isinstance(lazy, LazyStack) and lazy.stack.experts is None):
        return None
    stack = lazy.stack
    groups = stack.groups[offs] = stack.groups.get(offs) or Groups(len(input), offs, func)
    batches = list(groups.batches(batch_size(stack.weight, input.dtype)))
    terms = [_padded(term, input.dtype) for term in stack.terms]
    return _product(input, stack, terms, batches, lambda rows, factor: groups.multiply(rows, factor.contiguous()))


def _padded(term: LowRankTerm, dtype: torch.dtype) -> LowRankTerm:
    """The same term with a rank of a multiple of 16 bytes, which `grouped_mm` needs."""
    padding = -term.left.shape[-1] % (ALIGNMENT // dtype.itemsize)
    left, right = term.left.to(dtype), term.right.to(dtype)
    return LowRankTerm(functional.pad(left, (0, padding)), functional.pad(right, (0, 0, 0, padding)), term.scaling)


def _product(
    input: Tensor, stack: StackView, terms: Sequence[LowRankTerm], batches: list[Batch], multiply: Multiply
) -> Tensor:
    if stack.records_gradients and not torch.is_grad_enabled():
        raise NeedsFullStackError("an autograd function of its own")
    return frozen_matmul(input, stack.weight, stack.transposed, terms, batches, multiply)


_HANDLERS: dict[str, Callable[..., Tensor | None]] = {
    "__getitem__": _index,
    **dict.fromkeys(["transpose", "mT"], _transpose),
    **dict.fromkeys(["t", "T"], lambda func, lazy: _transpose(func, lazy, 0, -1)),
    "linear": _linear,
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm"], _matmul),
    **dict.fromkeys(["_grouped_mm", "grouped_mm", "grouped_mm_fallback"], _grouped_mm),
}
"""By the name of a torch function or property. A handler returns None for a use that it does not know."""
