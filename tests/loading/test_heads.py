"""A classifier's head trains in 16 bits beside a quantized body."""

import contextlib

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from tests.support import engines, jobs
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, require_engine, require_modules_to_save, scratch

CLASSIFIER = "AutoModelForSequenceClassification"
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


@pytest.fixture(autouse=True)
def the_loader_with_the_fault():
    require("transformers>=5")


def fine_tuned(kind):
    """A checkpoint that has the head."""
    torch.manual_seed(0)
    jobs.load(checkpoint(kind), bits=None, auto=CLASSIFIER, **NO_DROPOUT).save_pretrained(folder := scratch())
    return folder


def loss_of(model):
    return model(input_ids=jobs.batch()["input_ids"], labels=torch.tensor([1], device=jobs.DEVICE)).loss


def train_the_head(path, folder, engine):
    def build():
        return jobs.add_lora(jobs.load(path, auto=CLASSIFIER), target_modules=["query"], task_type="SEQ_CLS")

    loss_of(unsharded := build()).backward()
    torch.optim.SGD(jobs.trainable(unsharded), lr=0.05).step()
    jobs.on_rank0(unsharded.save_pretrained, f"{folder}/whole")
    with engines.under(engine, "bfloat16") as take:
        taken, backward = take(model := build())
        backward(loss_of(taken))
        taken.step() if engine == "zero3" else torch.optim.SGD(jobs.trainable(taken), lr=0.05).step()
        model.save_pretrained(f"{folder}/sharded")


@pytest.mark.parametrize(("kind", "engine"), [("bert", "zero3"), ("bert", "fsdp2"), ("roberta", "fsdp1")])
def test_the_head_is_trained_and_saved(kind, engine):
    require_engine(engine)
    if engine == "zero3":
        require_modules_to_save()
    ranks().run(train_the_head, path := fine_tuned(kind), folder := scratch(), engine)
    unsharded, sharded = (load_file(f"{folder}/{each}/adapter_model.safetensors") for each in ("whole", "sharded"))
    head = {key: value for key, value in load_file(f"{path}/model.safetensors").items() if "classifier" in key}
    for key, before in head.items():
        ours, expected = (each[f"base_model.model.{key}"].float() for each in (sharded, unsharded))
        assert (ours - expected).norm() < 0.2 * (expected - before).norm(), key


def save_or_run(path, folder=None):
    config = tf.BitsAndBytesConfig(load_in_4bit=True)
    model = getattr(tf, CLASSIFIER).from_pretrained(path, **{"quantization_config": config} if folder else {})
    assert config.llm_int8_skip_modules is None
    if folder:
        model.save_pretrained(folder)
    return jobs.bits_of(model)


@pytest.mark.parametrize(("writer", "reader"), [("patched", "stock"), ("stock", "patched")])
def test_a_saved_classifier_opens_with_and_without_the_patches(writer, reader):
    saved = ranks(writer, 1).run(save_or_run, fine_tuned("bert"), folder := scratch())
    assert ranks(reader, 1).run(save_or_run, folder) == saved


def save_quantized(path, folder, auto, storage):
    settings = {"bnb_4bit_quant_storage": storage, "llm_int8_skip_modules": ["lm_head"]}
    config = tf.BitsAndBytesConfig(load_in_4bit=True, **settings)
    getattr(tf, auto).from_pretrained(path, quantization_config=config, dtype=torch.bfloat16).save_pretrained(folder)


def gradient_of_a_new_head(path, head, is_sharded):
    with engines.under("zero3", "bfloat16") if is_sharded else contextlib.nullcontext():
        model = jobs.load(path, bits=None, auto=CLASSIFIER)
        loss_of(model).backward()
    layer = model.get_submodule(head)
    return type(layer).__name__, layer.weight.dtype, bool(layer.weight.grad.any())


@pytest.mark.parametrize(
    ("kind", "auto", "storage", "head", "is_sharded"),
    [
        ("bert", "AutoModelForMaskedLM", "bfloat16", "classifier", False),
        ("llama", "AutoModelForCausalLM", "uint8", "score", False),
        ("llama", "AutoModelForCausalLM", "uint8", "score", True),
    ],
)
def test_a_new_head_on_a_checkpoint_that_comes_quantized(kind, auto, storage, head, is_sharded):
    require_engine("zero3" if is_sharded else None)
    ranks("stock", 1).run(save_quantized, checkpoint(kind), path := scratch(), auto, storage)
    assert ranks().run(gradient_of_a_new_head, path, head, is_sharded) == [("Linear", torch.bfloat16, True)] * 2
