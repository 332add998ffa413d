"""The packing of a parameter that consists of several stored matrices: a stack of experts, or joined linear layers."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantshard import ranges
from quantshard.checkpoint import Stored
from quantshard.formats.base import Format, Selection, Site
from quantshard.formats.packing import FLOATS, Packing, Part, Parts


class _Run(NamedTuple):
    """Consecutive experts whose matrices for one projection have one coding, and lie `stride` bytes apart."""

    experts: range
    coding: Any
    start: int
    stride: int
    """0 in a fused stack, where each part has a step of its own."""

    def start_of(self, expert: int) -> int:
        return self.start + (expert - self.experts.start) * self.stride


@dataclass(frozen=True, kw_only=True)
class StackPacking(Packing):
    """Its `shape` is the parameter's, (experts, rows, columns)."""

    projections: Sequence[Sequence[_Run]]
    """The runs of each projection, such as gate and up. The projections divide the outputs evenly."""
    transposed: bool
    """Whether the parameter's matrices are the transposes of those that the codings give."""

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        experts, (_, rows, columns) = range(self.shape[0]) if experts is None else experts, self.shape
        if self.transposed != self.coding.transposed:  # Laid out in memory as the codes are, which is fastest.
            matrices = data.new_empty((len(experts), columns, rows), dtype=dtype).mT
        else:
            matrices = data.new_empty((len(experts), rows, columns), dtype=dtype)
        by_projection = (matrices.mT if self.transposed else matrices).chunk(len(self.projections), dim=1)
        for place, wanted in ranges.consecutive(experts):
            for runs, own in zip(self.projections, by_projection, strict=True):
                for run in runs[bisect.bisect_right(runs, wanted.start, key=lambda each: each.experts.stop) :]:
                    if not (common := ranges.overlap(run.experts, wanted)):
                        break
                    target = own[ranges.within(common, wanted.start - place)]
                    run.coding.fill(target, data[run.start :], common.start - run.experts.start, run.stride)
        return matrices

    def select(self, experts: range) -> Selection:
        """The bytes of these experts, and a decoder for them."""
        first = self.projections[0]
        if not first[0].stride:
            coding, spans = self.coding.select(experts)
            return Selection(replace(self, projections=[[_Run(experts, coding, 0, 0)]]), spans)
        start, stop = (
            next((run.start_of(expert) for run in first if expert in run.experts), self.nbytes)
            for expert in (experts.start, experts.stop)
        )
        projections = [
            [
                run._replace(experts=own, start=run.start_of(own.start) - start)
                for run in runs
                if (own := ranges.overlap(run.experts, experts))
            ]
            for runs in self.projections
        ]
        return Selection(replace(self, projections=projections), [range(start, stop)])


@dataclass(frozen=True, kw_only=True)
class _JoinedPacking(Packing):
    """A linear layer whose outputs are those of several stored layers. It is decoded as a stack of one expert."""

    stack: StackPacking

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        return self.stack.dequantize(data, dtype)[0]


@dataclass(frozen=True)
class _Unquantized:
    """The coding of an expert that a quantizer has left in 16 bits."""

    part: Part
    transposed = False

    def fill(self, matrices: Tensor, data: Tensor, first: int, stride: int) -> None:
        for index, matrix in enumerate(matrices, first):
            matrix.copy_(self.part.view(data[index * stride :]))


def unquantized(quant_format: Format, site: Site, stored: Stored) -> Packing:
    """The packing of one 16-bit expert among quantized ones."""
    parts, shape = Parts(site.names[0], stored, site.experts), (site.outputs, site.inputs)
    coding = _Unquantized(parts.take("weight", FLOATS, shape))
    return Packing(quant_format, parts.finish(), shape, coding)


def of_experts(experts: Sequence[Mapping[str, Packing]], shape: Sequence[int], transposed: bool) -> StackPacking:
    """Lay each expert's packings, by projection, end to end. A rank's shard is then a few whole experts."""
    parts, runs, end = list[Part](), {projection: list[_Run]() for projection in experts[0]}, 0
    for index, packings in enumerate(experts):
        stride = sum(packing.nbytes for packing in packings.values())
        for projection, packing in packings.items():
            parts += [Part(f"{index}.{projection}.{p.suffix}", p.dtype, p.shape, end + p.start) for p in packing.parts]
            own = runs[projection]
            if own and _continues(own[-1], packing.coding, end):
                own[-1] = own[-1]._replace(experts=range(own[-1].experts.start, index + 1))
            else:
                own.append(_Run(range(index, index + 1), packing.coding, end, stride))
            end += packing.nbytes
    return _stack(packing.format, parts, shape, list(runs.values()), transposed)


def of_projections(projections: Mapping[str, Packing], shape: Sequence[int]) -> Packing:
    """Lay the packings of equally large linear layers end to end, for one layer that has all of their outputs."""
    stack = of_experts([projections], (1, *shape), transposed=False)
    parts = tuple(part._replace(suffix=part.suffix.removeprefix("0.")) for part in stack.parts)
    return _JoinedPacking(stack.format, parts, tuple(shape), stack.coding, stack=stack)


def _continues(run: _Run, coding: object, start: int) -> bool:
    return start == run.start_of(run.experts.stop) and (coding is run.coding or coding == run.coding)


def of_fused(packing: Packing, keys: Mapping[str, str], shape: Sequence[int], transposed: bool) -> StackPacking:
    """From a packing whose every part has all experts. `keys` gives each suffix its key within the module."""
    parts = [part._replace(suffix=keys.get(part.suffix, part.suffix)) for part in packing.parts]
    return _stack(packing.format, parts, shape, [[_Run(range(shape[0]), packing.coding, 0, 0)]], transposed)


def _stack(of: Format, parts: list[Part], shape: Sequence[int], runs: list[list[_Run]], turned: bool) -> StackPacking:
    return StackPacking(of, tuple(parts), tuple(shape), runs[0][0].coding, projections=runs, transposed=turned)
