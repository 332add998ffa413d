"""No report is known: a classifier's head is quantized, because the model's last parameter is its bias."""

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
