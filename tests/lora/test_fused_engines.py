"""The fused LoRA layer under each engine, and beside Liger."""

import itertools

import pytest
import torch

from tests.support import engines, formats, jobs, lora_layers, steps, trainers
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import UNFUSED, ranks, require, require_engine, scratch

ENGINES = {"zero3": steps.AUTO, "fsdp1": {}, "fsdp1-orig": {"use_orig_params": True}, "fsdp2": {}}


def always_fused(model):
    quantized = [each for each in lora_layers.lora_layers(model) if type(each.base_layer) is not torch.nn.Linear]
    changes = [vars(each).get("_bypass_changes", ()) for each in quantized]
    return {tuple(answer for _, answer in each) for each in changes} == {(True,)}


def train(path, engine, checkpointing):
    """The losses of three steps, and how often the last step has dequantized each weight."""
    with engines.under(engine[:5], **ENGINES[engine]) as take:
        settings = {"lora_dropout": 0.1, "use_rslora": True}
        model, backward = take(steps.qlora(path, checkpointing, dtype="float32", **settings))
        optimizer = model if engine == "zero3" else torch.optim.SGD(jobs.trainable(model), lr=0.05)
        losses = []
        for step in range(3):
            torch.manual_seed(step)
            with lora_layers.dequantized() as layers:
                backward(loss := steps.own_loss(model))
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return losses, {layers.count(each) for each in layers}, always_fused(model)


def assert_fused_and_alike(name, engine, checkpointing):
    require_engine(engine[:5])
    path = checkpoint() if name == "nf4" else formats.published(name)
    outcomes = (ranks().run(train, path, engine, checkpointing, patches=each) for each in (None, UNFUSED))
    for (losses, decodes, fused), (expected, _, _) in zip(*outcomes, strict=True):
        assert losses == pytest.approx(expected, abs=1e-4)
        assert max(decodes) == 2  # An input without a gradient needs only one.
        assert fused


@cases(
    "name, engine, checkpointing",
    fast=[
        ("nf4", "zero3", "plain"),
        ("nf4", "fsdp1", "plain"),
        ("nf4", "fsdp2", "plain"),
        ("fp8", "fsdp1-orig", None),
    ],
    slow=[("awq", "zero3", "reentrant"), ("nf4", "fsdp1-orig", "plain"), ("gptq", "fsdp2", "reentrant")],
    among=itertools.product(["nf4", *formats.FORMATS], ENGINES, [None, "plain", "reentrant"]),
)
def test_it_trains_as_pefts_layer_does_and_dequantizes_twice_a_step(name, engine, checkpointing):
    assert_fused_and_alike(name, engine, checkpointing)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ENGINES)
def test_the_same_on_a_gpu(engine):
    assert_fused_and_alike("nf4", engine, "plain")


def a_pass_and_a_part(path):
    with engines.under("zero3") as take:
        model, backward = take(steps.qlora(path, "plain", dtype="float32"))
        loss = steps.own_loss(model)
        part = steps.layers_of(model)[1].mlp(torch.ones(1, 3, 64, device=jobs.DEVICE))
        backward(loss + part.square().mean())
        model.step()
        return steps.own_loss(model).item()


def test_a_part_that_zero3_gathers_by_module_does_not_change_how_its_layer_is_recomputed():
    require("deepspeed")
    fused, unfused = (ranks().run(a_pass_and_a_part, checkpoint(), patches=each) for each in (None, UNFUSED))
    assert fused == pytest.approx(unfused, abs=1e-4)


def train_in_trainer(path, folder, engine, liger):
    arguments = trainers.arguments(engine, folder, max_steps=3, gradient_checkpointing=True, use_liger_kernel=liger)
    model = jobs.add_lora(jobs.load(path, double=True), "float32", target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trainers.trainer(model, arguments)
    trainer.train()
    trainers.assert_engine(trainer, engine)
    assert always_fused(model)
    assert ("liger" in model.get_base_model().forward.__module__) == liger
    return trainers.losses(trainer)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_beside_ligers_kernels(engine):
    pytest.importorskip("liger_kernel")
    require("transformers>=5")
    try:
        plain, with_liger = (
            ranks().run(train_in_trainer, checkpoint(), scratch(), engine, each) for each in (False, True)
        )
    finally:
        ranks().close()  # Liger has changed transformers' modules in these processes.
    torch.testing.assert_close(with_liger, plain, atol=0.03, rtol=0)
