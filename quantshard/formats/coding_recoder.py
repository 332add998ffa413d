"""The `Recoder` of every matrix that a `Coding` describes."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.distributed import as_bytes
from quantshard.formats import grids, orders
from quantshard.formats.coding import Coding, is_e8m0, scales_as_float
from quantshard.formats.packing import REGROUPED_SCALES
from quantshard.formats.recoder import Overflow, Recoder, nonzero_scales

_WORD_ROWS = 8
"""The most rows that share a word."""
_MAX_BLOCK_ROWS = 256
_MAX_CLIPPING = 1.25
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class CodingRecoder(Recoder):
    def __init__(self, coding: Coding, tensors: Mapping[str, Tensor]) -> None:
        super().__init__(tensors)
        self._coding, self.grid, self.transposed = coding, coding.code_grid, coding.transposed
        self.shares_scales_widely = coding.block[0] > _MAX_BLOCK_ROWS or bool(coding.groups and coding.transposed)
        self.row_step = _WORD_ROWS if self.shares_scales_widely else math.lcm(_WORD_ROWS, coding.block[0])

    def _unpack(self, rows: range, device: torch.device) -> Tensor:
        coding = self._coding
        spans, stored = (rows, range(coding.shape[1])), self._original[coding.codes.suffix]
        codes = orders.unpack(stored, coding.order, coding.bits, coding.shape, spans, device)
        return (codes.view(torch.uint8) if codes.is_floating_point() else codes).int()

    def _pack(self, codes: Tensor) -> Tensor:
        return orders.pack(codes, self._coding.order, self._coding.bits)

    def _scales_and_zeros(
        self, tensors: Mapping[str, Tensor], rows: range, device: torch.device
    ) -> tuple[Tensor, Tensor | float]:
        spans = rows, range(self._coding.shape[1])
        scales, zeros, spread = self._coding.by_block(lambda part: tensors[part.suffix], spans, device)
        return spread(nonzero_scales(scales)), self._coding.offset + (0 if zeros is None else spread(zeros))

    def _block_of(self, row: Tensor, column: Tensor) -> Tensor:
        coding = self._coding
        blocks = [row // coding.block[0], column // coding.block[1]]
        if coding.groups:
            groups = self._original[coding.groups.suffix].to(row.device)
            blocks[not coding.transposed] = groups[row if coding.transposed else column].long()
        return blocks[0] * coding.grid[1] + blocks[1]

    def _grow(self, overflow: Overflow) -> None:
        coding, grid, (blocks, lowest, highest) = self._coding, self.grid, overflow
        old_zeros, zeros = self._move_zeros(overflow) if coding.zeros else (coding.offset, coding.offset)
        factors = torch.maximum((highest - old_zeros) / (grid.high - zeros), (lowest - old_zeros) / (grid.low - zeros))
        if coding.scales.suffix == REGROUPED_SCALES:
            if factors.max() > _MAX_CLIPPING:
                raise ValueError("the update is out of the range of scales that it shares with another layer")
            return
        stored = self._writable(coding.scales.suffix).view(-1)
        if grid is grids.E4M3 or is_e8m0(stored.dtype):  # A power of two leaves the block's other FP8 values exact.
            factors = factors.log2().ceil().exp2()
        bits = stored.view(_INTEGERS[stored.itemsize])
        wanted = nonzero_scales(scales_as_float(bits[blocks].view(stored.dtype)) * self._global_scale())
        wanted = wanted * factors / self._global_scale()
        if stored.dtype == torch.float8_e4m3fn and (excess := wanted.abs().max().item() / grids.E4M3.high) > 1:
            self._raise_global_scale(factor := 2.0 ** math.ceil(math.log2(excess)))
            wanted /= factor
        bits[blocks] = _rounded_up(wanted, stored.dtype)

    def _move_zeros(self, overflow: Overflow) -> tuple[Tensor, Tensor]:
        """Fit the zero points of these blocks to their new ranges. Returns the old ones and the new ones.

        One in the middle of the grid stays, since the kernels for symmetric weights take it for granted.
        """
        coding, grid, (blocks, lowest, highest) = self._coding, self.grid, overflow
        assert coding.zeros is not None
        (height, width), layout = coding.grid, (coding.zeros_order, coding.bits)
        touched = range(int(blocks.min()) // width, int(blocks.max()) // width + 1)
        rows = ranges.overlap(ranges.widened(touched, _WORD_ROWS), range(height))
        stored, correction = self._writable(coding.zeros.suffix), coding.zeros_correction
        zeros = orders.unpack(stored, *layout, coding.grid, (rows, range(width)), None, correction).int().contiguous()
        old = zeros.view(-1)[own := blocks - rows.start * width] + coding.offset
        new = ((old - lowest) / (highest - lowest) * (grid.high - grid.low) + grid.low).round()
        new = new.clamp(grid.low + 1, grid.high - 1).int().where(2 * old != grid.low + grid.high + 1, old)
        zeros.view(-1)[own] = new - coding.offset
        packed = as_bytes(orders.pack(zeros, *layout, correction))
        start = math.prod(coding.zeros_order.stored_shape(rows.start, width, coding.bits)) * stored.itemsize
        as_bytes(stored)[start : start + len(packed)] = packed
        return old, new

    def _global_scale(self) -> float:
        """The factor that all stored scales still lack."""
        coding = self._coding
        stored = self.tensors[coding.global_scale.suffix].item() if coding.global_scale else 1.0
        return 1 / stored if coding.divides else stored

    def _raise_global_scale(self, factor: float) -> None:
        """Move a power of two from all scales to the global one. That changes only products near zero."""
        assert self._coding.global_scale is not None
        self._writable(self._coding.global_scale.suffix).mul_(1 / factor if self._coding.divides else factor)
        stored = self._writable(self._coding.scales.suffix)
        for piece in stored.view(-1).split(2**20):
            piece.copy_(piece.float() / factor)

    @staticmethod
    def share_global_scales(recoders: Sequence["CodingRecoder"]) -> None:
        """Make the global scales that were equal in the checkpoint equal again, after the codes are written.

        Servers fuse layers such as the gate and up projections, and then use only one of their global scales.
        """
        before = [each._original[part.suffix].item() for each in recoders if (part := each._coding.global_scale)]
        now = [each._global_scale() for each in recoders]
        for recoder, old, own in zip(recoders, before, now, strict=True):
            if (largest := max(scale for scale, other in zip(now, before, strict=True) if other == old)) > own:
                recoder._raise_global_scale(2.0 ** round(math.log2(largest / own)))


def _rounded_up(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of the nearest scales in `dtype` that are at least as large, as signed integers."""
    if is_e8m0(dtype):
        return scales.log2().round().add_(127).to(torch.uint8).view(torch.int8)
    nearest = scales.to(dtype)
    return nearest.view(_INTEGERS[dtype.itemsize]) + (nearest.float().abs() < scales.abs() * (1 - 2**-20))
