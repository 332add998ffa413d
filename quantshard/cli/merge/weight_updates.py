"""The arithmetic of merging an adapter into one weight.

The operations, their order and their dtypes are peft's, but the last rounding is left out: the results are float32.
"""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from quantshard import ranges
from quantshard.cli.merge import device, lazy

Update = Callable[[lazy.AnyTensor, torch.dtype], lazy.AnyTensor]
"""Takes a weight, oriented as the model has it, and the model's dtype. Returns the merged weight in float32."""


@dataclass(frozen=True)
class Lora:
    """The saved tensors of one LoRA layer. The shapes are those for a matrix or a stack."""

    lora_a: lazy.FileTensor
    """(experts * rank, in), with all the rows of one expert together."""
    lora_b: lazy.FileTensor
    """(out, rank * experts), with the experts' columns interleaved."""
    scaling: float
    magnitude: lazy.FileTensor | None
    """DoRA's magnitude vector, (out,)."""


@dataclass(frozen=True)
class MatrixUpdate:
    """An `Update` that adds `scaling * lora_b @ lora_a` to a matrix, or to each matrix of a stack."""

    lora: Lora
    transposed: bool
    """Whether the weight's matrices are (in, out)."""
    rounds_delta: bool
    """peft rounds the product to the weight's dtype for embeddings and parameters, but not for linear layers."""

    def __call__(self, tensor: lazy.AnyTensor, dtype: torch.dtype) -> lazy.AnyTensor:
        weight = lazy.of(lazy.transpose_if(self.transposed, tensor), dtype)
        magnitude = self.lora.magnitude
        read = functools.partial(self._read, weight) if magnitude is None else self._dora_reader(weight, magnitude)
        return lazy.transpose_if(self.transposed, lazy.LazyTensor(weight.shape, torch.float32, read))

    def _delta(self, weight: lazy.LazyTensor, expert: int, outputs: range, inputs: range) -> torch.Tensor:
        """A (len(outputs), len(inputs)) block of the scaled product, in float32."""
        experts = math.prod(weight.shape[:-2])
        lora_a = lazy.view(self.lora.lora_a).unflatten(0, (experts, -1))[expert, :, ranges.within(inputs, 0)]
        tiles = ranges.widened(outputs, lazy.ROW_STEP)  # An expert's second projection may begin inside a tile.
        lora_b = lazy.view(self.lora.lora_b)[ranges.within(tiles, 0), expert::experts]
        return (_float32(lora_b) @ _float32(lora_a))[ranges.within(outputs, tiles.start)].mul_(self.lora.scaling)

    def _read(self, weight: lazy.LazyTensor, expert: int, outputs: range, inputs: range) -> torch.Tensor:
        block, delta = weight.read(expert, outputs, inputs), self._delta(weight, expert, outputs, inputs)
        return (delta.to(block.dtype).float() if self.rounds_delta else delta).add_(block)

    def _dora_reader(self, weight: lazy.LazyTensor, magnitude: lazy.FileTensor) -> Callable[..., torch.Tensor]:
        """Like `_read`, but each row of the sum is then scaled so that its norm is its `magnitude`."""
        all_inputs, lock = range(weight.shape[1]), threading.Lock()

        def total(outputs: range, inputs: range) -> torch.Tensor:
            return weight.read(0, outputs, inputs) + self._delta(weight, 0, outputs, inputs)

        @functools.cache
        def all_norms() -> torch.Tensor:
            blocks = lazy.row_blocks(*weight.shape)
            return torch.cat([torch.linalg.norm(total(outputs, all_inputs), dim=1) for outputs in blocks]).cpu()

        def read(_: int, outputs: range, inputs: range) -> torch.Tensor:
            block, rows = total(outputs, inputs), ranges.within(outputs, 0)
            if inputs == all_inputs:
                norms = torch.linalg.norm(block, dim=1)
            else:  # A transposed weight is read by columns, so its norms take a separate pass.
                with lock:
                    norms = _float32(all_norms()[rows])
            return block.mul_((_float32(lazy.view(magnitude)[rows]) / norms)[:, None])

        return read


