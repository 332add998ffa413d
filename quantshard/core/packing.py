"""All of a layer's stored tensors, laid end to end in one run of bytes."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeVar

import torch
from torch import Tensor, nn

from quantshard.core import ranges
from quantshard.core.checkpoint import Extent, StoredTensor
from quantshard.core.format import ALIGNMENT
from quantshard.core.parameter import hold, is_share, read, share_in
from quantshard.core.share import Share, as_bytes
from quantshard.errors import UnsupportedSetupError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

Stored = Mapping[str, StoredTensor | Tensor]
"""A layer's tensors in a checkpoint, by the last part of their keys."""
Decoder = TypeVar("Decoder", covariant=True)


class Decode(Protocol):
    """From a packing's bytes to the (out, in) matrix that they stand for. Equal ones decode alike."""

    @property
    def is_transposed(self) -> bool:
        """Whether it decodes fastest into a column-major matrix."""

    def __call__(self, data: Tensor, dtype: torch.dtype) -> Tensor: ...

    def fill(self, matrices: Tensor, data: Tensor, first: int, stride: int) -> None:
        """Decode experts from `first` on. Their parts are `stride` bytes apart, unless those have a `step`."""


class Part(NamedTuple):
    suffix: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    step: int = 0
    """For the first expert's slice of a fused tensor, the bytes to the next one's."""

    @property
    def span(self) -> range:
        return range(self.start, self.start + math.prod(self.shape) * self.dtype.itemsize)

    def view(self, data: Tensor) -> Tensor:
        return data[ranges.within(self.span, 0)].view(self.dtype).view(self.shape)


class PackedWeight(nn.Parameter):
    """Flat, so that code which takes it for the matrix fails."""

    packing: "Packing[Any]"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = super().__deepcopy__(memo)
        twin.packing = self.packing
        return twin


def gathered_bytes(weight: Tensor, size: int) -> Tensor:
    weight = read(weight)
    if hasattr(weight, "placements") or min(weight.nbytes, weight.untyped_storage().nbytes()) < size:
        raise RuntimeError("A packed weight was used while its engine had not gathered it.")
    return as_bytes(weight)


def _end_of(parts: Sequence[Part]) -> int:
    return ranges.ceil_div(parts[-1].span.stop, ALIGNMENT) * ALIGNMENT if parts else 0


@dataclass(frozen=True)
class Packing(Generic[Decoder]):
    format_name: str
    parts: tuple[Part, ...]
    decode: Decoder
    follows: tuple[str, ...] = ()
    """The suffixes whose values went into it, where of the others only dtype and shape did."""

    @functools.cached_property
    def nbytes(self) -> int:
        return _end_of(self.parts)

    def new_weight(self, data: Tensor) -> PackedWeight:
        weight = PackedWeight(data, requires_grad=False)
        weight.packing = self
        return weight

    def empty_weight(self) -> PackedWeight:
        return self.new_weight(torch.empty(self.nbytes, dtype=torch.uint8, device="meta"))

    def sharded_weight(self, share: Share) -> nn.Parameter:
        return hold(self.new_weight(share.local.new_empty(0)), share, is_packed=True)

    def split(self, weight: Tensor) -> dict[str, Tensor]:
        """Nothing is copied, but each part gets a storage of its own, or savers would take them for tied weights."""
        share = share_in(weight)
        data = as_bytes(weight if share and share.group.size > 1 else read(weight))
        if is_share(data):
            return {part.suffix: part.view(data) for part in self.parts}
        storage, origin = data.untyped_storage(), -data.storage_offset()
        owns = [data.new_empty(0).set_(storage[ranges.within(part.span, origin)]) for part in self.parts]
        return {part.suffix: part._replace(start=0).view(own) for part, own in zip(self.parts, owns, strict=True)}

    def join(self, tensors: Stored) -> Tensor:
        values = [tensors[part.suffix][...] for part in self.parts]
        data = torch.zeros(self.nbytes, dtype=torch.uint8, device=values[0].device)
        for part, value in zip(self.parts, values, strict=True):
            data[ranges.within(part.span, 0)].copy_(as_bytes(value))
        return data

    def in_files(self, stored: Mapping[str, StoredTensor]) -> StoredTensor:
        """`join`, without reading anything."""
        extents: list[Extent] = []
        for part in self.parts:
            extents += stored[part.suffix].extents
            if padding := -part.span.stop % ALIGNMENT:
                extents.append((None, range(padding)))
        return StoredTensor(torch.uint8, (self.nbytes,), tuple(extents))

    def __deepcopy__(self, memo: object) -> "Packing[Decoder]":
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedSetupError(
            f"A pickle of these {self.format_name} layers would not open without quantshard. Use save_pretrained, or "
            "save the state_dict."
        )


