"""Divides a stack's experts into batches, so that only a few are dequantized at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.nn.matmul import Batch, Multiply
from quantshard.nn.weights import QuantizedWeight, quantized_weights

_MAX_DEQUANTIZED_BYTES = 2**28
_MIN_BATCHES_PER_LAYER = 4


def batch_size(weight: QuantizedWeight, dtype: torch.dtype) -> int:
    """The most experts that the limits allow. Each batch costs host time, which is what a step waits for."""
    layer = sum(math.prod(each.decoder.shape) for each in quantized_weights(weight.module, recurse=False))
    values = min(_MAX_DEQUANTIZED_BYTES // dtype.itemsize, layer // _MIN_BATCHES_PER_LAYER)
    return max(1, values // math.prod(weight.decoder.shape[1:]))


def dequantize_all(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """The full stack, (experts, rows, columns). It goes by batches, since some kernels index with 32 bits."""
    pieces = ranges.pieces(range(weight.decoder.shape[0]), batch_size(weight, dtype))
    return torch.cat([weight.dequantize(dtype, piece) for piece in pieces]).contiguous()


def even_batches(experts: Sequence[int], size: int, multiply: Multiply) -> list[Batch]:
    """Batches for `bmm`, whose input is (len(experts), tokens, in)."""
    places = (ranges.within(piece, 0) for piece in ranges.pieces(range(len(experts)), size))
    return [Batch(place, experts[place], multiply) for place in places]


def grouped_batches(offsets: Tensor, ends: list[int], size: int, grouped_mm: Callable[..., Tensor]) -> Iterator[Batch]:
    """Batches for `grouped_mm`, whose input is (tokens, in), sorted by expert.

    `offsets` has the row at which each expert's tokens end, and `ends` has the same numbers on the host.
    """
    starts, stop = [0, *ends], 0
    busy = [expert if starts[expert] < end else None for expert, end in enumerate(ends)]
    for first in busy:
        if first is not None and first >= stop:
            stop = min(first + size, len(busy))
            multiply = functools.partial(grouped_mm, offs=offsets[first:stop] - starts[first])
            yield Batch(slice(starts[first], starts[stop]), busy[first:stop], multiply)
