"""Trainer and TRL under each engine, against the same job unsharded."""

import itertools
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support import experts, formats, jobs, trainers
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import ranks, require, scratch

ENGINES = ["zero3", "fsdp2"]


def require_engine(engine):
    require("deepspeed" if engine == "zero3" else "transformers>=5")


def train(path, folder, engine, resume=None, lora=None, **options):
    args = trainers.arguments(engine, folder, **options)
    trainer = trainers.trainer(jobs.add_lora(jobs.load(path), task_type="CAUSAL_LM", **lora or {}), args)
    trainer.train(resume_from_checkpoint=resume)
    trainers.assert_engine(trainer, engine)
    trainer.save_model(f"{folder}/final")
    torch.distributed.barrier()
    return trainers.losses(trainer)


def adapter(folder):
    return {key: jobs.digest(value) for key, value in load_file(f"{folder}/adapter_model.safetensors").items()}


@cases("engine", fast=["zero3"], slow=["fsdp1", "fsdp2"])
def test_accumulation_follows_the_unsharded_curve(engine):
    require_engine(engine)
    options = {"gradient_accumulation_steps": 2}
    losses = ranks().run(train, checkpoint("whole_blocks"), scratch(), engine, **options)[0]
    assert losses == pytest.approx(
        ranks("stock").run(train, checkpoint("whole_blocks"), scratch(), None, **options)[0], abs=0.05
    )
    assert losses[-1] < losses[0] - 0.2


@cases(
    "name, engine",
    fast=[("fp8", "fsdp2")],
    slow=[("awq", "zero3"), ("eetq", "fsdp1")],
    among=itertools.product(formats.FORMATS, [*ENGINES, "fsdp1"]),
)
def test_each_format_follows_its_twins_curve_and_resumes_exactly(name, engine):
    require_engine(engine)
    path, first, second = formats.published(name), scratch(), scratch()
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    straight = ranks().run(train, path, first, engine, **options)[0]
    assert straight == pytest.approx(ranks("stock").run(train, path, scratch(), None, **options)[0], abs=0.05)
    assert ranks().run(train, path, second, engine, f"{first}/checkpoint-2", **options)[0] == straight
    assert adapter(f"{second}/final") == adapter(f"{first}/final")


@cases(
    "name, kind, engine",
    fast=[("mxfp4", "gpt_oss", "zero3")],
    slow=[("nf4", "qwen3_moe", "fsdp2")],
    rest=[("fp8", "deepseek_v3", "fsdp2"), ("nf4", "mixtral", "zero3")],
)
def test_adapters_on_experts_learn_and_resume_exactly(name, kind, engine):
    require_engine(engine)
    path, first, second = experts.source(name, kind), scratch(), scratch()
    lora = {"target_modules": "all-linear", "target_parameters": experts.STACKS}
    options = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "gradient_checkpointing": True}
    options |= {"lora": lora, "patches": experts.patches_for(path)}
    straight = ranks().run(train, path, first, engine, **options)[0]
    assert straight[-1] < straight[0] - 0.2
    assert ranks().run(train, path, second, engine, f"{first}/checkpoint-2", **options)[0] == straight
    assert adapter(f"{second}/final") == adapter(f"{first}/final")
    assert sum(".experts." in key for key in adapter(f"{first}/final")) == 8


def test_zero3_checkpoints_have_the_same_tensors_as_unpatched():
    require("deepspeed")
    saved = []
    for way in ("stock", "patched"):
        folder = scratch()
        ranks(way).run(train, checkpoint(), folder, "zero3", max_steps=1, save_strategy="steps", save_steps=1)
        path = next(Path(folder).glob("checkpoint-1/global_step*/zero_pp_rank_1_*model_states.pt"))
        saved.append(
            {key: jobs.digest(value) for key, value in torch.load(path, weights_only=False)["module"].items()}
        )
    assert saved[0] == saved[1]


