"""A simulated step of a mixture of experts on a network. It takes the options of `benchmarks.job`.

The experts are gathered if `--skip expert_parallel` is given. Otherwise tokens are sent, even where the patch would
gather, and `sends_by_default` has its own choice. Each figure's key has its tokens, its link in GB/s, and what else
differs.
"""

import argparse
import itertools
import statistics
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks import job, meters, mixtures, step
from benchmarks.link import Link
from quantshard.engines.experts import rules
from quantshard.nn.moe import batches
from quantshard.patching import Proceed, patcher

_LONG = 8 * step.TOKENS
_NVLINK = 400


def measure(options: argparse.Namespace) -> dict[str, Any]:
    meters.wait_for_turn(options.reports)
    figures, link, estimates = dict[str, Any](), Link(), list[rules.Traffic]()

    def estimate(traffic: Proceed, *args: object) -> rules.Traffic:
        estimates.append(traffic(*args))
        return estimates[-1]

    def record(name: str, tokens: int, rate: float, skew: int = 1) -> None:
        link.rate, link.skew = rate * 1e9, skew
        job.take_step(model, update, tokens)  # The allocator's cache adapts in this one.
        meters.gpu_memory("step")
        link.received = 0
        seconds = statistics.median(job.take_step(model, update, tokens)[0] for _ in range(options.steps))
        found = {"step_s": round(seconds, 3), "received": link.received / options.steps / meters.GIB}
        figures.update({f"{name}/{key}": value for key, value in (found | meters.gpu_memory("step")).items()})

    with ExitStack() as stack:
        link.install(stack)
        stack.enter_context(patcher.overriding(rules.Traffic, favours_dispatch=True))
        stack.enter_context(patcher.wrapping(rules, "traffic", estimate))
        holder = job.configure(options, step.auto_settings(job.config_of(options)["hidden_size"]))
        mixtures.route_evenly(base := job.load(options))
        model, update = job.prepare(step.adapted(base, options.targets), options.engine, holder)
        for _ in range(step.UNTIMED_STEPS - 1):
            job.take_step(model, update, step.TOKENS)
        for rate in dict.fromkeys([options.link, _NVLINK]):
            record(f"{step.TOKENS}/{rate:g}", step.TOKENS, rate)
        if "expert_parallel" not in options.skip:
            record(f"{step.TOKENS}/{options.link:g}/skewed", step.TOKENS, options.link, skew=4)
            with patcher.overriding(batches, has_grouped_kernel=lambda device, dtype: False):
                record(f"{step.TOKENS}/{options.link:g}/looped", step.TOKENS, options.link)
        try:
            record(f"{_LONG}/{_NVLINK}", _LONG, _NVLINK)
        except torch.cuda.OutOfMemoryError:
            figures[f"{_LONG}/{_NVLINK}/fits"] = False
    for first, tokens in itertools.product(estimates, (step.TOKENS, _LONG)):
        scaled = first._replace(dispatch=first.dispatch * tokens / step.TOKENS)
        figures[f"{tokens}/sends_by_default"] = scaled.favours_dispatch
    return figures


if __name__ == "__main__":
    job.main(measure)
