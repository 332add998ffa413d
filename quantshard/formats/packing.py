"""A packing lays a layer's stored tensors (codes, scales, zero points) end to end in one uint8 parameter.

An engine then shards one tensor that no cast touches, and a rank's shard is a few byte ranges of the checkpoint.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from quantshard import ranges
from quantshard.checkpoint import Extent, Stored, StoredTensor
from quantshard.distributed import Shard, as_bytes, full_tensor, is_shard, local_shard, set_shard
from quantshard.errors import UnsupportedSetupError

if TYPE_CHECKING:
    from quantshard.formats.base import Format

ALIGNMENT = 16
"""CUDA kernels read a packed weight this many bytes at a time, and crash unless it starts at a multiple."""
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
REGROUPED_SCALES = "regrouped_scales"
"""The suffix of a part that no checkpoint has: stored scales, put in the order of a regular grid of blocks."""


class Part(NamedTuple):
    """One stored tensor, which begins at byte `start` of its packing."""

    suffix: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    step: int = 0
    """For the first expert's slice of a fused tensor, the distance in bytes to the next expert's."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + math.prod(self.shape) * self.dtype.itemsize)

    def view(self, data: Tensor) -> Tensor:
        return data[ranges.within(self.span, 0)].view(self.dtype).view(self.shape)


class PackedWeight(nn.Parameter):
    """The flat uint8 parameter that holds a packing's bytes."""

    packing: "Packing"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = super().__deepcopy__(memo)
        twin.packing = self.packing
        return twin


def padded(start: int, length: int) -> range:
    """The bytes from `start` on, as many as `length` rounded up to the alignment."""
    return range(start, start + length + -length % ALIGNMENT)


def _end_of(parts: Sequence[Part]) -> int:
    return len(padded(0, parts[-1].span.stop)) if parts else 0


@dataclass(frozen=True)
class Packing:
    """The layout of one packed weight. It is also that weight's `Decoder`."""

    format: "Format"
    parts: tuple[Part, ...]
    shape: tuple[int, ...]
    coding: Any
    read_suffixes: tuple[str, ...] = ()
    """The tensors whose values shaped this layout. Of the others, only dtype and shape did."""
    dtype = None

    @functools.cached_property
    def nbytes(self) -> int:
        return _end_of(self.parts)

    @functools.cached_property
    def stored_parts(self) -> tuple[Part, ...]:
        """The parts that are tensors of the checkpoint."""
        return tuple(part for part in self.parts if part.suffix != REGROUPED_SCALES)

    def dequantize(self, data: Tensor, dtype: torch.dtype, experts: Sequence[int | None] | None = None) -> Tensor:
        return self.coding.dequantize(data, dtype)

    def new_weight(self, data: Tensor) -> PackedWeight:
        weight = PackedWeight(data, requires_grad=False)
        weight.packing = self
        return weight

    def empty_weight(self) -> PackedWeight:
        return self.new_weight(torch.empty(self.nbytes, dtype=torch.uint8, device="meta"))

    def sharded_weight(self, shard: Shard) -> nn.Parameter:
        return set_shard(self.new_weight(shard.local.new_empty(0)), shard, is_packed=True)

    def split(self, weight: Tensor) -> dict[str, Tensor]:
        """The stored tensors in a packed weight, by suffix.

        Nothing is copied, but each gets a storage object of its own, or savers would take them for tied weights.
        """
        shard, parts = local_shard(weight), self.stored_parts
        data = as_bytes(weight if shard and shard.group.size > 1 else full_tensor(weight))
        if is_shard(data):
            return {part.suffix: part.view(data) for part in parts}
        storage, origin = data.untyped_storage(), -data.storage_offset()
        owns = [data.new_empty(0).set_(storage[ranges.within(part.span, origin)]) for part in parts]
        return {part.suffix: part._replace(start=0).view(own) for part, own in zip(parts, owns, strict=True)}

    def join(self, tensors: Stored) -> Tensor:
        """The packed bytes of these tensors. The inverse of `split`."""
        values = [tensors[part.suffix][...] for part in self.parts]
        data = torch.zeros(self.nbytes, dtype=torch.uint8, device=values[0].device)
        for part, value in zip(self.parts, values, strict=True):
            data[ranges.within(part.span, 0)].copy_(as_bytes(value))
        return data

    def in_files(self, stored: Mapping[str, StoredTensor]) -> StoredTensor:
        """Like `join`, but the result only points into the files, and nothing is read."""
        extents: list[Extent] = []
        for part in self.parts:
            extents += stored[part.suffix].extents
            if padding := -part.span.stop % ALIGNMENT:
                extents.append((None, range(padding)))
        return StoredTensor(torch.uint8, (self.nbytes,), tuple(extents))

    def __deepcopy__(self, memo: object) -> "Packing":
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedSetupError(
            f"A pickle of these {self.format.name} layers would not open without quantshard. Use save_pretrained, or "
            "save the state_dict."
        )


