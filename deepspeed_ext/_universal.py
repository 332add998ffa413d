"""Makes a temporary universal checkpoint from a ZeRO-3 checkpoint, with DeepSpeed's `ds_to_universal`.

A universal checkpoint has each trained parameter, and each of Adam's two moments, as one full tensor.
"""

import argparse
import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch

from deepspeed_ext._zero3_files import model_file, optimizer_file, read
from quantshard.distributed import Rendezvous

TAG = "universal"
BITSANDBYTES_NAMES = {"exp_avg": "state1", "exp_avg_sq": "state2"}
"""Adam's moments, by the names that DeepSpeed converts and by those of bitsandbytes' 32-bit optimizers."""


def shapes_in(groups: list[dict[str, torch.Size]]) -> dict[str, torch.Size]:
    """Each trained parameter's shape, from DeepSpeed's list of them by subgroup."""
    return {name: shape for group in groups for name, shape in group.items()}


def with_adams_names(state: dict[str, Any]) -> dict[str, Any]:
    """One subgroup's optimizer state, as torch's Adam would name it. bitsandbytes nests its tensors in a dict."""
    names = {theirs: name for name, theirs in BITSANDBYTES_NAMES.items()}
    entries = (value.items() if isinstance(value, dict) else [(key, value)] for key, value in state.items())
    return {names.get(key, key): value for items in entries for key, value in items}


def obstacle(folder: Path, ranks: int, shapes: dict[str, torch.Size], groups: int) -> str:
    """Why the checkpoint cannot be converted for an optimizer of `groups` with parameters of these `shapes`, or ""."""
    if (folder / "offloaded_tensors").exists():
        return "its optimizer was offloaded to NVMe"
    saved_shapes = shapes_in(subgroups := read(model_file(folder, 0))["param_shapes"])
    for name in sorted(shapes.keys() | saved_shapes.keys()):
        if shapes.get(name) != saved_shapes.get(name):
            here, there = (list(each[name]) if name in each else "not trained" for each in (shapes, saved_shapes))
            return f"{name} is {there} in it, but {here} in this model"
    zero = read(optimizer_file(folder, 0))["optimizer_state_dict"]
    optimizer = zero["optimizer_state_dict"]
    if zero["partition_count"] != ranks:
        return "it was sharded over only some of its ranks"
    if len(optimizer["param_groups"]) != groups:
        return f"its optimizer has {len(optimizer['param_groups'])} parameter groups, and this one has {groups}"
    for index in range(len(subgroups)):
        state = with_adams_names(optimizer["state"].get(index, {}))
        if any(getattr(value, "dtype", None) == torch.uint8 for value in state.values()):
            return "its optimizer's state has 8 bits"
        if state.keys() != {"step", *BITSANDBYTES_NAMES} or state["exp_avg"].shape != state["exp_avg_sq"].shape:
            return f"only Adam's step and two moments can be converted, and its optimizer's state has {sorted(state)}"
    return ""


@contextmanager
def converted(rendezvous: Rendezvous, folder: Path, ranks: int) -> Iterator[Path]:
    """A temporary folder with the universal checkpoint under `TAG`. All ranks call it.

    Each rank uses the first rank's folder that it can see, so there is one conversion for each host or container.
    """
    with tempfile.TemporaryDirectory(prefix="quantshard-resume-") as own:
        shared = next(filter(os.path.isdir, rendezvous.exchange("offer a temporary folder", own, list)))
        if own in rendezvous.exchange("choose a temporary folder", shared, lambda chosen: sorted(set(chosen))):
            _convert(folder.resolve(), ranks, Path(own))
        rendezvous.exchange("convert the checkpoint")
        yield Path(shared)
        rendezvous.exchange("delete the converted checkpoint")


def _convert(folder: Path, ranks: int, scratch: Path) -> None:
    from deepspeed.checkpoint import ds_to_universal

    source, target = scratch / "source", scratch / TAG
    subgroups = read(model_file(folder, 0))["param_shapes"]
    _lay_out(folder, ranks, subgroups, source)
    options = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(target),
        num_extract_workers=1,  # More would fork this rank.
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=False,
    )
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        ds_to_universal.main(options)
    model_file(target, 0).unlink()
    model_file(target, 0).symlink_to(model_file(folder, 0))  # The loader reads only this one.
    for name, shape in shapes_in(subgroups).items():
        # Older converters leave padding after a tensor that did not reach the last rank, and it would be cut wrongly.
        for file in (target / "zero" / name).glob("*.pt") if shape.numel() < ranks * ranks else ():
            torch.save(torch.load(file, weights_only=True)[: shape.numel()].clone(), file)


def _lay_out(folder: Path, ranks: int, subgroups: object, source: Path) -> None:
    """Fills `source` with the converter's input. It copies every model file, so those have only what it reads."""
    source.mkdir()
    for rank in range(ranks):
        torch.save({"param_shapes": subgroups}, model_file(source, rank))
        saved = read(file := optimizer_file(folder, rank))
        optimizer = saved["optimizer_state_dict"]["optimizer_state_dict"]
        if "exp_avg" in optimizer["state"][0]:
            (source / file.name).symlink_to(file)
        else:
            optimizer["state"] = {index: with_adams_names(state) for index, state in optimizer["state"].items()}
            torch.save(saved, source / file.name)
