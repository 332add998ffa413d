"""Writes tensors to safetensors files and their index, piece by piece, on several threads.

safetensors' own writer needs all of a file's tensors in memory.
"""

import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from tqdm.auto import tqdm

from quantshard.checkpoint import dtype_name
from quantshard.cli.merge import device, out_folder
from quantshard.cli.merge.outputs import Entry, Output, Task
from quantshard.distributed import as_bytes
from quantshard.errors import CommandError
from quantshard.patching import scope

_FLUSH_BYTES = 2**22


class _File(NamedTuple):
    name: str
    header: bytes
    """The bytes before the tensors: a length, and JSON that is padded to a multiple of 8."""
    offsets: dict[str, int]
    """Where each tensor begins, counted from the header's end."""
    outputs: Sequence[Output]


class Writer:
    """Divides outputs among files of at most `max_file_bytes`. A larger output gets a file to itself."""

    def __init__(self, outputs: Sequence[Output], max_file_bytes: int) -> None:
        by_key = {min(output.entries): output for output in outputs}
        split = split_state_dict_into_shards_factory(
            by_key, get_storage_size=_size, filename_pattern="{suffix}", max_shard_size=max_file_bytes
        )
        groups = [[by_key[key] for key in keys] for keys in split.filename_to_tensors.values()]
        self._files = [
            _lay_out(f"model-{number:05}-of-{len(groups):05}.safetensors", group)
            for number, group in enumerate(groups, 1)
        ]
        self._tensor_bytes = sum(map(_size, outputs))
        weight_map = {key: file.name for file in self._files for key in file.offsets}
        index = {"metadata": {"total_size": self._tensor_bytes}, "weight_map": weight_map}
        self._index = json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
        self.nbytes = self._tensor_bytes + len(self._index) + sum(len(file.header) for file in self._files)
        self._stop = threading.Event()

    def write(self, folder: Path, mode: int, compute_on: torch.device, own_streams: bool) -> None:
        """Write all files into `folder`, with the permissions `mode`. On a GPU, threads may have `own_streams`."""
        for file in self._files:
            out_folder.write_file(folder / file.name, file.header, mode)
        with (
            tqdm(desc="Merging", total=self._tensor_bytes, unit="iB", unit_scale=True, unit_divisor=1024) as bar,
            scope.setting(device.current, compute_on),
        ):
            self._run_tasks(folder, own_streams, bar.update)
        for file in self._files:
            with (folder / file.name).open("r+b") as opened:
                os.fsync(opened.fileno())
        out_folder.write_file(folder / "model.safetensors.index.json", self._index, mode)

    def _run_tasks(self, folder: Path, own_streams: bool, count: Callable[[int], object]) -> None:
        threads, running = device.thread_count(device.current.get()), set[Future[int]]()
        pool = ThreadPoolExecutor(
            threads, initializer=device.start_thread, initargs=(device.current.get(), own_streams)
        )
        tasks = ((file, output, task) for file in self._files for output in file.outputs for task in output.tasks())
        try:
            for arguments in tasks:
                running.add(pool.submit(self._run, folder, *arguments))
                if len(running) > 4 * threads:
                    done, running = wait(running, return_when=FIRST_COMPLETED)
                    count(sum(each.result() for each in done))
            for each in as_completed(running):
                count(each.result())
        finally:
            self._stop.set()
            pool.shutdown(cancel_futures=True)

    def _run(self, folder: Path, file: _File, output: Output, task: Task) -> int:
        """Compute and write a task's pieces. Returns the number of bytes."""
        size = unflushed = 0
        with (folder / file.name).open("r+b") as opened:
            try:
                for key, start, values in task():
                    if self._stop.is_set():
                        break
                    position = opened.seek(len(file.header) + file.offsets[key] + start)
                    data = as_bytes(values)
                    length = opened.write((data if data.is_cpu else device.host_buffer(len(data)).copy_(data)).numpy())
                    size, unflushed = size + length, unflushed + length
                    if unflushed >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
                        # Starts the write to disk now, so that the final fsync is short.
                        first = max(0, position + length - unflushed)
                        os.posix_fadvise(opened.fileno(), first, unflushed, os.POSIX_FADV_DONTNEED)
                        unflushed = 0
            except FloatingPointError:
                raise CommandError(_not_finite(output.entries)) from None
            except torch.cuda.OutOfMemoryError:
                raise CommandError("the GPU ran out of memory. To use the CPU, set CUDA_VISIBLE_DEVICES=") from None
        return size


def _size(output: Output) -> int:
    return sum(entry.nbytes for entry in output.entries.values())


def _lay_out(name: str, outputs: Sequence[Output]) -> _File:
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    entries, offsets, size = [item for output in outputs for item in output.entries.items()], dict[str, int](), 0
    for key, entry in sorted(entries, key=lambda item: -item[1].dtype.itemsize):  # So every tensor is aligned.
        span = [offsets.setdefault(key, size), size := size + entry.nbytes]
        fields[key] = {"dtype": dtype_name(entry.dtype), "shape": list(entry.shape), "data_offsets": span}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _File(name, len(text).to_bytes(8, "little") + text, offsets, outputs)


def _not_finite(entries: Mapping[str, Entry]) -> str:
    key, (dtype, _) = next(iter(entries.items()))
    advice = "Use --dtype bfloat16." if dtype == torch.float16 else "The base or the adapter is damaged."
    return f"the merged {key} has values that are NaN, or too large for {dtype}. {advice}"
