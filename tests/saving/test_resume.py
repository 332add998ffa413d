"""Trainer's checkpoints restore the run that wrote them: for each engine, state dict type and kind of adapter."""

import itertools

import pytest
import torch

from tests.support import adapters, resuming
from tests.support.cases import cases
from tests.support.checkpoints import checkpoint
from tests.support.ranks import UNFUSED, have, ranks, scratch
from tests.support.resuming import SETUPS, adapter, run, straight_and_resumed

KINDS = [*adapters.CONFIGS, *adapters.LOADED]
# Every pair of set-up and kind of adapter that can train.
TRAINABLE = [
    (setup, kind)
    for setup, kind in itertools.product(SETUPS, KINDS)
    if SETUPS[setup][1].get("use_orig_params", True) or kind not in adapters.NEED_ORIGINAL_PARAMETERS
]


# One for each way in which an adapter is loaded, beside those in tests/issues.
@cases(
    "setup, kind",
    fast=[
        ("zero3", "p_tuning"),
        ("fsdp1_full", "p_tuning_mlp"),
        ("fsdp1_orig_params_sharded", "p_tuning"),
        ("fsdp2_full", "added_tokens"),
    ],
    slow=[
        ("no_engine", "prefix"),
        ("fsdp1_sharded", "prefix_and_head"),
        ("fsdp1_orig_params_full", "lora"),
        ("fsdp2_full", "prompt"),
        ("fsdp2_sharded", "lora"),
    ],
    among=TRAINABLE,
)
def test_a_resumed_run_equals_the_straight_run(setup, kind):
    straight, resumed = straight_and_resumed(setup, kind)
    assert resumed == straight


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setup", "kind"),
    [(setup, kind) for setup, kind in TRAINABLE if setup in ("fsdp1_full", "fsdp1_orig_params_full")],
)
def test_fsdp1_resumes_from_a_full_state_dict_on_a_gpu(setup, kind):
    """Only there does FSDP1 offload the state dict and synchronise the modules."""
    straight, resumed = straight_and_resumed(setup, kind)
    assert resumed == straight


@pytest.mark.parametrize(
    ("setup", "kind", "options"),
    [
        ("fsdp1_sharded", "lora", {"world": 3}),
        ("fsdp1_orig_params_sharded", "p_tuning", {"world": 3}),
        ("fsdp1_orig_params_full", "new_head", {"world": 3}),
        ("fsdp2_sharded", "prefix", {"world": 3}),
        ("fsdp1_sharded", "lora", {"optim": "sgd"}),
        ("fsdp1_sharded", "p_tuning_mlp", {"bf16": True}),
        ("fsdp2_sharded", "p_tuning_mlp", {"bf16": True}),
        ("zero3", "added_tokens", {"bf16": True}),
        ("no_engine", "p_tuning", {"world": 1}),
    ],
)
@pytest.mark.rest
def test_other_settings(setup, kind, options):
    straight, resumed = straight_and_resumed(setup, kind, **options)
    assert resumed == straight


@cases(
    "setup, kind",
    fast=[("no_engine", "p_tuning"), ("zero3", "lora"), ("fsdp1_sharded", "prefix"), ("fsdp2_full", "lora")],
    among=TRAINABLE,
)
def test_the_best_model_is_loaded_at_the_end(setup, kind):
    options = {"max_steps": 2, "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "learning_rate": 1e-3}
    # The highest loss counts as best, so that the best is not the last.
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    folder, _ = run(setup, kind, **options)
    assert adapter(f"{folder}/final") == adapter(f"{folder}/checkpoint-1") != adapter(f"{folder}/checkpoint-2")


@cases(
    "setup, kind, written_by, resumed_by",
    fast=[("zero3", "lora", "stock", "patched")],
    slow=[("fsdp2_full", "lora", "patched", "stock")],
    rest=[
        ("zero3", "lora", "patched", "stock"),
        ("fsdp2_full", "lora", "stock", "patched"),
        ("no_engine", "prompt", "stock", "patched"),
        ("no_engine", "prompt", "patched", "stock"),
    ],
)
def test_checkpoints_are_interchangeable_with_upstreams(setup, kind, written_by, resumed_by):
    if setup == "fsdp2_full" and (torch.cuda.is_available() or have("accelerate<1.16")):
        pytest.skip("stock FSDP2 cannot train this 4-bit model here")
    straight, resumed = straight_and_resumed(setup, kind, written_by, resumed_by, patches=UNFUSED)
    assert resumed == straight


def written_without_the_encoder(setup, kind):
    """A checkpoint with only what upstream saves of a prompt. The patches that shard the 4-bit model stay on."""
    resuming.require_resuming()
    return run(setup, kind, patches={"skip": ["fsdp_checkpoint_adapter", "trainer_resume_prompt_encoder"]})


@cases("setup, kind", fast=[("fsdp2_full", "p_tuning")], rest=[("fsdp1_sharded", "prompt"), ("fsdp1_sharded", "lora")])
def test_an_earlier_checkpoint_resumes_if_it_has_the_weights(setup, kind):
    folder, straight = written_without_the_encoder(setup, kind)
    assert run(setup, kind, resume=f"{folder}/checkpoint-2")[1] == straight


@cases(
    "setup, kind", fast=[("no_engine", "p_tuning"), ("fsdp1_sharded", "p_tuning_mlp")], rest=[("no_engine", "prefix")]
)
def test_an_earlier_checkpoint_without_the_prompt_encoder_is_refused(setup, kind):
    folder, _ = written_without_the_encoder(setup, kind)
    for error in ranks().errors(
        resuming.train, checkpoint("whole_blocks"), scratch(), setup, kind, resume=f"{folder}/checkpoint-2"
    ):
        assert "the prompt encoder's output but not its weights" in error and "PeftModel.from_pretrained" in error


@pytest.mark.rest
def test_an_earlier_full_state_dict_of_fsdp1_without_the_prompt_encoder_is_refused():
    resuming.require_resuming()
    job = "fsdp1_full", "p_tuning_mlp"
    folder = f"{run(*job)[0]}/checkpoint-2"
    path = f"{folder}/pytorch_model_fsdp.bin"
    torch.save({"prompt_embeddings": torch.load(path)["prompt_embeddings"]}, path)  # All that earlier releases saved.
    for error in ranks().errors(resuming.train, checkpoint(), scratch(), *job, resume=folder):
        assert "the prompt encoder's output but not its weights" in error
