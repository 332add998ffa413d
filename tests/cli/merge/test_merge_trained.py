"""`quantshard merge` gives the model that was trained, or an error: tied weights, labels, gaps and bad values."""

import cProfile
import pstats
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

from tests.support.cases import cases
from tests.support.checkpoints import VOCABULARY, checkpoint
from tests.support.merging import (
    base_model,
    copy_of,
    edit_json,
    edit_tensors,
    load,
    lora,
    merged,
    refusal,
    tensors_in,
    trained,
)
from tests.support.ranks import have, require, scratch

pytestmark = pytest.mark.filterwarnings("ignore")

FLOAT32 = {"dtype": torch.float32}


@pytest.fixture(autouse=True)
def a_recent_peft():
    require("peft>=0.18")


@cases(
    "kind, targets, options",
    fast=[
        ("tied", ["lm_head"], {}),
        ("tied", ["embed_tokens"], {"vocabulary": VOCABULARY + 5}),
        ("bart", ["encoder.embed_tokens"], {}),
        ("t5", ["shared", "lm_head"], {}),
    ],
    slow=[
        ("tied", ["embed_tokens"], {}),
        ("tied", ["embed_tokens", "lm_head"], {}),
        ("gpt2", ["lm_head"], {}),
        ("bert", ["decoder"], {}),
        ("bart", ["lm_head"], {}),
        ("bart", ["shared", "q_proj"], {}),
        ("t5", ["lm_head"], {}),
    ],
)
def test_lora_on_a_tied_layer_gives_the_trained_logits(kind, targets, options):
    base, options = checkpoint(kind), options | FLOAT32
    if have("transformers<5") and kind in ("bart", "t5") and (kind, targets) != ("bart", ["lm_head"]):
        assert "cannot load them untied" in refusal(base, trained(base, lora(targets), **options))
        return
    adapter = trained(base, lora(targets), **options)
    unmerged = peft.PeftModel.from_pretrained(base_model(base, **options), adapter, torch_device="cpu").eval()
    model = load(merged(base, adapter, "--dtype", "float32"), **FLOAT32)
    batch = {name: torch.arange(3, 11)[None] for name in ("input_ids", "labels")}
    torch.testing.assert_close(model(**batch).logits, unmerged(**batch).logits, atol=1e-4, rtol=1e-4)


def without(adapter, part):
    edit_tensors(adapter, lambda tensors: {key: each for key, each in tensors.items() if part not in key})
    return adapter


@pytest.mark.parametrize(
    ("settings", "lost", "message"),
    [
        ({}, "1.self_attn.v_proj", "no LoRA for model.layers.1.self_attn.v_proj"),
        ({"layers_to_transform": [0, 1]}, "layers.1", "no LoRA for model.layers.1.self_attn.q_proj"),
        ({"layers_to_transform": 1, "layers_pattern": "layers"}, "v_proj", "no LoRA for model.layers.1.self_attn.v_"),
        ({"lora_bias": True}, "v_proj.lora_B.bias", "no lora_B.bias for model.layers.0.self_attn.v_proj"),
        ({"bias": "all"}, "k_proj", "no model.layers.0.self_attn.k_proj.bias"),
    ],
)
def test_a_tensor_that_was_lost_is_an_error(settings, lost, message):
    base = checkpoint("biased")
    assert message in refusal(base, without(trained(base, lora(**settings)), lost))


def test_layers_that_were_left_out_on_purpose_are_no_error():
    adapter = without(trained(base := checkpoint(), lora()), "1.self_attn.v_proj")
    edit_json(Path(adapter, "adapter_config.json"), exclude_modules=["1.self_attn.v_proj"])
    key = "model.layers.1.self_attn.v_proj.weight"
    assert tensors_in(merged(base, adapter))[key].equal(tensors_in(base)[key])


def test_an_adapter_of_the_body_needs_nothing_for_the_head():
    adapter = trained(base := checkpoint("bert"), lora(["dense"]), auto="AutoModel", add_pooling_layer=False)
    edit_json(Path(adapter, "adapter_config.json"), exclude_modules=["pooler.dense"])
    assert type(load(merged(base, adapter))) is tf.BertForMaskedLM


@pytest.mark.parametrize(
    ("part", "value"), [("lora_A", torch.nan), ("lora_B", -torch.inf), ("lm_head.weight", torch.inf)]
)
def test_values_that_are_not_finite_are_an_error(part, value):
    def spoiled(tensors):
        next(each for key, each in tensors.items() if part in key)[-1, -1] = value
        return tensors

    edit_tensors(adapter := trained(checkpoint(), lora(modules_to_save=["lm_head"])), spoiled)
    assert "has NaN or infinite values" in refusal(checkpoint(), adapter)


def test_a_saved_layer_that_is_still_quantized_is_an_error():
    adapter = trained(checkpoint(), lora(modules_to_save=["lm_head"]))
    edit_tensors(
        adapter, lambda t: {key: each.to(torch.int8) if "lm_head" in key else each for key, each in t.items()}
    )
    assert "lm_head.weight is torch.int8" in refusal(checkpoint(), adapter)


@pytest.mark.parametrize("where", ["base", "update"])
def test_an_overflow_of_float16_is_an_error(where):
    adapter = trained(base := copy_of(checkpoint()), lora(lora_alpha=10**8 if where == "update" else 7))
    if where == "base":
        edit_tensors(base, lambda t: t | {"model.norm.weight": t["model.norm.weight"] * 1e5}, "model.safetensors")
    assert "too large for torch.float16" in refusal(base, adapter, options=["--dtype", "float16"])
    assert all(each.isfinite().all() for each in tensors_in(merged(base, adapter)).values())


@pytest.mark.parametrize(
    ("config", "is_head_trained"),
    [(lambda: lora(task_type="SEQ_CLS"), True), (lambda: lora(["score"]), True), (lora, False)],
)
def test_a_head_that_was_trained_again_loses_the_bases_labels(config, is_head_trained):
    names = {0: "neg", 1: "neu", 2: "pos"}
    model = load(checkpoint(), "AutoModelForSequenceClassification", id2label=names)
    model.save_pretrained(base := scratch())
    labels = load(merged(base, trained(base, config()))).config.id2label
    assert labels == ({number: f"LABEL_{number}" for number in names} if is_head_trained else names)


@pytest.mark.slow
def test_a_pattern_for_each_module_takes_work_in_proportion():
    """Function calls are counted, not seconds."""

    def calls_for_patterns(layers):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 8}
        model = tf.LlamaForCausalLM(tf.LlamaConfig(num_hidden_layers=layers, **sizes))
        model.save_pretrained(base := scratch())
        paths = [path for path, _ in model.named_modules() if path.endswith("_proj")]
        adapter = trained(base, lora(paths))
        patterns = {"rank_pattern": dict.fromkeys(paths, 4), "alpha_pattern": dict.fromkeys(paths, 2)}
        edit_json(Path(adapter, "adapter_config.json"), r=1, **patterns)
        re.purge()
        with cProfile.Profile() as profile:
            merged(base, adapter)
        return pstats.Stats(profile).total_calls

    calls = [calls_for_patterns(layers) for layers in (1, 10, 20, 40)]  # The first also imports.
    assert calls[3] - calls[2] < 2.2 * (calls[2] - calls[1])
