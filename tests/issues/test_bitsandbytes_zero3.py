"""bitsandbytes' layers keep gathered weights alive, or lose their ZeRO-3 identity. No public report."""

import contextlib
import functools
import itertools

import pytest
import torch
from parameterized import parameterized

from tests.support import jobs, memory, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import (
    UNFUSED,
    each_way,
    have,
    ranks,
    require,
    require_peft_to_dequantize,
    shows_fault,
)

deepspeed = pytest.importorskip("deepspeed")


def load_to_train(path, bits, with_lora, sharded=False):
    """Older sets can neither load 8-bit weights under ZeRO-3 nor adapt them, so there the norms are trained."""
    with zero3.configured() if with_lora and sharded else contextlib.nullcontext():
        model = jobs.load(path, bits=bits)
        if with_lora:
            return jobs.add_lora(model, r=1)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" in name)
    if sharded:  # Or the engine would call `to`, which they refuse.
        deepspeed.zero.Init(module=model, config_dict_or_path=zero3.config())
    return model.train()


def step_and_measure(path, bits, recompute, with_lora):
    def build(sharded=False):
        model = load_to_train(path, bits, with_lora, sharded)
        jobs.enable_checkpointing(model, recompute)
        return model

    size = memory.model_bytes(build())
    before = memory.live_bytes()
    model = build(sharded=True)
    with zero3.configured() as config:
        engine = zero3.initialize(model, config)
        loss = engine(**jobs.batch(length=2), use_cache=False).loss
        after_forward = (memory.live_bytes() - before) / size
        engine.backward(loss)
        gradients = [deepspeed.utils.safe_get_full_grad(parameter) for parameter in jobs.trainable(model)]
        engine.step()
        del loss
        after_step = (memory.live_bytes() - before) / size
    reference = zero3.cast_as_configured(build())
    reference(**jobs.batch(length=2), use_cache=False).loss.backward()
    pairs = zip(gradients, (parameter.grad.float() for parameter in jobs.trainable(reference)), strict=True)
    ours, theirs = (torch.cat([each.flatten() for each in side]) for side in zip(*pairs, strict=True))
    # On older torch, ZeRO-3's bf16 gradients are rounded differently, unpatched and unquantized too.
    assert ours.equal(theirs) if torch.__version__ >= "2.8" else (ours - theirs).norm() < 0.05 * theirs.norm()
    assert any(gradient.any() for gradient in gradients)
    return after_forward, after_step


@parameterized.expand(each_way())
def test_8bit_weights_are_released_without_help_from_the_engines_patches(way):
    fault, alone = shows_fault(way, "release_8bit_weights"), {"only": ["release_8bit_weights"]}
    if way in ("diff", "both"):
        pytest.skip("selects runtime patches")
    if not torch.cuda.is_available():
        require("bitsandbytes>=0.47")  # Older ones need `quantize_8bit_once`, which is off here.
    for _, held in ranks(way).run(step_and_measure, checkpoint("deep"), 8, None, have("peft>=0.18"), patches=alone):
        assert held > 1.3 if fault else held < 0.6


@cases(
    "way, bits, recompute",
    fast=each_way((4, None)),
    among=each_way(*itertools.product([4, 8], [None, "reentrant", "nonreentrant"])),
)
def test_gathered_weights_are_released(way, bits, recompute):
    fault = shows_fault(way, "release_4bit_weights") if bits == 4 else shows_fault(way, "release_8bit_weights")
    if fault and recompute:
        pytest.skip("one case shows the symptom")
    if recompute == "nonreentrant":
        require("deepspeed>=0.20")  # On the older sets it fails unpatched too.
    with_lora = bits == 4 or have("peft>=0.18")
    run = functools.partial(ranks(way).run, step_and_measure, checkpoint("deep"), bits, recompute, with_lora)
    for after_forward, after_step in run(patches=UNFUSED) + ([] if fault else run()):  # A fused layer hides the fault.
        if fault:
            assert (after_forward if bits == 4 else after_step) > 1.3
        else:
            assert after_forward < 0.65
            assert after_step < 0.6


def move_in_place(path, bits):
    model = load_to_train(path, bits, with_lora=False, sharded=True)
    zero3.initialize(model, zero3.config())
    weight = model.model.layers[0].mlp.up_proj.weight
    with jobs.gathered([weight]):
        return hasattr(weight.to(weight.device), "ds_status")


@parameterized.expand(each_way(4, 8))
def test_a_move_that_changes_nothing_keeps_the_parameter(way, bits):
    kept = ranks(way).run(move_in_place, checkpoint(), bits)
    assert kept == [not shows_fault(way, "keep_partitioned_parameter")] * 2


def rebuild(path, bits):
    """Rebuilds a gathered weight from its attributes, as peft does when it merges."""
    model = load_to_train(path, bits, with_lora=False, sharded=True)
    weight = model.model.layers[0].mlp.up_proj.weight
    with jobs.gathered([weight]):
        try:
            return jobs.digest(type(weight)(weight.data, requires_grad=False, **vars(weight))) == jobs.digest(weight)
        except TypeError as error:
            return str(error)


@parameterized.expand(each_way(4, 8))
def test_a_partitioned_weight_can_be_rebuilt_from_its_attributes(way, bits):
    if bits == 4 and have("bitsandbytes>=0.49"):
        pytest.skip("Params4bit was fixed before Int8Params")
    for outcome in ranks(way).run(rebuild, checkpoint(), bits):
        assert "unexpected keyword" in outcome if shows_fault(way, "accept_extra_attributes") else outcome is True


def train_dora(path):
    return zero3.train_both(lambda: jobs.add_lora(jobs.load(path), use_dora=True))


@parameterized.expand(each_way())
def test_dora(way):
    if way == "stock":
        pytest.skip("the test above shows the symptom, which DoRA meets only on the CPU")
    require_peft_to_dequantize()
    assert_trains_alike(ranks(way).run(train_dora, checkpoint()))