class Parts:
    """Collects the parts of one layer, as its format asks for them, and checks each against the checkpoint.

    Without a checkpoint, each part is taken to have the first dtype and shape that are asked for. With a number of
    `experts`, each tensor has that many of what the format asks for, and the format gets the first.
    """

    def __init__(self, path: str, stored: Stored | None, experts: int | None = None) -> None:
        self._path, self._stored, self._parts = path, stored, list[Part]()
        self.followed = list[str]()
        self._leading = () if experts is None else (experts,)

    def has(self, suffix: str, dtype: torch.dtype | None = None) -> bool:
        stored = (self._stored or {}).get(suffix)
        return stored is not None and dtype in (None, stored.dtype)

    def lacks(self, suffix: str) -> bool:
        """Without a checkpoint, it neither has nor lacks anything."""
        return self._stored is not None and suffix not in self._stored

    def take(self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...]) -> Part:
        shapes = tuple(self._leading + shape for shape in shapes)
        dtype, shape = dtypes[0], shapes[0]
        if self._stored is not None:
            if suffix not in self._stored:
                self.refuse(suffix, "is missing from the checkpoint, but its config calls for it")
            dtype, shape = self._stored[suffix].dtype, tuple(self._stored[suffix].shape)
        if shape not in shapes:
            self.refuse(suffix, f"has shape {shape} in the checkpoint, but the model needs {shapes[0]}")
        if dtype not in dtypes:
            self.refuse(suffix, f"is {dtype} in the checkpoint, but its config calls for {dtypes[0]}")
        self._parts.append(part := Part(suffix, dtype, shape, _end_of(self._parts)))
        return part._replace(shape=shape[1:], step=len(part.span) // shape[0]) if self._leading else part

    def carry(self, *suffixes: str) -> None:
        """Those of these that the checkpoint has play no part in training, and are kept to be saved again."""
        for suffix in suffixes:
            if (tensor := (self._stored or {}).get(suffix)) is not None:
                self._parts.append(Part(suffix, tensor.dtype, tuple(tensor.shape), _end_of(self._parts)))

    def carry_zeros(self, suffix: str, reason: str) -> None:
        if (values := self.read(suffix)) is not None and values.float().any():
            self.refuse(suffix, f"is not zero, but {reason}")
        self.carry(suffix)

    def read(self, suffix: str, for_each_expert: bool = True) -> Tensor | None:
        """Every rank reads all of it, so this is for small tensors."""
        if not (self._stored and suffix in self._stored):
            return None
        self.followed += [suffix] if for_each_expert else []
        return self._stored[suffix][...]

    def refuse(self, suffix: str, problem: str) -> NoReturn:
        raise ValueError(f"{self._path}.{suffix} {problem}")

    def finish(self) -> tuple[Part, ...]:
        for suffix in sorted({*(self._stored or ())} - {part.suffix for part in self._parts}):
            self.refuse(suffix, "is in the checkpoint, but its config does not account for it")
        return tuple(self._parts)
