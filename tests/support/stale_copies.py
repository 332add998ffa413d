"""Checkpoints that hold a tensor in several files, as those with an overlay or with reused files do."""

import functools
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import checkpoint
from tests.support.ranks import scratch

LINEAR, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"


@functools.cache
def with_copies(kind, suffix="safetensors"):
    """`checkpoint()` in two files, whose index gives `LINEAR` to the first and all else to the second."""
    folder = shutil.copytree(checkpoint(), Path(scratch(), kind), ignore=shutil.ignore_patterns("*.safetensors"))
    second = load_file(Path(checkpoint(), "model.safetensors"))
    first, names = {LINEAR: second.pop(LINEAR)}, [f"a.{suffix}", f"b.{suffix}"]
    weight_map = dict.fromkeys(first, names[0]) | dict.fromkeys(second, names[1])
    if kind == "overlay":
        second[LINEAR] = -first[LINEAR]
    elif kind == "overlay, and an equal copy":
        second[LINEAR], first[NORM] = -first[LINEAR], second[NORM]
    elif kind == "stale both ways":
        second[LINEAR], first[NORM] = -first[LINEAR], -second[NORM]
    else:
        assert kind == "stale index"
        weight_map[NORM] = names[0]
    for name, tensors in zip(names, (first, second), strict=True):
        torch.save(tensors, folder / name) if suffix == "bin" else save_file(tensors, folder / name, {"format": "pt"})
    index = "pytorch_model.bin.index.json" if suffix == "bin" else "model.safetensors.index.json"
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return str(folder)
