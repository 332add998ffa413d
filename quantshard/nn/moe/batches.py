"""Divides a stack's experts into batches, so that only a few are dequantized at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.nn.matmul import Batch, Multiply
from quantshard.nn.weights import QuantizedWeight, quantized_weights

_MAX_DEQUANTIZED_BYTES = 2**28
_MIN_BATCHES_PER_LAYER = 4

known_sizes = ContextVar[Sequence[int]]("quantshard_known_sizes", default=())
"""How many rows each expert of the module that is about to run gets, if the host has already read that."""


def batch_size(weight: QuantizedWeight, dtype: torch.dtype) -> int:
    """The most experts that the limits allow. Each batch costs host time, which is what a step waits for."""
    layer = sum(math.prod(each.decoder.shape) for each in quantized_weights(weight.module, recurse=False))
    values = min(_MAX_DEQUANTIZED_BYTES // dtype.itemsize, layer // _MIN_BATCHES_PER_LAYER)
    return max(1, values // math.prod(weight.decoder.shape[1:]))


def dequantize_all(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """The full stack, with zeros for other ranks' experts. It goes by batches, as some kernels index with 32 bits."""
    dequantize = weight.dequantizer(dtype)
    full = torch.zeros(weight.decoder.shape, dtype=dtype, device=weight.tensor.device)
    for piece in ranges.pieces(weight.held_experts, batch_size(weight, dtype)):
        full[ranges.within(piece, 0)] = dequantize(piece)
    return full


def even_batches(experts: Sequence[int], size: int, multiply: Multiply) -> list[Batch]:
    """Batches for `bmm`, whose input is (len(experts), tokens, in)."""
    places = (ranges.within(piece, 0) for piece in ranges.pieces(range(len(experts)), size))
    return [Batch(place, experts[place], multiply) for place in places]


class Groups:
    """The rows of `grouped_mm`'s input, (tokens, in), which are sorted by expert.

    Making it waits for the routing, unless `known_sizes` describes these rows.

    Args:
        rows: Their number.
        offsets: The row at which each expert's tokens end.
        grouped_mm: The function that the model has called.
    """

    def __init__(self, rows: int, offsets: Tensor, grouped_mm: Callable[..., Tensor]) -> None:
        known = known_sizes.get()
        ends = itertools.accumulate(known) if (len(known), sum(known)) == (len(offsets), rows) else offsets.tolist()
        self._offsets, self._grouped_mm, self._starts = offsets, grouped_mm, [0, *ends]
        self._sizes = [end - start for start, end in itertools.pairwise(self._starts)]

    def batches(self, size: int) -> Iterator[Batch]:
        """Batches of at most `size` consecutive experts, each of which begins and ends with one that has rows."""
        busy, stop = [expert if rows else None for expert, rows in enumerate(self._sizes)], 0
        for first in busy:
            if first is not None and first >= stop:
                stop = 1 + max(each for each in busy[first : first + size] if each is not None)
                multiply = functools.partial(self.multiply, experts=slice(first, stop))
                yield Batch(slice(self._starts[first], self._starts[stop]), busy[first:stop], multiply)

    def multiply(self, rows: Tensor, matrices: Tensor, experts: slice = slice(0, None)) -> Tensor:
        """The rows of these consecutive experts, each times its expert's matrix. Rows after the last give zeros."""
        if has_grouped_kernel(rows.device, rows.dtype):
            offsets, start = self._offsets[experts], self._starts[experts.start]
            return self._grouped_mm(rows, matrices, offs=offsets - start if experts.start else offsets)
        # torch would loop too, but wait for the offsets in every call, and also multiply for experts without rows.
        *groups, rest = rows.split([*self._sizes[experts], len(rows) - sum(self._sizes[experts])])
        pairs = zip(groups, matrices.unbind(), strict=True)
        with torch.autocast(rows.device.type, enabled=False):  # Nor does it apply to `grouped_mm`.
            products = [own @ matrix for index, (own, matrix) in enumerate(pairs) if len(own) or not index]
        return torch.cat([*products, rest.new_zeros(len(rest), matrices.shape[-1])])


@functools.cache
def has_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `grouped_mm` is one kernel: in bfloat16, on Hopper and on Blackwell's data center GPUs.

    `plan` runs on the meta device, which counts as such a GPU.
    """
    if device.type != "cuda":
        return device.type == "meta"
    is_nvidia = torch.version.hip is None
    return is_nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)
