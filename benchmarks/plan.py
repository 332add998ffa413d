"""The peak of one of `setups` on a rank that poses as one of many, and what `quantshard plan` says of it."""

import argparse
import contextlib
import io
import json
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as tf

import quantshard
from benchmarks import job, meters, mixtures, setups, step
from quantshard import cli

_STEPS = 3


def _zero3(plan: argparse.Namespace, hidden: int) -> dict[str, Any]:
    config = {**step.auto_settings(hidden), "train_micro_batch_size_per_gpu": plan.batch_size or 1}
    if plan.deepspeed:
        config["zero_optimization"] = json.loads(Path(plan.deepspeed).read_text())["zero_optimization"]
        config["zero_force_ds_cpu_optimizer"] = False  # DeepSpeed's own needs a compiler.
    return config


def _lora(plan: argparse.Namespace) -> dict[str, Any]:
    names = plan.lora_targets or "all-linear"
    targets = step.TARGETS.get(names, {"target_modules": names.split(",")})
    return {**targets, "r": plan.lora_rank or 16, "lora_dropout": plan.lora_dropout or 0.0}


def _in_a_loop(
    options: argparse.Namespace, plan: argparse.Namespace, zero3: dict[str, Any], ids: torch.Tensor
) -> None:
    holder, model = job.configure(options, zero3), job.load(options)
    mixtures.route_evenly(model)
    model = job.add_lora(model, recompute=plan.checkpointing is not False, on_device=True, **_lora(plan))
    model, update = job.prepare(model, options.engine, holder)
    for _ in range(_STEPS):
        update(model(input_ids=ids, labels=ids, use_cache=False).loss)


def _in_trainer(
    options: argparse.Namespace, plan: argparse.Namespace, zero3: dict[str, Any], ids: torch.Tensor
) -> None:
    job.pose(options.simulate)
    fsdp = {"fsdp": True, "fsdp_config": {"version": int(options.engine[-1]), "cpu_ram_efficient_loading": True}}
    arguments = tf.TrainingArguments(
        options.reports / "trainer",
        per_device_train_batch_size=len(ids),
        max_steps=_STEPS,
        bf16=True,
        use_cpu=job.DEVICE == "cpu",
        gradient_checkpointing=plan.checkpointing is not False,
        save_strategy="no",
        **({"deepspeed": zero3} if options.engine == "zero3" else fsdp),
    )
    mixtures.route_evenly(model := job.load(options))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **_lora(plan)))
    texts = [{"input_ids": ids[0].cpu(), "labels": ids[0].cpu()}] * (_STEPS * len(ids) * options.simulate)
    tf.Trainer(model, arguments, train_dataset=texts).train()


def whole_plan(folder: Path, setup: setups.Setup, *more: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(output := io.StringIO()):
        cli.main(["plan", str(folder), *setup.arguments, *more, "--json"])
    return json.loads(output.getvalue())


def without_context(plan: dict[str, Any]) -> float:
    """A step's peak without the CUDA context, which torch's peak leaves out too."""
    return round(plan["patched"]["step_peak_gib"] - plan["step"]["parts_gib"]["cuda_context"], 2)


def planned(folder: Path, setup: setups.Setup) -> float:
    return without_context(whole_plan(folder, setup))


def measure(options: argparse.Namespace) -> dict[str, Any]:
    setup = setups.ALL[options.setup]
    plan = cli.parser().parse_args(["plan", "", *setup.arguments])
    vars(options).update({name: getattr(plan, name) for name in ("engine", "storage", "bits", "double_quant")})
    options.simulate = plan.gpus
    with quantshard.disabled():
        estimate = planned(options.checkpoint, setup)
    meters.wait_for_turn(options.reports)
    ids = torch.randint(1000, (plan.batch_size or 1, plan.seq_len if job.DEVICE == "cuda" else 16), device=job.DEVICE)
    (_in_trainer if setup.in_trainer else _in_a_loop)(
        options, plan, _zero3(plan, job.config_of(options)["hidden_size"]), ids
    )
    return {**meters.gpu_memory("step"), "planned": estimate}


if __name__ == "__main__":
    job.main(measure)
