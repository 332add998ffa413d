"""Programs written for a released commit keep working, and what it stored still opens."""

import json
import os
from pathlib import Path

import pytest
import torch

import quantshard
from tests.released import jobs as released
from tests.support import jobs, resizing
from tests.support.cases import cases
from tests.support.ranks import fresh_cpu_ranks, require, scratch

FOLDER = Path(released.__file__).parent
RESULTS = {name: json.loads((FOLDER / name / "results.json").read_text()) for name in ("a9bdec3", "17bc2bb")}


@pytest.fixture(autouse=True)
def the_libraries_that_wrote_the_files():
    require("transformers>=5.27", "deepspeed>=0.20.3", "torch>=2.13")


@pytest.fixture(scope="module")
def group():
    with fresh_cpu_ranks() as ranks:
        yield ranks


@pytest.mark.parametrize("release", RESULTS)
def test_names_arguments_flags_keys_and_patch_ids_stay(release):
    try:
        present = released.surface(FOLDER / release)
    finally:
        quantshard.remove_patches()
    assert len(RESULTS[release]["surface"]["patch ids"]) >= 23
    for kind, entries in RESULTS[release]["surface"].items():
        assert set(entries) <= set(present[kind]), kind


@pytest.mark.parametrize(("release", "run"), [(name, run) for name in RESULTS for run in RESULTS[name]["losses"]])
def test_a_checkpoint_resumes(group, release, run):
    losses = group.run(released.train, FOLDER / release, run, scratch(), f"{run}/checkpoint-2")[0]
    assert losses == pytest.approx(RESULTS[release]["losses"][run], abs=1e-4)
    assert losses[3] < losses[2] - 0.01


@cases(
    "release,run,world",
    fast=[],
    slow=[("a9bdec3", "zero3", 3), ("17bc2bb", "zero3_experts", 1)],
    rest=[("17bc2bb", "zero3", 1), ("17bc2bb", "zero3_experts", 3)],
)
def test_a_zero3_checkpoint_resumes_on_another_number_of_ranks(release, run, world):
    before = resizing.contents(FOLDER / release / run)
    with fresh_cpu_ranks(world=world) as group:
        losses = group.run(released.train, FOLDER / release, run, scratch(), f"{run}/checkpoint-2")[0]
    assert losses == pytest.approx(RESULTS[release]["losses"][run], abs=1e-4)
    assert resizing.contents(FOLDER / release / run) == before


def losses_of_the_pickled_model(folder):
    os.chdir(folder)
    return [jobs.loss_of(model).item() for model in (torch.load("model.pt", weights_only=False), released.load())]


@pytest.mark.parametrize("release", RESULTS)
def test_a_pickled_model_opens(group, release):
    for pickled, loaded in group.run(losses_of_the_pickled_model, FOLDER / release):
        assert pickled == pytest.approx(loaded, abs=1e-5)
