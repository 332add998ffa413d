"""The packing of a stack, from a checkpoint that has tensors for each expert, or fused ones."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantshard.core import ranges
from quantshard.core.packing import FLOATS, Decode, Packing, Part, Parts, Stored


class _Run(NamedTuple):
    """Neighbouring experts whose matrices for one projection decode alike, and lie `stride` bytes apart."""

    experts: range
    decode: Decode
    start: int
    stride: int


@dataclass(frozen=True)
class PackedStack:
    shape: tuple[int, ...]
    nbytes: int
    projections: Sequence[Sequence[_Run]]
    """They divide the outputs evenly."""
    has_inputs_first: bool
    dtype = None

    @property
    def is_column_major(self) -> bool:
        return self.has_inputs_first != self.projections[0][0].decode.is_transposed

    def fill(self, matrices: Tensor, data: Tensor, first: int) -> None:
        wanted = range(first, first + len(matrices))
        by_projection = (matrices.mT if self.has_inputs_first else matrices).chunk(len(self.projections), dim=1)
        for runs, own in zip(self.projections, by_projection, strict=True):
            for run in runs[bisect.bisect_right(runs, first, key=lambda each: each.experts.stop) :]:
                if not (experts := ranges.overlap(run.experts, wanted)):
                    break
                place = experts.start - run.experts.start
                run.decode.fill(own[ranges.within(experts, first)], data[run.start :], place, run.stride)


@dataclass(frozen=True)
class _Unquantized:
    """An expert that a quantizer has left out."""

    part: Part
    is_transposed = False

    def __call__(self, data: Tensor, dtype: torch.dtype) -> Tensor:
        return self.part.view(data).to(dtype)

    def fill(self, matrices: Tensor, data: Tensor, first: int, stride: int) -> None:
        for index, matrix in enumerate(matrices, first):
            matrix.copy_(self.part.view(data[index * stride :]))


def unquantized(format_name: str, path: str, stored: Stored, shape: tuple[int, int]) -> Packing[Decode]:
    parts = Parts(path, stored)
    decode = _Unquantized(parts.take("weight", FLOATS, shape))
    return Packing(format_name, parts.finish(), decode)


def of_experts(
    experts: Sequence[Mapping[str, Packing[Decode]]], shape: Sequence[int], has_inputs_first: bool
) -> Packing[PackedStack]:
    """Each expert's packings, by projection, end to end. So a rank's share is a few whole experts."""
    parts, runs, end = list[Part](), {projection: list[_Run]() for projection in experts[0]}, 0
    for index, packings in enumerate(experts):
        stride = sum(packing.nbytes for packing in packings.values())
        for projection, packing in packings.items():
            parts += [Part(f"{index}.{projection}.{p.suffix}", p.dtype, p.shape, end + p.start) for p in packing.parts]
            own = runs[projection]
            if own and _continues(own[-1], packing.decode, end):
                own[-1] = own[-1]._replace(experts=range(own[-1].experts.start, index + 1))
            else:
                own.append(_Run(range(index, index + 1), packing.decode, end, stride))
            end += packing.nbytes
    stack = PackedStack(tuple(shape), end, list(runs.values()), has_inputs_first)
    return Packing(packing.format_name, tuple(parts), stack)


def _continues(run: _Run, decode: Decode, start: int) -> bool:
    return start == run.start + len(run.experts) * run.stride and (decode is run.decode or decode == run.decode)


def of_fused(
    packing: Packing[Decode], keys: Mapping[str, str], shape: Sequence[int], has_inputs_first: bool
) -> Packing[PackedStack]:
    """From a packing whose every part has all experts. `keys` has the module's key for each suffix."""
    stack = PackedStack(
        tuple(shape), packing.nbytes, [[_Run(range(shape[0]), packing.decode, 0, 0)]], has_inputs_first
    )
    parts = tuple(part._replace(suffix=keys.get(part.suffix, part.suffix)) for part in packing.parts)
    return Packing(packing.format_name, parts, stack)
