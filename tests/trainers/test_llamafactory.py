"""LLaMA-Factory's command line, unedited."""

import json
import os
import sys

import pytest

from tests.support import jobs, memory
from tests.support.commands import QUANTSHARD, environment

pytest.importorskip("llamafactory")
pytestmark = pytest.mark.trainer

CONFIG = """
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 1
lora_target: q_proj,v_proj
deepspeed: zero3.json
dataset: turns
dataset_dir: data
template: default
output_dir: out
per_device_train_batch_size: 1
learning_rate: 0.01
max_steps: 2
bf16: true
optim: adamw_torch
report_to: none
"""


@pytest.mark.parametrize(
    ("name", "kind"), [(4, None), (8, None), ("awq", "deeper"), ("fp8-128", "qwen3_moe"), ("gptq", "deeper")]
)
def test_sft_under_zero3(job, name, kind):
    if kind:
        model, size = f"model_name_or_path: {name}", job.published(name, kind)
    else:
        model = f"model_name_or_path: model\nquantization_bit: {name}"
        size = memory.model_bytes(jobs.load(job.folder / "model", bits=name, device_map={"": jobs.DEVICE}))
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    data = {"file_name": "train.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    (job.folder / "data/dataset_info.json").write_text(json.dumps({"turns": data}))
    (job.folder / "sft.yaml").write_text(f"{CONFIG}{model}\nuse_cpu: {job.on_cpu}\n")
    torchrun = job.folder / "torchrun"  # An environment that inherits torch does not inherit its commands.
    torchrun.write_text(f'#!/bin/sh\nexec {sys.executable} -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)
    path = f"{job.folder}{os.pathsep}{environment()['PATH']}"
    line = f"{QUANTSHARD} run --strict llamafactory-cli train sft.yaml"
    job.train(line, size=size, FORCE_TORCHRUN="1", NPROC_PER_NODE="2", PATH=path)
