"""Keeps the matrices that gradient checkpointing has just dequantized again, for the backward pass that follows."""

import functools

import torch
from torch import Tensor, nn

from quantshard.distributed import ShardedParameter
from quantshard.errors import UnsupportedSetupError
from quantshard.nn.weights import QuantizedWeight

MOST_BYTES = 2**31
"""Enough for a layer of a 70B model. It also bounds a checkpoint that spans many layers."""
USABLE = 0.8
"""The part of a GPU's memory that a step may fill for this. The rest is for fragmentation and other processes."""


def matrix_for_forward(weight: QuantizedWeight, rows: Tensor, needs_gradient: bool) -> Tensor:
    """The matrix to multiply `rows` by. If they need a gradient, the backward pass will want the matrix again."""
    matrix, cache = weight.dequantize(rows.dtype), _cache_of(rows.device)
    if torch._C._current_graph_task_id() == -1:
        if cache.is_open:  # The last backward pass raised.
            cache.close(has_finished=False)
    # Before an engine starts, dequantizing is a collective, so no rank may leave it out.
    elif needs_gradient and not isinstance(weight.tensor, ShardedParameter):
        cache.keep(weight.module, matrix, len(rows))
    return matrix


def matrix_for_backward(weight: QuantizedWeight, rows: Tensor) -> Tensor:
    """The matrix to multiply the gradient `rows` by: the one that was kept, if any."""
    if (matrix := _cache_of(rows.device).take(weight.module, rows.dtype)) is None:
        matrix = weight.dequantize(rows.dtype)
    if matrix.device != rows.device:  # An in-place product would accept the meta device, and give garbage.
        raise UnsupportedSetupError(
            f"A quantized weight has moved to {matrix.device} since its forward pass on {rows.device}. Move it back "
            "before the backward pass, or skip the patch fused_lora."
        )
    return matrix


class _Cache:
    """The matrices of one checkpointed block on one device, during one backward pass.

    A GPU keeps only what fits above the peak of earlier steps. That peak says nothing about the first step, or about a
    batch that is longer than all before it, so these keep nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_open = False
        self._device, self._matrices = device, dict[tuple[nn.Module, torch.dtype], Tensor]()
        self._limit = self._size = self._peak = self._rows = self._finished_rows = 0
        self._is_taken_from = False

    def keep(self, layer: nn.Module, matrix: Tensor, rows: int) -> None:
        if not self.is_open:
            self.is_open, self._rows, self._limit = True, 0, min(MOST_BYTES, self._spare_bytes())
            torch.autograd.Variable._execution_engine.queue_callback(self.close)
        if self._is_taken_from:  # Another block begins, so nothing will ask for what is left.
            self._clear()
        self._rows = max(self._rows, rows)
        is_measured = self._rows <= self._finished_rows or self._device.type != "cuda"
        if is_measured and self._size + matrix.nbytes <= self._limit:
            self._matrices[layer, matrix.dtype] = matrix
            self._size += matrix.nbytes

    def take(self, layer: nn.Module, dtype: torch.dtype) -> Tensor | None:
        self._is_taken_from = True
        return self._matrices.pop((layer, dtype), None)

    def close(self, has_finished: bool = True) -> None:
        self._clear()
        self.is_open = False
        if has_finished:
            self._finished_rows = max(self._finished_rows, self._rows)
        self._read_peak()

    def _clear(self) -> None:
        self._matrices.clear()
        self._size, self._is_taken_from = 0, False

    def _read_peak(self) -> None:
        """Add torch's peak to ours, since a script may reset torch's."""
        if self._device.type == "cuda":
            self._peak = max(self._peak, torch.cuda.max_memory_allocated(self._device))

    def _spare_bytes(self) -> int:
        if self._device.type != "cuda":
            return MOST_BYTES
        self._read_peak()
        free, total = torch.cuda.mem_get_info(self._device)
        fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1)(self._device)
        return int(USABLE * min(free + torch.cuda.memory_reserved(self._device), fraction * total)) - self._peak


_cache_of = functools.cache(_Cache)
