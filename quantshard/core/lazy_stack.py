"""What a model's own code gets in the place of a packed stack. It can be indexed, transposed and multiplied.

So each model keeps its own forward pass, and its order of sums. Adapters are added to each product as low-rank terms.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantshard.core.format import ALIGNMENT
from quantshard.core.stack import Batch, Multiply, StackMatmul, StackWeight, even_batches, grouped_batches


class NeedsWholeError(Exception):
    """The model does something else with a stack. The message names the operation."""


@dataclass(frozen=True)
class LowRank:
    """Adds `scaling * left @ right` to a stack."""

    left: Tensor
    right: Tensor
    scaling: float

    def factors(self, dtype: torch.dtype, is_flipped: bool, expert: int | None = None) -> tuple[Tensor, Tensor]:
        left, right = (self.left, self.right) if expert is None else self._by_expert[expert]
        return (right.to(dtype).mT, left.to(dtype).mT) if is_flipped else (left.to(dtype), right.to(dtype))

    def of_expert(self, expert: int, rows: Tensor) -> Tensor:
        left, right = self.factors(rows.dtype, False, expert)
        return (rows @ left * self.scaling) @ right

    @functools.cached_property
    def _by_expert(self) -> list[tuple[Tensor, Tensor]]:
        """Indexing would make a gradient of the whole stack's size for each expert."""
        return list(zip(self.left.unbind(), self.right.unbind(), strict=True))


@dataclass(frozen=True)
class Selection:
    weight: StackWeight
    dtype: torch.dtype
    terms: Sequence[LowRank]
    experts: int | Sequence[int] | None = None
    """One matrix, some, or all."""
    is_flipped: bool = False
    ends: dict[Tensor, list[int]] = field(default_factory=dict)
    """A layer's stacks share it, so that the host waits for the routing only once."""
    records_gradients: bool = field(default_factory=torch.is_grad_enabled)

    @property
    def shape(self) -> tuple[int, ...]:
        count, *matrix = self.weight.stack.shape
        leading = [] if isinstance(self.experts, int) else [count if self.experts is None else len(self.experts)]
        return (*leading, *(reversed(matrix) if self.is_flipped else matrix))

    @property
    def flipped(self) -> "Selection":
        return replace(self, is_flipped=not self.is_flipped)

    def of(self, experts: int | Sequence[int] | None) -> "Selection":
        return replace(self, experts=experts)


class LazyStack(Tensor):
    selection: Selection
    shadowed: Tensor
    """The packed weight."""

    def __new__(cls, selection: Selection, shadowed: Tensor) -> "LazyStack":
        options = {"dtype": selection.dtype, "device": shadowed.device, "requires_grad": False}
        lazy = Tensor._make_wrapper_subclass(cls, selection.shape, **options)
        lazy.selection, lazy.shadowed = selection, shadowed
        return lazy

    def __init__(self, selection: Selection, shadowed: Tensor) -> None:
        pass

    def __repr__(self) -> str:
        return f"<packed experts {self.selection.shape}>"

    def data_ptr(self) -> int:
        if not self.is_cpu:
            raise NeedsWholeError("a kernel of its own")
        return 0  # With older torch, transformers asks whether it is aligned.

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name = getattr(func.__self__ if func.__name__ == "__get__" else func, "__name__", "")
        handler = _HANDLERS.get(name)
        if handler and (result := handler(func, *args, **kwargs or {})) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        raise NeedsWholeError(str(func))


def _index(func: object, lazy: Tensor, index: Any) -> Tensor | None:
    is_numbers = isinstance(index, Tensor) and index.ndim < 2 and index.dtype in (torch.int32, torch.int64)
    if not ((is_numbers or type(index) is int) and isinstance(lazy, LazyStack) and lazy.selection.experts is None):
        return None
    every, numbers = range(lazy.selection.shape[0]), index.tolist() if is_numbers else index
    chosen = [every[each] for each in numbers] if isinstance(numbers, list) else every[numbers]
    return LazyStack(lazy.selection.of(chosen), lazy.shadowed)


