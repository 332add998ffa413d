"""An unsharded step with quantized experts, in turns with stock's 16-bit ones. It takes `benchmarks.job`'s options."""

import argparse
import statistics
from typing import Any

import quantshard
from benchmarks import job, meters, mixtures, step


def measure(options: argparse.Namespace) -> dict[str, Any]:
    meters.wait_for_turn(options.reports)
    job.configure(options, {})
    bases = {"stock": job.load(options)}
    quantshard.apply_patches(quantize_experts=True)
    bases["quantized"] = job.load(options)
    for base in bases.values():
        mixtures.route_evenly(base)
    figures = {}
    for targets in ("attention", "all-linear"):
        jobs = {name: job.prepare(step.adapted(base, targets), "none", None) for name, base in bases.items()}
        seconds: dict[str, list[float]] = {name: [] for name in jobs}
        for name in [*jobs] * (step.UNTIMED_STEPS + options.steps):
            seconds[name].append(job.take_step(*jobs[name], step.TOKENS)[0])
        for name, times in seconds.items():
            figures[f"{targets}/{name}_s"] = round(statistics.median(times[step.UNTIMED_STEPS :]), 3)
            bases[name] = jobs.pop(name)[0].unload()
    return figures


if __name__ == "__main__":
    job.main(measure)
