"""A stack is a parameter with one matrix for each expert. Packed, it is decoded a few experts at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from quantshard.core import ranges
from quantshard.core.packing import gathered_bytes

_DECODED_BYTES = 2**28
_FEWEST_BATCHES = 4

Multiply = Callable[[Tensor, Tensor], Tensor]
"""From some rows of the input and some matrices, as (experts, in, out), to their product."""


class Stack(Protocol):
    """How a format decodes one."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the model's own parameter."""

    @property
    def nbytes(self) -> int: ...

    @property
    def dtype(self) -> torch.dtype | None:
        """None if it decodes to that of the activations."""

    @property
    def is_column_major(self) -> bool:
        """Whether it decodes fastest into such matrices."""

    def fill(self, matrices: Tensor, data: Tensor, first: int) -> None:
        """Decode neighbouring experts."""


class Batch(NamedTuple):
    """Experts that are decoded together."""

    rows: slice
    experts: Sequence[int | None]
    """None stands for one whose matrix `multiply` never reads."""
    multiply: Multiply


class StackWeight(NamedTuple):
    """It names the parameter: a view of it would keep it gathered, and FSDP replaces it."""

    module: nn.Module
    name: str
    stack: Stack

    @property
    def tensor(self) -> Tensor:
        value = getattr(self.module, self.name)
        return getattr(value, "shadowed", value)

    def batch_size(self, dtype: torch.dtype) -> int:
        """A step waits for the host, which pays for each batch. So one is as large as the limits allow."""
        layer = sum(math.prod(stack.shape) for stack in self.module.packed_stacks.values())
        values = min(_DECODED_BYTES // dtype.itemsize, layer // _FEWEST_BATCHES)
        return max(1, values // math.prod(self.stack.shape[1:]))

    def decode(self, experts: Sequence[int | None], dtype: torch.dtype) -> Tensor:
        data, (_, rows, columns) = gathered_bytes(self.tensor, self.stack.nbytes), self.stack.shape
        if self.stack.is_column_major:
            matrices = data.new_empty((len(experts), columns, rows), dtype=dtype).mT
        else:
            matrices = data.new_empty((len(experts), rows, columns), dtype=dtype)
        for place, run in _runs(experts):
            self.stack.fill(matrices[place : place + len(run)], data, run.start)
        return matrices

    def decode_all(self, dtype: torch.dtype) -> Tensor:
        pieces = ranges.pieces(range(self.stack.shape[0]), self.batch_size(dtype))
        return torch.cat([self.decode(piece, dtype) for piece in pieces]).contiguous()


def _runs(experts: Sequence[int | None]) -> Iterator[tuple[int, range]]:
    """Each run of neighbours, and its place."""
    shifts = (None if expert is None else expert - place for place, expert in enumerate(experts))
    place = 0
    for shift, members in itertools.groupby(shifts):
        count = len(list(members))
        if shift is not None:
            yield place, range(place + shift, place + shift + count)
        place += count


def even_batches(experts: Sequence[int], size: int, multiply: Multiply) -> list[Batch]:
    """For an input that has one entry for each of `experts`."""
    places = (ranges.within(piece, 0) for piece in ranges.pieces(range(len(experts)), size))
    return [Batch(place, experts[place], multiply) for place in places]


def grouped_batches(offsets: Tensor, ends: list[int], size: int, grouped: Callable[..., Tensor]) -> Iterator[Batch]:
    """For rows that are sorted by expert. `ends` has the values of `offsets`: where each expert's rows end."""
    starts, first = [0, *ends], 0
    busy = [expert if starts[expert] < end else None for expert, end in enumerate(ends)]
    while first < len(busy):
        if busy[first] is None:
            first += 1
            continue
        stop = min(first + size, len(busy))
        own = offsets[first:stop] - starts[first]

        def multiply(rows: Tensor, matrices: Tensor, own: Tensor = own) -> Tensor:
            return grouped(rows, matrices, offs=own)

        yield Batch(slice(starts[first], starts[stop]), busy[first:stop], multiply)
        first = stop


class StackMatmul(torch.autograd.Function):
    """Backward decodes again, so nothing decoded outlives its batch."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: StackWeight, batches: Sequence[Batch], is_flipped: bool) -> Tensor:
        ctx.arguments = weight, batches, not is_flipped

        def product(batch: Batch) -> Tensor:
            matrices = weight.decode(batch.experts, input.dtype)
            return batch.multiply(input[batch.rows], matrices.mT if is_flipped else matrices)

        output = input.new_empty(*input.shape[:-1], weight.stack.shape[1 if is_flipped else 2])
        for batch in batches:
            output[batch.rows] = product(batch)
        if (done := batches[-1].rows.stop if batches else 0) < len(output):
            output[done:] = 0
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return StackMatmul.apply(gradient.contiguous(), *ctx.arguments), None, None, None
