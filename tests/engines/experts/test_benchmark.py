"""The benchmark of a step on a network runs, and counts what a rank would receive. On a CPU it has no clock."""

import json

import pytest

from benchmarks import report
from tests.support import experts
from tests.support.ranks import require, require_engine
from tools import launch


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["zero3", "fsdp2"])
def test_a_simulated_rank_receives_more_with_skewed_routing_longer_batches_or_gathering(tmp_path, engine):
    require("transformers>=5.23")
    require_engine(engine)
    (tmp_path / "go0").touch()
    options = ["--patched", "--steps", "1", "--targets", "attention", "--simulate", "4", "--link", "20"]
    options += ["--engine", engine, "--long", "--variants"]
    command = ["-m", "benchmarks.dispatch", experts.source("fp8", "vocabulary_1000"), str(tmp_path), *options]
    assert launch.run(1, command, 200)
    figures = json.loads((tmp_path / "0.json").read_text())
    received = {key.removesuffix("/received"): value for key, value in figures.items() if key.endswith("/received")}
    short, long = sorted({int(key.split("/")[1]) for key in received})
    sending = f"sending/{short}/20"
    assert received[sending] == received[f"{sending}/looped"] < received[f"{sending}/skewed"]
    assert received[f"{sending}/skewed"] < received[f"sending/{long}/400"]
    assert received[sending] < received[f"gathering/{short}/20"] == received[f"gathering/{long}/400"]
    assert figures[f"{short}/sends_by_default"] is True
    results = {f"deepseek-v3/{engine}": figures}
    assert report.dispatch_table(results).count(f"`deepseek-v3/{engine}`") == 3
    assert report.dispatch_variants_table(results).count(" GiB |") == 2


def test_the_report_compares_both_ways():
    figures = {"sending/2048/50/step_s": 4.0, "sending/2048/50/step_peak": 46.0, "2048/sends_by_default": True}
    figures |= {"gathering/2048/50/step_s": 32.0, "gathering/2048/50/step_peak": 62.5}
    row = report.dispatch_table({"kimi-k2/zero3": figures}).splitlines()[2]
    assert row == "| `kimi-k2/zero3` | 2,048 | 50 | 32.00 s, 62.5 GiB | 4.00 s, 46.0 GiB | 0.125 | sends |"
