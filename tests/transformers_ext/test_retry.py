"""After running out of memory, `auto_find_batch_size` gives the run that starts at the smaller batch, or refuses."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import transformers as tf

from tests.support import jobs, retries, trainers, worker
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ROOT, fresh_cpu_ranks, ranks, require, require_engine, scratch

SETUPS = {
    "ddp": (None, {}),
    "fsdp1": ("fsdp1", {}),
    "fsdp1_orig_params": ("fsdp1", {"fsdp_config": {"use_orig_params": True}}),
    "fsdp2": ("fsdp2", {}),
}
SETTINGS = {
    "plain": {},
    "accumulation_in_bf16": {"gradient_accumulation_steps": 2, "bf16": True},
    "checkpointing": {"gradient_checkpointing": True},
}


def assert_retries(engine, place, step, world=2, **options):
    require("transformers>=5" if engine else "transformers>=4.46")
    require_engine(engine)
    job = retries.train, checkpoint()
    expected = ranks(world=world).run(*job, scratch(), engine, **options)
    retried = ranks(world=world).run(*job, scratch(), engine, [place] * world, step, seconds=60, **options)
    assert retried == expected


@cases(
    "setup, place, step, setting",
    fast=[
        ("fsdp1", "backward", 1, "plain"),
        ("fsdp1_orig_params", "forward", 2, "accumulation_in_bf16"),
        ("fsdp2", "backward", 2, "accumulation_in_bf16"),
        ("fsdp2", "optimizer", 1, "plain"),
    ],
    among=itertools.product(SETUPS, ["forward", "backward", "optimizer"], [1, 2], SETTINGS),
)
def test_a_retry_equals_the_run_at_the_smaller_batch(setup, place, step, setting):
    engine, options = SETUPS[setup]
    assert_retries(engine, place, step, **options, **SETTINGS[setting])


def test_fsdp1_on_one_rank():
    require("torch>=2.10")  # On 2.8 the second step fails unpatched too: pytorch/pytorch#151223.
    assert_retries("fsdp1", "forward", 2, world=1, fsdp_config={"use_orig_params": True})


@cases("engine", fast=["fsdp2"], rest=[None])
def test_the_callers_optimizer_and_scheduler_start_again_too(engine):
    assert_retries(engine, "backward", 3, own_optimizer=True)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", [None, "fsdp1", "fsdp2"])
def test_the_loss_scaler_starts_again_too(engine):
    assert_retries(engine, "optimizer", 2, fp16=True)


def test_zero3_is_refused_at_the_start():
    require("deepspeed")
    for error in ranks().errors(retries.train, checkpoint(), scratch(), "zero3", ["forward"] * 2):
        assert "`auto_find_batch_size` isn't supported yet with DeepSpeed Zero-3" in error


def test_ranks_may_run_out_of_memory_at_other_places_between_two_collectives():
    require("transformers>=4.46")
    expected = ranks().run(retries.train, checkpoint(), scratch(), None)
    assert ranks().run(retries.train, checkpoint(), scratch(), None, ["forward", "backward"], seconds=60) == expected


def run_ahead_on_rank_0(path, folder):
    """Under NCCL, a rank queues collectives without waiting for the others."""

    class Ahead(tf.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            if dist.get_rank() == 0:
                dist.all_reduce(torch.zeros(1), async_op=True)
            retries.exhaust_memory()

    args = trainers.arguments(None, folder, auto_find_batch_size=True, per_device_train_batch_size=2)
    trainer = trainers.trainer(jobs.add_lora(jobs.load(path)), args)
    trainer.add_callback(Ahead)
    trainer.train()


def test_ranks_that_have_started_different_collectives_do_not_retry():
    with fresh_cpu_ranks() as group:
        for error in group.errors(run_ahead_on_rank_0, checkpoint(), scratch(), seconds=60):
            assert "other ranks did so at another point of the step" in error


ALONE = """
import sys, quantshard
from tests.support import retries, worker

worker.allow_cpu()
worker.join_ranks()
quantshard.apply_patches()
retries.train(*sys.argv[1:], places=[None, "backward"])
"""


@pytest.mark.slow
def test_a_rank_that_runs_out_of_memory_alone_ends_the_job(tmp_path):
    require("transformers>=5")
    require_engine("fsdp2")
    (tmp_path / "job.py").write_text(ALONE)
    env = {**os.environ, "PYTHONPATH": str(ROOT), "QUANTSHARD_WAIT_SECONDS": "2", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", **worker.ENVIRONMENT}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    command = [*torchrun, tmp_path / "job.py", checkpoint(), tmp_path, "fsdp2"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert result.returncode != 0
    assert "rank 1 ran out of memory, but other ranks did not within 2 s" in result.stderr
    assert "smaller per_device_train_batch_size" in result.stderr
