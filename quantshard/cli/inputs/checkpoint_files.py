"""Finds the files with a model's or an adapter's weights, and the tensors in them."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from quantshard.checkpoint import Stored, index_files
from quantshard.cli.inputs.empty_model import one_line
from quantshard.cli.inputs.model_folder import ModelFolder
from quantshard.errors import CommandError

MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Weights(NamedTuple):
    tensors: Stored
    files: list[Path]


def headers_in(folder: ModelFolder) -> Stored:
    """The unread tensors of a model on the disk. Empty unless all of its safetensors files are there."""
    single, index = MODEL_FILES[:2]
    names = _shards_in(folder, index) if folder.has(index) and not folder.has(single) else [single]
    return weights_of(folder, [single, index]).tensors if all(map(folder.has, names)) else {}


def weights_of(folder: ModelFolder, choices: Sequence[str]) -> Weights:
    """From the first of `choices` that is there. Nothing is read but the headers."""
    for choice in choices:
        folder.fetch([choice])
        if folder.has(choice):
            folder.fetch(names := _shards_in(folder, choice) if choice.endswith(".json") else [choice])
            files = sorted(set(map(folder.file, names)))
            return Weights({key: tensor for path in files for key, tensor in _tensors_in(path).items()}, files)
    raise CommandError(f"{folder.name} has no {choices[0]}, and no other weights that can be read")


def _shards_in(folder: ModelFolder, index: str) -> list[str]:
    places = folder.fields(index).get("weight_map")
    if not (places and isinstance(places, dict) and all(isinstance(name, str) for name in places.values())):
        raise CommandError(f"{folder.file(index)} has no weight_map from tensors' names to files' names")
    return sorted(set(places.values()))


def _tensors_in(path: Path) -> Stored:
    if not path.is_file():  # Opening a pipe would wait for ever.
        raise CommandError(f"cannot read {path}: there is no such file")
    try:
        if path.suffix == ".safetensors":
            return dict(index_files([str(path)]))
        loaded = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: tensor.detach() for key, tensor in loaded.items()}
    except Exception as error:
        raise CommandError(f"cannot read {path}: {one_line(error)}") from error
