"""One rank's cost of a realistic QLoRA step. It takes the options of `benchmarks.job`."""

import argparse
import statistics
from typing import Any

from benchmarks import job, meters, mixtures
from quantshard.cli.plan import engine_config
from quantshard.cli.plan.setup import Zero3Config

TOKENS = 2048 if job.DEVICE == "cuda" else 16
UNTIMED_STEPS = 2
"""ZeRO-3 learns its prefetch order in these."""
TARGETS: dict[str, dict[str, Any]] = {
    "all-linear": {"target_modules": "all-linear"},
    "attention": {"target_modules": r".*self_attn\.(?!o_a_)\w*proj\w*"},  # peft cannot adapt DeepSeek-V4's o_a.
    "stacks": {"target_modules": "all-linear", "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


def adapted(model: Any, targets: str) -> Any:
    has_experts = any(type(module).__name__.endswith("Experts") for module in model.modules())
    return job.add_lora(model, recompute=True, on_device=has_experts, r=16, **TARGETS[targets])


def auto_settings(hidden: int) -> dict[str, Any]:
    """The config that `quantshard plan` writes, with what Trainer makes of "auto"."""
    sizes, written = Zero3Config().without_auto(hidden), engine_config.settings("zero3")["zero_optimization"]
    zero = {name: getattr(sizes, name) if value == "auto" else value for name, value in written.items()}
    return {**job.ZERO3, "zero_optimization": zero}


def measure(options: argparse.Namespace) -> dict[str, Any]:
    times_set_up = options.engine != "none" and (options.cap or not options.simulate)
    if times_set_up:
        meters.wait_for_turn(options.reports)
    holder = job.configure(options, auto_settings(job.config_of(options)["hidden_size"]))
    start, model, loaded = meters.now(), job.load(options), meters.now()
    mixtures.route_evenly(model)
    at_load, model = meters.gpu_memory("load"), adapted(model, options.targets)
    with_adapter, (model, update), ready = meters.now(), job.prepare(model, options.engine, holder), meters.now()
    at_start, steps = meters.gpu_memory("engine"), []
    for step in range(UNTIMED_STEPS + options.steps):
        # A host's speed drifts by tens of percent within a minute, so runs that fit the GPU together alternate.
        if options.alternate or not (step or times_set_up):
            meters.wait_for_turn(options.reports)
        steps.append(job.take_step(model, update, TOKENS))
    seconds = [taken for taken, _ in steps[UNTIMED_STEPS:]]
    figures = {"step_s": round(statistics.median(seconds), 3), "steps": len(seconds), **meters.gpu_memory("step")}
    if options.cap:
        figures |= at_load | at_start
    if times_set_up:
        figures |= {"load_s": round(loaded - start, 2), "prepare_s": round(ready - with_adapter, 2)}
    return figures if options.simulate else {**figures, "first_loss": round(steps[0][1], 4)}


if __name__ == "__main__":
    job.main(measure)
