"""The benchmark of a step on a network runs, and counts what a rank would receive. On a CPU it has no clock."""

import json

import pytest

from tests.support import experts
from tests.support.ranks import require, require_engine
from tools import launch


@pytest.mark.slow
def test_a_simulated_rank_receives_more_with_skewed_routing_and_with_longer_batches(tmp_path):
    require("transformers>=5.23")
    require_engine("zero3")
    (tmp_path / "go0").touch()
    options = ["--patched", "--steps", "1", "--targets", "attention", "--simulate", "4", "--link", "20"]
    command = ["-m", "benchmarks.dispatch", experts.source("fp8", "vocabulary_1000"), str(tmp_path), *options]
    assert launch.run(1, command, 200)
    figures = json.loads((tmp_path / "0.json").read_text())
    received = {key.removesuffix("/received"): value for key, value in figures.items() if key.endswith("/received")}
    short, long = sorted({int(key.partition("/")[0]) for key in received})
    assert received[f"{short}/20"] == received[f"{short}/20/looped"] < received[f"{short}/20/skewed"]
    assert received[f"{short}/20/skewed"] < received[f"{long}/400"]
