"""Runs benchmark suites, and merges their figures into a JSON file. Each figure is that of the worst rank."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tools import launch


@dataclass(frozen=True)
class Run:
    name: str
    options: str = ""
    world: int = 4
    shape: str = "7b"
    module: str = "benchmarks.job"


def _both(name: str, options: str = "", **settings: Any) -> Iterator[Run]:
    yield Run(f"{name}/stock", options, **settings)
    yield Run(f"{name}/patched", f"{options} --patched", **settings)


_WHOLE_SCALES = "--patched --skip zero3_shard_scales"
SUITES = {
    "zero3": [
        Run("unsharded", "--engine none --steps 1", world=1),
        Run("floor", module="benchmarks.floor"),
        *_both("zero3", "--steps 2"),
        Run("zero3/whole-scales", f"--steps 2 {_WHOLE_SCALES}"),
        *_both("zero3-recompute", "--steps 2 --recompute"),
    ],
    "fsdp": [
        *_both("fsdp1-bfloat16", "--engine fsdp1 --steps 1"),
        *_both("fsdp1-uint8", "--engine fsdp1 --steps 1 --storage uint8"),
        *_both("fsdp2-bfloat16", "--engine fsdp2 --steps 1"),
        *_both("fsdp2-uint8", "--engine fsdp2 --steps 1 --storage uint8"),
    ],
    "scale": [
        *(run for world in (1, 2, 8) for run in _both(f"ranks-{world}", world=world)),
        Run("0.7b/patched", "--patched --load-only", shape="0.7b"),
        *_both("cold", "--cold --load-only"),
        *_both("405b-simulated", "--simulate 16 --cap 24 --load-only", world=1, shape="405b"),
    ],
    # These two measure whichever libraries PYTHONPATH leads to.
    "diffs": [
        Run("zero3-recompute/diffs", "--steps 2 --recompute"),
        Run("fsdp1-bfloat16/diffs", "--engine fsdp1 --steps 1"),
        Run("fsdp2-bfloat16/diffs", "--engine fsdp2 --steps 1"),
    ],
    "v4": [*_both("transformers-4.41.2", "--load-only")],
}


def _checkpoint(folder: Path, shape: str) -> Path:
    path = folder / shape
    if not (path / "model.safetensors.index.json").exists():
        assert launch.run(1, ["-m", "benchmarks.checkpoints", shape, str(path)], 900), f"could not write {path}"
    return path


def _measure(run: Run, checkpoint: Path, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        arguments = ["-m", run.module, str(checkpoint), folder, *run.options.split()]
        if not launch.run(run.world, arguments, seconds, output=log):
            log.seek(0)
            errors = [line for line in log.read().decode(errors="replace").splitlines() if "Error: " in line]
            return {"error": errors[0].split("]: ")[-1][:200] if errors else f"no answer in {seconds:g} s"}
        reports = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    return {key: max(report[key] for report in reports) for key in reports[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help=f"suites ({', '.join(SUITES)}) or single runs (zero3/patched)")
    parser.add_argument("--checkpoints", type=Path, default=Path("outputs/checkpoints"))
    parser.add_argument("--results", type=Path, default=Path("outputs/results.json"))
    parser.add_argument("--seconds", type=float, default=300, help="limit for one run")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("No GPU: running the ZeRO-3 jobs on a tiny model, for times and host memory only.", file=sys.stderr)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for suite, runs in SUITES.items():
        for run in runs:
            if {suite, run.name} & set(options.names) and (on_gpu or suite == "zero3"):
                checkpoint = _checkpoint(options.checkpoints, run.shape if on_gpu else "tiny")
                results[run.name] = _measure(run, checkpoint, options.seconds)
                results[run.name]["device"] = torch.cuda.get_device_name() if on_gpu else "cpu"
                print(run.name, json.dumps(results[run.name]), flush=True)
                options.results.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
