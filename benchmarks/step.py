"""One rank's cost of a realistic QLoRA step. It takes the options of `benchmarks.job`, and gets ready before its turn."""

import argparse
from typing import Any

import torch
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
    holder = job.configure(options, auto_settings(tf.AutoConfig.from_pretrained(options.checkpoint).hidden_size))
    model = job.add_lora(job.load(options), recompute=True, r=16, target_modules="all-linear")
    model, update = job.prepare(model, options.engine, holder)
    torch.cuda.empty_cache()  # Other runs share the card until then.
    meters.gpu_memory("engine")
    meters.wait_for_turn(options.reports)
    figures = job.train(model, update, UNTIMED_STEPS + options.steps, TOKENS, UNTIMED_STEPS)
    return {key: value for key, value in figures.items() if key != "first_loss" or not options.simulate}


if __name__ == "__main__":
    job.main(measure)
