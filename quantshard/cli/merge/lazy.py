"""A matrix, or a stack of them, of which only a window at a time ever exists."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.checkpoint import StoredTensor

BLOCK_VALUES = 2**19
"""A block and its temporaries stay in the processor's cache."""
ROW_STEP = 48
"""BLAS sums in another order for the rows that do not fill a tile. These fill tiles of 8, 12, 16 or 24."""


@dataclass(frozen=True, eq=False)
class Lazy:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, range, range], Tensor]
    """From a matrix's number, rows and columns, to a tensor that the caller may change."""


Saved: TypeAlias = StoredTensor | Tensor
"""A tensor of a file."""
Value: TypeAlias = Saved | Lazy


def row_blocks(rows: int, columns: int) -> list[range]:
    """The last takes the rest, so that it ends as peft's one large product does."""
    length = max(1, BLOCK_VALUES // columns // ROW_STEP) * ROW_STEP
    starts = range(0, max(1, rows - length + 1), length)
    return list(map(range, starts, [*starts[1:], rows]))


def blocks(shape: Sequence[int]) -> Iterator[tuple[int, range, range]]:
    """In the order of a file."""
    matrices = range(shape[0] if len(shape) == 3 else 1)
    return itertools.product(matrices, row_blocks(*shape[-2:]), [range(shape[-1])])


@functools.lru_cache(maxsize=64)
def _mapped(tensor: StoredTensor) -> Tensor:
    return tensor.mapped()


def view(tensor: Saved) -> Tensor:
    """Its memory is the file's. It must not be changed."""
    return tensor if isinstance(tensor, Tensor) else _mapped(tensor)


def of(value: Value, dtype: torch.dtype | None = None) -> Lazy:
    dtype, (height, width) = dtype or value.dtype, value.shape[-2:]

    def read(matrix: int, rows: range, columns: range) -> Tensor:
        if isinstance(value, Lazy):
            return value.read(matrix, rows, columns).to(dtype)
        if isinstance(value, StoredTensor) and len(columns) == width:
            own = range(matrix * height + rows.start, matrix * height + rows.stop)
            return value.read(ranges.scaled(own, width)).view(-1, width).to(dtype)
        own = view(value)[matrix] if len(value.shape) == 3 else view(value)
        return cut(own, rows, columns).to(dtype, copy=True)

    return Lazy(tuple(value.shape), dtype, read)


def flat(tensor: Saved, span: range) -> Tensor:
    """Some values, counted in the order of a file. They must not be changed."""
    return tensor.read(span) if isinstance(tensor, StoredTensor) else tensor.reshape(-1)[ranges.within(span, 0)]


def cut(matrix: Tensor, rows: range, columns: range) -> Tensor:
    return matrix[ranges.within(rows, 0), ranges.within(columns, 0)]


def whole(value: Value) -> Tensor:
    """A new tensor."""
    if not isinstance(value, Lazy):
        return value.clone() if isinstance(value, Tensor) else value[...]
    result = torch.empty(value.shape, dtype=value.dtype)
    for matrix, rows, columns in blocks(value.shape):
        cut(result.view(-1, *value.shape[-2:])[matrix], rows, columns).copy_(value.read(matrix, rows, columns))
    return result


def equal(first: Value, second: Value) -> bool:
    if tuple(first.shape) != tuple(second.shape) or len(first.shape) != 2:
        return tuple(first.shape) == tuple(second.shape) and whole(first).equal(whole(second))
    one, other = of(first), of(second, first.dtype)
    return all(one.read(*block).equal(other.read(*block)) for block in blocks(one.shape))


def flipped(value: Value) -> Lazy:
    source = of(value)
    shape = (*source.shape[:-2], source.shape[-1], source.shape[-2])
    return Lazy(shape, source.dtype, lambda matrix, rows, columns: source.read(matrix, columns, rows).T)


def part(stack: Lazy, matrix: int, span: range) -> Lazy:
    """Some rows of one matrix."""

    def read(_: int, rows: range, columns: range) -> Tensor:
        return stack.read(matrix, span[ranges.within(rows, 0)], columns)

    return Lazy((len(span), stack.shape[-1]), stack.dtype, read)


def joined(parts: Sequence[Lazy]) -> Lazy:
    """One below the other."""
    starts = list(itertools.accumulate((each.shape[0] for each in parts), initial=0))

    def read(_: int, rows: range, columns: range) -> Tensor:
        pieces = [
            each.read(0, range(own.start - start, own.stop - start), columns)
            for each, start in zip(parts, starts, strict=False)
            if (own := ranges.overlap(rows, range(start, start + each.shape[0])))
        ]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    return Lazy((starts[-1], parts[0].shape[1]), parts[0].dtype, read)


def stacked(matrices: Sequence[Lazy]) -> Lazy:
    shape = (len(matrices), *matrices[0].shape)
    return Lazy(shape, matrices[0].dtype, lambda matrix, rows, columns: matrices[matrix].read(0, rows, columns))
