"""`Output`: some tensors of the result, and the tasks that compute their bytes. Also the unquantized ones."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from quantshard import ranges
from quantshard.cli.merge import lazy
from quantshard.cli.merge.rounding import Block, Cost

_BLOCKS_PER_TASK = 16


class Piece(NamedTuple):
    """Consecutive values of the tensor `key`, from its byte `start` on."""

    key: str
    start: int
    values: torch.Tensor


Task = Callable[[], Iterable[Piece]]


class Entry(NamedTuple):
    """A tensor as a file's header describes it."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: lazy.AnyTensor) -> "Entry":
        return Entry(tensor.dtype, tuple(tensor.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Output(NamedTuple):
    """Tensors that go into one file, such as a layer's codes and scales."""

    entries: Mapping[str, Entry]
    tasks: Callable[[], Iterable[Task]]
    """The tasks may run in any order, and side by side. One raises `FloatingPointError` if a value is not finite."""


class Weight(NamedTuple):
    """A tensor of the merged model, before any rounding or quantization."""

    before: lazy.AnyTensor | None
    """The base's values. None for a new tensor, or one of another shape."""
    after: lazy.AnyTensor | None
    """None if the adapter leaves it alone."""
    dtype: torch.dtype
    """For when it is not quantized."""
    seed: str = ""
    """Equal for tensors that must be rounded alike, such as two copies of a tied weight."""
    is_buffer: bool = False

    @property
    def tensor(self) -> lazy.AnyTensor:
        tensor = self.before if self.after is None else self.after
        assert tensor is not None
        return tensor

    def map(self, function: Callable[[lazy.AnyTensor], lazy.AnyTensor]) -> "Weight":
        """Apply a function to the values from before and after."""
        before, after = (None if each is None else function(each) for each in (self.before, self.after))
        return self._replace(before=before, after=after)


class Rounder:
    """Reads the blocks of weights that are to be rounded, and has the cost of doing so."""

    def __init__(self, is_stochastic: bool) -> None:
        self.is_stochastic, self.cost = is_stochastic, Cost()

    def read(self, weight: Weight, expert: int, rows: range, columns: range) -> Block:
        def read(tensor: lazy.AnyTensor) -> torch.Tensor:
            return lazy.of(tensor, torch.float32).read(expert, rows, columns).contiguous()

        after = None if weight.after is None else read(weight.after)
        before = None if weight.before is None else read(lazy.of(weight.before, weight.dtype))
        seed = f"{weight.seed} {expert}" if self.is_stochastic else None
        return Block(before, before if after is None else after, rows, columns, seed, self.cost)


def unquantized(key: str, weight: Weight, rounder: Rounder) -> Output:
    """The output that writes a weight in its `dtype`."""
    tensor, entry = weight.tensor, Entry(weight.dtype, tuple(weight.tensor.shape))
    if weight.after is None or weight.is_buffer or not (entry.nbytes and entry.dtype.is_floating_point):
        is_computed = isinstance(tensor, lazy.LazyTensor) or tensor.dtype != entry.dtype
        return _by_blocks(key, entry, tensor, must_be_finite=is_computed and not weight.is_buffer)
    if not any(isinstance(each, lazy.LazyTensor) for each in (weight.before, tensor)) and len(entry.shape) != 2:
        weight = weight.map(_as_matrix)

    def read(expert: int, rows: range, columns: range) -> torch.Tensor:
        return rounder.read(weight, expert, rows, columns).to_dtype(entry.dtype)

    return _by_blocks(key, entry, lazy.LazyTensor(tuple(weight.tensor.shape), entry.dtype, read), must_be_finite=False)


def _as_matrix(tensor: Any) -> torch.Tensor:
    """A bias as one row, or a convolution's kernel as a row for each output."""
    return lazy.view(tensor).reshape(tensor.shape[0] if len(tensor.shape) > 1 else 1, -1)


def copy(tensors: Mapping[str, lazy.FileTensor]) -> Output:
    """The output that has these stored tensors' own bytes."""
    entries = {key: Entry.of(tensor) for key, tensor in tensors.items()}
    return Output(entries, functools.partial(_copy_tasks, tensors))


def _copy_tasks(tensors: Mapping[str, lazy.FileTensor]) -> Iterator[Task]:
    return (task for key, tensor in tensors.items() for task in _tasks(key, tensor.dtype, tensor, False))


def together(outputs: Iterable[Output]) -> Output:
    """One output, so that all of these tensors are in the same file."""
    parts = list(outputs)
    entries = {key: entry for each in parts for key, entry in each.entries.items()}
    return Output(entries, lambda: (task for each in parts for task in each.tasks()))


def _by_blocks(key: str, entry: Entry, tensor: lazy.AnyTensor, must_be_finite: bool) -> Output:
    return Output({key: entry}, functools.partial(_tasks, key, entry.dtype, tensor, must_be_finite))


def _tasks(key: str, dtype: torch.dtype, tensor: lazy.AnyTensor, must_be_finite: bool) -> Iterator[Task]:
    def run(own: lazy.FlatBlocks) -> Iterator[Piece]:
        for start, read in own:
            values = read().to(dtype)
            if must_be_finite and not lazy.is_finite(values):
                raise FloatingPointError
            yield Piece(key, start * dtype.itemsize, values)

    blocks = lazy.flat_blocks(tensor)
    for span in ranges.pieces(range(len(blocks)), _BLOCKS_PER_TASK):
        yield functools.partial(run, blocks[ranges.within(span, 0)])
