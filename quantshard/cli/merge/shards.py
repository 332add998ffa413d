"""Writes tensors as safetensors shards and their index. The library's own writer needs a whole shard in memory."""

import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from quantshard import ranges
from quantshard.checkpoint import dtype_name
from quantshard.cli.merge import lazy, out_folder, values
from quantshard.distributed import as_bytes
from quantshard.errors import CommandError

_MOST_THREADS = 8
"""Each holds a block, so this bounds the memory."""
_BLOCKS_IN_A_JOB = 16

Block = tuple[int, Callable[[], Tensor]]
"""Its offset in the file, and what makes it."""


class Entry(NamedTuple):
    value: lazy.Value
    dtype: torch.dtype
    must_be_finite: bool
    """Set for a weight that is merged, decoded or cast. One that is only copied is not looked at."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.value.shape) * self.dtype.itemsize


class Shards:
    def __init__(self, entries: Mapping[str, Entry], shard_bytes: int) -> None:
        groups, size = [dict[str, Entry]()], 0
        for key, entry in entries.items():
            if groups[-1] and size + entry.nbytes > shard_bytes:
                groups.append({})
                size = 0
            groups[-1][key] = entry
            size += entry.nbytes
        # With the widest dtypes first, every tensor is aligned.
        self.files = {
            f"model-{number:05}-of-{len(groups):05}.safetensors": dict(
                sorted(group.items(), key=lambda item: -item[1].dtype.itemsize)
            )
            for number, group in enumerate(groups, 1)
        }
        self.tensor_bytes = sum(entry.nbytes for entry in entries.values())
        places = {key: name for name, group in self.files.items() for key in group}
        index = {"metadata": {"total_size": self.tensor_bytes}, "weight_map": places}
        self._index = json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
        self.nbytes = self.tensor_bytes + len(self._index) + sum(len(_header(each)) for each in self.files.values())

    def write(self, folder: Path, mode: int) -> None:
        """`mode` has the files' permissions."""
        threads = min(_MOST_THREADS, os.cpu_count() or 1)
        with tqdm(desc="Merging", total=self.tensor_bytes, unit="iB", unit_scale=True, unit_divisor=1024) as bar:
            for name, entries in self.files.items():
                _write_shard(folder / name, mode, entries, threads, bar.update)
        out_folder.write_file(folder / "model.safetensors.index.json", self._index, mode)


def _header(entries: Mapping[str, Entry]) -> bytes:
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, entry in entries.items():
        offsets = [size, size := size + entry.nbytes]
        fields[key] = {"dtype": dtype_name(entry.dtype), "shape": list(entry.value.shape), "data_offsets": offsets}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _blocks(key: str, entry: Entry, start: int) -> Iterator[Block]:
    value, dtype, must_be_finite = entry

    def make(read: Callable[..., Tensor], *window: object) -> Tensor:
        block = read(*window).to(dtype).contiguous()
        if must_be_finite and not values.is_finite(block):
            way_out = "Use --dtype bfloat16." if dtype == torch.float16 else "The base or the adapter is damaged."
            raise CommandError(f"the merged {key} has values that are NaN, or too large for {dtype}. {way_out}")
        return block

    if isinstance(value, lazy.Lazy):
        for matrix, rows, columns in lazy.blocks(value.shape):
            first = (matrix * value.shape[-2] + rows.start) * len(columns)
            yield start + first * dtype.itemsize, functools.partial(make, value.read, matrix, rows, columns)
    else:
        for span in ranges.pieces(range(math.prod(value.shape)), lazy.BLOCK_VALUES):
            yield start + span.start * dtype.itemsize, functools.partial(make, lazy.flat, value, span)


def _write_shard(
    path: Path, mode: int, entries: Mapping[str, Entry], threads: int, count: Callable[[int], object]
) -> None:
    out_folder.write_file(path, header := _header(entries), mode)
    starts = itertools.accumulate((entry.nbytes for entry in entries.values()), initial=len(header))
    blocks = [block for item, start in zip(entries.items(), starts, strict=False) for block in _blocks(*item, start)]
    jobs = [blocks[start : start + _BLOCKS_IN_A_JOB] for start in range(0, len(blocks), _BLOCKS_IN_A_JOB)]
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for size in pool.map(functools.partial(_write_blocks, path), jobs):
            count(size)
    finally:
        pool.shutdown(cancel_futures=True)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _write_blocks(path: Path, blocks: list[Block]) -> int:
    """They are neighbours."""
    with path.open("r+b") as file:
        start = file.seek(blocks[0][0])
        size = sum(file.write(as_bytes(make()).numpy()) for _, make in blocks)
        if hasattr(os, "posix_fadvise"):  # The disk starts on them now, and not all at once at the shard's end.
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
    return size
