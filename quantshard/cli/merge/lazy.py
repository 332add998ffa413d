"""Tensors that are computed one block at a time, so that a merge never holds a full weight in memory."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from quantshard import ranges
from quantshard.checkpoint import StoredTensor
from quantshard.cli.merge import device
from quantshard.formats.orders import cut

BLOCK_VALUES = 2**19
"""The size of a block. It and its temporaries fit in the processor's cache."""
GPU_BLOCK_VALUES = 2**24
"""On a GPU, a smaller block would take less time to compute than to launch."""
ROW_STEP = 48
"""Blocks start at multiples of this, which fills BLAS tiles of 8, 12, 16 or 24 rows. BLAS sums a partial tile in
another order, which would change the last bit."""


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A (rows, columns) matrix or an (experts, rows, columns) stack, given by a function that computes any block."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, range, range], torch.Tensor]
    """`read(expert, rows, columns)` returns a (len(rows), len(columns)) tensor on the current device, which must not
    be modified. For a matrix, `expert` is 0."""


FileTensor: TypeAlias = StoredTensor | torch.Tensor
"""A tensor of a checkpoint: unread in a safetensors file, or loaded from a .bin file."""
AnyTensor: TypeAlias = FileTensor | LazyTensor
FlatBlocks: TypeAlias = list[tuple[int, Callable[[], torch.Tensor]]]
_Read: TypeAlias = Callable[[int, range, range], torch.Tensor]
_memory_map = functools.lru_cache(maxsize=64)(StoredTensor.mapped)
_Result = TypeVar("_Result")


class LastResult(threading.local):
    """A cache of one result for each thread."""

    _last: tuple[object, object, Any] = None, None, None

    def get(self, owner: object, arguments: object, compute: Callable[[], _Result]) -> _Result:
        if self._last[0] is not owner or self._last[1] != arguments:
            self._last = None, None, None
            self._last = owner, arguments, compute()
        return self._last[2]


_last_block = LastResult()


def remembering(owner: object, read: _Read) -> _Read:
    """`read`, but a thread keeps its last block. A merged block and its update both need the base's."""
    return lambda *block: _last_block.get(owner, block, lambda: read(*block))


def block_values() -> int:
    return BLOCK_VALUES if device.current.get() == device.CPU else GPU_BLOCK_VALUES


