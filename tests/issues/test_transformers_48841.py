"""Trainer's `evaluate()` or `predict()`, and then `train()` (huggingface/transformers#48841)."""

import os

import pytest

from tests.support import jobs, trainers
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import each_way, have, ranks, require, require_engine, scratch, shows_fault

AUTO = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}
DEEPSPEEDS_OWN = {
    "optimizer": {"type": "Adam", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupDecayLR", "params": AUTO},
}


def train(engine, path, folder, first=None, resume=False, bits=4, own_optimizer=False, **options):
    """The training losses, and the evaluation's loss afterwards."""
    args = trainers.arguments(engine, folder, max_steps=4, **options)
    if own_optimizer:
        config = args.hf_deepspeed_config.config | DEEPSPEEDS_OWN
        args = trainers.arguments(None, folder, max_steps=4, warmup_steps=2, deepspeed=config, **options)
    model = jobs.add_lora(jobs.load(path, bits=bits))
    if engine == "fsdp1" and jobs.DEVICE == "cpu":  # With it, transformers 4 has FSDP1 ask for a GPU.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    trainer = trainers.trainer(model, args)
    if own_optimizer:
        trainer.create_optimizer = lambda *args: trainer.optimizer
    if first:
        getattr(trainer, first)(trainer.eval_dataset)
    trainer.train(f"{folder}/checkpoint-2" if resume else None)
    trainers.assert_engine(trainer, engine)
    return trainers.losses(trainer), trainer.evaluate().get("eval_loss")


@cases("way", fast=[way for (way,) in each_way()])
def test_zero3_trains_after_an_evaluation(way):
    require("deepspeed")
    job, options = (train, "zero3", checkpoint(), scratch()), {"bits": None, "own_optimizer": True}
    if shows_fault(way, "trainer_evaluate_first"):
        for error in ranks(way).errors(*job, "evaluate", bits=None):
            assert ("'weight' must be 2-D" if have("deepspeed>=0.19") else "has no attribute 'backward'") in error
    else:
        assert ranks(way).run(*job, "evaluate", **options) == ranks(way).run(*job, **options)


PREFETCH = {
    f"stage3_{limit}": 10**6 for limit in ("max_reuse_distance", "max_live_parameters", "prefetch_bucket_size")
}


@cases(
    "engine,first,kind,options",
    fast=[],
    slow=[
        ("zero3", "predict", "llama", {"zero": {**PREFETCH, "stage3_param_persistence_threshold": 256}}),
        ("fsdp2", "evaluate", "llama", {}),
        ("fsdp1", "evaluate", "llama", {}),
    ],
    rest=[
        ("zero3", "evaluate", "llama", {}),
        ("zero3", "evaluate", "small_mixtral", {}),
        ("fsdp2", "predict", "llama", {}),
        ("fsdp1", "predict", "llama", {}),
    ],
)
def test_a_quantized_model_trains_and_resumes_as_without_it(engine, first, kind, options):
    require_engine(engine)
    require("transformers>=4.57" if "fsdp" in engine else "transformers")
    job = train, engine, checkpoint(kind), scratch()
    straight = ranks().run(*job, save_strategy="steps", save_steps=2, **options)
    assert straight[0][0][-1] < straight[0][0][0]
    assert ranks().run(*job, first, **options) == straight
    assert ranks().run(*job, first, resume=True, **options) == straight


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["zero3", "fsdp2", "fsdp1"])
def test_on_a_gpu(engine):
    job = train, engine, checkpoint(), scratch()
    assert ranks().run(*job, "evaluate")[0][0] == pytest.approx(ranks().run(*job)[0][0], abs=1e-3)
