"""A merge's memory and time, beside a copy of the base's files: python -m benchmarks.merge CHECKPOINT SCRATCH

Every run starts with the checkpoint out of the page cache, and ends when its result is on the disk.
"""

import argparse
import contextlib
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import save_file

from benchmarks import meters
from quantshard import cli
from quantshard.cli.inputs import empty_model


def write_adapter(base: Path, folder: Path, rank: int = 16, layers: int | None = None) -> None:
    """Random factors for the linear layers of all or the first few decoder layers. The update is 1% of the weights."""
    tensors = {}
    model = empty_model.build(tf.AutoConfig.from_pretrained(base), str(base))
    for path, layer in model.named_modules():
        if path.endswith("_proj") and (layers is None or int(path.split(".")[2]) < layers):
            tensors[f"base_model.model.{path}.lora_A.weight"] = 0.01 * torch.randn(rank, layer.in_features)
            tensors[f"base_model.model.{path}.lora_B.weight"] = 0.0025 * torch.randn(layer.out_features, rank)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))


def _memory(base: Path, adapter: Path, out: Path, arguments: list[str]) -> dict[str, float]:
    importlib.import_module("quantshard.cli.merge.merge")
    importlib.import_module("transformers.modeling_utils")
    host = meters.HostWatch()
    with contextlib.redirect_stdout(sys.stderr):
        cli.main(["merge", str(base), str(adapter), str(out), *arguments])
    written = sum(path.stat().st_size for path in out.iterdir())
    shutil.rmtree(out)
    return {"host": host.anonymous(), "written": round(written / meters.GIB, 2)}


def _seconds(command: list[object], base: Path, out: Path) -> float:
    os.sync()
    meters.evict(base)
    start = time.perf_counter()
    subprocess.run([*map(str, command), str(out)], check=True, capture_output=True)
    os.sync()
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--adapter", type=Path, help="by default, one of rank 16 on all linear layers")
    parser.add_argument("--format", default="16bit")
    parser.add_argument("--onto", default="original")
    parser.add_argument("--repeats", type=int, default=0, help="of the timed runs")
    parser.add_argument("--results", type=Path, help="a JSON file to add the figures to")
    options = parser.parse_args()
    base, adapter = options.checkpoint, options.adapter
    arguments = ["--format", options.format, "--onto", options.onto]
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        if adapter is None:
            (adapter := Path(folder, "adapter")).mkdir()
            write_adapter(base, adapter)
        figures = _memory(base, adapter, out := Path(folder, "out"), arguments)
        commands: dict[str, list[object]] = {
            "copy_s": ["cp", "-rL", "--reflink=never", "--sparse=never", base],
            "merge_s": [sys.executable, "-m", "quantshard", "merge", *arguments, base, adapter],
        }
        runs = [{name: _seconds(each, base, out) for name, each in commands.items()} for _ in range(options.repeats)]
    figures |= {name: round(statistics.median(run[name] for run in runs), 1) for name in commands if runs}
    print(json.dumps(figures))
    if options.results:
        results = json.loads(options.results.read_text()) if options.results.exists() else {}
        machine = "gpu" if torch.cuda.is_available() else "cpu"
        run = f"merge/{base.name}/{options.onto}/{options.format}/{machine}"
        results[run] = {**figures, "cores": os.cpu_count()}
        options.results.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
