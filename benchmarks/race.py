"""A 70B step at two lengths, and on a slow link. It takes the options of `benchmarks.job`.

Each figure's key has the tokens, and then the link in GB/s, if any. The unsharded run also times the floor.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks import job, meters, step
from benchmarks.link import Link

LENGTHS = step.TOKENS, 2 * step.TOKENS


def timed(name: str, take_step: Callable[[], float], steps: int) -> dict[str, Any]:
    """The median of `steps` steps, and their peak. One step before them compiles kernels, and is not timed."""
    take_step()
    meters.gpu_memory("step")
    seconds = statistics.median(take_step() for _ in range(steps))
    found = {"step_s": round(seconds, 3), **meters.gpu_memory("step")}
    return {f"{name}/{key}": value for key, value in found.items()}


def each_length(take_step: Callable[[int], float], options: argparse.Namespace) -> dict[str, Any]:
    """Wait for this run's turn, and time each of `LENGTHS`."""
    meters.wait_for_turn(options.reports)
    take_step(LENGTHS[0])  # ZeRO-3 learns its prefetch order.
    found = [timed(str(tokens), functools.partial(take_step, tokens), options.steps) for tokens in LENGTHS]
    return {key: value for each in found for key, value in each.items()}


def floor(model: Any, tokens: int) -> float:
    """The seconds of the frozen matmuls alone, in 16 bits: forward, recomputed and backward.

    The matrices are zeros, like the checkpoint's, since a GPU multiplies those faster.
    """
    layers = model.get_decoder().layers
    sizes = [(each.out_features, each.in_features) for each in layers[0].modules() if hasattr(each, "base_layer")]
    shapes = [[(outputs, inputs), (tokens, inputs), (tokens, outputs)] for outputs, inputs in sizes]
    operands = [[torch.zeros(shape, dtype=torch.bfloat16, device=job.DEVICE) for shape in each] for each in shapes]
    start = meters.now()
    for _ in layers:
        for weight, input, gradient in operands:
            for left, right in ((input, weight.T), (input, weight.T), (gradient, weight)):
                torch.mm(left, right)
    return meters.now() - start


def measure(options: argparse.Namespace) -> dict[str, Any]:
    link, figures = Link(), dict[str, Any]()

    def take_step(tokens: int) -> float:
        return job.take_step(model, update, tokens)[0]

    with ExitStack() as stack:
        if options.simulate:
            link.install(stack)
        holder = job.configure(options, step.auto_settings(job.config_of(options)["hidden_size"]))
        model = step.adapted(base := job.load(options), "all-linear")
        if options.liger:
            from transformers.integrations.liger import apply_liger_kernel

            apply_liger_kernel(model, None)  # As Trainer does for `use_liger_kernel=True`.
        model, update = job.prepare(model, options.engine, holder)
        figures |= each_length(take_step, options)
        if options.simulate and not options.liger:
            link.rate, link.received, name = options.link * 1e9, 0, f"{LENGTHS[0]}/{options.link:g}"
            figures |= timed(name, functools.partial(take_step, LENGTHS[0]), options.steps)
            figures[f"{name}/bytes_s"] = round(link.received / (options.steps + 1) / link.rate, 3)
    for tokens in () if options.simulate else LENGTHS:
        figures[f"{tokens}/floor_s"] = round(min(floor(base, tokens) for _ in range(2)), 3)
    return figures


if __name__ == "__main__":
    job.main(measure)
