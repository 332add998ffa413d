"""The benchmark of a step on a network runs, and counts what a rank would receive. On a CPU it has no clock."""

import json

import pytest

from benchmarks import report
from tests.support import experts
from tests.support.ranks import require, require_engine
from tools import launch


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_a_simulated_rank_receives_more_with_skewed_routing_and_with_longer_batches(tmp_path, engine):
    require("transformers>=5.23")
    require_engine(engine)
    (tmp_path / "go0").touch()
    options = ["--patched", "--steps", "1", "--targets", "attention", "--simulate", "4", "--link", "20"]
    options += ["--engine", engine]
    command = ["-m", "benchmarks.dispatch", experts.source("fp8", "vocabulary_1000"), str(tmp_path), *options]
    assert launch.run(1, command, 200)
    figures = json.loads((tmp_path / "0.json").read_text())
    received = {key.removesuffix("/received"): value for key, value in figures.items() if key.endswith("/received")}
    short, long = sorted({int(key.partition("/")[0]) for key in received})
    assert received[f"{short}/20"] == received[f"{short}/20/looped"] < received[f"{short}/20/skewed"]
    assert received[f"{short}/20/skewed"] < received[f"{long}/400"]
    assert figures[f"{short}/sends_by_default"] is True
    results = {f"dispatch-tiny/{engine}/sending": figures}
    assert report.dispatch_table(results).count(f"`tiny/{engine}`") == 3
    assert report.dispatch_variants_table(results).count(" s |") == 3


def test_the_report_compares_both_ways_and_says_which_does_not_fit():
    sending = {"2048/50/step_s": 4.0, "2048/50/step_peak": 46.0, "2048/sends_by_default": True}
    sending |= {"16384/400/step_s": 20.0, "16384/sends_by_default": False}
    gathering = {"2048/50/step_s": 32.0, "2048/50/step_peak": 62.5, "16384/400/fits": False}
    table = report.dispatch_table({"dispatch-a/zero3/sending": sending, "dispatch-a/zero3/gathering": gathering})
    assert [[cell.strip() for cell in line.split("|")[2:-1]] for line in table.splitlines()[2:]] == [
        ["2,048", "50", "32.00 s, 62.5 GiB", "4.00 s, 46.0 GiB", "0.125", "sends"],
        ["16,384", "400", "does not fit", "20.00 s", "", "gathers"],
    ]
