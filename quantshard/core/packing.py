"""All of a layer's stored tensors, laid end to end in one run of bytes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from quantshard.core import ranges
from quantshard.core.checkpoint import PADDING, StoredTensor
from quantshard.core.format import ALIGNMENT
from quantshard.core.parameter import is_share, read, share_in
from quantshard.core.share import as_bytes
from quantshard.errors import UnsupportedSetupError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

Stored = Mapping[str, StoredTensor | Tensor]
"""A layer's tensors in a checkpoint, by the last part of their keys."""
Decode = Callable[[Tensor, torch.dtype], Tensor]
"""From a packing's bytes to the (out, in) matrix that they stand for."""


class Part(NamedTuple):
    suffix: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def span(self) -> range:
        return range(self.start, self.start + math.prod(self.shape) * self.dtype.itemsize)

    def view(self, data: Tensor) -> Tensor:
        return data[ranges.within(self.span, 0)].view(self.dtype).view(self.shape)


def _end_of(parts: Sequence[Part]) -> int:
    return ranges.ceil_div(parts[-1].span.stop, ALIGNMENT) * ALIGNMENT if parts else 0


@dataclass(frozen=True)
class Packing:
    format_name: str
    parts: tuple[Part, ...]
    decode: Decode

    @property
    def nbytes(self) -> int:
        return _end_of(self.parts)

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
        extents: list[tuple[str, range]] = []
        for part in self.parts:
            extents += [*stored[part.suffix].extents, (PADDING, range(-part.span.stop % ALIGNMENT))]
        return StoredTensor(torch.uint8, (self.nbytes,), tuple(extents))

    def __deepcopy__(self, memo: object) -> "Packing":
        return self

    def __reduce__(self) -> NoReturn:
        raise UnsupportedSetupError(
            f"A pickle of these {self.format_name} layers would not open without quantshard. Use save_pretrained, or "
            "save the state_dict."
        )


class Parts:
    """Collects the parts of one layer, as its format asks for them, and checks each against the checkpoint.

    Without a checkpoint, each part is taken to have the first dtype and shape that are asked for.
    """

    def __init__(self, path: str, stored: Stored | None) -> None:
        self._path, self._stored, self._parts = path, stored, list[Part]()

    def has(self, suffix: str, dtype: torch.dtype | None = None) -> bool:
        stored = (self._stored or {}).get(suffix)
        return stored is not None and dtype in (None, stored.dtype)

    def lacks(self, suffix: str) -> bool:
        """Without a checkpoint, it neither has nor lacks anything."""
        return self._stored is not None and suffix not in self._stored

    def take(self, suffix: str, dtypes: Sequence[torch.dtype], *shapes: tuple[int, ...]) -> Part:
        dtype, shape = dtypes[0], shapes[0]
        if self._stored is not None:
            if suffix not in self._stored:
                self.refuse(suffix, "is missing from the checkpoint, but its config calls for it")
            dtype, shape = self._stored[suffix].dtype, tuple(self._stored[suffix].shape)
        if shape not in shapes:
            self.refuse(suffix, f"has shape {shape} in the checkpoint, but the model needs {shapes[0]}")
        if dtype not in dtypes:
            self.refuse(suffix, f"is {dtype} in the checkpoint, but its config calls for {dtypes[0]}")
        self._parts.append(Part(suffix, dtype, shape, _end_of(self._parts)))
        return self._parts[-1]

    def carry(self, *suffixes: str) -> None:
        """Those of these that the checkpoint has play no part in training, and are kept to be saved again."""
        for suffix in suffixes:
            if (tensor := (self._stored or {}).get(suffix)) is not None:
                self.take(suffix, [tensor.dtype], tuple(tensor.shape))

    def carry_zeros(self, suffix: str, reason: str) -> None:
        if (values := self.read(suffix)) is not None and values.float().any():
            self.refuse(suffix, f"is not zero, but {reason}")
        self.carry(suffix)

    def read(self, suffix: str) -> Tensor | None:
        """Every rank reads all of it, so this is for small tensors."""
        return self._stored[suffix][...] if self._stored and suffix in self._stored else None

    def refuse(self, suffix: str, problem: str) -> NoReturn:
        raise ValueError(f"{self._path}.{suffix} {problem}")

    def finish(self) -> tuple[Part, ...]:
        for suffix in sorted({*(self._stored or ())} - {part.suffix for part in self._parts}):
            self.refuse(suffix, "is in the checkpoint, but its config does not account for it")
        return tuple(self._parts)
