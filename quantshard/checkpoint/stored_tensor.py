"""`StoredTensor`: a tensor in safetensors files, of which any range can be read without the rest."""

import bisect
import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from quantshard import ranges
from quantshard.checkpoint.files import File
from quantshard.distributed import as_bytes

Extent = tuple[File | None, range]
"""A range of a file's bytes, or with None that many zeros."""
_MAX_HEADER_BYTES = 100_000_000
"""safetensors' own limit: MAX_HEADER_SIZE in its tensor.rs."""


@dataclass(eq=False)
class StoredTensor:
    """A tensor that has not been read. It may be put together from pieces of several files."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    extents: tuple[Extent, ...]
    """Laid end to end, they are the tensor in row-major order."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def grain(self) -> int:
        """The number of consecutive values that are read together, however few of them are wanted."""
        return 1

    def read_into(self, buffer: memoryview, values: range) -> None:
        """Read these flat values into the start of `buffer`."""
        for place, file, offset in self._locate(ranges.scaled(values, self.dtype.itemsize)):
            if file is None:
                buffer[place] = bytes(buffer[place].nbytes)
            else:
                file.read_into(buffer[place], offset)

    def read(self, values: range) -> torch.Tensor:
        """These flat values, as a new tensor on the CPU."""
        data = torch.empty(len(values), dtype=self.dtype, device="cpu")
        if values:
            self.read_into(memoryview(data.view(torch.uint8).numpy()), values)
        return data

    def mapped(self) -> torch.Tensor:
        """A memory-mapped view, for strided reads. A tensor in several pieces is read instead."""
        import numpy

        file, extent = self.extents[0]
        if file is None or not extent or self.extents[1:]:
            return self[...]
        data = numpy.memmap(file.path, numpy.uint8, "c", extent.start, len(extent))
        return torch.from_numpy(data).view(self.dtype).view(self.shape)

    def transposed(self) -> "StoredTensor":
        """The same tensor with its last two dimensions swapped."""
        return _Transposed(self.dtype, (*self.shape[:-2], self.shape[-1], self.shape[-2]), self.extents)

    @functools.cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate((len(extent) for _, extent in self.extents), initial=0))

    def _locate(self, wanted: range) -> Iterator[tuple[slice, File | None, int]]:
        """For each piece of the `wanted` bytes: its slice among them, its file, and its offset there."""
        starts = [0, self.nbytes] if len(self.extents) == 1 else self._starts
        for index in range(bisect.bisect_right(starts, wanted.start) - 1, bisect.bisect_left(starts, wanted.stop)):
            (file, extent), start = self.extents[index], starts[index]
            if part := ranges.overlap(wanted, range(start, start + len(extent))):
                yield ranges.within(part, wanted.start), file, extent.start + part.start - start

    # With these three methods, transformers takes it for a safetensors slice.
    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.read(range(self.numel)).view(self.shape)[index]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return dtype_name(self.dtype)


Stored = Mapping[str, StoredTensor | torch.Tensor]
"""Tensors of a checkpoint: by key, or for one layer by the last part of their keys."""


def is_one_byte(tensor: Any) -> bool:
    """Whether its dtype is an 8-bit number, as only quantized tensors have."""
    return bool(tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool)


class _Transposed(StoredTensor):
    """Reads whole matrices, and transposes them."""

    @property
    def grain(self) -> int:
        return self.shape[-2] * self.shape[-1]

    def transposed(self) -> StoredTensor:
        return StoredTensor(self.dtype, super().transposed().shape, self.extents)

    def read_into(self, buffer: memoryview, values: range) -> None:
        whole = ranges.widened(values, self.grain)
        matrices = self.transposed().read(whole).view(-1, self.shape[-1], self.shape[-2])
        wanted = torch.cat([matrix.T.contiguous().view(-1) for matrix in matrices])[ranges.within(values, whole.start)]
        buffer[: wanted.nbytes] = as_bytes(wanted).numpy().data


@functools.cache
def _dtypes() -> dict[str, torch.dtype]:
    """torch's dtypes by safetensors' names. Its own table lacks e8m0, and so does torch before 2.7."""
    from safetensors.torch import _TYPES

    return {**_TYPES, "F8_E8M0": getattr(torch, "float8_e8m0fnu", torch.uint8)}


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    """safetensors' name for a dtype."""
    return next(name for name, each in _dtypes().items() if each == dtype)