def _float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(
        device.current.get(), torch.float32, non_blocking=True, copy=True, memory_format=torch.contiguous_format
    )


def is_same_lora(first: Update, second: Update) -> bool:
    """Whether the updates of a tied embedding and head are one LoRA: each has the other's factors, transposed."""
    if not (isinstance(first, MatrixUpdate) and isinstance(second, MatrixUpdate)) or first.lora.magnitude is not None:
        return False
    pairs = (first.lora.lora_a, second.lora.lora_b), (first.lora.lora_b, second.lora.lora_a)
    return first.lora.scaling == second.lora.scaling and all(
        lazy.equal(one, lazy.transpose_if(True, other)) for one, other in pairs
    )


# With all but its last two arguments bound, each of the following is an `Update`.


def merge_convolution(lora: Lora, tensor: lazy.AnyTensor, dtype: torch.dtype) -> lazy.AnyTensor:
    """Merge into an (out, in, *kernel) weight. These are small, so it is done at once."""
    weight = lazy.materialize(tensor).to(dtype)
    lora_a, lora_b = lazy.materialize(lora.lora_a).float(), lazy.materialize(lora.lora_b).float()
    if weight.shape[2:] == (1, 1):
        delta = (lora_b.flatten(1) @ lora_a.flatten(1)).view(weight.shape)
    else:
        delta = getattr(torch, f"conv{weight.ndim - 2}d")(lora_a.transpose(0, 1), lora_b).transpose(0, 1)
    total = weight + delta.mul_(lora.scaling)
    if lora.magnitude is not None:
        norms = total.norm(p=2, dim=tuple(range(1, total.ndim)), keepdim=True)
        total = lazy.materialize(lora.magnitude).float().view(norms.shape) / norms * total
    return total


def add_bias(bias: lazy.FileTensor, scaling: float, tensor: lazy.AnyTensor, dtype: torch.dtype) -> lazy.AnyTensor:
    """Add `lora_B.bias` to a layer's bias. Both are (out,)."""
    return lazy.materialize(tensor).to(dtype) + lazy.materialize(bias).float() * scaling


def set_rows(
    tokens: Sequence[int], rows: lazy.FileTensor, tensor: lazy.AnyTensor, dtype: torch.dtype
) -> lazy.AnyTensor:
    """Replace the rows of trained tokens in an embedding. `rows` is (len(tokens), hidden)."""
    weight, indices = lazy.of(tensor, dtype), torch.tensor(tokens, dtype=torch.long)

    def read(_: int, span: range, columns: range) -> torch.Tensor:
        in_block = (indices >= span.start) & (indices < span.stop)
        new_rows = _float32(lazy.view(rows)[:, ranges.within(columns, 0)][in_block])
        places = (indices[in_block] - span.start).to(new_rows.device)
        return _float32(weight.read(0, span, columns)).index_copy_(0, places, new_rows)

    return lazy.LazyTensor(weight.shape, torch.float32, read)


def merge_per_expert(
    updates: Mapping[int, Update], projections: int, transposed: bool, tensor: lazy.AnyTensor, dtype: torch.dtype
) -> lazy.AnyTensor:
    """Merge into a stack an adapter that was trained with a module for each expert, as on transformers 4.

    `updates` is keyed by a matrix's position in `lazy.split_experts`.
    """
    matrices = lazy.split_experts(lazy.of(lazy.transpose_if(transposed, tensor), dtype), projections)
    merged = [
        updates[index](matrix, dtype) if index in updates else lazy.of(matrix, torch.float32)
        for index, matrix in enumerate(matrices)
    ]
    return lazy.transpose_if(transposed, lazy.stack_experts(merged, projections))
