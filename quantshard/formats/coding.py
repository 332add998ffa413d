"""`Coding`: how a matrix follows from its codes, zero points and scales, and the plain torch that decodes it.

Each value is `(code - zero) * scale` in float32, rounded to the format's own dtype and then to the caller's.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.formats import grids
from quantshard.formats.kernels import has_triton
from quantshard.formats.orders import Order, cut, unpack
from quantshard.formats.packing import Part, Parts, padded
from quantshard.ranges import ceil_div

if TYPE_CHECKING:
    from quantshard.formats.kernels.coded import Kernel

_View = Callable[[Part], Tensor]
"""Gives the tensor of a part."""


@dataclass(frozen=True)
class Coding:
    """Describes one quantized matrix by the parts of its packing. Equal codings decode alike."""

    shape: tuple[int, int]
    """(rows, columns) of the codes once unpacked: (out, in), or (in, out) if `transposed`."""
    bits: int
    codes: Part
    order: Order
    scales: Part
    """One for each block. One-byte integers are powers of two (e8m0)."""
    block: tuple[int, int]
    """The (rows, columns) that share one scale and zero point."""
    rounding: torch.dtype
    """The dtype in which the format's own kernels give the result."""
    transposed: bool = False
    """Whether the stored rows are the layer's inputs."""
    is_float: bool = False
    """Whether the codes are e4m3, e2m3 or e2m1."""
    offset: int = 0
    """A zero point for the whole matrix."""
    zeros: Part | None = None
    zeros_order: Order = Order.PLAIN
    zeros_correction: int = 0
    """Added to each packed word of zero points before it is unpacked."""
    groups: Part | None = None
    """Each input's block, as in GPTQ's `g_idx`, if the inputs of a block are not consecutive."""
    global_scale: Part | None = None
    """One float32 that multiplies all scales, or divides them if `divides`."""
    divides: bool = False
    used_bits: int = 0
    """The width of integer codes that are stored one to a byte, if they are narrower than that."""

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of the scales: the number of blocks down and across."""
        return grid_of(self.shape, self.block)

    def dequantize(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        """The (out, in) matrix, from its packing's bytes."""
        matrix = self.kernel(data, dtype) if has_triton(data.device) else self.in_torch(data, dtype)
        return matrix.T if self.transposed else matrix

    def fill(self, matrices: Tensor, data: Tensor, first: int, stride: int) -> None:
        """Decode the experts from `first` on into `matrices`, (experts, out, in).

        Each expert's parts lie `stride` bytes after the previous one's, unless a part has a `step` of its own.
        """
        stored = matrices.mT if self.transposed else matrices
        if has_triton(data.device):
            self.kernel.fill(stored, data, first, stride)
        else:
            for expert, matrix in enumerate(stored, first):
                matrix.copy_(self._of_expert(expert, stride).in_torch(data, matrix.dtype))

    def select(self, experts: range) -> tuple["Coding", list[range]]:
        """For a fused stack: these experts' bytes of each part, and their coding once those are laid end to end."""
        moved, spans = {}, list[range]()
        for name, part in self._parts():  # The codes stay first, where the kernel expects them.
            moved[name] = part._replace(start=sum(map(len, spans)))
            spans.append(padded(part.start + experts.start * part.step, len(experts) * part.step))
        return replace(self, **moved), spans  # type: ignore[arg-type]

    def _of_expert(self, expert: int, stride: int) -> "Coding":
        """The same coding with its parts moved to another expert's."""
        moved = {
            name: part._replace(start=part.start + expert * (part.step or stride)) for name, part in self._parts()
        }
        return replace(self, **moved)  # type: ignore[arg-type]

    def _parts(self) -> list[tuple[str, Part]]:
        return [(name, part) for name, part in vars(self).items() if isinstance(part, Part)]

    def in_torch(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        """The matrix in the stored orientation, without Triton."""
        return self._decode(lambda part: part.view(data), [range(size) for size in self.shape]).to(dtype)

    def window(
        self, tensors: Mapping[str, Tensor], outputs: range, inputs: range, device: torch.device | None = None
    ) -> Tensor:
        """A (len(outputs), len(inputs)) window of the matrix, from its tensors by suffix, computed on `device`."""
        spans = (inputs, outputs) if self.transposed else (outputs, inputs)
        matrix = self._decode(lambda part: tensors[part.suffix], spans, device)
        return matrix.T if self.transposed else matrix

    def _decode(self, view: _View, spans: Sequence[range], device: torch.device | None = None) -> Tensor:
        """Decode the stored rows and columns in `spans`."""
        codes = unpack(view(self.codes), self.order, self.bits, self.shape, spans, device)
        values = self.code_grid.values(codes).sub_(self.offset)
        scales, zeros, spread = self.by_block(view, spans, device)
        if zeros is not None:
            values -= spread(zeros)
        return values.mul_(spread(scales)).to(self.rounding)

    def by_block(
        self, view: _View, spans: Sequence[range], device: torch.device | None
    ) -> tuple[Tensor, Tensor | None, Callable[[Tensor], Tensor]]:
        """The float32 scales and zero points of the blocks that cover the stored rows and columns in `spans`.

        The third result turns either into a tensor that broadcasts to those rows and columns.
        """
        blocks = [ranges.covering(span, size) for span, size in zip(spans, self.block, strict=True)]
        grouped_axis = int(not self.transposed) if self.groups else None
        if grouped_axis is not None:
            blocks[grouped_axis] = range(self.grid[grouped_axis])

        def spread(by_block: Tensor) -> Tensor:
            for axis in (1, 0):
                span, size = spans[axis], self.block[axis]
                if self.groups and axis == grouped_axis:
                    by_block = by_block.index_select(axis, cut(view(self.groups), [span], device))
                elif size > 1 and len(blocks[axis]) > 1:
                    by_block = by_block.repeat_interleave(size, axis).narrow(axis, span.start % size, len(span))
            return by_block

        scales, zeros = scales_as_float(cut(view(self.scales).view(self.grid), blocks, device)), None
        if self.global_scale:
            scales = (torch.div if self.divides else torch.mul)(scales, view(self.global_scale).to(device))
        if self.zeros:
            layout = self.zeros_order, self.bits, self.grid
            zeros = unpack(view(self.zeros), *layout, blocks, device, self.zeros_correction).float()
        return scales, zeros, spread

    @property
    def code_grid(self) -> grids.Grid:
        """The values that the codes stand for."""
        if self.is_float:
            return grids.E4M3 if self.bits == 8 else grids.small_floats(self.bits)
        return grids.Integers(self.used_bits or self.bits, is_signed=self.order is Order.PLAIN)

    @functools.cached_property
    def kernel(self) -> "Kernel":
        from quantshard.formats.kernels.coded import Kernel

        return Kernel(self)


def grid_of(shape: tuple[int, int], block: tuple[int, int]) -> tuple[int, int]:
    return ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])


def is_e8m0(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype != torch.float8_e4m3fn


def take_groups(parts: Parts, suffix: str, inputs: int, size: int) -> Part | None:
    """Take the tensor with each input's group, and check it. None if the groups are simply in order."""
    part, groups = parts.take(suffix, [torch.int32], (inputs,)), parts.read(suffix)
    if groups is None or groups.equal(torch.arange(inputs, dtype=torch.int32, device=groups.device) // size):
        return None
    if groups.min() < 0 or groups.max() >= ceil_div(inputs, size):
        parts.refuse(suffix, f"names groups outside the {ceil_div(inputs, size)} that its config calls for")
    return part


def scales_as_float(scales: Tensor) -> Tensor:
    """Scales in float32. An e8m0 scale is an exponent: 0 is subnormal, and 255 is NaN."""
    if not is_e8m0(scales.dtype):
        return scales.float()
    exponents = scales.view(torch.uint8).int()
    return torch.where(exponents % 255 == 0, exponents << 23 | 1 << 22, exponents << 23).view(torch.float32)
