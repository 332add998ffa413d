"""`generate` on a peft model in a hand-written FSDP2 loop (huggingface/accelerate#3825)."""

import pytest
import torch
import torch.distributed as dist

from tests.support import fsdp, jobs
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require_engine, shows_fault


def generate(model):
    """Each rank has its own prompt, and finishes at its own length."""
    rank = dist.get_rank()
    length = {"max_new_tokens": 2 + 3 * rank, "min_new_tokens": 2 + 3 * rank}
    tokens = model.eval().generate(input_ids=jobs.batch(rank, 4 + rank)["input_ids"], do_sample=False, **length)
    model.train()
    return tokens.tolist()


def loop(model, optimizer):
    """Generates before the first forward pass, and at each point of a step."""
    tokens, losses = [generate(model)], []
    for step in range(3):
        loss = jobs.loss_of(model)
        tokens += [generate(model)] if step == 0 else []
        loss.backward()
        tokens += [generate(model)] if step == 1 else []
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return [*tokens, generate(model)], losses


def both_loops(path, sharding, bits, task_type):
    def build():
        base = jobs.load(path, bits=bits, storage="float32", dtype="float32").to(jobs.DEVICE)
        return jobs.add_lora(base, "float32", task_type=task_type, target_modules=["q_proj", "lm_head"])

    reference = build()
    expected = loop(reference, torch.optim.SGD(jobs.trainable(reference), lr=0.05))
    if sharding == "accelerate":
        model, optimizer = fsdp.prepare(fsdp.accelerator(2, efficient=False), build())
    else:
        model = fsdp.by_hand(build(), 2)
        optimizer = torch.optim.SGD(jobs.trainable(model), lr=0.05)
    if sharding == "registered":
        dist.fsdp.register_fsdp_forward_method(model, "generate")
        return generate(model), expected[0][0]
    result = loop(model, optimizer)
    assert all(hasattr(parameter, "placements") for parameter in model.parameters())
    return result, expected


def assert_as_unsharded(results):
    for (tokens, losses), expected in results:
        assert tokens == expected[0]
        assert losses == pytest.approx(expected[1], abs=1e-4)


@cases("way", fast=[way for (way,) in each_way()])
def test_generate_after_fully_shard(way):
    require_engine("fsdp2")
    job = both_loops, checkpoint(), "by_hand", None, "CAUSAL_LM"
    if shows_fault(way, "fsdp2_generate"):
        assert all("mixed torch.Tensor and DTensor" in error for error in ranks(way).errors(*job))
    else:
        assert_as_unsharded(ranks(way).run(*job))


@cases(
    "sharding,task_type", fast=[], slow=[("accelerate", "CAUSAL_LM"), ("by_hand", None)], rest=[("accelerate", None)]
)
def test_a_quantized_model_generates_and_trains_on(sharding, task_type):
    require_engine("fsdp2")
    assert_as_unsharded(ranks().run(both_loops, checkpoint(), sharding, 4, task_type))


@pytest.mark.slow
def test_a_script_that_registers_generate_itself():
    require_engine("fsdp2")
    for tokens, expected in ranks().run(both_loops, checkpoint(), "registered", 4, "CAUSAL_LM"):
        assert tokens == expected


@pytest.mark.gpu
def test_on_a_gpu():
    assert_as_unsharded(ranks().run(both_loops, checkpoint(), "accelerate", 4, "CAUSAL_LM"))
