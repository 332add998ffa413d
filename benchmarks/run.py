"""Runs benchmark suites, and merges their figures into a JSON file. Each figure is that of the worst rank."""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import setups
from tools import diffs, launch, series


@dataclass(frozen=True)
class Run:
    name: str
    options: str = ""
    world: int = 4
    shape: str = "7b"
    module: str = "benchmarks.job"
    diffs: tuple[str, ...] = ()
    """Projects or single diffs that the libraries get for this run."""
    path_variable: str = "PYTHONPATH"
    """The environment variable with this run's PYTHONPATH."""


def _both(name: str, options: str = "", **settings: Any) -> Iterator[Run]:
    yield Run(f"{name}/stock", options, **settings)
    yield Run(f"{name}/patched", f"{options} --patched", **settings)


def _step(name: str, options: str, **settings: Any) -> Run:
    """A 7B step of one rank that poses as one of 8, or the unsharded step that those are compared with."""
    common = "--storage uint8 --alternate --steps 7" + " --simulate 8" * (name != "unsharded")
    return Run(f"step-7b/{name}", f"{common} {options}", 1, module="benchmarks.step", **settings)


def _racing(name: str, options: str) -> Run:
    return Run(f"race/{name}", f"--steps 3 {options}", 1, "70b+nf4", "benchmarks.race")


def _each_format(suite: str, options: str, **settings: Any) -> list[Run]:
    """NF4 is the yardstick. It and EETQ are made from the 16-bit checkpoint."""
    made = {"nf4": "--storage uint8", "eetq": "--eetq"}
    return [
        Run(f"{suite}/{name}", f"{options} --patched {made.get(name, '')}", shape=shape, **settings)
        for name in ("nf4", "awq", "gptq-act-order", "fp8", "int4", "nvfp4", "eetq")
        for shape in ["7b" if name in made else f"7b+{name}"]
    ]


def _expert_lora(shape: str, options: str) -> list[Run]:
    """A step on a perfect network, with an adapter on the experts, which are gathered."""
    common = f"--patched --storage uint8 --steps 1 --skip expert_parallel fused_lora {options}"
    return [Run(f"expert-lora/{shape}/{e}", f"{common} --engine {e}", 1, shape, "benchmarks.step") for e in _ENGINES]


def _both_ways(shape: str, options: str, zero3: str = "") -> list[Run]:
    """A step on a network, with the experts gathered and with tokens sent to them. `zero3` has more options."""
    common = f"--patched --skip fused_lora --storage uint8 --steps 3 --targets attention --cap 80 {options}"
    return [
        Run(f"{shape}/{e}", f"{common} --engine {e} {zero3 * (e == 'zero3')}", 1, shape, "benchmarks.dispatch")
        for e in _ENGINES
    ]


