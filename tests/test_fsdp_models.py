"""Other architectures and adapters train under FSDP as they do unsharded."""

import itertools

import pytest
import torch

from tests.support import fsdp, jobs
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import ranks, require

SEQ2SEQ = {"auto": "AutoModelForSeq2SeqLM"}
MODELS = {
    "t5": (SEQ2SEQ, ["q", "v"]),
    "bart": (SEQ2SEQ, ["q_proj", "v_proj"]),
    "marian": (SEQ2SEQ, ["q_proj", "v_proj"]),
    "bert": ({"auto": "AutoModelForMaskedLM"}, ["query", "value"]),
    "roberta": (
        {"auto": "AutoModelForTokenClassification", "num_labels": 101, "skip": ["classifier"]},
        ["query", "value"],
    ),
    "vit": ({"auto": "AutoModelForImageClassification"}, "all-linear"),
    "gpt2": ({}, ["c_attn"]),
    "remote": ({"trust_remote_code": True}, ["q_proj"]),
    "llava": ({"auto": "LlavaForConditionalGeneration"}, r".*language_model.*(q|v)_proj"),
    "mixtral": ({}, ["q_proj", "v_proj"]),
}


def train(path, version, settings, targets, bits=4, **lora):
    def build():
        torch.manual_seed(0)
        model = jobs.load(path, dtype="float32", storage="uint8", bits=bits, **settings)
        return jobs.add_lora(model, "float32", target_modules=targets, **lora).eval()  # No dropout.

    return fsdp.train_both(build, version)


@pytest.mark.parametrize(("version", "kind"), itertools.product([1, 2], MODELS))
def test_architectures(version, kind):
    require("transformers>=5")
    if version == 1 and kind in ("marian", "llava"):
        pytest.skip("accelerate and peft fail to wrap these, unpatched too")
    assert_trains_alike(ranks().run(train, checkpoint(kind), version, *MODELS[kind], seconds=60))


def test_trainable_tokens_of_a_tied_model():
    require("transformers>=5")
    tokens = jobs.batch()["input_ids"][0, :3].tolist()
    assert_trains_alike(ranks().run(train, checkpoint("tied"), 2, {}, ["q_proj"], trainable_token_indices=tokens))
