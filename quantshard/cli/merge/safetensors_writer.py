"""Writes tensors to safetensors files and their index, block by block, on several threads.

safetensors' own writer needs all of a file's tensors in memory.
"""

import functools
import itertools
import json
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from tqdm.auto import tqdm

from quantshard.checkpoint import dtype_name
from quantshard.cli.merge import lazy, out_folder
from quantshard.distributed import as_bytes
from quantshard.errors import CommandError

_MAX_THREADS = 8
"""Each thread holds one block, so this bounds the memory."""
_BLOCKS_PER_JOB = 16

_Block = tuple[int, Callable[[], torch.Tensor]]
"""A block's byte offset in its file, and the function that computes it."""


class OutputTensor(NamedTuple):
    """A tensor to write, and the dtype to write it in."""

    tensor: lazy.AnyTensor
    dtype: torch.dtype
    must_be_finite: bool
    """True for a weight that is merged, decoded or cast. One that is only copied is not checked."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.tensor.shape) * self.dtype.itemsize


class Writer:
    """Divides tensors among files of at most `max_file_bytes`. A larger tensor gets a file to itself."""

    def __init__(self, outputs: Mapping[str, OutputTensor], max_file_bytes: int) -> None:
        split = split_state_dict_into_shards_factory(
            dict(outputs),
            get_storage_size=lambda output: output.nbytes,
            filename_pattern="{suffix}",
            max_shard_size=max_file_bytes,
        )
        groups = [{key: outputs[key] for key in keys} for keys in split.filename_to_tensors.values()]
        # With the widest dtypes first, every tensor is aligned.
        self._files = {
            f"model-{number:05}-of-{len(groups):05}.safetensors": dict(
                sorted(group.items(), key=lambda item: -item[1].dtype.itemsize)
            )
            for number, group in enumerate(groups, 1)
        }
        self._tensor_bytes = sum(output.nbytes for output in outputs.values())
        weight_map = {key: name for name, group in self._files.items() for key in group}
        index = {"metadata": {"total_size": self._tensor_bytes}, "weight_map": weight_map}
        self._index = json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
        self.nbytes = self._tensor_bytes + len(self._index) + sum(len(_header(each)) for each in self._files.values())

    def write(self, folder: Path, mode: int) -> None:
        """Write all files into `folder`, with the permissions `mode`."""
        with tqdm(desc="Merging", total=self._tensor_bytes, unit="iB", unit_scale=True, unit_divisor=1024) as bar:
            for name, outputs in self._files.items():
                _write_file(folder / name, mode, outputs, bar)
        out_folder.write_file(folder / "model.safetensors.index.json", self._index, mode)


def _header(outputs: Mapping[str, OutputTensor]) -> bytes:
    """The bytes before the tensors in a safetensors file: a length, and JSON that is padded to a multiple of 8."""
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, output in outputs.items():
        offsets = [size, size := size + output.nbytes]
        fields[key] = {"dtype": dtype_name(output.dtype), "shape": list(output.tensor.shape), "data_offsets": offsets}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _compute(key: str, output: OutputTensor, read: Callable[[], torch.Tensor]) -> torch.Tensor:
    """One block of a tensor, as it is written."""
    block = read().to(output.dtype).contiguous()
    if output.must_be_finite and not lazy.is_finite(block):
        advice = "Use --dtype bfloat16." if block.dtype == torch.float16 else "The base or the adapter is damaged."
        raise CommandError(f"the merged {key} has values that are NaN, or too large for {block.dtype}. {advice}")
    return block


def _write_file(path: Path, mode: int, outputs: Mapping[str, OutputTensor], progress: tqdm) -> None:
    out_folder.write_file(path, header := _header(outputs), mode)
    offsets = itertools.accumulate((output.nbytes for output in outputs.values()), initial=len(header))
    blocks: list[_Block] = [
        (offset + start * output.dtype.itemsize, functools.partial(_compute, key, output, read))
        for (key, output), offset in zip(outputs.items(), offsets, strict=False)
        for start, read in lazy.flat_blocks(output.tensor)
    ]
    jobs = [blocks[start : start + _BLOCKS_PER_JOB] for start in range(0, len(blocks), _BLOCKS_PER_JOB)]
    pool = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1), initializer=torch.set_num_threads, initargs=(1,))
    try:
        for size in pool.map(functools.partial(_write_blocks, path), jobs):
            progress.update(size)
    finally:
        pool.shutdown(cancel_futures=True)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _write_blocks(path: Path, blocks: list[_Block]) -> int:
    """Compute and write blocks that follow one another in the file. Returns the number of bytes."""
    with path.open("r+b") as file:
        start = file.seek(blocks[0][0])
        size = sum(file.write(as_bytes(compute()).numpy()) for _, compute in blocks)
        if hasattr(os, "posix_fadvise"):  # Starts the write to disk now, so that the final fsync is short.
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
    return size
