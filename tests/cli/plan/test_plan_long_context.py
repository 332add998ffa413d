"""`quantshard plan`: the chunked loss, activation offloading and sequence parallelism."""

import json
from pathlib import Path

import pytest

from benchmarks import checkpoints, setups
from benchmarks.plan import whole_plan
from tests.support.cases import cases
from tests.support.plans import LLAMA, parts, planned_for
from tests.support.ranks import ROOT, require, scratch

GIB = 2**30


@pytest.fixture
def plan(capsys):
    return lambda model, options: planned_for(capsys, model, *options.split())


def test_the_default_loss_is_trls_and_the_plan_also_says_what_all_logits_would_take(plan):
    chunked, full = (plan(LLAMA, f"--gpus 2 --seq-len 8192 {more}") for more in ("", "--loss full"))
    assert chunked["step"]["loss"] == "chunked"
    assert chunked["step"]["full_loss_peak_gib"] == full["patched"]["step_peak_gib"]
    assert parts(full)["logits"] > 2.9 > 0.6 > parts(chunked)["logits"]


@pytest.mark.parametrize(
    "model, options",
    [(LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, ""), (LLAMA, "--lora-targets q_proj,lm_head")],
)
def test_a_job_that_trls_loss_cannot_train_gets_the_models_own(plan, model, options):
    assert plan(model, f"--gpus 2 --seq-len 8 {options}")["step"]["loss"] == "full"
    with pytest.raises(SystemExit, match="--loss chunked needs"):
        plan(model, f"--gpus 2 --loss chunked {options}")


def test_offloading_moves_each_layers_input_to_the_host_in_powers_of_two(plan):
    require("transformers>=5")
    deep, options = LLAMA | {"num_hidden_layers": 24}, "--gpus 4 --gpus-per-node 2 --seq-len 12288"
    usual, offloaded = (plan(deep, f"{options} {more}") for more in ("", "--activation-offloading"))
    one_input = 12288 * 2048 * 2 / GIB
    assert parts(usual)["activations"] - parts(offloaded)["activations"] == pytest.approx(22 * one_input, rel=0.1)
    added = offloaded["patched"]["host_per_node_gib"] - usual["patched"]["host_per_node_gib"]
    # The final norm saves a float32 copy, and the loss its input. Three quarters of a power of two are rounded up.
    assert added == pytest.approx(2 * (24 + 2 + 1) * one_input * 4 / 3, rel=0.1)


@cases("engine", fast=["zero3"], slow=["fsdp2"])
def test_sequence_parallelism_takes_about_what_a_shorter_text_does(plan, engine):
    require("transformers>=5.27")
    split = plan(LLAMA, f"--gpus 8 --engine {engine} --seq-len 32768 --sequence-parallel 4")
    short = plan(LLAMA, f"--gpus 8 --engine {engine} --seq-len 8192")
    assert 1 < parts(split)["activations"] / parts(short)["activations"] < 1.6
    assert split["patched"]["fewest_gpus"] == 4
    assert split["step"]["received_gib"]["attention"] > 0


@cases(
    "options, expected",
    fast=[("--gpus 4 --gpu-memory 4 --seq-len 16384", ["--sequence-parallel 2", "--activation-offloading"])],
    slow=[
        ("--gpus 2 --gpu-memory 4 --seq-len 32768", ["--sequence-parallel 2 --activation-offloading"]),
        ("--gpus 2 --gpu-memory 4 --seq-len 8192 --loss full", ["--loss chunked"]),
    ],
)
def test_they_are_proposed_and_then_fit(plan, options, expected):
    require("transformers>=5.27")
    deep = LLAMA | {
        "num_hidden_layers": 16,
        "intermediate_size": 1024,
        "vocab_size": 1000 * (1 + 31 * ("full" in options)),
    }
    changes = {each["text"]: each for each in plan(deep, options)["changes_that_fit"]}
    for text in expected:
        again = plan(deep, f"{options} {text}")["patched"]
        assert again["fits"]
        assert all(again[key] == changes[text][key] for key in ("step_peak_gib", "host_per_node_gib"))


@pytest.mark.parametrize(
    "fields, options, message",
    [
        ({}, "--gpus 6 --sequence-parallel 4", "a multiple of --sequence-parallel"),
        ({}, "--gpus 2 --sequence-parallel 2 --engine fsdp1", "needs --engine zero3 or fsdp2"),
        ({}, "--gpus 3 --sequence-parallel 3", "cannot split 16 attention heads"),
        ({"model_type": "mistral", "sliding_window": 64}, "--gpus 2 --sequence-parallel 2", "full causal attention"),
        ({}, "--gpus 2 --activation-offloading --no-checkpointing", "only with gradient checkpointing"),
    ],
)
def test_what_cannot_work_is_refused(plan, fields, options, message):
    require("transformers>=5.27")
    with pytest.raises(SystemExit, match=message):
        plan(LLAMA | fields, options)


@cases("name", slow=["70b-131k", "gemma-offloaded"], among=setups.LONG_HELD_OUT | setups.LONG_USED, fast=[])
def test_the_host_figure_is_within_a_tenth_of_the_pinned_memory_that_was_measured(name):
    require("transformers>=5.27")
    figures, setup = json.loads((ROOT / "benchmarks/results.json").read_text())[f"plan/{name}"], setups.ALL[name]
    checkpoints.write_config(setup.shape, folder := Path(scratch()))
    planned = whole_plan(folder, setup)
    for_one_rank = planned["patched"]["host_per_node_gib"] / min(planned["gpus"], 8)
    assert for_one_rank == pytest.approx(figures["planned_host"], abs=0.01)
    assert for_one_rank == pytest.approx(figures["pinned"], rel=0.1, abs=0.3)  # It also counts the load.
