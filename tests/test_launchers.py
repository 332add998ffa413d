"""`python -m quantshard run` under each launcher, with a script that has never heard of quantshard."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import checkpoint
from tests.support.ranks import ROOT, scratch
from tools import launch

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
    "launcher",
    [
        "accelerate launch --config_file {yaml} --main_process_port {port} -m quantshard",
        "torchrun --nproc-per-node 2 --master-port {port} -m quantshard",
        "deepspeed --num_accelerators 2 --master_port {port} --module quantshard",
    ],
)
@pytest.mark.slow
def test_an_unedited_script_runs_patched(launcher):
    folder = Path(scratch())
    (folder / "train.py").write_text(SCRIPT)
    (folder / "zero3.yaml").write_text(YAML)
    own = launch.rank_environments(2)[0]
    command = launcher.format(yaml=folder / "zero3.yaml", port=own["MASTER_PORT"]).split()
    env = {key: own[key] for key in ("DS_ACCELERATOR", "GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS") if key in own}
    env |= {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command += ["run", str(folder / "train.py"), checkpoint(), str(folder)]
    result = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
    assert [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)] == [[True, "__main__", True]] * 2