def _transpose(func: object, lazy: LazyStack, dim0: int = -2, dim1: int = -1) -> Tensor | None:
    count = len(lazy.selection.shape)
    is_of_matrices = {dim0 % count, dim1 % count} == {count - 2, count - 1}
    return LazyStack(lazy.selection.flipped, lazy.shadowed) if is_of_matrices else None


def _reverse(func: object, lazy: LazyStack) -> Tensor | None:
    return _transpose(func, lazy, 0, -1)


def _linear(func: object, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    output = _times(input, weight.selection.flipped) if isinstance(weight, LazyStack) and weight.ndim == 2 else None
    return output if output is None or bias is None else output + bias


def _matmul(func: object, left: Tensor, right: Tensor) -> Tensor | None:
    if not isinstance(left, LazyStack):
        return _times(left, right.selection)
    is_batched = not isinstance(right, LazyStack) and left.ndim == right.ndim == 3
    output = _batched(right.mT, left.selection.flipped, _bmm_from_the_left) if is_batched else None
    return None if output is None else output.mT


def _times(input: Tensor, selection: Selection) -> Tensor | None:
    if not isinstance(expert := selection.experts, int):
        return _batched(input, selection, torch.bmm)
    rows = _autocast(input).reshape(-1, input.shape[-1])
    batches = [Batch(slice(0, len(rows)), [expert], lambda rows, matrices: rows @ matrices[0])] if len(rows) else []
    output = _product(rows, selection, batches, torch.matmul)
    return output.view(*input.shape[:-1], output.shape[-1])


def _bmm_from_the_left(rows: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(matrices.mT, rows.mT).mT


def _batched(input: Tensor, selection: Selection, multiply: Multiply) -> Tensor | None:
    experts = range(selection.shape[0]) if selection.experts is None else selection.experts
    if isinstance(experts, int) or input.ndim != 3 or len(input) != len(experts):
        return None
    input = _autocast(input)
    batches = even_batches(experts, selection.weight.batch_size(input.dtype), multiply)
    chosen = slice(None) if selection.experts is None else selection.experts
    return _product(input, selection, batches, lambda rows, factor: torch.bmm(rows, factor[chosen]))


def _grouped(func: Any, input: Tensor, lazy: Tensor, offs: Tensor | None = None, **options: object) -> Tensor | None:
    is_usual = input.ndim == 2 and all(value is None for value in options.values())
    if offs is None or not (is_usual and isinstance(lazy, LazyStack) and lazy.selection.experts is None):
        return None
    selection = lazy.selection
    ends = selection.ends[offs] = selection.ends.get(offs) or offs.tolist()
    batches = list(grouped_batches(offs, ends, selection.weight.batch_size(input.dtype), func))
    return _product(input, selection, batches, lambda rows, factor: func(rows, factor, offs=offs), ALIGNMENT)


def _product(input: Tensor, selection: Selection, batches: list[Batch], thin: Multiply, alignment: int = 0) -> Tensor:
    """`thin` multiplies by an adapter's factor, whose rows may have to be a multiple of `alignment` bytes."""
    if selection.records_gradients and not torch.is_grad_enabled():
        raise NeedsWholeError("an autograd function of its own")
    output = StackMatmul.apply(input, selection.weight, batches, selection.is_flipped)
    expert = selection.experts if isinstance(selection.experts, int) else None
    for term in selection.terms:
        left, right = term.factors(input.dtype, selection.is_flipped, expert)
        if alignment:
            padding = -left.shape[-1] % (alignment // input.itemsize)
            left = functional.pad(left, (0, padding)).contiguous()
            right = functional.pad(right, (0, 0, 0, padding)).contiguous()
        output = output + thin(thin(input, left) * term.scaling, right)
    return output


def _autocast(input: Tensor) -> Tensor:
    device = input.device.type
    return input.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else input


_HANDLERS: dict[str, Callable[..., Tensor | None]] = {
    "__getitem__": _index,
    **dict.fromkeys(["transpose", "mT"], _transpose),
    **dict.fromkeys(["t", "T"], _reverse),
    "linear": _linear,
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm"], _matmul),
    **dict.fromkeys(["_grouped_mm", "grouped_mm", "grouped_mm_fallback"], _grouped),
}
"""By the name of a function or property. None from a handler means that it does not know this use."""