_ENGINES = ("zero3", "fsdp2")
_ALL_DIFFS = tuple(diffs.SOURCE_ROOTS)
_LOADER_DIFFS = {"zero3_partition_on_load": "zero3", "read_own_share": "zero3", "fsdp_shard_on_load": "fsdp2"}
_MANY = "--patched --skip expert_parallel --quantize-experts --storage uint8 --simulate 8"
_POSING = "--skip fused_lora --simulate 8 --alternate --steps 5"
_WHOLE_SCALES = "--patched --skip zero3_shard_scales"
SUITES = {
    "zero3": [
        Run("unsharded", "--engine none --steps 1", world=1),
        Run("floor", module="benchmarks.floor"),
        *_both("zero3", "--steps 2"),
        Run("zero3/diffs", "--steps 2", diffs=_ALL_DIFFS),
        Run("zero3/whole-scales", f"--steps 2 {_WHOLE_SCALES}"),
        *_both("zero3-recompute", "--steps 2 --recompute"),
    ],
    "fsdp": [
        *_both("fsdp1-bfloat16", "--engine fsdp1 --steps 1"),
        Run("fsdp1-bfloat16/diffs", "--engine fsdp1 --steps 1", diffs=_ALL_DIFFS),
        *_both("fsdp1-uint8", "--engine fsdp1 --steps 1 --storage uint8"),
        *_both("fsdp2-bfloat16", "--engine fsdp2 --steps 1"),
        Run("fsdp2-bfloat16/diffs", "--engine fsdp2 --steps 1", diffs=_ALL_DIFFS),
        *_both("fsdp2-uint8", "--engine fsdp2 --steps 1 --storage uint8"),
    ],
    "step": [
        _step("unsharded", "--engine none"),
        *(_step(f"{e}-uint8/patched", f"--engine {e} --patched") for e in ("zero3", "fsdp1", "fsdp2")),
        *(
            _step(f"{e}-uint8/unfused", f"--engine {e} --patched --skip fused_lora")
            for e in ("zero3", "fsdp1", "fsdp2")
        ),
        _step("zero3-uint8/stock", "--steps 3"),
        *(_step(f"{e}-bfloat16/stock", f"--engine {e} --storage bfloat16 --steps 3") for e in ("fsdp1", "fsdp2")),
        _step("zero3-uint8/gather-diff", "--steps 3", diffs=("deepspeed/zero3_gather_by_layer",)),
        Run("step-4-ranks/start", "--patched"),
        *_both("step-4-ranks/zero3-uint8", "--storage uint8 --steps 3", module="benchmarks.step"),
    ],
    "race": [
        _racing("stock", "--engine none"),
        Run(
            "race/unsloth",
            "--engine none --steps 3",
            world=1,
            shape="70b+nf4-double",
            module="benchmarks.race_unsloth",
            path_variable="UNSLOTH_PATH",
        ),
        *(_racing(engine, f"--engine {engine} --patched --simulate 8 --link 20") for engine in _ENGINES),
        *(_racing(f"{engine}-liger", f"--engine {engine} --patched --simulate 8 --liger") for engine in _ENGINES),
    ],
    "formats": [
        Run("decoders", world=1, shape="tiny", module="benchmarks.decode"),
        *_each_format("formats-load", "--load-only"),
        *_each_format("formats-zero3", _POSING, world=1, module="benchmarks.step"),
        *_each_format("formats-fsdp2", f"{_POSING} --engine fsdp2", world=1, module="benchmarks.step"),
    ],
    "experts": [
        Run("experts-load/zero3", _MANY, 1, "qwen3-30b", "benchmarks.experts_load"),
        Run("experts-load/fsdp2", f"{_MANY} --engine fsdp2", 1, "qwen3-30b", "benchmarks.experts_load"),
        Run("experts-step", "--engine none --storage uint8 --steps 5", 1, "qwen3-30b", "benchmarks.experts_step"),
        *_expert_lora("gpt-oss-120b", "--simulate 8 --cap 24 --targets stacks"),
        *_expert_lora("qwen3-235b", "--simulate 8 --cap 40 --quantize-experts"),
    ],
    "dispatch": [
        *_both_ways("deepseek-v3", "--simulate 16 --link 50", zero3="--variants"),
        *_both_ways("deepseek-v4-flash", "--simulate 4"),
        *_both_ways("deepseek-v4-pro", "--simulate 16 --link 50 --send-only"),
        *_both_ways("kimi-k2", "--simulate 16 --link 50"),
        *_both_ways("gpt-oss-120b", "--simulate 8 --link 20"),
        *_both_ways("qwen3-235b", "--simulate 8 --quantize-experts --long"),
        *_both_ways("mixtral-8x7b", "--simulate 8 --quantize-experts --long"),
    ],
    "plan": [
        Run(
            f"plan/{name}",
            f"--patched --skip expert_parallel --setup {name} {experts}",
            1,
            setup.shape,
            "benchmarks.plan",
        )
        for name, setup in (setups.HELD_OUT | setups.USED).items()
        for experts in ["--quantize-experts" * ("--quantize-experts" in setup.options)]
    ],
    "long-context": [
        Run(f"plan/{name}", f"--patched --setup {name}", 1, setup.shape, "benchmarks.planned_command")
        for name, setup in (setups.LONG_HELD_OUT | setups.LONG_USED).items()
    ],
    "scale": [
        *(run for world in (1, 2, 8) for run in _both(f"ranks-{world}", world=world)),
        Run("0.7b/patched", "--patched --load-only", shape="0.7b"),
        *_both("cold", "--cold --load-only"),
        *_both("405b-simulated", "--simulate 16 --cap 24 --load-only", world=1, shape="405b"),
    ],
    "diffs": [
        Run(f"alone/{name}", f"--load-only --engine {engine}", diffs=(f"transformers/{name}",))
        for name, engine in _LOADER_DIFFS.items()
    ],
    # This one measures whichever libraries PYTHONPATH leads to.
    "v4": [*_both("transformers-4.41.2", "--load-only")],
}


