"""bitsandbytes' layers keep gathered weights alive, or lose their ZeRO-3 identity. No public report."""

import itertools

import pytest
from parameterized import parameterized

from tests.support import jobs, memory, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import each_way, ranks, shows_fault

deepspeed = pytest.importorskip("deepspeed")


def step_and_measure(path, bits, recompute):
    def build():
        model = jobs.load(path, bits=bits)
        jobs.enable_checkpointing(model, recompute)
        return jobs.add_lora(model, r=1)

    size = memory.model_bytes(build())
    before = memory.live_bytes()
    with zero3.configured() as config:
        model = build()
        engine = zero3.initialize(model, config)
        loss = engine(**jobs.batch(length=2), use_cache=False).loss
        after_forward = (memory.live_bytes() - before) / size
        engine.backward(loss)
        gradients = [deepspeed.utils.safe_get_full_grad(parameter) for parameter in jobs.trainable(model)]
        engine.step()
        del loss
        after_step = (memory.live_bytes() - before) / size
    reference = zero3.like_engine(build(), model)
    reference(**jobs.batch(length=2), use_cache=False).loss.backward()
    pairs = zip(gradients, jobs.trainable(reference), strict=True)
    assert all(ours.equal(theirs.grad.float()) for ours, theirs in pairs)
    assert any(gradient.any() for gradient in gradients)
    return after_forward, after_step


@parameterized.expand(each_way(*itertools.product([4, 8], [None, "reentrant", "nonreentrant"])))
def test_gathered_weights_are_released(way, bits, recompute):
    fault = shows_fault(way, "release_4bit_weights") if bits == 4 else shows_fault(way, "release_8bit_weights")
    if fault and recompute:
        pytest.skip("one case shows the symptom")
    for after_forward, after_step in ranks(way).run(step_and_measure, checkpoint("deep"), bits, recompute):
        if fault:
            assert (after_forward if bits == 4 else after_step) > 1.3
        else:
            assert after_forward < 0.65
            assert after_step < 0.6


def move_in_place(path, bits):
    model = jobs.add_lora(jobs.load(path, bits=bits))
    zero3.initialize(model, zero3.config())
    weight = model.base_model.model.model.layers[0].mlp.up_proj.weight
    with jobs.gathered([weight]):
        return hasattr(weight.to(weight.device), "ds_status")


@parameterized.expand(each_way(4, 8))
def test_a_move_that_changes_nothing_keeps_the_parameter(way, bits):
    kept = ranks(way).run(move_in_place, checkpoint(), bits)
    assert kept == [not shows_fault(way, "keep_partitioned_parameter")] * 2


def train_dora(path):
    return zero3.train_both(lambda: jobs.add_lora(jobs.load(path), use_dora=True))


@parameterized.expand(each_way())
def test_dora(way):
    if way == "stock":
        pytest.skip("the test above shows the symptom, which DoRA meets only on the CPU")
    assert_trains_alike(ranks(way).run(train_dora, checkpoint()))
