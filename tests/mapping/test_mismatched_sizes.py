"""With `ignore_mismatched_sizes`, a sharded load makes a new head or embedding of the size that was asked for."""

import math

import torch

from tests.support import engines, jobs
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.formats import published
from tests.support.ranks import ranks, require, require_engine


def new_weight_and_loss(engine, path, key, **options):
    """The shape and digest of the parameter `key` after the load, and the loss of a step."""
    with engines.under(engine, "bfloat16") if engine == "zero3" else engines.under(engine) as wrap:
        torch.manual_seed(torch.distributed.get_rank())
        model = jobs.load(path, ignore_mismatched_sizes=True, **options)
        weight = model.get_parameter(key)
        found = tuple(weight.shape), jobs.digest(weight)
        model, backward = wrap(jobs.add_lora(model))
        backward(loss := model(jobs.batch()["input_ids"]).logits.float().square().mean())
        return *found, loss.item()


def assert_new_on_all_ranks(outcomes, shape):
    assert outcomes[0] == outcomes[1]
    assert outcomes[0][0] == shape
    assert 0 < outcomes[0][2] < math.inf


@cases("engine", fast=["zero3"], slow=["fsdp1", "fsdp2"])
def test_a_classifier_becomes_a_reward_model(engine):
    require("transformers>=5")
    require_engine(engine)
    options = {"auto": "AutoModelForSequenceClassification", "num_labels": 1}
    outcomes = ranks().run(
        new_weight_and_loss, engine, checkpoint("three_labels"), "score.weight", patches={"strict": True}, **options
    )
    assert_new_on_all_ranks(outcomes, (1, 64))


@cases("engine", fast=["fsdp2"], slow=["zero3"])
def test_a_packed_model_gets_a_larger_vocabulary(engine):
    require_engine(engine)
    key = "model.embed_tokens.weight"
    outcomes = ranks().run(
        new_weight_and_loss, engine, published("gptq"), key, patches={"strict": True}, vocab_size=120
    )
    assert_new_on_all_ranks(outcomes, (120, 64))
