"""One rank's cost of a realistic QLoRA step. It takes the options of `benchmarks.job`."""

import argparse
import statistics
from typing import Any

import transformers as tf

from benchmarks import job, meters

TOKENS = 2048 if job.DEVICE == "cuda" else 16
UNTIMED_STEPS = 2
"""ZeRO-3 learns its prefetch order in these."""


def auto_settings(hidden: int) -> dict[str, Any]:
    """What Trainer makes of "auto", which is what the guides give."""
    zero = {
        "stage": 3,
        "reduce_bucket_size": hidden**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    return {**job.ZERO3, "zero_optimization": zero}


def measure(options: argparse.Namespace) -> dict[str, Any]:
    if not options.alternate:
        meters.wait_for_turn(options.reports)
    holder = job.configure(options, auto_settings(tf.AutoConfig.from_pretrained(options.checkpoint).hidden_size))
    model = job.add_lora(job.load(options), recompute=True, r=16, target_modules="all-linear")
    model, update = job.prepare(model, options.engine, holder)
    meters.gpu_memory("engine")
    steps = []
    for _ in range(UNTIMED_STEPS + options.steps):
        if options.alternate:  # A host's speed drifts by tens of percent within a minute.
            meters.wait_for_turn(options.reports)
        steps.append(job.take_step(model, update, TOKENS))
    seconds = [taken for taken, _ in steps[UNTIMED_STEPS:]]
    figures = {"step_s": round(statistics.median(seconds), 3), "steps": len(seconds), **meters.gpu_memory("step")}
    return figures if options.simulate else {**figures, "first_loss": round(steps[0][1], 4)}


if __name__ == "__main__":
    job.main(measure)