def train_with_trl(path, folder, engine, method, precompute=False):
    import trl
    from datasets import Dataset

    config = trl.SFTConfig if method == "sft" else trl.DPOConfig
    args = trainers.arguments(engine, folder, config, learning_rate=0.003)
    if precompute:
        args.precompute_ref_log_probs = True
    options = {"args": args, "processing_class": trainers.tokenizer()}
    model = jobs.load(path)
    if method == "dpo_second_adapter":
        model = jobs.add_lora(model, task_type="CAUSAL_LM")
    else:
        torch.manual_seed(0)
        options["peft_config"] = peft.LoraConfig(r=4, task_type="CAUSAL_LM")
    if method == "dpo_reference_model":
        options["ref_model"] = jobs.load(path)
    if method == "sft":
        trainer = trl.SFTTrainer(model, train_dataset=Dataset.from_list([{"text": "5 6 7 8 9 10"}] * 8), **options)
    else:
        rows = [{"prompt": "5 6 7 ", "chosen": "8 9 ", "rejected": "11 12 "}] * 8
        jobs.on_rank0(Dataset.from_list(rows).save_to_disk, f"{folder}/rows")  # TRL's cache goes beside the data.
        trainer = trl.DPOTrainer(model, train_dataset=Dataset.load_from_disk(f"{folder}/rows"), **options)
    # Without a reference model, TRL runs the policy before FSDP has it.
    if engine and not (precompute and engine != "zero3" and method == "dpo"):
        weights = [p for p in model.parameters() if type(p).__name__ in ("Params4bit", "PackedWeight")]
        assert all(p.numel() == 0 or "<share" in repr(p) for p in weights)
    trainer.train()
    trainers.assert_engine(trainer, engine)
    return trainers.losses(trainer)


@cases(
    "engine, method, precompute",
    fast=[("zero3", "sft", False), ("fsdp2", "dpo", False)],
    slow=[("zero3", "dpo_reference_model", True), ("fsdp2", "dpo_second_adapter", False)],
    among=[
        *itertools.product(ENGINES, ["sft", "dpo", "dpo_reference_model", "dpo_second_adapter"], [False]),
        *itertools.product(ENGINES, ["dpo", "dpo_reference_model"], [True]),
    ],
)
def test_trl(engine, method, precompute):
    pytest.importorskip("trl")
    require_engine(engine)
    losses = ranks().run(train_with_trl, checkpoint("whole_blocks"), scratch(), engine, method, precompute)[0]
    assert losses == pytest.approx(
        ranks("stock").run(train_with_trl, checkpoint("whole_blocks"), scratch(), None, method)[0], abs=0.03
    )
    assert losses[-1] < losses[0]


@cases(
    "name, engine, method",
    fast=[("awq", "zero3", "sft")],
    slow=[("mixed", "fsdp2", "dpo")],
    rest=[("fp8", "fsdp2", "sft"), ("gptq", "zero3", "dpo")],
)
def test_trl_on_a_published_checkpoint(name, engine, method):
    pytest.importorskip("trl")
    require_engine(engine)
    path = formats.published(name)
    losses = ranks().run(train_with_trl, path, scratch(), engine, method)[0]
    assert losses == pytest.approx(ranks("stock").run(train_with_trl, path, scratch(), None, method)[0], abs=0.03)
    assert losses[-1] < losses[0]


def layers_that_trl_loads(path, folder, **model_init_kwargs):
    import trl
    from datasets import Dataset

    args = trainers.arguments("zero3", folder, trl.SFTConfig, model_init_kwargs=model_init_kwargs)
    options = {"processing_class": trainers.tokenizer(), "peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    trainer = trl.SFTTrainer(path, args, train_dataset=Dataset.from_list([{"text": "5 6 7"}] * 2), **options)
    return sum(type(module).__name__ == "PackedLinear" for module in trainer.model.modules())


@pytest.mark.parametrize(("name", "options"), [("awq", {}), ("fp8", {"quantization_config": None})])
def test_trl_given_the_name_of_a_published_checkpoint(name, options):
    pytest.importorskip("trl")
    require_engine("zero3")
    assert ranks().run(layers_that_trl_loads, formats.published(name), scratch(), **options) == [14] * 2
