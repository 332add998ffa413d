"""Programs written for the released commit keep working, and what it stored still opens."""

import json
import os
from pathlib import Path

import pytest
import torch

import quantshard
from tests.released import jobs as released
from tests.support import jobs
from tests.support.ranks import fresh_cpu_ranks, require, scratch

FOLDER = Path(released.__file__).parent / "a9bdec3"
RESULTS = json.loads((FOLDER / "results.json").read_text())


@pytest.fixture(autouse=True)
def the_libraries_that_wrote_the_files():
    require("transformers>=5.27", "deepspeed>=0.20.3", "torch>=2.13")


@pytest.fixture(scope="module")
def group():
    with fresh_cpu_ranks() as ranks:
        yield ranks


def test_names_arguments_flags_keys_and_patch_ids_stay():
    try:
        present = released.surface(FOLDER)
    finally:
        quantshard.remove_patches()
    assert len(RESULTS["surface"]["patch ids"]) == 23
    for kind, entries in RESULTS["surface"].items():
        assert set(entries) <= set(present[kind]), kind


@pytest.mark.parametrize("engine", released.ENGINES)
def test_a_checkpoint_resumes(group, engine):
    losses = group.run(released.train, FOLDER, engine, scratch(), f"{engine}/checkpoint-2")[0]
    assert losses == pytest.approx(RESULTS["losses"][engine], abs=1e-4)
    assert losses[3] < losses[2] - 0.01


def losses_of_the_pickled_model():
    os.chdir(FOLDER)
    return [jobs.loss_of(model).item() for model in (torch.load("model.pt", weights_only=False), released.load())]


def test_a_pickled_model_opens(group):
    for pickled, loaded in group.run(losses_of_the_pickled_model):
        assert pickled == pytest.approx(loaded, abs=1e-5)