def _checkpoint(folder: Path, shape: str) -> Path:
    path = folder / shape
    if not (path / "model.safetensors.index.json").exists():
        assert launch.run(1, ["-m", "benchmarks.checkpoints", shape, str(path)], 900), f"could not write {path}"
    return path


class _Job:
    """A run's ranks, which import their libraries and then wait for their turn."""

    def __init__(self, run: Run, checkpoint: Path, stack: ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.log, self.turn, self.is_late = self.folder / "log", 0, False
        path = os.environ.get(run.path_variable, "").split(os.pathsep)
        if run.diffs:
            path.insert(0, str(series.install(self.folder, diffs.named(run.diffs))))
        with self.log.open("wb") as log:
            arguments = ["-m", run.module, str(checkpoint), str(self.folder), *run.options.split()]
            self.ranks = launch.start(run.world, arguments, {"PYTHONPATH": os.pathsep.join(path)}, log)
        stack.callback(launch.stop, self.ranks)

    def has_ended(self) -> bool:
        codes = [rank.poll() for rank in self.ranks]
        return any(codes) or None not in codes

    def wait(self, seconds: float) -> None:
        """Until it ends, or asks for its next turn."""
        deadline = time.monotonic() + seconds
        while not self.has_ended() and len(list(self.folder.glob(f"*.ready{self.turn}"))) < len(self.ranks):
            if time.monotonic() > deadline:
                self.is_late = True
                launch.stop(self.ranks)
            time.sleep(0.05)
        if self.has_ended():
            launch.finish(self.ranks, 1)

    def take_turn(self, seconds: float) -> None:
        (self.folder / f"go{self.turn}").touch()
        self.turn += 1
        self.wait(seconds)

    def figures(self) -> dict[str, Any]:
        if any(rank.returncode for rank in self.ranks):
            errors = [line for line in self.log.read_text(errors="replace").splitlines() if "Error: " in line]
            return {"error": errors[0].split("]: ")[-1][:200] if errors else "too slow" if self.is_late else "killed"}
        reports = [json.loads(path.read_text()) for path in self.folder.glob("*.json")]
        return {key: max(report[key] for report in reports) for key in reports[0]}


def _batches(runs: list[Run]) -> Iterator[list[Run]]:
    """Imports take longer than most runs, so several runs import at once. Those that alternate must."""
    at_once = max(1, (os.cpu_count() or 1) // 2)
    for group, members in itertools.groupby(runs, lambda run: "--alternate" in run.options and run.name.split("/")[0]):
        while batch := list(itertools.islice(members, None if group else at_once)):
            yield batch


def _measure_all(runs: list[Run], checkpoints: dict[str, Path], seconds: float) -> Iterator[dict[str, Any]]:
    for batch in _batches(runs):
        with ExitStack() as stack:
            jobs = [_Job(run, checkpoints[run.shape], stack) for run in batch]
            for job in jobs:
                job.wait(seconds)
            for job in jobs:
                while not job.has_ended():  # The run that has had the fewest turns goes next.
                    min((each for each in jobs if not each.has_ended()), key=lambda each: each.turn).take_turn(seconds)
                yield job.figures()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help=f"suites ({', '.join(SUITES)}) or single runs (zero3/patched)")
    parser.add_argument("--checkpoints", type=Path, default=Path("outputs/checkpoints"))
    parser.add_argument("--results", type=Path, default=Path("outputs/results.json"))
    parser.add_argument("--seconds", type=float, default=300, help="limit for one turn of a run")
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("No GPU: running the ZeRO-3 jobs on a tiny model, for times and host memory only.", file=sys.stderr)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    options.results.parent.mkdir(parents=True, exist_ok=True)
    runs = [
        run
        for suite, members in SUITES.items()
        for run in members
        if {suite, run.name, run.name.split("/")[0]} & set(options.names) and (on_gpu or suite == "zero3")
    ]
    checkpoints = {run.shape: _checkpoint(options.checkpoints, run.shape if on_gpu else "tiny") for run in runs}
    for run, figures in zip(runs, _measure_all(runs, checkpoints, options.seconds), strict=True):
        results[run.name] = {**figures, "device": torch.cuda.get_device_name() if on_gpu else "cpu"}
        print(run.name, json.dumps(results[run.name]), flush=True)
        options.results.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
