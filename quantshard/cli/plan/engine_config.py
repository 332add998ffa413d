"""Writes the config of the engine that a plan assumes, for Trainer's `deepspeed` or `fsdp_config`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from quantshard.cli.plan.setup import Zero3Config
from quantshard.errors import CommandError

_FSDP2 = {
    "version": 2,
    "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "reshard_after_forward": True,
    "cpu_ram_efficient_loading": True,
}


def settings(engine: str) -> dict[str, Any]:
    """The config of "zero3" or "fsdp2". Trainer replaces each "auto" with a value that suits the job."""
    if engine == "fsdp2":
        return dict(_FSDP2)
    sizes = {
        name: "auto" if size is None else size
        for name, size in dataclasses.asdict(Zero3Config()).items()
        if name.startswith(("reduce_", "stage3_"))
    }
    return {
        **dict.fromkeys(
            ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
        ),
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, **sizes, "stage3_gather_16bit_weights_on_model_save": True},
    }


def _text(engine: str) -> bytes:
    return f"{json.dumps(settings(engine), indent=2)}\n".encode()


def needs_writing(path: Path, engine: str) -> bool:
    """False if the file already has this config. Refuses a path that holds anything else."""
    if not (path.exists() or path.is_symlink()):
        if not path.parent.is_dir():
            raise CommandError(f"cannot write {path}, since {path.parent} is not a folder")
        return True
    text = _text(engine)
    if path.is_file() and path.stat().st_size == len(text) and path.read_bytes() == text:
        return False
    raise CommandError(f"{path} exists and is not this config. Name another file, or remove it.")


def write(path: Path, engine: str) -> None:
    """Create the file, and never replace one."""
    if needs_writing(path, engine):
        with path.open("xb") as file:
            file.write(_text(engine))
