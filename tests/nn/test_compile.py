"""A compiled model has the losses of an eager one."""

import os

import peft
import pytest
import torch

from tests.support import formats, fsdp, jobs, zero3
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import UNFUSED, ranks, require


def train(path, way, **lora):
    def build():
        return jobs.add_lora(jobs.load(path, dtype="float32"), "float32", **lora)

    expected = jobs.train_plainly(build())
    del os.environ["TORCHDYNAMO_DISABLE"]
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    if way == "plugin":
        os.environ["ACCELERATE_DYNAMO_BACKEND"] = "eager"
    accelerator = fsdp.accelerator(2)
    torch.backends.cuda.matmul.allow_tf32 = False  # The plugin turns it on.
    model, optimizer = (build(), None) if way == "without_engine" else fsdp.prepare(accelerator, build())
    if way != "plugin":
        model.compile(backend="eager")
    losses = jobs.train_plainly(model, 2, optimizer)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return losses, expected


@pytest.mark.parametrize("way", ["method", "plugin", "without_engine"])
@pytest.mark.rest
def test_fsdp2_with_dynamo(way):
    require("transformers>=5")
    assert_trains_alike(ranks().run(train, checkpoint(), way, patches=UNFUSED))
    assert_trains_alike(ranks().run(train, checkpoint(), way), exact=False)  # The reference is fused.


@pytest.mark.slow
def test_packed_layers_with_dynamo():
    assert_trains_alike(ranks().run(train, formats.published("fp8"), "method"), exact=False)


@pytest.mark.slow
def test_code_that_reads_a_packed_weight_with_dynamo():
    assert_trains_alike(ranks().run(train, formats.published("fp8"), "method", use_dora=True), exact=False)


def train_under_zero3(path, when):
    del os.environ["TORCHDYNAMO_DISABLE"]
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with zero3.configured() as config:
        model = jobs.add_lora(jobs.load(path))
        if when == "before":
            model.compile(backend="eager")
        engine = zero3.initialize(model, config)
        if when == "after":
            model.compile(backend="eager")
        losses = zero3.train(engine)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return losses, jobs.train_plainly(zero3.cast_as_configured(jobs.add_lora(jobs.load(path))))


@pytest.mark.parametrize("when", ["before", pytest.param("after", marks=pytest.mark.rest)])
@pytest.mark.slow
def test_zero3_with_dynamo(when):
    require("transformers>=5", "deepspeed")
    assert_trains_alike(ranks().run(train_under_zero3, checkpoint(), when, patches=UNFUSED))
    assert_trains_alike(ranks().run(train_under_zero3, checkpoint(), when), exact=False)  # The reference is fused.


def compile_trainable_tokens():
    del os.environ["TORCHDYNAMO_DISABLE"]
    config = peft.TrainableTokensConfig(target_modules=["0"], token_indices=[1])
    model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Embedding(9, 4)), config)
    ids = torch.tensor([1, 2])
    return torch.compile(model, backend="eager", fullgraph=True)(ids).equal(model(ids))


def test_trainable_tokens_still_compile_to_one_graph():
    require("transformers>=5")
    assert ranks().run(compile_trainable_tokens) == [True, True]
