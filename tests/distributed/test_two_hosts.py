"""A job on two hosts, each a network namespace with its own torchrun agent and its own copy of the checkpoint."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.saving.test_saving import ADAPTER, train_and_save
from tests.support import worker
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ROOT, fresh_cpu_ranks, require, scratch

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, shutil, signal, sys
from pathlib import Path
import torch
import transformers as tf
from tests.support import adapters, trainers, worker

worker.allow_cpu()
worker.join_ranks()
engine, output = sys.argv[1:]
resume = Path(output, "checkpoint-2").exists()

class Dies(tf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 3 and not resume and Path("faulty").exists():
            # The agent's store outlives the workers, and gloo might dial their old addresses. Our own keys stay.
            store = torch.distributed.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            addresses = [key for key in store.list_keys() if "default_pg" in key and "quantshard" not in key]
            Path("forgotten").write_text(str(sum(map(store.delete_key, addresses))))
            os.kill(os.getpid(), signal.SIGKILL)

options = {"learning_rate": 0.01, "max_grad_norm": 0, "bf16": False, "max_steps": 5}
args = trainers.arguments(engine, output, save_strategy="steps", save_steps=2, save_on_each_node=True, **options)
if engine == "zero3" and resume:  # DeepSpeed wants to see the files that the other host wrote.
    for file in Path("..").glob("*/output/checkpoint-2/**/*"):
        if not (own := Path(*file.parts[2:])).exists():
            shutil.copy(file, own)
model = adapters.build("model", "added_tokens")
weight = model.base_model.model.model.norm.weight
report = {"sharded": hasattr(weight, "ds_id") or "<share" in repr(weight), "resumed": resume}
trainer = trainers.trainer(model, args)
trainer.add_callback(Dies)
trainer.train(resume_from_checkpoint=resume or None)
trainers.assert_engine(trainer, engine)
trainer.save_model("final")
Path("report.json").write_text(json.dumps({**report, "steps": trainer.state.global_step}))
"""


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture
def hosts():
    names = [f"quantshard-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                ip(f"netns add {name}")
            except (FileNotFoundError, subprocess.CalledProcessError):
                pytest.skip("needs iproute2, and the right to make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names, 1):
            for command in (f"addr add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names


def start_agent(host, number, folder, engine, output):
    shutil.copytree(checkpoint("whole_blocks", layout="sharded"), folder / "model")
    (folder / "train.py").write_text(SCRIPT)
    before, behind = (f"{sys.executable} -m quantshard run", "") if engine == "zero3" else ("", "-m quantshard run")
    command = (
        f"ip netns exec {host} {before} {sys.executable} -m torch.distributed.run --nnodes 2 --nproc-per-node 1 "
        f"--max-restarts 2 --rdzv-backend c10d --rdzv-endpoint 10.77.0.1:29400 --rdzv-conf is_host={number == 1} "
        f"--local-addr 10.77.0.{number} {behind} train.py {engine} {output}"
    )
    env = {**os.environ, **worker.ENVIRONMENT, "GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "PYTHONPATH": str(ROOT)}
    with (folder / "log").open("wb") as log:
        return subprocess.Popen(command.split(), cwd=folder, env=env, stdout=log, stderr=log)


@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_a_job_outlives_a_killed_worker(hosts, engine):
    require("deepspeed", "transformers>=5")
    root = Path(scratch())
    folders = [root / host for host in hosts]
    folders[1].mkdir()
    (folders[1] / "faulty").touch()
    output = "output" if engine == "zero3" else scratch()  # accelerate's FSDP checkpoints need a shared folder.
    agents = [start_agent(hosts[index], index + 1, folders[index], engine, output) for index in range(2)]
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            for agent in agents:
                agent.wait(240)
        assert [agent.poll() for agent in agents] == [0, 0], "\n".join(
            (f / "log").read_text()[-5000:] for f in folders
        )
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()

    assert int((folders[1] / "forgotten").read_text()) >= 2
    reference = scratch()
    options = {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 5}
    with fresh_cpu_ranks("stock", 1) as alone:
        alone.run(
            train_and_save, checkpoint("whole_blocks"), reference, None, "added_tokens", None, ["trainer"], **options
        )
    for folder in folders:
        assert json.loads((folder / "report.json").read_text()) == {"sharded": True, "resumed": True, "steps": 5}
        assert (folder / output / "checkpoint-4" / ADAPTER).exists()
        expected = load_file(f"{reference}/trainer/{ADAPTER}")
        torch.testing.assert_close(load_file(folder / "final" / ADAPTER), expected, atol=1e-4, rtol=0)
