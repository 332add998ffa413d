"""No report is known: a quantized classifier's head is quantized too, or a layer has the wrong size."""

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


def rows_of_a_wider_layer(path, bits, **options):
    model = jobs.load(path, bits=bits, intermediate_size=640, device_map=jobs.DEVICE, **options)
    weight = model.model.layers[0].mlp.up_proj.weight
    return getattr(weight, "quant_state", weight).shape[0]


@parameterized.expand(each_way(4, 8))
def test_a_quantized_layer_of_another_size_is_refused(way, bits):
    require("transformers>=5")
    path, group = checkpoint("llama"), ranks(way)
    for options in ({}, {"ignore_mismatched_sizes": True}):
        if shows_fault(way, "check_quantized_shapes"):
            assert 640 not in group.run(rows_of_a_wider_layer, path, bits, **options)
        else:
            errors = group.errors(rows_of_a_wider_layer, path, bits, **options)
            assert all("in the checkpoint, but the model needs (640," in error for error in errors)
    way_out = {"skip": ["gate_proj", "up_proj", "down_proj", "lm_head"], "ignore_mismatched_sizes": True}
    if not shows_fault(way, "check_unquantized_shapes"):
        assert group.run(rows_of_a_wider_layer, path, bits, **way_out) == [640, 640]
