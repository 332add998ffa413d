"""A simulated step of a mixture of experts on a network. It takes the options of `benchmarks.job`.

One process first gathers the experts and then sends tokens to them, whatever the patch would choose. Each figure's key
has the way, the tokens, the link in GB/s, and what else differs. `sends_by_default` has the patch's own choice.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks import job, meters, mixtures, step
from benchmarks.link import Link
from quantshard.engines.experts import choice, rules
from quantshard.nn.moe import batches
from quantshard.patching import Proceed, patcher

_LONG = 8 * step.TOKENS
_NVLINK = 400
_FEW_TOKENS = 4
_ENOUGH_SECONDS = 3


class _Steps:
    """Takes a prepared model's steps, and collects their figures."""

    def __init__(self, take_step: Callable[[int], float], link: Link, options: argparse.Namespace) -> None:
        self.take_step, self.link, self.options, self.figures = take_step, link, options, dict[str, Any]()

    def record(self, name: str, tokens: int, rate: float, skew: int = 1, warm_up: bool = True) -> None:
        """The median of `--steps` steps, or of fewer if they are long. Sending on a slow link gets them all."""
        enough = math.inf if name.startswith("sending") and rate < _NVLINK and skew == 1 else _ENOUGH_SECONDS
        self.link.rate, self.link.skew = rate * 1e9, skew
        if warm_up:  # Kernels are compiled, and the allocator's cache adapts.
            self.take_step(tokens)
        meters.gpu_memory("step")
        self.link.received, seconds = 0, list[float]()
        while len(seconds) < self.options.steps and sum(seconds) < enough:
            seconds.append(self.take_step(tokens))
        found = {"step_s": round(statistics.median(seconds), 3), "steps": len(seconds), **meters.gpu_memory("step")}
        found["received"] = self.link.received / len(seconds) / meters.GIB
        self.figures |= {f"{name}/{key}": value for key, value in found.items()}

    def record_way(self, way: str) -> None:
        self.take_step(_FEW_TOKENS)  # ZeRO-3 learns its prefetch order, which does not depend on the length.
        for rate in dict.fromkeys([_NVLINK, self.options.link]):
            self.record(f"{way}/{step.TOKENS}/{rate:g}", step.TOKENS, rate, warm_up=rate == _NVLINK)
        if way == "sending" and self.options.variants:
            name = f"{way}/{step.TOKENS}/{self.options.link:g}"
            with patcher.overriding(batches, has_grouped_kernel=lambda device, dtype: False):
                self.record(f"{name}/looped", step.TOKENS, self.options.link)
            self.record(f"{name}/skewed", step.TOKENS, self.options.link, skew=4)
        if self.options.long:
            self.record(f"{way}/{_LONG}/{_NVLINK}", _LONG, _NVLINK)


def measure(options: argparse.Namespace) -> dict[str, Any]:
    link, choices = Link(), list[tuple[Any, Any, Any]]()
    meters.wait_for_turn(options.reports)

    def note_choice(choose: Proceed, model: Any, modules: Any, shards: Any, tokens: int) -> None:
        choices.append((model, modules, shards))
        if options.send_only:  # Otherwise the experts go on being gathered.
            choose(model, modules, shards, tokens)

    with ExitStack() as stack:
        link.install(stack)
        holder = job.configure(options, step.auto_settings(job.config_of(options)["hidden_size"]))
        mixtures.route_evenly(base := job.load(options))
        figures: dict[str, Any] = meters.gpu_memory("load")
        model, update = job.prepare(step.adapted(base, options.targets), options.engine, holder)
        figures |= meters.gpu_memory("engine")
        steps = _Steps(lambda tokens: job.take_step(model, update, tokens)[0], link, options)
        with patcher.wrapping(choice, "choose_way", note_choice):
            steps.record_way("sending" if options.send_only else "gathering")
        [arguments] = choices
        if not options.send_only:
            with patcher.overriding(rules.Traffic, favours_dispatch=True):
                choice.choose_way(*arguments, step.TOKENS)
            torch.cuda.empty_cache()
            steps.record_way("sending")
    for tokens in (step.TOKENS, _LONG):
        figures[f"{tokens}/sends_by_default"] = choice.traffic_at(*arguments, tokens).favours_dispatch
    return figures | steps.figures


if __name__ == "__main__":
    job.main(measure)