class Parts:
    """Collects the parts of one layer as its format asks for them, and checks each against the checkpoint.

    Without a checkpoint, each part gets the first dtype and shape that the format allows. With a number of `experts`,
    each tensor has that leading dimension, and the format gets the first expert's slice.
    """

    def __init__(self, path: str, stored: Stored | None, experts: int | None = None) -> None:
        self.stored, self.read_suffixes = stored or {}, list[str]()
        self._path, self._has_checkpoint, self._parts = path, stored is not None, list[Part]()
        self._leading = () if experts is None else (experts,)

    def has(self, suffix: str, dtype: torch.dtype | None = None) -> bool:
        return suffix in self.stored and dtype in (None, self.stored[suffix].dtype)

    def lacks(self, suffix: str) -> bool:
        """Whether there is a checkpoint, and it has no such tensor."""
        return self._has_checkpoint and suffix not in self.stored

    def take(self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...]) -> Part:
        """Add a tensor that must exist, with one of these dtypes and one of these shapes."""
        if self.lacks(suffix):
            self.refuse(suffix, "is missing from the checkpoint, but its config calls for it")
        shapes, tensor = tuple(self._leading + shape for shape in shapes), self.stored.get(suffix)
        dtype, shape = (dtypes[0], shapes[0]) if tensor is None else (tensor.dtype, tuple(tensor.shape))
        if shape not in shapes:
            self.refuse(suffix, f"has shape {shape} in the checkpoint, but the model needs {shapes[0]}")
        if dtype not in dtypes:
            self.refuse(suffix, f"is {dtype} in the checkpoint, but its config calls for {dtypes[0]}")
        self._parts.append(part := Part(suffix, dtype, shape, _end_of(self._parts)))
        return part._replace(shape=shape[1:], step=len(part.span) // shape[0]) if self._leading else part

    def carry(self, *suffixes: str) -> None:
        """Add those of these tensors that the checkpoint has, unchecked, so that they can be saved again."""
        for suffix in filter(self.has, suffixes):
            tensor = self.stored[suffix]
            self._parts.append(Part(suffix, tensor.dtype, tuple(tensor.shape), _end_of(self._parts)))

    def carry_zeros(self, suffix: str, reason: str) -> None:
        """Like `carry`, for a tensor that must be all zeros."""
        if (values := self.read(suffix)) is not None and values.float().any():
            self.refuse(suffix, f"is not zero, but {reason}")
        self.carry(suffix)

    def read(self, suffix: str, for_each_expert: bool = True) -> Tensor | None:
        """The values of a small tensor, which every rank reads in full. None if the checkpoint has no such tensor."""
        self.read_suffixes += [suffix] if for_each_expert and self.has(suffix) else []
        return self.stored[suffix][...] if self.has(suffix) else None

    def refuse(self, suffix: str, problem: str) -> NoReturn:
        raise ValueError(f"{self._path}.{suffix} {problem}")

    def finish(self) -> tuple[Part, ...]:
        """The parts, after checking that they account for every stored tensor."""
        for suffix in sorted({*self.stored} - {part.suffix for part in self._parts}):
            self.refuse(suffix, "is in the checkpoint, but its config does not account for it")
        return tuple(self._parts)
