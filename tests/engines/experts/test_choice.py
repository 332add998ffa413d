"""When tokens are sent and when experts are gathered, and what rank 0 says about it."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from tests.support import experts, jobs
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.dispatching import GATHERING, SENDING, Job, assert_said, choices, run
from tests.support.ranks import ranks, require, require_engine
from tests.support.traffic import Collectives

FP8, MXFP4, LISTED = ("fp8", "deepseek_v3"), ("mxfp4", "gpt_oss"), ("float8", "llama4_text", "apart")


def step_with(path, engine, lengths, said, **settings):
    """Two steps on this rank's `lengths`. Returns the bytes that each has gathered, over those of the experts."""
    from quantshard.nn import quantized_weights

    def adapted(model):
        return experts.adapted(model, target_modules=["o_proj"])

    batches, gathered = [jobs.batch(length=each) for each in lengths[dist.get_rank()]], []
    expected = adapted(experts.twin(path))(**batches[0]).loss.item()
    with contextlib.ExitStack() as stack, choices() as lines:
        job = Job(stack, engine, lambda: adapted(experts.load(path)), **settings)
        for batch in batches:
            with Collectives() as seen:
                [loss] = job.step([batch])
            assert gathered or loss == pytest.approx(expected, abs=1e-5)
            gathered.append(sum(seen.gathers))
    assert_said(lines, said)
    size = sum(each.decoder.nbytes for each in quantized_weights(job.model) if ".experts." in each.key)
    return [each / size for each in gathered]


@cases("engine", fast=["zero3"], slow=["fsdp2"])
def test_the_longest_first_batch_decides_for_all_ranks_and_for_good(engine):
    short = run(step_with, FP8, engine, [(8, 400), (4, 4)], SENDING)
    long = run(step_with, FP8, engine, [(8, 8), (400, 8)], f"{GATHERING} for each pass, because at 400 tokens")
    for sending, gathering in zip(short, long, strict=True):
        assert [more - less for more, less in zip(gathering, sending, strict=True)] == pytest.approx([2, 2], abs=0.01)


@cases(
    "case, engine, settings, reason",
    fast=[(MXFP4, "fsdp1", {}, "FSDP1"), (FP8, "zero3", {"offload_param": {"device": "cpu"}}, "offloaded")],
    slow=[
        (FP8, "fsdp2", {"reshard_after_forward": False}, "reshard_after_forward is off"),
        (FP8, "zero3", {"stage3_param_persistence_threshold": 10**6}, "persistence_threshold"),
        (FP8, "zero3", {"zero_hpz_partition_size": 2}, "hpZ"),
        (LISTED, "fsdp2", {}, "each is a module"),
    ],
)
def test_experts_are_gathered_where_that_is_the_only_way(case, engine, settings, reason):
    run(step_with, case, engine, [(8,), (4,)], reason, **settings)


@pytest.mark.slow
def test_experts_are_gathered_by_more_ranks_than_there_are_experts():
    run(step_with, ("fp8", "two_experts"), "fsdp2", [(8,)] * 3, "more ranks than experts (2)", world=3)


def step_with_image_tokens_on_rank0(path):
    def build():
        return jobs.add_lora(experts.load(path, auto="AutoModelForImageTextToText"), "float32")

    batch = jobs.batch()
    (kinds := torch.zeros_like(batch["input_ids"]))[:, :2] = dist.get_rank() == 0
    with contextlib.ExitStack() as stack, choices() as lines:
        Job(stack, "fsdp2", build).step([{**batch, "moe_mm_token_type_ids": kinds}])
    assert_said(lines, "several modules of experts")


@pytest.mark.slow
def test_experts_that_only_some_ranks_call_are_gathered():
    require("transformers>=5.23", "bitsandbytes")
    require_engine("fsdp2")
    ranks().run(step_with_image_tokens_on_rank0, checkpoint("ernie_vl"), patches=experts.OPT_IN, seconds=60)


def evaluate_on_one_replica_and_train(path, engine):
    from accelerate import ParallelismConfig

    with contextlib.ExitStack() as stack, choices() as lines:
        parallelism = ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)
        job = Job(stack, engine, lambda: experts.adapted(experts.load(path)), parallelism=parallelism)
        with torch.no_grad():
            evaluated = job.taken(**jobs.batch()).loss.item() if dist.get_rank() < 2 else None
        losses = job.step([jobs.batch()])
    assert_said(lines, SENDING)
    return evaluated, *losses


@pytest.mark.slow
def test_with_hybrid_sharding_one_replica_may_run_before_the_others():
    results = run(evaluate_on_one_replica_and_train, FP8, "fsdp2", world=4)
    assert [loss for _, loss in results] == pytest.approx([results[0][0]] * 4, abs=1e-5)


@pytest.mark.parametrize(
    ("count", "codes", "shard_bytes", "ranks", "sizes"),
    [
        (256, range(2560), 160, 16, [16] * 16),
        (256, range(7680), 320, 24, [11, 10, 11] * 8),
        (128, range(128 * 16), 16 * 17, 8, [17] * 7 + [9]),  # MXFP4: a byte of scales for 16 of codes, at the end.
        (8, range(8 * 16), 17, 8, [1] * 8),
    ],
)
def test_a_rank_runs_the_experts_that_are_mostly_in_its_shard(count, codes, shard_bytes, ranks, sizes):
    from quantshard.engines.experts.rules import owned_experts

    owned = owned_experts(count, codes, shard_bytes, ranks)
    assert [*map(len, owned)] == sizes and [expert for each in owned for expert in each] == [*range(count)]
