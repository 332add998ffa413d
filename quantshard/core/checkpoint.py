"""Where each tensor's bytes lie in a safetensors checkpoint."""

import functools
import json
import math
import os
import random
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from quantshard.core import ranges
from quantshard.core.share import as_bytes

PADDING = ""
"""In the place of a file, for an extent of zeros."""
_SAMPLED_TENSORS = 2048
_SAMPLED_VALUES = 128


@dataclass(frozen=True)
class StoredTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    extents: tuple[tuple[str, range], ...]
    """(file, byte range) pairs that, end to end, are the tensor in row-major order."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def read_into(self, buffer: memoryview, values: range) -> None:
        wanted, position = ranges.scaled(values, self.dtype.itemsize), 0
        for path, extent in self.extents:
            if part := ranges.overlap(wanted, range(position, position + len(extent))):
                _read(path, extent.start + part.start - position, buffer[ranges.within(part, wanted.start)])
            position += len(extent)

    def read(self, values: range) -> torch.Tensor:
        data = torch.empty(len(values), dtype=self.dtype, device="cpu")
        if values:
            self.read_into(memoryview(data.view(torch.uint8).numpy()), values)
        return data

    # transformers takes these three for a safetensors slice.
    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.read(range(self.numel)).view(self.shape)[index]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return next(name for name, dtype in _dtypes().items() if dtype == self.dtype)


@functools.cache
def _dtypes() -> dict[str, torch.dtype]:
    """safetensors reads and writes e8m0, but its table lacks it. So does torch before 2.7."""
    from safetensors.torch import _TYPES

    return {**_TYPES, "F8_E8M0": getattr(torch, "float8_e8m0fnu", torch.uint8)}


def _read(path: str, offset: int, buffer: memoryview) -> None:
    if path == PADDING:
        buffer[:] = bytes(buffer.nbytes)
        return
    with open(path, "rb", buffering=0) as file:
        file.seek(offset)
        while buffer.nbytes:
            if not (count := file.readinto(buffer)):
                raise OSError(f"{path} is truncated: it ends before byte {file.tell() + 1}")
            buffer = buffer[count:]


def index_files(paths: Iterable[str]) -> dict[str, StoredTensor]:
    """The safetensors library gives no byte offsets, and its slices fault in mapped pages one at a time."""
    tensors, dtypes = {}, _dtypes()
    for path in (str(path) for path in paths if str(path).endswith(".safetensors")):
        with open(path, "rb", buffering=0) as file:
            header_length = int.from_bytes(file.read(8), "little")
            size = os.fstat(file.fileno()).st_size
            if not 0 < header_length <= size - 8:
                raise OSError(f"{path} is truncated, or is not a safetensors file")
            header = json.loads(file.read(header_length))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            if entry["dtype"] in dtypes:
                start, stop = (8 + header_length + offset for offset in entry["data_offsets"])
                if stop > size:
                    raise OSError(f"{path} is truncated: {key} ends at byte {stop}, the file at byte {size}")
                extent = (path, range(start, stop))
                tensors[key] = StoredTensor(dtypes[entry["dtype"]], tuple(entry["shape"]), (extent,))
    return tensors


def sample(tensors: Mapping[str, StoredTensor | torch.Tensor]) -> dict[str, str]:
    """A checksum of each tensor's first and last values, which tells one fine-tune from another."""
    checksums = {}
    for key in random.Random(0).sample(sorted(tensors), min(len(tensors), _SAMPLED_TENSORS)):
        tensor = tensors[key]
        values = range(math.prod(tensor.shape))
        ends = [
            tensor.read(end) if isinstance(tensor, StoredTensor) else tensor.reshape(-1)[ranges.within(end, 0)]
            for end in (values[:_SAMPLED_VALUES], values[-_SAMPLED_VALUES:])
        ]
        checksums[key] = f"{zlib.crc32(as_bytes(torch.cat(ends)).cpu().numpy()):08x}"
    return checksums


def fuse_experts(projections: list[list[StoredTensor]]) -> StoredTensor | None:
    """The tensor that results from stacking each projection's experts, then joining the projections row-wise."""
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