def row_blocks(rows: int, columns: int, step: int = ROW_STEP) -> list[range]:
    """Split a matrix's rows into blocks. On a CPU the last takes the remainder too, to end on peft's partial tile."""
    length = max(1, block_values() // columns // step) * step
    if device.current.get() != device.CPU:
        return list(ranges.pieces(range(rows), length))
    starts = range(0, max(1, rows - length + 1), length)
    return list(map(range, starts, [*starts[1:], rows]))


def blocks(shape: Sequence[int]) -> Iterator[tuple[int, range, range]]:
    """The (expert, rows, columns) of each block of a matrix or a stack, in row-major order."""
    return itertools.product(range(math.prod(shape[:-2])), row_blocks(*shape[-2:]), [range(shape[-1])])


def flat_blocks(tensor: AnyTensor) -> FlatBlocks:
    """Each block's start in the flattened tensor, and a function that reads the block. Do not modify its result."""
    if isinstance(tensor, LazyTensor):
        return [
            (
                (expert * tensor.shape[-2] + rows.start) * len(columns),
                functools.partial(tensor.read, expert, rows, columns),
            )
            for expert, rows, columns in blocks(tensor.shape)
        ]

    def read(span: range) -> torch.Tensor:
        return tensor.read(span) if isinstance(tensor, StoredTensor) else tensor.reshape(-1)[ranges.within(span, 0)]

    spans = ranges.pieces(range(math.prod(tensor.shape)), BLOCK_VALUES)
    return [(span.start, functools.partial(read, span)) for span in spans]


def new_view(tensor: FileTensor) -> torch.Tensor:
    """A memory-mapped view of the tensor. Do not modify it."""
    return tensor if isinstance(tensor, torch.Tensor) else tensor.mapped()


def view(tensor: FileTensor) -> torch.Tensor:
    """Like `new_view`, but the last few mappings are kept."""
    return tensor if isinstance(tensor, torch.Tensor) else _memory_map(tensor)


def of(tensor: AnyTensor, dtype: torch.dtype | None = None) -> LazyTensor:
    """Any matrix or stack as a `LazyTensor`, cast to `dtype` if that is given."""
    source = tensor.read if isinstance(tensor, LazyTensor) else remembering(tensor, functools.partial(_read, tensor))
    wanted = dtype or tensor.dtype
    return LazyTensor(tuple(tensor.shape), wanted, lambda *block: source(*block).to(wanted))


def _read(tensor: FileTensor, expert: int, rows: range, columns: range) -> torch.Tensor:
    height, width = tensor.shape[-2:]
    if isinstance(tensor, StoredTensor) and len(columns) == width:
        file_rows = range(expert * height + rows.start, expert * height + rows.stop)
        buffer = device.host_buffer(len(rows) * width * tensor.dtype.itemsize)
        tensor.read_into(memoryview(buffer.numpy()), ranges.scaled(file_rows, width))
        return buffer.to(device.current.get(), non_blocking=True).view(tensor.dtype).view(-1, width)
    return cut(view(tensor)[expert] if len(tensor.shape) == 3 else view(tensor), (rows, columns), device.current.get())


def materialize(tensor: AnyTensor) -> torch.Tensor:
    """All of the tensor's values, in new memory."""
    if not isinstance(tensor, LazyTensor):
        return tensor.clone() if isinstance(tensor, torch.Tensor) else tensor[...]
    result = torch.empty(tensor.shape, dtype=tensor.dtype)
    for expert, rows, columns in blocks(tensor.shape):
        result.view(-1, *tensor.shape[-2:])[expert, ranges.within(rows, 0)] = tensor.read(expert, rows, columns)
    return result


def equal(first: AnyTensor, second: AnyTensor) -> bool:
    """Like `torch.equal`, but matrices are compared block by block."""
    if tuple(first.shape) != tuple(second.shape) or len(first.shape) != 2:
        return tuple(first.shape) == tuple(second.shape) and materialize(first).equal(materialize(second))
    return all(of(first).read(*block).equal(of(second, first.dtype).read(*block)) for block in blocks(first.shape))


def transpose_if(transposed: bool, tensor: AnyTensor) -> AnyTensor:
    """The tensor with its last two dimensions swapped, or unchanged if `transposed` is false."""
    if not transposed:
        return tensor
    source, shape = of(tensor), (*tensor.shape[:-2], tensor.shape[-1], tensor.shape[-2])
    return LazyTensor(shape, source.dtype, lambda expert, rows, columns: source.read(expert, columns, rows).T)


def narrow(stack: LazyTensor, expert: int, span: range) -> LazyTensor:
    """`stack[expert, span]`: some rows of one matrix."""

    def read(_: int, rows: range, columns: range) -> torch.Tensor:
        return stack.read(expert, span[ranges.within(rows, 0)], columns)

    return LazyTensor((len(span), stack.shape[-1]), stack.dtype, read)


def rows_of(tensor: AnyTensor, span: range) -> LazyTensor:
    """`tensor[..., span, :]`: some rows of a matrix, or of each matrix of a stack."""
    source = of(tensor)

    def read(expert: int, rows: range, columns: range) -> torch.Tensor:
        return source.read(expert, span[ranges.within(rows, 0)], columns)

    return LazyTensor((*source.shape[:-2], len(span), source.shape[-1]), source.dtype, read)


def cat(tensors: Sequence[LazyTensor]) -> LazyTensor:
    """Like `torch.cat` along the rows, of matrices or of stacks."""
    starts, first = list(itertools.accumulate((each.shape[-2] for each in tensors), initial=0)), tensors[0]

    def read(expert: int, rows: range, columns: range) -> torch.Tensor:
        pieces = [
            each.read(expert, range(overlap.start - start, overlap.stop - start), columns)
            for each, start in zip(tensors, starts, strict=False)
            if (overlap := ranges.overlap(rows, range(start, start + each.shape[-2])))
        ]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    return LazyTensor((*first.shape[:-2], starts[-1], first.shape[-1]), first.dtype, read)


def split_experts(stack: AnyTensor, projections: int) -> list[LazyTensor]:
    """Split an (experts, projections * out, in) stack into (out, in) matrices: each expert's projections in turn."""
    source = of(stack)
    spans = list(ranges.pieces(range(stack.shape[1]), stack.shape[1] // projections))
    return [narrow(source, expert, span) for expert in range(stack.shape[0]) for span in spans]


def stack_experts(matrices: Sequence[AnyTensor], projections: int) -> LazyTensor:
    """The inverse of `split_experts`."""
    experts = [cat(list(map(of, matrices[at : at + projections]))) for at in range(0, len(matrices), projections)]
    shape = (len(experts), *experts[0].shape)
    return LazyTensor(shape, experts[0].dtype, lambda expert, rows, columns: experts[expert].read(0, rows, columns))


def is_finite(block: torch.Tensor) -> bool:
    """Whether a block has no NaN or infinity. Its minimum and maximum tell that in one pass, without a mask."""
    return not (block.is_floating_point() and block.numel()) or all(map(math.isfinite, torch.aminmax(block)))
