"""`quantshard run` before and behind each launcher, with a script that has never heard of quantshard."""

import json

import pytest
import torch

from tests.support import commands
from tests.support.checkpoints import checkpoint

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="these launchers want a GPU per rank")

# The set-up of https://github.com/huggingface/transformers/issues/30770.
YAML = """
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
num_processes: 2
deepspeed_config:
  gradient_accumulation_steps: 1
  offload_optimizer_device: none
  offload_param_device: none
  zero3_init_flag: true
  zero3_save_16bit_model: true
  zero_stage: 3
"""

SCRIPT = """
import json, os, sys
import torch
from accelerate import Accelerator
from tests.support import jobs, worker, zero3

worker.allow_cpu()
path, folder = sys.argv[-2:]

def build():
    return jobs.add_lora(jobs.load(path, storage="float16"))

reference = build()
if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
    worker.join_ranks()
    accelerator = Accelerator()
    # On the CPU accelerate counts one process, so it cannot work these out.
    accelerator.state.deepspeed_plugin.deepspeed_config.update(train_micro_batch_size_per_gpu=1, train_batch_size=2)
    model = build()
    partitioned = hasattr(model.get_input_embeddings().weight, "ds_id")
    model, _ = accelerator.prepare(model, torch.optim.AdamW(jobs.trainable(model)))
else:
    with zero3.configured() as config:
        model = build()
    partitioned = hasattr(model.get_input_embeddings().weight, "ds_id")
    model = zero3.initialize(model, config)
zero3.cast_as_configured(reference)
report = [partitioned, __name__, jobs.loss_of(model).item() == jobs.loss_of(reference).item()]
with open(f"{folder}/{os.environ['RANK']}.json", "w") as file:
    json.dump(report, file)
torch.distributed.barrier()
"""


@pytest.mark.parametrize(
    "line",
    [
        "quantshard run accelerate launch --config_file zero3.yaml --main_process_port $PORT",
        "quantshard run torchrun --nproc-per-node 2 --master-port $PORT",
        "quantshard run deepspeed --num_accelerators 2 --master_port $PORT",
        "accelerate launch --config_file zero3.yaml --main_process_port $PORT -m quantshard run",
        "torchrun --nproc-per-node 2 --master-port $PORT -m quantshard run",
        "deepspeed --num_accelerators 2 --master_port $PORT --module quantshard run",
    ],
)
@pytest.mark.slow
def test_an_unedited_script_runs_patched(line, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "zero3.yaml").write_text(YAML)
    commands.run(f"{line} train.py {checkpoint()} {tmp_path}", tmp_path)
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert reports == [[True, "__main__", True]] * 2
