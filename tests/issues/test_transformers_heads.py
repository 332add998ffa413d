"""No report is known: a quantized classifier's head is quantized too, or has the wrong number of outputs."""

import re

import pytest
import torch
from parameterized import parameterized

from tests.support import jobs
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, ranks, require, shows_fault

pytest.importorskip("bitsandbytes")


def layers_of_a_classifier(path):
    model = jobs.load(path, auto="AutoModelForSequenceClassification")
    layers = model.classifier, model.bert.pooler.dense, model.bert.encoder.layer[0].output.dense
    return [type(layer).__name__ for layer in layers], model.classifier.weight.dtype


@parameterized.expand(each_way())
def test_a_head_with_a_bias_and_a_new_pooler_stay_in_16_bits(way):
    require("transformers>=5")  # Before, a missing layer fails to load.
    is_quantized = shows_fault(way, "keep_heads_unquantized")
    for layers, dtype in ranks(way).run(layers_of_a_classifier, checkpoint("bert")):
        assert (layers, dtype) == ([*["Linear4bit" if is_quantized else "Linear"] * 2, "Linear4bit"], torch.bfloat16)


def outputs_of_a_reward_model(path, **options):
    model = jobs.load(path, auto="AutoModelForSequenceClassification", num_labels=1, **options)
    return len(model.score.weight)


@parameterized.expand(each_way())
def test_a_head_of_another_size_is_replaced_or_refused(way):
    require("transformers>=4.57")  # 4.41 fails on the new head, which it leaves on the meta device.
    path = checkpoint("three_labels")
    replaced = ranks(way).run(outputs_of_a_reward_model, path, ignore_mismatched_sizes=True)
    refused = ranks(way).attempt(outputs_of_a_reward_model, path)
    if shows_fault(way, "check_unquantized_shapes"):
        assert replaced == refused == [3, 3]
    else:
        assert replaced == [1, 1]
        assert all(re.search("mismatch|shape", str(error)) for error in refused)
