"""What an adapter does to one weight. The operations, their order and their dtypes are those of peft's merge."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.cli.merge import lazy
from quantshard.cli.merge.lazy import Lazy, Saved, Value

Edit = Callable[[Value, torch.dtype], Value]
"""From a weight in the model's layout, and its dtype there."""


def _float(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class LowRank:
    """On a matrix, or on a stack with `B`'s columns taking turns among the experts."""

    down: Saved
    up: Saved
    scaling: float
    has_inputs_first: bool = False
    is_rounded: bool = False
    """peft rounds the product to the weight's dtype for embeddings and parameters, but not for linear layers."""
    magnitude: Saved | None = None
    """DoRA's."""

    def __call__(self, value: Value, dtype: torch.dtype) -> Value:
        weight = lazy.of(lazy.flipped(value) if self.has_inputs_first else value, dtype)
        read = functools.partial(self._added, weight) if self.magnitude is None else self._rescaled(weight)
        merged = Lazy(weight.shape, dtype, read)
        return lazy.flipped(merged) if self.has_inputs_first else merged

    def _delta(self, weight: Lazy, expert: int, outputs: range, inputs: range) -> Tensor:
        experts = weight.shape[0] if len(weight.shape) == 3 else 1
        down = lazy.view(self.down).unflatten(0, (experts, -1))[expert, :, ranges.within(inputs, 0)]
        tiles = ranges.widened(outputs, lazy.ROW_STEP)  # An expert's second projection may begin inside one.
        up = lazy.view(self.up)[ranges.within(tiles, 0), expert::experts]
        return (_float(up) @ _float(down))[ranges.within(outputs, tiles.start)].mul_(self.scaling)

    def _added(self, weight: Lazy, expert: int, outputs: range, inputs: range) -> Tensor:
        block, delta = weight.read(expert, outputs, inputs), self._delta(weight, expert, outputs, inputs)
        return block.add_(delta.to(block.dtype)) if self.is_rounded else block.copy_(delta.add_(block))

    def _rescaled(self, weight: Lazy) -> Callable[[int, range, range], Tensor]:
        every_input, lock = range(weight.shape[1]), threading.Lock()

        def total(outputs: range, inputs: range) -> Tensor:
            return weight.read(0, outputs, inputs) + self._delta(weight, 0, outputs, inputs)

        @functools.cache
        def all_norms() -> Tensor:
            blocks = lazy.row_blocks(*weight.shape)
            return torch.cat([torch.linalg.norm(total(outputs, every_input), dim=1) for outputs in blocks])

        def read(_: int, outputs: range, inputs: range) -> Tensor:
            assert self.magnitude is not None
            block, own = total(outputs, inputs), ranges.within(outputs, 0)
            if inputs == every_input:
                norms = torch.linalg.norm(block, dim=1)
            else:  # A transposed weight's norms run down its columns, so they take a pass of their own.
                with lock:
                    norms = all_norms()[own]
            return block.mul_((lazy.view(self.magnitude)[own].float() / norms)[:, None]).to(weight.dtype)

        return read


def are_transposes(first: Sequence[Edit], second: Sequence[Edit]) -> bool:
    """Whether an embedding and a head have one LoRA between them."""
    one, other = first[0], second[0]
    if not (isinstance(one, LowRank) and isinstance(other, LowRank)) or one.magnitude is not None:
        return False
    pairs = (one.down, other.up), (one.up, other.down)
    return one.scaling == other.scaling and all(lazy.equal(own, lazy.flipped(theirs)) for own, theirs in pairs)


@dataclass(frozen=True)
class Convolution:
    """These kernels are small, and are merged at once."""

    down: Saved
    up: Saved
    scaling: float
    magnitude: Saved | None

    def __call__(self, value: Value, dtype: torch.dtype) -> Value:
        weight, down, up = lazy.whole(value).to(dtype), lazy.whole(self.down).float(), lazy.whole(self.up).float()
        if weight.shape[2:] == (1, 1):
            delta = (up.flatten(1) @ down.flatten(1)).view(weight.shape)
        else:
            delta = getattr(torch, f"conv{weight.ndim - 2}d")(down.transpose(0, 1), up).transpose(0, 1)
        total = weight + delta.mul_(self.scaling)
        if self.magnitude is not None:
            norms = total.norm(p=2, dim=tuple(range(1, total.ndim)), keepdim=True)
            total = lazy.whole(self.magnitude).float().view(norms.shape) / norms * total
        return total.to(dtype)


def add_bias(bias: Saved, scaling: float, value: Value, dtype: torch.dtype) -> Value:
    return lazy.whole(value).to(dtype).add_(lazy.whole(bias).float() * scaling)


def set_rows(indices: Sequence[int], rows: Saved, value: Value, dtype: torch.dtype) -> Value:
    weight, numbers = lazy.of(value, dtype), torch.tensor(indices, dtype=torch.long)

    def read(_: int, wanted: range, columns: range) -> Tensor:
        block, own = weight.read(0, wanted, columns), (numbers >= wanted.start) & (numbers < wanted.stop)
        new = lazy.view(rows)[:, ranges.within(columns, 0)][own]
        return block.index_copy_(0, numbers[own] - wanted.start, new.to(dtype))

    return Lazy(weight.shape, dtype, read)


@dataclass(frozen=True)
class ByExpert:
    """For an adapter that was trained where each expert was a module, as on transformers 4."""

    edits: dict[tuple[int, int], Edit]
    """By expert, and by the projection's place among the stack's outputs."""
    projections: int
    has_inputs_first: bool

    def __call__(self, value: Value, dtype: torch.dtype) -> Value:
        stack = lazy.of(lazy.flipped(value) if self.has_inputs_first else value, dtype)
        spans = list(ranges.pieces(range(stack.shape[1]), stack.shape[1] // self.projections))

        def edited(expert: int, place: int) -> Lazy:
            matrix, edit = lazy.part(stack, expert, spans[place]), self.edits.get((expert, place))
            return lazy.of(edit(matrix, dtype)) if edit else matrix

        def read(expert: int, rows: range, columns: range) -> Tensor:
            return lazy.joined([edited(expert, place) for place in range(self.projections)]).read(0, rows, columns)

        merged = Lazy(stack.shape, dtype, read)
        return lazy.flipped(merged) if self.has_inputs_first else merged
