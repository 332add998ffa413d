"""Runs the `trl sft` command that `quantshard plan` prints for one of `setups`, posing as one rank of many."""

import argparse
import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers import Tokenizer, models

import quantshard
from benchmarks import job, meters, plan, setups


class _StepsDoneError(Exception):
    """Ends the job before it saves."""


def _write_inputs(checkpoint: Path, data: Path, rows: int, length: int) -> None:
    """A tokenizer, which TRL insists on, and texts that are already tokens."""
    words = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    tf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(checkpoint)
    data.mkdir()
    row = json.dumps({"input_ids": torch.randint(1, 1000, (length,)).tolist()})
    (data / "train.jsonl").write_text(f"{row}\n" * rows)


def _resident() -> int:
    """This process's bytes in RAM. Pinned memory is not among the anonymous ones."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(options: argparse.Namespace) -> dict[str, Any]:
    from trl.scripts import sft

    setup, folder = setups.ALL[options.setup], options.reports / "job"
    folder.mkdir()
    with quantshard.disabled():
        more = "--write-config", str(folder / "config.json"), "--dataset", str(folder / "data")
        planned = plan.whole_plan(options.checkpoint, setup, *more)
    step, launch, gpus = planned["step"], planned["launch"], planned["gpus"]
    script = sft.make_parser()
    meters.wait_for_turn(options.reports)
    _write_inputs(options.checkpoint, folder / "data", (setup.steps + 1) * gpus * step["batch_size"], step["seq_len"])
    os.environ.update(launch["environment"])
    job.pose(gpus)
    words = launch["arguments"][launch["arguments"].index("sft") + 1 :]
    words += ["--output_dir", str(folder / "out"), "--use_cpu", str(job.DEVICE == "cpu"), "--report_to", "none"]
    starts, resident = list[float](), list[int]()

    def before_a_step(module: torch.nn.Module, args: object) -> None:
        if isinstance(module, torch.nn.Embedding):
            starts.append(meters.now())
            resident.append(_resident())
            if len(starts) > setup.steps:
                raise _StepsDoneError

    begun = time.perf_counter()
    with torch.nn.modules.module.register_module_forward_pre_hook(before_a_step), contextlib.suppress(_StepsDoneError):
        *arguments, _launcher = script.parse_args_and_config(words, return_remaining_strings=True)
        sft.main(*arguments)
    figures = {"start_s": round(starts[0] - begun, 1), "step_s": round(starts[-1] - starts[-2], 2)}
    figures |= {"planned": plan.without_context(planned), **meters.gpu_memory("step")}
    figures["planned_host"] = round(planned["patched"]["host_per_node_gib"] / min(gpus, planned["gpus_per_node"]), 2)
    if job.DEVICE == "cuda":
        figures["pinned"] = round(torch.cuda.host_memory_stats()["allocated_bytes.peak"] / meters.GIB, 2)
    return figures | {"resident": round(max(resident) / meters.GIB, 2)}


if __name__ == "__main__":
    job.main(measure)
