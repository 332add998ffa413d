"""FSDP2 reduces only the gradients that a rank has (pytorch/pytorch#158719). Without a public report: FSDP1 gathers
each adapter matrix once more than it needs to, and under FSDP2 Adam goes through DTensor for each.
"""

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized

from tests.support import fsdp, jobs, steps, traffic
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, shows_fault


def gathers_per_adapter(path):
    accelerator = fsdp.accelerator(1, efficient=False)
    model = steps.qlora(path, "plain", "bfloat16", r=2)
    adapters = len(jobs.trainable(model))
    model, optimizer = fsdp.prepare(accelerator, model)
    jobs.train_plainly(model, 1, optimizer)
    with traffic.Collectives() as seen:
        jobs.train_plainly(model, 1, optimizer)
    return len(seen.gathers) // adapters


@parameterized.expand(each_way())
def test_fsdp1_gathers_an_adapter_once_for_each_pass(way):
    require("transformers>=4.57")  # Older ones checkpoint outside the layer's unit.
    assert (
        ranks(way).run(gathers_per_adapter, checkpoint()) == [3 if shows_fault(way, "fsdp1_adapter_units") else 2] * 2
    )


def train_with_adam(path, options):
    def adam(parameters, lr):
        return torch.optim.AdamW(parameters, lr=0.01, **options)

    def build():
        return steps.qlora(path, storage="float32", dtype="float32", r=3)

    reference = build()
    expected = jobs.train_plainly(reference, 3, adam(jobs.trainable(reference), None))
    model, optimizer = fsdp.prepare(fsdp.accelerator(2, efficient=False), build(), adam)
    losses = jobs.train_plainly(model, 3, optimizer)
    jobs.loss_of(model).backward()
    with traffic.Operators() as seen:
        optimizer.step()
    assert all(hasattr(state["exp_avg"], "placements") for state in optimizer.state.values())
    return losses, expected, seen.calls["DTensor"]


@parameterized.expand(each_way({"foreach": True, "amsgrad": True}, {"fused": True}))
def test_fsdp2_adam_runs_on_the_shards(way, options):
    require("accelerate>=1.12")
    if way == "stock" and torch.cuda.is_available():
        pytest.skip("stock FSDP2 trains on corrupted weights here")
    for losses, expected, dispatched in ranks(way).run(train_with_adam, checkpoint(), options):
        assert losses == pytest.approx(expected, abs=1e-4)
        assert bool(dispatched) == shows_fault(way, "fsdp2_update_on_shards")


def build_experts(path):
    return steps.qlora(path, storage="float32", dtype="float32", target_modules=["q_proj", "v_proj"])


def train_experts(path):
    reference = steps.routed_reference(build_experts(path), 3)
    model, optimizer = fsdp.prepare(fsdp.accelerator(2, efficient=False), build_experts(path))
    losses = []
    for step in range(3):
        loss = steps.routed_loss(model, step, dist.get_rank())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, reference


@parameterized.expand(each_way())
def test_fsdp2_ranks_may_take_different_experts(way):
    require("accelerate>=1.12")
    if way == "diff":
        require("torch>=2.13")  # The diff turns on an option of that release.
    if way == "stock" and torch.cuda.is_available():
        pytest.skip("stock FSDP2 trains on corrupted weights here")
    for losses, reference in ranks(way).run(train_experts, checkpoint("remote_experts")):
        assert losses[0] == reference[0]
        assert (losses == pytest.approx(reference, abs=1e-4)) != shows_fault(way, "fsdp2_reach_all_experts")
