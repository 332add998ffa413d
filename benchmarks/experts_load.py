"""A load of many tensors and its floor, in turns in one process. It takes the options of `benchmarks.job`."""

import argparse
import importlib
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks import floor, job, meters
from quantshard.checkpoint import stored_tensor


def _fused(tensors: dict[str, stored_tensor.StoredTensor]) -> dict[str, stored_tensor.StoredTensor]:
    """With each layer's experts as one tensor, a rank's part of them is a few long reads."""
    stacks: dict[str, list[stored_tensor.StoredTensor]] = {}
    for key, tensor in tensors.items():
        layer, is_expert, rest = key.partition(".experts.")
        stacks.setdefault(f"{layer}.{rest.partition('.')[2]}" if is_expert else key, []).append(tensor)
    return {key: stored_tensor.fuse_experts([members]) or members[0] for key, members in stacks.items()}


def measure(options: argparse.Namespace) -> dict[str, Any]:
    importlib.import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    meters.wait_for_turn(options.reports)
    holder = job.configure(options, job.ZERO3)
    ways: dict[str, Callable[[], object]] = {
        "floor_s": lambda: floor.read_share(_fused(floor.index(options.checkpoint)), 0, options.simulate),
        "load_s": lambda: job.load(options),
        "floor_by_tensor_s": lambda: floor.read_share(floor.index(options.checkpoint), 0, options.simulate),
    }
    ways["floor_s"]()  # Starts CUDA, and fills the page cache.
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for name in [*ways] * 3:
        start = meters.now()
        ways[name]()
        seconds[name].append(meters.now() - start)
    del holder
    figures = {name: statistics.median(times) for name, times in seconds.items()}
    return {name: round(value, 2) for name, value in {**figures, "first_load_s": seconds["load_s"][0]}.items()}


if __name__ == "__main__":
    job.main(measure)