def index_files(paths: Iterable[str], closing: ExitStack | None = None) -> dict[str, StoredTensor]:
    """The tensors of safetensors files by key, from their headers, which are checked against the files' sizes.

    The files stay open until `closing` ends, or their tensors are dropped. The safetensors library does not serve
    here: it gives no byte offsets, and its slices fault in mapped pages one at a time.
    """
    tensors, dtypes = {}, _dtypes()
    for file in (File(str(path)) for path in paths if str(path).endswith(".safetensors")):
        if closing is not None:
            closing.callback(file.close)
        data_start = 8 + int.from_bytes(file.read(range(min(8, file.size))), "little")
        if not 8 < data_start <= file.size:
            raise OSError(f"{file.path} is truncated, or is not a safetensors file")
        if data_start - 8 > _MAX_HEADER_BYTES:
            raise OSError(
                f"{file.path} claims a header of {data_start - 8:,} bytes; the limit is {_MAX_HEADER_BYTES:,}"
            )
        header, claimed = json.loads(file.read(range(8, data_start))), data_start
        header.pop("__metadata__", None)
        for key, entry in header.items():
            start, stop = entry["data_offsets"]
            sizes = [start, stop - start, *entry["shape"]]
            if len(sizes) > 64 or not all(isinstance(size, int) and 0 <= size < 2**63 for size in sizes):
                raise OSError(f"{file.path} is damaged: {key} has an impossible shape or offset")
            extent = range(data_start + start, data_start + stop)
            if extent.stop > file.size:
                ends = f"{key} ends at byte {extent.stop}, the file at byte {file.size}"
                raise OSError(f"{file.path} is truncated: {ends}")
            dtype, shape = dtypes.get(entry["dtype"]), tuple(entry["shape"])
            if dtype is None:  # The model may not need it. If it does, its shape is refused.
                dtype, shape = torch.uint8, (len(extent),)
            if len(extent) != math.prod(shape) * dtype.itemsize:
                raise OSError(f"{file.path} is damaged: {key} has {len(extent)} bytes for the shape {shape}")
            if (claimed := claimed + len(extent)) > file.size:
                raise OSError(f"{file.path} is damaged: its tensors overlap")
            tensors[key] = StoredTensor(dtype, shape, ((file, extent),))
    return tensors


def bytes_of(tensor: StoredTensor | torch.Tensor, values: range | None = None) -> bytearray:
    """The bytes of a tensor, or of these flat values of it."""
    values = range(math.prod(tensor.shape)) if values is None else values
    if not isinstance(tensor, StoredTensor):
        return bytearray(as_bytes(tensor.reshape(-1)[ranges.within(values, 0)].contiguous()).cpu().numpy())
    tensor.read_into(memoryview(data := bytearray(len(values) * tensor.dtype.itemsize)), values)
    return data


def unstack(tensor: Any) -> list[Any]:
    """The slices of a tensor along its first dimension. Those of an unread one, from one file, stay unread."""
    if not isinstance(tensor, StoredTensor):
        return list(tensor)
    ((file, extent),), size = tensor.extents, tensor.nbytes // max(1, tensor.shape[0])
    pieces = (extent[index * size : (index + 1) * size] for index in range(tensor.shape[0]))
    return [StoredTensor(tensor.dtype, tensor.shape[1:], ((file, piece),)) for piece in pieces]


def stack_tensors(tensors: Sequence[Any]) -> Any:
    """The inverse of `unstack`."""
    if not isinstance(first := tensors[0], StoredTensor):
        return torch.stack(list(tensors))
    extents = tuple(extent for tensor in tensors for extent in tensor.extents)
    return StoredTensor(first.dtype, (len(tensors), *first.shape), extents)


def fuse_experts(projections: Sequence[Sequence[StoredTensor]]) -> StoredTensor | None:
    """One unread tensor (experts, projections * out, in), from each projection's (out, in) matrix for each expert.

    None unless all have the same dtype and shape.
    """
    first = projections[0][0]
    uniform = all(
        len(experts) == len(projections[0]) and (expert.dtype, expert.shape) == (first.dtype, first.shape)
        for experts in projections
        for expert in experts
    )
    if not uniform or not first.shape:
        return None
    extents = tuple(extent for expert in zip(*projections, strict=True) for part in expert for extent in part.extents)
    shape = (len(projections[0]), len(projections) * first.shape[0], *first.shape[1:])
    return StoredTensor(first.dtype, shape, extents)
