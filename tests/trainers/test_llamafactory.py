"""LLaMA-Factory's command line, unedited."""

import json

import pytest

from tests.support.commands import QUANTSHARD

pytest.importorskip("llamafactory")
pytestmark = pytest.mark.trainer

CONFIG = """
model_name_or_path: model
quantization_bit: 4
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


def test_sft_under_zero3(job):
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    data = {"file_name": "train.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    (job.folder / "data/dataset_info.json").write_text(json.dumps({"turns": data}))
    (job.folder / "sft.yaml").write_text(f"{CONFIG}use_cpu: {job.on_cpu}\n")
    job.train(f"{QUANTSHARD} run --strict llamafactory-cli train sft.yaml", FORCE_TORCHRUN="1", NPROC_PER_NODE="2")
