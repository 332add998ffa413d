"""Late ranks, lost ranks, restarts and large worlds."""

import datetime
import os
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from benchmarks import store
from tests.support import fsdp, jobs, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint, prequantized
from tests.support.ranks import fresh_cpu_ranks, require, scratch


@pytest.fixture(autouse=True)
def needs_deepspeed():
    require("deepspeed")


def save_late(path, folder, late, timeout=None, variable=None):
    with zero3.configured():
        model = jobs.load(path)
    if timeout:
        dist.distributed_c10d._get_default_store().set_timeout(datetime.timedelta(seconds=timeout))
    if variable:
        os.environ["QUANTSHARD_WAIT_SECONDS"] = variable
    if dist.get_rank() == 0:
        if late is None:
            return
        time.sleep(late)
    model.save_pretrained(folder)


@pytest.mark.slow
@pytest.mark.parametrize(("late", "timeout"), [(4, 6), (50, None)])
def test_a_late_rank_gets_a_reminder_and_the_save_goes_ahead(late, timeout):
    folder = scratch()
    with fresh_cpu_ranks() as group:
        group.run(save_late, checkpoint(), folder, late, timeout)
    assert "ranks [0] did not come" in group.output and "`if rank == 0:`" in group.output
    assert Path(folder, "model.safetensors").exists()


@cases("timeout, variable", fast=[(2, None)], slow=[(600, "2")])
def test_the_wait_ends_with_the_process_groups_timeout_or_the_variable(timeout, variable):
    folder = scratch()
    with fresh_cpu_ranks() as group:
        _, waiting = group.attempt(save_late, checkpoint(), folder, None, timeout, variable, seconds=60)
    assert waiting.error.startswith("RankError") and "ranks [0] did not come within 2 s" in waiting.error
    assert not os.listdir(folder)


def load_with_one_rank_failing_and_one_absent(path):
    fsdp.configure(2)
    if dist.get_rank() < 2:
        jobs.load(scratch() if dist.get_rank() else path, bits=None)


@pytest.mark.slow
def test_a_failure_is_named_though_a_third_rank_is_absent():
    require("transformers>=5")
    with fresh_cpu_ranks(world=3) as group:
        waiting, _, _ = group.attempt(load_with_one_rank_failing_and_one_absent, prequantized())
    assert waiting.error.startswith("RankError: rank 1 failed to load"), waiting.error


class Killed(torch.overrides.TorchFunctionMode):
    """Ends the process when it has allocated some of its shards."""

    countdown = 10

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.empty and str((kwargs or {}).get("device")) == "cpu":
            self.countdown -= 1
            if self.countdown == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        return func(*args, **(kwargs or {}))


def load_and_lose_rank0(path):
    with zero3.configured(), Killed() if dist.get_rank() == 0 else torch.enable_grad():
        jobs.load(path)


def test_survivors_say_that_a_peer_was_lost():
    with fresh_cpu_ranks(world=3) as group:
        for pipe in group.pipes:
            pipe.send((__name__, load_and_lose_rank0.__name__, [checkpoint("deep")], {}, {}))
        for pipe in group.pipes[1:]:
            assert pipe.poll(90)
            _, (error, _) = pipe.recv()
            assert error.startswith("RankError: a peer was lost"), error


def join_store(port):
    """As under torchrun, where the agent's store outlives the workers."""
    rank = dist.get_rank()
    dist.destroy_process_group()
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)  # It counts per node.
    dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=2)


def load_with_store(port, paths, late):
    join_store(port)
    expected = jobs.bits_of(jobs.load(paths[0]))
    fsdp.configure(2)
    time.sleep(dist.get_rank() == late)
    model = jobs.load(paths[dist.get_rank()])
    return "<share" in repr(model.lm_head.weight) and jobs.bits_of(model) == expected


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.rest
def test_a_restarted_job_reads_no_stale_key(late):
    require("transformers>=5")
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def attempt(*paths):
        for key in server.list_keys():
            if "quantshard" not in key:
                server.delete_key(key)  # gloo would dial the ranks that are gone.
        with fresh_cpu_ranks() as group:
            return group.attempt(load_with_store, server.port, paths, late, seconds=60)

    assert all("RankError" in failure.error for failure in attempt(checkpoint(), checkpoint("tied")))
    assert attempt(checkpoint("tied"), checkpoint("tied")) == [True] * 2
    assert attempt(checkpoint(), checkpoint()) == [True] * 2


@pytest.mark.rest
def test_the_stores_work_grows_about_linearly():
    few, many = (store.measure(world, buckets=4) for world in (32, 256))
    # Linear growth is 8 times, and quadratic 64.
    assert many["calls"] < 20 * few["calls"] and many["bytes"] < 20 * few["bytes"], (few, many)
    assert few["keys_left"] == many["keys_left"] <= 2
