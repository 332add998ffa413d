"""Adds a change to a quantized matrix, and gives the result in the same format, a few rows at a time.

The work is done on positions: a code's value on its grid, plus the change divided by the scale. A scale stays as it is
unless one of its positions is out of the grid's reach.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from quantshard.formats.grids import Grid

TINY_SCALE = 2.0**-100
"""Stands in for a scale of zero, so that any change is out of its reach."""


class ChangedRows(Protocol):
    """The change to some rows of a matrix."""

    @property
    def update(self) -> Tensor:
        """What is added to them, in float32. The work is done on its device."""

    def to_grid(self, grid: Grid, positions: Tensor, scales: Tensor) -> Tensor:
        """Round their new positions to values of the grid. `scales` is what one unit of a position is worth."""


class Change(Protocol):
    """The change to a matrix, oriented as its codes are."""

    def row_blocks(self, step: int) -> Sequence[range]:
        """The rows to work on together. They meet at multiples of `step`."""

    def read(self, rows: range) -> ChangedRows: ...


class Overflow(NamedTuple):
    """The blocks with a position out of reach, by their flat index among the scales. All three are on the CPU."""

    blocks: Tensor
    lowest: Tensor
    """Each block's lowest position, or the grid's if that is lower."""
    highest: Tensor


class Recoder(ABC):
    """Rewrites one matrix, given its stored `tensors` by suffix."""

    grid: Grid
    row_step: int
    """Rows are packed, or share scales, in runs of this many."""
    shares_scales_widely = False
    """Whether rows that are further apart may share a scale. All scales must then be settled in a first pass."""
    transposed = False
    """Whether the rows of the codes are the layer's inputs."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._original, self._has_grown = tensors, False
        self.tensors = dict(tensors)
        """The scales and other small tensors of the result, once `codes` has ended."""

    def codes(self, change: Change) -> Iterator[Tensor]:
        """The new tensor of codes, in consecutive pieces."""
        blocks = change.row_blocks(self.row_step)
        for rows in blocks if self.shares_scales_widely else ():
            update = change.read(rows).update
            self._make_room(rows, self._positions(rows, self._values(rows, update.device)[1], update)[0])
        for rows in blocks:
            self._has_grown &= self.shares_scales_widely  # Otherwise these rows' scales are still the old ones.
            changed = change.read(rows)
            old_codes, old_values = self._values(rows, changed.update.device)
            positions, scales = self._positions(rows, old_values, changed.update)
            if not self.shares_scales_widely and self._make_room(rows, positions):
                positions, scales = self._positions(rows, old_values, changed.update)
            values = changed.to_grid(self.grid, positions, scales)
            yield self._pack(old_codes.where(values == old_values, self.grid.codes(values)))  # Zero has two codes.

    def _values(self, rows: range, device: torch.device) -> tuple[Tensor, Tensor]:
        codes = self._unpack(rows, device)
        return codes, self.grid.values(codes)

    def _positions(self, rows: range, values: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """The positions of the changed weights under the present scales, and those scales."""
        scales, zeros = self._scales_and_zeros(self.tensors, rows, update.device)
        if self._has_grown:
            old_scales, old_zeros = self._scales_and_zeros(self._original, rows, update.device)
            values = (values - old_zeros).mul_(old_scales / scales).add_(zeros)
        return values.addcdiv(update, scales), scales

    def _make_room(self, rows: range, positions: Tensor) -> bool:
        """Enlarge the scales of positions that are out of reach. Returns whether there were any."""
        (bottom, top), (least, most) = self.grid.reach, torch.stack(positions.aminmax()).tolist()
        if not (least < bottom or most > top):
            return False
        row, column = ((positions < bottom) | (positions > top)).nonzero(as_tuple=True)
        found = positions[row, column]
        blocks, owners = self._block_of(row + rows.start, column).unique(return_inverse=True)
        lowest = found.new_full(blocks.shape, self.grid.low).scatter_reduce_(0, owners, found, "amin")
        highest = found.new_full(blocks.shape, self.grid.high).scatter_reduce_(0, owners, found, "amax")
        self._grow(Overflow(blocks.cpu(), lowest.cpu(), highest.cpu()))
        self._has_grown = True
        return True

    def _writable(self, suffix: str) -> Tensor:
        """One of `tensors`, which is copied first if it is still the checkpoint's."""
        if self.tensors[suffix] is self._original[suffix]:
            self.tensors[suffix] = self._original[suffix].to("cpu", copy=True)
        return self.tensors[suffix]

    @abstractmethod
    def _unpack(self, rows: range, device: torch.device) -> Tensor:
        """The stored codes of these rows, in int32."""

    @abstractmethod
    def _pack(self, codes: Tensor) -> Tensor:
        """The inverse of `_unpack`."""

    @abstractmethod
    def _scales_and_zeros(
        self, tensors: Mapping[str, Tensor], rows: range, device: torch.device
    ) -> tuple[Tensor, Tensor | float]:
        """Each value's scale, which is never zero, and the position that stands for zero. They may broadcast."""

    @abstractmethod
    def _block_of(self, row: Tensor, column: Tensor) -> Tensor:
        """The flat index of each value's scale."""

    @abstractmethod
    def _grow(self, overflow: Overflow) -> None:
        """Change `tensors` so that these blocks reach their positions."""


def nonzero_scales(scales: Tensor) -> Tensor:
    return scales.masked_fill(scales.abs() < TINY_SCALE, TINY_SCALE)
