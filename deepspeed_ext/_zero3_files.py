"""Reads the files of a ZeRO-3 checkpoint, which has a model file and an optimizer file for each rank."""

import operator
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quantshard.distributed import Rendezvous


def read(file: Path) -> dict[str, Any]:
    """Unpickles a file as DeepSpeed does. Its tensors are read from the disk only when they are used."""
    return torch.load(file, map_location="cpu", weights_only=False, mmap=zipfile.is_zipfile(file))


def names(rank: int) -> tuple[str, str]:
    """A rank's model file and optimizer file. After a run in bf16, the second has the prefix `bf16_`."""
    return f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt", f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def model_file(folder: Path, rank: int) -> Path:
    return folder / names(rank)[0]


def optimizer_file(folder: Path, rank: int) -> Path:
    name = names(rank)[1]
    return folder / name if (folder / name).exists() else folder / f"bf16_{name}"


@dataclass(frozen=True)
class Summary:
    """What a checkpoint says about the run that wrote it."""

    tag: str
    """The subfolder with the files."""
    ranks: int
    batch: int
    """The samples in one optimizer step, over all ranks."""
    steps: int
    samples: int


def summary(rendezvous: Rendezvous, folder: str, tag: object = None) -> Summary | None:
    """The checkpoint as rank 0 finds it, on every rank. None if there is none that is only data parallel."""
    rendezvous.exchange("open a checkpoint")
    found = _summarize(Path(folder), tag) if torch.distributed.get_rank() == 0 else None
    found = rendezvous.exchange("read a checkpoint's number of ranks", found, operator.itemgetter(0))
    return Summary(*found) if found else None


def _summarize(folder: Path, tag: object) -> tuple[str, int, int, int, int] | None:
    if tag is None and (folder / "latest").is_file():
        tag = (folder / "latest").read_text().strip()
    if not (file := model_file(folder / str(tag), 0)).is_file():
        return None
    saved = read(file)
    if saved["mp_world_size"] != 1:
        return None
    config, ranks, steps = saved["ds_config"], saved["dp_world_size"], saved["global_steps"]
    samples = saved["global_samples"]
    if isinstance(config, dict):
        on_each_rank = config.get("train_micro_batch_size_per_gpu", 1) * config.get("gradient_accumulation_steps", 1)
        batch = config.get("train_batch_size") or on_each_rank * ranks
    else:  # It is the path of a file.
        batch = samples // max(steps, 1)
    return str(tag), ranks, batch, steps, samples
