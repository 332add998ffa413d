"""Which checkpoints TRL's trainers leave packed, and which set-ups they refuse before reading any weight."""

import pytest
import transformers as tf

from tests.issues.test_trl_loading import sft
from tests.support import experts, formats
from tests.support.cases import cases
from tests.support.ranks import ranks, require, scratch


@pytest.fixture(autouse=True)
def trl():
    require("trl>=1.20")


@cases(
    "engine,name,kind",
    fast=[("fsdp2", "mxfp4", "gpt_oss")],
    slow=[("zero3", "fp8", "deepseek_v3"), ("zero3", "nf4", "qwen3_moe")],
    rest=[("zero3", "mxfp4", "gpt_oss"), ("fsdp2", "fp8", "qwen3_moe")],
)
def test_experts_train_packed_with_dropout(engine, name, kind):
    path, lora = experts.source(name, kind), {"target_modules": "all-linear", "lora_dropout": 0.05}
    lora |= {"target_modules": ["q_proj"], "target_parameters": experts.STACKS} if kind == "gpt_oss" else {}
    patches = {"strict": True, **experts.patches_for(path)}
    for dtypes, losses in ranks().run(
        sft, path, scratch(), engine, lora, steps=3, bits=name == "nf4" or None, patches=patches
    ):
        assert "torch.uint8" in dtypes
        assert losses[-1] < losses[0]


def with_own_config(path, folder):
    return sft(path, folder, lora={}, quantization_config=tf.FineGrainedFP8Config(dequantize=True))


@cases("lora", fast=[None, "own"], slow=[{"init_lora_weights": "olora"}, {"modules_to_save": ["down_proj"]}])
def test_what_needs_16_bit_weights_is_dequantized_as_without_the_patches(lora):
    arguments = formats.published("fp8-128"), scratch()
    results = ranks().run(with_own_config, *arguments) if lora == "own" else ranks().run(sft, *arguments, lora=lora)
    assert all(dtypes == {"torch.bfloat16"} for dtypes, _ in results)


@cases(
    "engine,name,kind,lora,message",
    fast=[
        ("zero3", "awq", "biased", None, "only be trained through an adapter"),
        ("fsdp2", "fp8", "small_qwen3_moe", {"target_modules": "all-linear", "use_dora": True}, "use_dora=True"),
    ],
    slow=[
        ("zero3", "awq", "biased", {"init_lora_weights": "pissa"}, "rewrites the base weights"),
        ("zero3", "awq", "biased", {"modules_to_save": ["down_proj"]}, "one of modules_to_save"),
        ("fsdp1", "fp8", "small_qwen3_moe", {"target_modules": "all-linear"}, "FSDP1 cannot train"),
    ],
)
def test_a_set_up_that_cannot_work_is_refused_before_the_load(engine, name, kind, lora, message):
    for failure in ranks().attempt(sft, formats.published(name, kind), scratch(), engine, lora):
        assert message in failure.error
        assert "preprocess_model" in failure.traceback
