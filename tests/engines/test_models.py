"""Other architectures and checkpoints train under each engine as they do unsharded."""

import itertools

import pytest
import torch

from tests.support import fsdp, jobs, zero3
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.checks import assert_trains_alike
from tests.support.ranks import ranks, require

ENGINES = ["zero3", "fsdp1", "fsdp2"]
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


def train(path, engine, settings, targets, **lora):
    def build():
        torch.manual_seed(0)
        model = jobs.load(path, dtype="float32", **{"storage": "uint8", **settings})
        return jobs.add_lora(model, "float32", target_modules=targets, **lora).eval()  # No dropout.

    return zero3.train_both(build, "float32") if engine == "zero3" else fsdp.train_both(build, int(engine[-1]))


@pytest.fixture(autouse=True)
def current_releases():
    require("deepspeed", "transformers>=5")


@cases(
    "engine, kind",
    fast=[("zero3", "t5"), ("zero3", "vit"), ("fsdp1", "gpt2"), ("fsdp2", "roberta"), ("fsdp2", "llava")],
    slow=[
        ("zero3", "bart"),
        ("zero3", "mixtral"),
        ("fsdp2", "marian"),
        ("fsdp1", "bert"),
        ("fsdp2", "t5"),
        ("fsdp2", "remote"),
    ],
    among=itertools.product(ENGINES, MODELS),
)
def test_architectures(engine, kind):
    if engine == "fsdp1" and kind in ("marian", "llava"):
        pytest.skip("accelerate and peft fail to wrap these, unpatched too")
    if kind == "llava" and engine == "fsdp2":
        require("accelerate>=1.16")
    assert_trains_alike(ranks().run(train, checkpoint(kind), engine, *MODELS[kind], seconds=60))


@cases(
    "engine, layout",
    fast=[("zero3", "sharded"), ("fsdp1", "bin")],
    among=itertools.product(ENGINES, ["sharded", "bin"]),
)
def test_file_layouts_in_fp4(engine, layout):
    settings = {"quant_type": "fp4", "storage": "float32"}
    assert_trains_alike(ranks().run(train, checkpoint(layout=layout), engine, settings, ["q_proj"]))


def test_trainable_tokens_of_a_tied_model():
    tokens = jobs.batch()["input_ids"][0, :3].tolist()
    outcomes = ranks().run(train, checkpoint("tied"), "fsdp2", {}, ["q_proj"], trainable_token_indices=tokens)
    assert_trains_alike(outcomes)
